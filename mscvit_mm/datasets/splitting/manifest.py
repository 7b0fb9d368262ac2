"""The schema of `split.json`, which records the split of each image of a custom dataset."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from mscvit_mm.checkpoint.migration import migrate_split
from mscvit_mm.datasets.labels import LabelIndex
from mscvit_mm.utils.errors import UserError
from mscvit_mm.utils.overwrite import write_output

SPLIT_FILE = "split.json"
# A given validation split during cross-validation.
SET_ASIDE = "set_aside"
# Images that would leak between training and a held-out split.
LEFT_OUT = "left_out"
# Images that a teacher labels.
UNLABELED = "unlabelled"
_SPLITS = ("train", "val", "test", SET_ASIDE, LEFT_OUT, UNLABELED)
_FINGERPRINT_KEYS = ("trained_on", "pictures", "cleared")


class ManifestEntry(NamedTuple):
    """One image: its path relative to the root, label, group index and file digest."""

    path: str
    label: LabelIndex
    group: int
    digest: str


@dataclass(frozen=True)
class SplitManifest:
    """The assignment of a custom dataset's images to splits.

    Attributes:
        classes: The class names.
        splits: The entries by split name. 'train', 'val' and 'test' are always present.
        has_generated_val: Whether the validation split was generated, not given by the user.
        notes: Remarks that affect how metrics must be read.
        duplicates: The paths of each group of near-duplicates.
        fingerprints: The `TrainingFingerprints` record of the training split.
        digest: A digest of all images and labels, which is equal for every split of them.
        source: The fields of the `DataSource`. Without it, the entries cannot be verified.
    """

    classes: Sequence[str]
    splits: Mapping[str, Sequence[ManifestEntry]]
    has_generated_val: bool
    notes: Sequence[str]
    duplicates: Sequence[Sequence[str]]
    fingerprints: Mapping[str, str]
    digest: str | None
    source: Mapping[str, Any] | None = None

    @property
    def is_multi_label(self) -> bool:
        """Whether each entry's label is a tuple of class indices."""
        return any(
            isinstance(entries[0].label, tuple) for entries in self.splits.values() if entries
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a `split.json` of any release.

        Raises:
            UserError: If the file is missing or malformed.
        """
        try:
            content = migrate_split(dict(json.loads(path.read_bytes())))
            splits = {
                split: [
                    ManifestEntry(name, tuple(label) if isinstance(label, list) else label, *rest)
                    for name, label, *rest in content[split]
                ]
                for split in _SPLITS
                if split in content
            }
            return cls(
                classes=content["classes"],
                splits=splits,
                has_generated_val=content["val_is_made"],
                notes=content["notes"],
                duplicates=content["duplicates"],
                fingerprints={key: content[key] for key in _FINGERPRINT_KEYS},
                digest=content["digest"],
                source=content["source"],
            )
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UserError(f"Cannot read the run's split from {path} ({error}).") from error

    @classmethod
    def find(cls, directory: Path) -> Self | None:
        """Read the manifest in `directory`, if there is one."""
        return cls.read(directory / SPLIT_FILE) if (directory / SPLIT_FILE).is_file() else None

    def write(self, path: Path) -> None:
        """Write the manifest atomically."""
        content = {
            "classes": self.classes,
            "val_is_made": self.has_generated_val,
            "notes": self.notes,
            "duplicates": self.duplicates,
            "digest": self.digest,
            "source": self.source,
        }
        # Not checked: a new run has checked its directory, and a resumed one has read this file.
        write_output(path, json.dumps({**content, **self.splits, **self.fingerprints}), check=False)

    def get_entries(self, *splits: str) -> list[ManifestEntry]:
        """Return the entries of these splits, in order."""
        return [entry for split in splits for entry in self.splits.get(split, ())]


def list_label_sources(checkpoint_path: Path) -> list[str]:
    """List the directory or table that a checkpoint's run read, if its manifest is beside it."""
    manifest = SplitManifest.find(checkpoint_path.parent)
    return [manifest.source["path"]] if manifest and manifest.source else []
