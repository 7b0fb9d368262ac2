"""Fingerprints of a model's training images, for detecting train-test leakage."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from mscvit_mm.datasets.inspection import compute_fingerprints
from mscvit_mm.datasets.io.cache import CacheEntry
from mscvit_mm.datasets.labels import Label

from .duplicates import FINGERPRINT_DTYPE, find_duplicates


@dataclass(frozen=True)
class TrainingFingerprints:
    """The images that a model was trained on, identified without their pixels.

    Attributes:
        file_digests: The digests of the training files.
        fingerprints: Their perceptual hashes, as an array of `FINGERPRINT_DTYPE`.
        held_out_digests: The digests of files that are known not to duplicate any of them.
    """

    file_digests: set[str] = field(default_factory=set)
    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0, FINGERPRINT_DTYPE))
    held_out_digests: set[str] = field(default_factory=set)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Restore from `CheckpointMetadata.dataset` or `SplitManifest.fingerprints`."""
        fingerprints = base64.b64decode(record.get("pictures", ""))
        return cls(
            set(record.get("trained_on", "").split()),
            np.frombuffer(fingerprints, FINGERPRINT_DTYPE),
            set(record.get("cleared", "").split()),
        )

    def to_record(self) -> dict[str, str]:
        """Serialize for a checkpoint or a manifest."""
        return {
            "trained_on": " ".join(sorted(self.file_digests)),
            "pictures": base64.b64encode(self.fingerprints.tobytes()).decode(),
            "cleared": " ".join(sorted(self.held_out_digests)),
        }

    def __or__(self, other: Self) -> Self:
        fingerprints = np.concatenate([self.fingerprints, other.fingerprints])
        return type(self)(self.file_digests | other.file_digests, fingerprints)

    def add_images(self, images: Sequence[CacheEntry], labels: Sequence[Label]) -> Self:
        """Return a copy that also covers `images`, with their `labels`."""
        digests = {image.file_digest for image in images}
        fingerprints = np.concatenate([self.fingerprints, compute_fingerprints(images, labels)])
        return type(self)(
            self.file_digests | digests, np.unique(fingerprints), self.held_out_digests - digests
        )

    def find_leaks(self, images: Sequence[CacheEntry], labels: Sequence[Label]) -> np.ndarray:
        """Find the images that are training images, or duplicates of them.

        Args:
            images: The decoded images.
            labels: Their labels.

        Returns:
            A boolean mask over `images`.
        """
        is_leak = np.array([image.file_digest in self.file_digests for image in images], bool)
        is_unverified = ~is_leak & [i.file_digest not in self.held_out_digests for i in images]
        if is_unverified.any() and len(self.fingerprints):
            fingerprints = np.concatenate([self.fingerprints, compute_fingerprints(images, labels)])
            groups = find_duplicates(fingerprints).certain
            training_groups, image_groups = np.split(groups, [len(self.fingerprints)])
            is_leak |= is_unverified & np.isin(image_groups, training_groups)
        return is_leak
