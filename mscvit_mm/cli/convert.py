"""Convert a checkpoint of the authors' release."""

import argparse
from pathlib import Path

from mscvit_mm.datasets.sources.tables import read_class_names
from mscvit_mm.deploy.convert import convert_release_checkpoint
from mscvit_mm.utils.console import print_message

from .arguments import CHECKPOINT_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mscvit convert` to `parser`."""
    parser.add_argument("source", metavar="RELEASE_CHECKPOINT", help=CHECKPOINT_HELP)
    parser.add_argument("target", type=Path, metavar="OUT.pth")
    parser.add_argument("--classes", type=Path, metavar="FILE", help="class names, one per line")


def run(args: argparse.Namespace) -> None:
    """Convert the checkpoint `args.source`, and write it to `args.target`."""
    class_names = read_class_names(args.classes) if args.classes else None
    arch, class_count = convert_release_checkpoint(args.source, args.target, class_names)
    print_message(f"Wrote {args.target}: MSCViT-{arch.upper()} with {class_count} classes.")
