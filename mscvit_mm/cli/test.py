"""Evaluate a checkpoint, and write its report."""

import argparse

from mscvit_mm.apis.evaluate import run_evaluation

from .arguments import CHECKPOINT_HELP, add_run_options, get_run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mscvit test` to `parser`."""
    parser.add_argument("config", nargs="?", help="default: derived from the checkpoint's metadata")
    parser.add_argument("checkpoint", help=CHECKPOINT_HELP)
    add_run_options(parser, "test")


def run(args: argparse.Namespace) -> None:
    """Evaluate `args.checkpoint`."""
    run_evaluation(args.config, args.checkpoint, get_run_options(args))
