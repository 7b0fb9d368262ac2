"""The schema of everything that a checkpoint stores besides weights and training progress."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

# The stored key of each field. A stored key changes only through `migration.py`.
_STORED_KEYS = {
    "architecture": "architecture",
    "preprocessing": "preprocessing",
    "dataset": "data",
    "temperature": "temperature",
    "thresholds": "thresholds",
    "notes": "notes",
    "outlier_detector": "usual",
    "options": "recipe",
    "settings": "settings",
    "scored_digest": "scored_as",
    "refit_seconds": "later_seconds",
}
_REFIT_FIELDS = ("scored_digest", "refit_seconds")


@dataclass(frozen=True)
class CheckpointMetadata:
    """The description of a model and its run. A bare state dict has the defaults.

    Attributes:
        architecture: The configs of `backbone`, `neck` and `head`, and the `mirror` flag.
        preprocessing: The serialized `InputSpec`.
        classes: The class names.
        dataset: The training set's `type` and `root`, and its `TrainingFingerprints` record.
        temperature: The divisor that calibration has applied to the head's weights.
        thresholds: The probability from which a multi-label model predicts each class, by name.
        notes: Remarks that affect how the model's metrics must be read.
        outlier_detector: The image statistics that flag out-of-distribution inputs.
        options: The run options that `--resume` restores.
        settings: The flattened settings that determine the run's result.
        scored_digest: For a refitted model, the weight digest of the `scored.pth` it started from.
        refit_seconds: For a refitted model, the duration of the refit.
    """

    architecture: Mapping[str, Any] = field(default_factory=dict)
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    classes: Sequence[str] = ()
    dataset: Mapping[str, Any] = field(default_factory=dict)
    temperature: float | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
    outlier_detector: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    scored_digest: str | None = None
    refit_seconds: float | None = None

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any]) -> Self:
        """Extract the metadata from the result of `read_checkpoint`."""
        values = {name: checkpoint.get(key) for name, key in _STORED_KEYS.items()}
        classes = checkpoint.get("meta", {}).get("dataset_meta", {}).get("classes", [])
        return cls(classes=list(classes), **{k: v for k, v in values.items() if v is not None})

    def to_dict(self) -> dict[str, Any]:
        """Return the checkpoint's entries for this metadata."""
        entries = {
            key: getattr(self, name)
            for name, key in _STORED_KEYS.items()
            if name not in _REFIT_FIELDS or self.scored_digest
        }
        # mmpretrain's loaders read the class names from this path.
        return {**entries, "meta": {"dataset_meta": {"classes": list(self.classes)}}}
