"""Train on a config, a directory of class directories, or a file of paths and labels."""

import argparse

from mscvit_mm.apis.train import run_training

from .arguments import add_run_options, get_run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mscvit train` to `parser`."""
    parser.add_argument("source", metavar="CONFIG|FOLDER|LABELS.csv")
    add_run_options(parser, "train")


def run(args: argparse.Namespace) -> None:
    """Train on `args.source`."""
    run_training(args.source, get_run_options(args))
