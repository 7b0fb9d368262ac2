"""Compare finished runs in a table and in plots."""

import argparse
from pathlib import Path

from mscvit_mm.analysis.compare import compare_runs
from mscvit_mm.utils.console import print_message


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mscvit compare` to `parser`."""
    parser.add_argument("work_dirs", nargs="+", type=Path, metavar="WORK_DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--paper", action="store_true", help="add the results reported in the paper"
    )


def run(args: argparse.Namespace) -> None:
    """Print the comparison table, and write it and the plots to `args.out`."""
    print_message(compare_runs(args.work_dirs, args.out, args.paper))
    print_message(f"Wrote table.md and three plots to {args.out}")
