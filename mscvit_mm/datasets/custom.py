"""A custom dataset: one split of a `split.json`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.registry import DATASETS

from mscvit_mm.utils.errors import UserError

from .base import NO_LABEL, ImageDataset, Listing
from .labels import encode_multi_hot
from .splitting.manifest import UNLABELED, SplitManifest


@DATASETS.register_module()
class OwnImages(ImageDataset):
    """The images that a `SplitManifest` lists. Unlabeled images are part of 'train'.

    Args:
        split_file: The manifest, whose paths are relative to `data_root`.
        options: The arguments of `ImageDataset`.
    """

    SPLITS = ("train", "val", "test")
    MIN_LABEL = NO_LABEL

    def __init__(self, split_file: str | None = None, **options: Any) -> None:
        if split_file is None:
            raise UserError("This config is a template. Run: mscvit train CONFIG --data FOLDER")
        self.manifest = SplitManifest.read(Path(split_file))
        super().__init__(**options)
        self.notes += self.manifest.notes

    def compute_digest(self) -> str:
        """Return the digest of all splits, so that runs on other splits count as repeats."""
        return self.manifest.digest or super().compute_digest()

    def describe_origin(self) -> dict[str, Any]:
        return {**super().describe_origin(), **self.manifest.fingerprints}

    def read(self, split: str) -> Listing:
        entries = self.manifest.get_entries(split, *([UNLABELED] if split == "train" else []))
        root = os.path.abspath(self.root)
        labels, classes = [entry.label for entry in entries], self.manifest.classes
        is_multi_label = self.manifest.is_multi_label
        return Listing(
            classes,
            encode_multi_hot(labels, len(classes))
            if is_multi_label
            else np.array(labels, np.int64),
            [os.path.normpath(os.path.join(root, entry.path)) for entry in entries],
            groups=np.array([entry.group for entry in entries]),
        )
