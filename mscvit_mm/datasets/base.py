"""The base class of all datasets: class names, labels and images."""

import functools
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmcv.transforms import Compose
from mmpretrain.registry import TRANSFORMS
from mmpretrain.structures import DataSample
from PIL import Image
from torch.utils.data import Dataset

from mscvit_mm.utils.errors import UserError

from .io.cache import CacheEntry, get_image_cache, require_readable
from .io.decode import read_image
from .io.eval_transform import EvalTransform
from .labels import LabelIndex
from .splitting.folds import assign_folds, sample_fixed_indices
from .transforms.loading import LoadTestImage, PipelineTransform, swap_red_and_blue

HOLDOUT_FOLDS = 10
NO_LABEL = -1


@dataclass
class Listing:
    """The images and labels of one split.

    Attributes:
        classes: The class names.
        labels: Class indices (N,), or multi-hot labels (N, classes).
        images: File paths, or one (N, H, W, 3) RGB array.
        rows: Each image's index in the listing that this one was taken from.
        groups: Group indices. The images of a group, such as one patient's, are not independent.
    """

    classes: Sequence[str]
    labels: np.ndarray
    images: Sequence[str] | np.ndarray
    rows: np.ndarray | None = None
    groups: np.ndarray | None = None

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim > 1

    def list_label_indices(self) -> list[LabelIndex]:
        """List each image's class index, or with multi-hot labels its tuple of class indices."""
        if self.is_multi_label:
            return [tuple(np.flatnonzero(row).tolist()) for row in self.labels]
        return self.labels.tolist()

    def take(self, indices: np.ndarray) -> "Listing":
        """Return the subset at `indices`."""
        images = self.images
        subset = images[indices] if isinstance(images, np.ndarray) else [images[i] for i in indices]
        rows = indices if self.rows is None else self.rows[indices]
        groups = None if self.groups is None else self.groups[indices]
        return Listing(self.classes, self.labels[indices], subset, rows, groups)


def _sample_limited_indices(labels: np.ndarray, limit: int) -> np.ndarray:
    """Choose at most `limit` labeled images, and at most `limit` unlabeled ones."""
    is_labeled = (labels != NO_LABEL).reshape(len(labels), -1)[:, 0]
    subsets = (np.flatnonzero(is_labeled), np.flatnonzero(~is_labeled))
    return np.concatenate([subset[sample_fixed_indices(len(subset), limit)] for subset in subsets])


class ImageDataset(Dataset[dict[str, Any]]):
    """One labeled split. A subclass only implements `read`.

    Args:
        data_root: The dataset's directory.
        split: 'train' or 'test'. With `holdout`, also 'val'.
        pipeline: mmpretrain transforms, which get BGR images.
        holdout: Move a fixed, stratified tenth of 'train' to 'val'.
        limit: Keep only this many images, the same ones every time.
        cache: Decode the files once, instead of on every pass.

    Attributes:
        notes: Remarks that affect how metrics on these images must be read.
    """

    SPLITS: ClassVar[tuple[str, ...]] = ("train", "test")
    MIN_LABEL = 0

    def __init__(
        self,
        data_root: str = "",
        split: str = "train",
        pipeline: Sequence[dict[str, Any]] = (),
        holdout: bool = False,
        limit: int | None = None,
        cache: bool = False,
    ) -> None:
        self.root = Path(data_root).expanduser()
        self.split = split
        self.cache = cache
        self.notes: list[str] = []
        self.pipeline = Compose([TRANSFORMS.build(step) for step in pipeline])
        if holdout and split in ("train", "val"):
            listing = self.read("train")
            is_held_out = assign_folds(listing.labels, HOLDOUT_FOLDS, seed=0) == 0
            listing = listing.take(np.flatnonzero(is_held_out == (split == "val")))
        elif split in self.SPLITS:
            listing = self.read(split)
        else:
            raise UserError(f"{type(self).__name__} has the splits {self.SPLITS}, not {split!r}.")
        labels = listing.labels
        if not len(labels):
            raise UserError(f"The {split} split of {self.root} holds no images.")
        if labels.min() < self.MIN_LABEL or labels.max() >= len(listing.classes):
            raise UserError(f"{self.root} has labels outside its {len(listing.classes)} classes.")
        self.listing = listing.take(_sample_limited_indices(labels, limit)) if limit else listing
        self.CLASSES = [str(name) for name in listing.classes]  # mmpretrain's attribute name.
        self.metainfo = {"classes": self.CLASSES}

    def read(self, split: str) -> Listing:
        """Read the images and labels of a split that is in `SPLITS`."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.listing.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        label = self.listing.labels[index]
        gt_label = np.flatnonzero(label) if self.listing.is_multi_label else int(label)
        sample: dict[str, Any] = {"sample_idx": index, "gt_label": gt_label}
        image = self.listing.images[index]
        if isinstance(image, np.ndarray):
            sample["img"] = swap_red_and_blue(image)
        else:
            sample["img_path"] = image
            if self._cache_entries:
                transform, entries = self._cache_entries
                pixels = get_image_cache(transform).eval_images[entries[index].row]
                sample |= {"img": swap_red_and_blue(pixels), "eval_transform": transform}
        packed = self.pipeline(sample)
        if isinstance(packed.get("data_samples"), DataSample):  # For Mixup under a plain Runner.
            packed["data_samples"].set_metainfo({"num_classes": len(self.CLASSES)})
        return packed

    def exclude(self, mask: np.ndarray) -> None:
        """Remove the images where the boolean `mask` is true."""
        self.listing = self.listing.take(np.flatnonzero(~mask))
        vars(self).pop("_cache_entries", None)

    def compute_digest(self) -> str:
        """Identify the data cheaply: by its labels, and its file sizes or a sample of pixels."""
        images = self.listing.images
        if isinstance(images, np.ndarray):
            content = images[:, ::4, ::4].tobytes()
        else:
            content = np.array([os.path.getsize(path) for path in images]).tobytes()
        return hashlib.sha256(self.listing.labels.tobytes() + content).hexdigest()[:16]

    def describe_origin(self) -> dict[str, Any]:
        """Return `CheckpointMetadata.dataset` for a model that is trained on this dataset."""
        root = str(self.root.resolve()) if self.root != Path() else None
        return {"type": type(self).__name__, "root": root}

    def full_init(self) -> None:
        """Fill the cache. mmengine calls this before it starts the workers, which share it."""
        _ = self._cache_entries

    def decode_files(self, transform: EvalTransform) -> list[CacheEntry]:
        """Decode every file into the cache of `transform`, and return their entries."""
        results = get_image_cache(transform).load(list(self.listing.images))
        return require_readable(results, "Restore these files:")

    def load_image(self, index: int, min_side: int) -> Image.Image:
        """Load an image for display. A large JPEG is reduced, but not below `min_side` pixels."""
        image = self.listing.images[index]
        if isinstance(image, np.ndarray):
            return Image.fromarray(image)
        loader = next(iter(self.pipeline.transforms), None)
        if isinstance(loader, LoadTestImage):
            return loader.eval_transform.read_for_display(image, min_side)
        return read_image(image, min_side, getattr(loader, "values", None))

    def sample_eval_images(
        self, transform: EvalTransform | PipelineTransform, limit: int
    ) -> np.ndarray:
        """Return a fixed sample of at most `limit` images under `transform`, as (N, H, W, C)."""
        images = self.listing.take(sample_fixed_indices(len(self), limit)).images
        if isinstance(images, np.ndarray):
            return np.stack([transform(Image.fromarray(image)) for image in images])
        if isinstance(transform, PipelineTransform):
            return np.stack([transform.read(path) for path in images])
        cache = get_image_cache(transform)
        entries = require_readable(cache.load(images), "Restore these files:")
        return cache.eval_images[np.array([entry.row for entry in entries])]

    def get_image_name(self, index: int) -> str:
        """Return an image's path relative to the root, or 'image INDEX' if it has no file."""
        image = self.listing.images[index]
        return os.path.relpath(image, self.root) if isinstance(image, str) else f"image {index}"

    @functools.cached_property
    def _cache_entries(self) -> tuple[EvalTransform, list[CacheEntry]] | None:
        loader = next(iter(self.pipeline.transforms), None)
        has_files = not isinstance(self.listing.images, np.ndarray)
        if self.cache and has_files and isinstance(loader, LoadTestImage):
            return loader.eval_transform, self.decode_files(loader.eval_transform)
        return None
