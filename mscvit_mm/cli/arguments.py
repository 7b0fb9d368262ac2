"""Arguments that several commands share."""

import argparse
import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path

from mscvit_mm.datasets.sources.samples import normalize_class_name
from mscvit_mm.deploy.saved_model import SavedModel
from mscvit_mm.planning.options import RunOptions, make_integer_parser
from mscvit_mm.zoo import load_config

CHECKPOINT_HELP = "a path, or an https:// or hf:// address"


def make_path_parser(*suffixes: str) -> Callable[[str], Path]:
    """Create an argparse `type` for paths that end in one of the lowercase `suffixes`."""

    def parse_path(text: str) -> Path:
        if Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"must end in {' or '.join(suffixes)}, got {text!r}")
        return Path(text)

    return parse_path


def add_run_options(parser: argparse.ArgumentParser, command: str) -> None:
    """Add a command's `RunOptions` flags and, except for 'flops', the distributed flags.

    Args:
        parser: The command's parser.
        command: 'train', 'test' or 'flops'.
    """
    for name, arguments in RunOptions.get_arguments(command).items():
        flag = arguments.pop("name", "--" + name.replace("_", "-"))
        parser.add_argument(flag, dest=name, default=None, **arguments)
    if command != "flops":
        parser.add_argument(
            "--nproc",
            type=make_integer_parser(1),
            metavar="N",
            help="run N processes, one per GPU",
        )
        parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)


def get_run_options(args: argparse.Namespace) -> RunOptions:
    """Return the `RunOptions` in `args`, with None for flags that the command lacks."""
    return RunOptions(**{flag.name: getattr(args, flag.name, None) for flag in fields(RunOptions)})


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--config` to the parser of a command that loads a checkpoint."""
    parser.add_argument(
        "--config", help="the run's config; required only for a model with custom modules"
    )


def _parse_threshold(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if name:
            return normalize_class_name(name), float(value)
    raise argparse.ArgumentTypeError(f"expected CLASS=PROBABILITY, as in defect=0.2, got {text!r}")


def expand_thresholds(arguments: Sequence[str]) -> list[str]:
    """Repeat `--threshold` before each further value. With `nargs`, it would consume images."""
    expanded: list[str] = []
    for argument in arguments:
        if expanded[-2:-1] == ["--threshold"] and re.fullmatch(r"[^-].*=[\d.e+-]+", argument):
            expanded.append("--threshold")
        expanded.append(argument)
    return expanded


def add_threshold_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--threshold`, whose value is a list of (class name, probability)."""
    parser.add_argument(
        "--threshold",
        action="append",
        default=[],
        type=_parse_threshold,
        metavar="CLASS=PROBABILITY",
        help="decide this class if and only if its probability reaches the value; repeatable",
    )


def load_saved_model(path: str | Path, args: argparse.Namespace) -> SavedModel:
    """Load the checkpoint at `path`, with the config `args.config` if it is given."""
    return SavedModel.load(path, load_config(args.config) if args.config else None)
