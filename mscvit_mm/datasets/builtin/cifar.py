"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), read with a restricted unpickler."""

import pickle
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES, CIFAR100_CATEGORIES
from mmpretrain.registry import DATASETS

from mscvit_mm.datasets.base import ImageDataset, Listing
from mscvit_mm.utils.errors import UserError

from .download import DownloadResource

_BASE_URL = "https://www.cs.toronto.edu/~kriz/"
_ALLOWED_GLOBALS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler that constructs only built-in data types and NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
            module = module.replace("numpy.core", "numpy._core")
        if (module.replace("numpy.core", "numpy._core"), name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"refused to load the global {module}.{name}")
        return super().find_class(module, name)


def _read_fields(path: Path, *keys: str) -> list[Any]:
    """Return the values of `keys` in the pickled dictionary at `path`."""
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
        return [content[key] for key in keys]
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        raise UserError(
            f"{path} is not a valid CIFAR file ({error}). "
            f"Delete {path.parent} to download it again."
        ) from error


class _CifarDataset(ImageDataset):
    """Base class for the pickled batch format of CIFAR-10 and CIFAR-100."""

    ARCHIVE: ClassVar[DownloadResource]
    FILES: ClassVar[dict[str, list[str]]]
    LABELS_KEY: ClassVar[str]
    CLASS_NAMES_KEY: ClassVar[str]

    def read(self, split: str) -> Listing:
        directory = self.ARCHIVE.ensure_directory(self.root, marker_file=self.FILES["meta"][0])
        (classes,) = _read_fields(directory / self.FILES["meta"][0], self.CLASS_NAMES_KEY)
        batches = [
            _read_fields(directory / name, "data", self.LABELS_KEY) for name in self.FILES[split]
        ]
        flat_images, labels = (np.concatenate(column) for column in zip(*batches, strict=True))
        if flat_images.shape != (len(labels), 3072) or flat_images.dtype != np.uint8:
            raise UserError(f"{directory} does not contain one 32x32 uint8 RGB image per label.")
        images = flat_images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Listing(classes, labels.astype(np.int64), images)


@DATASETS.register_module()
class Cifar10Images(_CifarDataset):
    """The CIFAR-10 dataset, downloaded on first use."""

    METAINFO: ClassVar = {"classes": CIFAR10_CATEGORIES}
    ARCHIVE = DownloadResource(
        _BASE_URL + "cifar-10-python.tar.gz",
        "c58f30108f718f92721af3b95e74349a",
        "cifar-10-batches-py",
    )
    FILES: ClassVar = {
        "train": [f"data_batch_{batch_number}" for batch_number in range(1, 6)],
        "test": ["test_batch"],
        "meta": ["batches.meta"],
    }
    LABELS_KEY, CLASS_NAMES_KEY = "labels", "label_names"


@DATASETS.register_module()
class Cifar100Images(_CifarDataset):
    """The CIFAR-100 dataset with its fine labels, downloaded on first use."""

    METAINFO: ClassVar = {"classes": CIFAR100_CATEGORIES}
    ARCHIVE = DownloadResource(
        _BASE_URL + "cifar-100-python.tar.gz",
        "eb9058c3a382ffc7106e4002c42a8d85",
        "cifar-100-python",
    )
    FILES: ClassVar = {"train": ["train"], "test": ["test"], "meta": ["meta"]}
    LABELS_KEY, CLASS_NAMES_KEY = "fine_labels", "fine_label_names"
