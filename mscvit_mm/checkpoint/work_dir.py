"""The checkpoint files of a work directory, and the one that a run resumes from."""

import re
from pathlib import Path

from mscvit_mm.utils.errors import UserError

from .io import read_checkpoint, read_metadata
from .metadata import CheckpointMetadata

MODEL_FILE = "model.pth"
# The model as it was evaluated, before the refit on the training and validation splits.
SCORED_FILE = "scored.pth"


def get_fold_directory(work_dir: Path, fold_index: int) -> Path:
    """Return the work directory of a fold, given its index from 0."""
    return work_dir / f"fold_{fold_index + 1}"


def list_epoch_checkpoints(work_dir: Path) -> list[Path]:
    """List the `epoch_N.pth` files, oldest first. They are found by name, so a run can be moved."""
    matches = (re.fullmatch(r"epoch_(\d+)\.pth", path.name) for path in work_dir.glob("epoch_*"))
    return [work_dir / match[0] for match in sorted(filter(None, matches), key=lambda m: int(m[1]))]


def contains_checkpoints(work_dir: Path, include_folds: bool = True) -> bool:
    """Return whether `work_dir`, or with `include_folds` one of its folds, has a `.pth` file."""
    return any(work_dir.glob("*.pth")) or (include_folds and any(work_dir.glob("fold_*/*.pth")))


def _is_linear_probe(path: Path) -> bool:
    return bool(read_metadata(path).options.get("pretrained"))


def find_latest_checkpoint(work_dir: Path) -> Path | None:
    """Return the checkpoint that `--resume` continues from, if there is one.

    A linear probe has no epochs. It is solved again from the metadata of its finished model.
    """
    if epoch_checkpoints := list_epoch_checkpoints(work_dir):
        return epoch_checkpoints[-1]
    models = (work_dir / name for name in (SCORED_FILE, MODEL_FILE))
    return next((path for path in models if path.is_file() and _is_linear_probe(path)), None)


def find_resume_checkpoint(
    work_dir: Path, resume: str | None
) -> tuple[Path, CheckpointMetadata] | None:
    """Find where a run starts, and ensure that it overwrites no other run's checkpoints.

    Args:
        work_dir: The run's work directory.
        resume: None for a new run, 'auto' for the latest checkpoint, or a checkpoint's path.

    Returns:
        The checkpoint's path and metadata, or None for a new run.

    Raises:
        UserError: If there is nothing to resume, or if checkpoints would be overwritten.
    """
    is_in_use = contains_checkpoints(work_dir, include_folds=False)
    if resume is None:
        if is_in_use:
            raise UserError(
                f"{work_dir} already holds checkpoints. Add --resume to continue that run, "
                "or choose another --work-dir."
            )
        return None
    latest = find_latest_checkpoint(work_dir)
    path = latest if resume == "auto" else Path(resume)
    if path is None:
        raise UserError(
            f"There is no checkpoint to resume in {work_dir}. Omit --resume, or check --work-dir."
        )
    checkpoint = read_checkpoint(path, with_shared_weights=False)
    is_latest = latest is not None and path.samefile(latest)
    if "progress" not in checkpoint and (not is_latest or list_epoch_checkpoints(work_dir)):
        raise UserError(f"{path} has no training state. Resume from an epoch_N.pth, or use --from.")
    if is_in_use and not is_latest:
        raise UserError(
            f"Resuming from {path} would overwrite other checkpoints in {work_dir}. "
            "Choose another --work-dir."
        )
    return path, CheckpointMetadata.from_checkpoint(checkpoint)
