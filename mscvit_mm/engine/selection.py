"""Selection of the checkpoint and the images of a test, so that no training image is evaluated."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mscvit_mm.checkpoint.io import hash_weights, read_checkpoint, read_metadata
from mscvit_mm.checkpoint.metadata import CheckpointMetadata
from mscvit_mm.checkpoint.work_dir import SCORED_FILE
from mscvit_mm.datasets import ImageDataset
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.labels import decode_label
from mscvit_mm.datasets.splitting.leakage import TrainingFingerprints
from mscvit_mm.datasets.transforms.input_spec import InputSpec
from mscvit_mm.utils.errors import UserError, format_truncated_list


@dataclass(frozen=True)
class CheckpointSelection:
    """The checkpoint to evaluate, the mask of the images to exclude, and notes on both."""

    path: Path
    is_leak: np.ndarray
    notes: list[str]


def _find_leaks(dataset: ImageDataset, metadata: CheckpointMetadata, path: Path) -> np.ndarray:
    fingerprints, listing = TrainingFingerprints.from_record(metadata.dataset), dataset.listing
    has_files = not isinstance(listing.images, np.ndarray)
    if not (fingerprints.file_digests and has_files):
        return np.zeros(len(dataset), bool)
    transform = InputSpec.from_dict(metadata.preprocessing, path).transform
    assert isinstance(transform, EvalTransform)  # Only custom datasets have fingerprints.
    labels = [decode_label(label, dataset.CLASSES) for label in listing.list_label_indices()]
    return fingerprints.find_leaks(dataset.decode_files(transform), labels)


def select_test_images(dataset: ImageDataset, path: Path) -> CheckpointSelection:
    """Find the images of a test set that a checkpoint was trained on.

    A refitted model was trained on its validation images, so on those its `scored.pth` is
    evaluated instead.

    Args:
        dataset: The test set, which is not modified.
        path: The requested checkpoint.

    Returns:
        The selection.

    Raises:
        UserError: If every image leaks.
    """
    metadata, scored_path, notes = read_metadata(path), path.with_name(SCORED_FILE), []
    is_leak = _find_leaks(dataset, metadata, path)
    if is_leak.mean() > 0.5 and metadata.scored_digest and scored_path.is_file():
        scored = read_checkpoint(scored_path)
        scored_leaks = _find_leaks(dataset, CheckpointMetadata.from_checkpoint(scored), scored_path)
        has_more_images = (~scored_leaks).sum() > 2 * (~is_leak).sum()
        if has_more_images and hash_weights(scored) == metadata.scored_digest:
            notes.append(
                f"These are the metrics of {SCORED_FILE}: {path.name} is that model after a refit "
                "that included these images"
            )
            is_leak, path = scored_leaks, scored_path
    if is_leak.all():
        raise UserError(
            f"{path} was trained on all {len(is_leak)} of these images, or on duplicates of them."
        )
    if is_leak.any():
        names = format_truncated_list(map(dataset.get_image_name, np.flatnonzero(is_leak).tolist()))
        notes.append(
            f"Left out {is_leak.sum()} image(s) to prevent leakage, since the model was trained on "
            f"them or on duplicates: {names}"
        )
    return CheckpointSelection(path, is_leak, notes)
