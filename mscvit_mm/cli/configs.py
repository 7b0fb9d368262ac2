"""List the built-in configs."""

import argparse
import fnmatch

from mscvit_mm.utils.console import print_message
from mscvit_mm.zoo import list_shipped_configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mscvit configs` to `parser`."""
    parser.add_argument(
        "pattern", nargs="?", default="", help="a substring of the name, such as pets"
    )
    parser.add_argument("--paths", action="store_true", help="print paths instead of names")


def run(args: argparse.Namespace) -> None:
    """Print the name or path of each config that matches `args.pattern`."""
    configs = list_shipped_configs()
    pattern = args.pattern if args.pattern in configs else f"*{args.pattern}*"
    for name, path in configs.items():
        if fnmatch.fnmatch(name, pattern):
            print_message(str(path) if args.paths else name)
