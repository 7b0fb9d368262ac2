"""The `mscvit` command, whose subcommands are modules with `add_arguments` and `run`."""

import argparse
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence

import torch

from mscvit_mm import __version__
from mscvit_mm.engine.distributed import exit_with_launcher, launch_workers, should_report_error
from mscvit_mm.utils.console import sanitize_text
from mscvit_mm.utils.errors import UserError, convert_user_errors
from mscvit_mm.utils.process import configure_process

from .arguments import expand_thresholds

COMMANDS = ("train", "test", "predict", "cam", "flops", "compare", "export", "convert", "configs")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mscvit", description="Train image classifiers from scratch.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f".{name}", __package__)
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def _print_error(error: BaseException) -> None:
    """Print `error` to stderr, with a traceback only if it is unexpected."""
    if isinstance(error, KeyboardInterrupt):
        print(sanitize_text(f"Interrupted. {error}".strip()), file=sys.stderr)
    elif isinstance(error, UserError | OSError):
        print(f"error: {sanitize_text(str(error))}", file=sys.stderr)
    else:
        traceback.print_exception(error)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `mscvit` command.

    Args:
        arguments: The command-line arguments. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    args = _build_parser().parse_args(expand_thresholds(arguments))
    exit_with_launcher()
    try:
        if getattr(args, "nproc", None) and args.launcher in (None, "none"):
            return launch_workers(args.nproc, arguments)
        configure_process()
        if "nproc" not in args:  # In a process group, SIGTERM means that another rank failed.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        with convert_user_errors():
            status = args.run(args) or 0
    except BrokenPipeError:  # The reader closed stdout, as `| head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Exception, KeyboardInterrupt) as error:
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        is_distributed = torch.distributed.is_initialized()
        if not (is_distributed or isinstance(error, UserError | OSError | KeyboardInterrupt)):
            raise
        if should_report_error(error):
            _print_error(error)
        if is_distributed:  # Under NCCL, `destroy_process_group` would wait for the other ranks.
            sys.stderr.flush()
            os._exit(status)
        return status
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return status
