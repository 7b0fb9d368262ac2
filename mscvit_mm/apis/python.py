"""`mscvit_mm.train`: the training command as a Python function."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mscvit_mm.checkpoint.work_dir import contains_checkpoints
from mscvit_mm.datasets.io.decode import ImageSource
from mscvit_mm.datasets.sources.in_memory import save_as_table
from mscvit_mm.planning.options import RunOptions
from mscvit_mm.utils.errors import UserError, convert_user_errors
from mscvit_mm.utils.process import use_process_settings

from .train import run_training


def train(source: str | Path | Iterable[tuple[ImageSource, Any]], **flags: Any) -> dict[str, Any]:
    """Train as `mscvit train` does.

    Args:
        source: A config, a directory, a label table, or (image, label) pairs. An image is a path,
            a Pillow image or an array; pairs are saved in the work directory for resuming.
        flags: The command's flags, as in `epochs=3`, `resume=True` or `cfg_options={"KEY": VALUE}`.
            `--from` is `finetune`. For several processes, start the script under torchrun and
            pass `launcher="pytorch"`.

    Returns:
        The content of `metrics.json`, or {} if the run was paused.

    Raises:
        UserError: For an error in the files, the options or the machine.
    """
    options = RunOptions.from_keywords("train", flags)
    with use_process_settings(), convert_user_errors():
        if isinstance(source, str | os.PathLike):
            return run_training(os.fspath(source), options)
        work_dir = options.work_dir or Path("work_dirs/images")
        if options.launcher not in (None, "none"):
            raise UserError("Several processes need the images as a directory or a table.")
        if contains_checkpoints(work_dir) and not options.resume:
            raise UserError(f"{work_dir} holds checkpoints. Add resume=True, or change work_dir.")
        table = save_as_table(source, work_dir)
        options = replace(options, work_dir=work_dir, path_column="path", label_column="label")
        return run_training(str(table), options)
