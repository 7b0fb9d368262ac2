"""Loading the checkpoint that a run resumes or fine-tunes."""

from dataclasses import replace
from pathlib import Path

from mmengine import Config

from mscvit_mm.checkpoint.io import read_metadata
from mscvit_mm.checkpoint.remote import resolve_checkpoint
from mscvit_mm.checkpoint.work_dir import (
    contains_checkpoints,
    find_resume_checkpoint,
    get_fold_directory,
)
from mscvit_mm.deploy.saved_model import SavedModel
from mscvit_mm.planning.options import RunOptions
from mscvit_mm.planning.overrides import InitialCheckpoint
from mscvit_mm.utils.errors import UserError


def load_resumed_checkpoint(directory: Path, resume: str | None) -> InitialCheckpoint | None:
    """Load what `find_resume_checkpoint` finds."""
    found = find_resume_checkpoint(directory, resume)
    return InitialCheckpoint(*found, is_resumed=True) if found else None


def load_initial_checkpoint(
    cfg: Config, options: RunOptions
) -> tuple[InitialCheckpoint | None, RunOptions]:
    """Load the checkpoint that a run's first stage starts from.

    Args:
        cfg: The config, with its `work_dir`.
        options: The run options.

    Returns:
        The checkpoint if there is one, and the options with those that a resumed run restores.

    Raises:
        UserError: If the run cannot resume, or would overwrite another run.
    """
    work_dir = Path(cfg.work_dir)
    first_fold = get_fold_directory(work_dir, 0)
    has_folds = bool(options.folds) or contains_checkpoints(first_fold)
    if has_folds and options.resume not in (None, "auto"):
        raise UserError("With --folds, --resume takes no path.")
    if has_folds and not options.resume:
        find_resume_checkpoint(work_dir, None)
    if resumed := load_resumed_checkpoint(first_fold if has_folds else work_dir, options.resume):
        saved_options, dataset = resumed.metadata.options, resumed.metadata.dataset
        options = options.merge_saved_options(saved_options)
        if has_folds and options.folds != saved_options["folds"]:
            raise UserError(f"{work_dir} was started with --folds {saved_options['folds']}.")
        is_builtin = dataset["type"] != "OwnImages"
        if is_builtin and not options.data and Path(str(dataset["root"])).is_dir():
            options = replace(options, data=Path(dataset["root"]))
        # One fold's own directory resumes as a single model.
        return resumed, options if has_folds else replace(options, folds=None)
    if path := options.finetune or cfg.get("finetune_from"):
        path = str(resolve_checkpoint(path))
        SavedModel.load(path)  # Rejects an architecture that does not match the weights.
        initial = InitialCheckpoint(Path(path), read_metadata(path), is_resumed=False)
        return initial, replace(options, finetune=path)
    return None, options
