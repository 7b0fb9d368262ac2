"""Export a model as a single ONNX file."""

import argparse
from pathlib import Path

from mscvit_mm.apis.export import export
from mscvit_mm.checkpoint.remote import is_address
from mscvit_mm.utils.console import print_message

from .arguments import (
    CHECKPOINT_HELP,
    add_config_argument,
    add_threshold_argument,
    make_path_parser,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mscvit export` to `parser`."""
    parser.add_argument("checkpoint", help=CHECKPOINT_HELP)
    parser.add_argument(
        "--out",
        type=make_path_parser(".onnx"),
        metavar="FILE.onnx",
        help="default: the checkpoint's path with this suffix",
    )
    add_threshold_argument(parser)
    add_config_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Export `args.checkpoint`."""
    default_path = Path("model" if is_address(args.checkpoint) else args.checkpoint)
    output_path = args.out or default_path.with_suffix(".onnx")
    max_error = export(args.checkpoint, output_path, args.config, dict(args.threshold))
    print_message(f"Wrote {output_path}. Its logits are within {max_error:.1e} of PyTorch's.")
