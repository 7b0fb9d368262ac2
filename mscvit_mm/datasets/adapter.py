"""An adapter that gives mmpretrain's datasets the `ImageDataset` interface."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine import DefaultScope
from mmpretrain.registry import DATASETS

from mscvit_mm.utils.config import unwrap_dataset_config
from mscvit_mm.utils.errors import UserError

from .base import ImageDataset, Listing
from .transforms.loading import swap_red_and_blue


def build_listing(dataset: Any, classes: Sequence[str] | None = None) -> Listing:
    """Collect the images and labels of an mmpretrain dataset.

    Args:
        dataset: The dataset.
        classes: The class names. The default is the dataset's `metainfo`, or else the indices.

    Returns:
        The listing, with multi-hot labels if `gt_label` is a sequence.

    Raises:
        UserError: If the dataset is empty or unlabeled.
    """
    data_infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    if not data_infos or "gt_label" not in data_infos[0]:
        raise UserError(f"{type(dataset).__name__} has no samples with a gt_label.")
    gt_labels = [info["gt_label"] for info in data_infos]
    class_names = (
        classes or dataset.metainfo.get("classes") or range(int(np.hstack(gt_labels).max()) + 1)
    )
    if np.ndim(gt_labels[0]):
        labels = np.array(
            [np.isin(np.arange(len(class_names)), gt_label) for gt_label in gt_labels],
            dtype=np.int64,
        )
    else:
        labels = np.array(gt_labels, dtype=np.int64)
    is_in_memory = "img" in data_infos[0]  # mmpretrain's CIFAR datasets hold RGB arrays.
    images = (
        np.stack([info["img"] for info in data_infos])
        if is_in_memory
        else [info["img_path"] for info in data_infos]
    )
    return Listing(list(map(str, class_names)), labels, images, np.arange(len(data_infos)))


def _convert_to_bgr(sample: dict[str, Any]) -> dict[str, Any]:
    return {**sample, "img": swap_red_and_blue(sample["img"])}


@DATASETS.register_module()
class StockImages(ImageDataset):
    """Wraps an mmpretrain dataset, which runs the pipeline itself.

    Args:
        source: The config of the wrapped dataset.
        pipeline: If not empty, replaces the pipeline in `source`.
        **kwargs: Passed to `ImageDataset`.
    """

    SPLITS = ("train", "val", "test")

    def __init__(self, source: dict[str, Any], pipeline: Sequence[Any] = (), **kwargs: Any):
        source = copy.deepcopy(source)
        if pipeline:
            unwrap_dataset_config(source)["pipeline"] = pipeline
        self.source = DATASETS.build(source)
        super().__init__(
            **{"data_root": unwrap_dataset_config(source).get("data_root") or "", **kwargs}
        )
        if isinstance(self.listing.images, np.ndarray):
            inner_dataset = getattr(self.source, "dataset", self.source)
            inner_dataset.pipeline.transforms.insert(0, _convert_to_bgr)

    def read(self, split: str) -> Listing:
        """Return the listing of the wrapped dataset, whose config already selects the split."""
        return build_listing(self.source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        assert self.listing.rows is not None
        return self.source[int(self.listing.rows[index])]


def wrap_dataset_config(dataset_cfg: Any, loader_name: str) -> Any:
    """Wrap a dataset config in `StockImages`, unless its type is an `ImageDataset`.

    Args:
        dataset_cfg: The dataset config.
        loader_name: The dataloader that uses the dataset: "train", "val" or "test".

    Returns:
        The config of an `ImageDataset`.

    Raises:
        UserError: If the config's type is not registered.
    """
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        dataset_class = DATASETS.get(dataset_cfg["type"])
    if dataset_class is None:
        raise UserError(f"The dataset type {dataset_cfg['type']!r} is not registered in DATASETS.")
    if issubclass(dataset_class, ImageDataset):
        return dataset_cfg
    # mmpretrain's configs often validate on the test split.
    is_test_split = loader_name == "val" and dataset_cfg.get("split", "test") == "test"
    split_name = "test" if is_test_split else loader_name
    return {"type": "StockImages", "split": split_name, "source": dataset_cfg}


def build_dataset(dataset_cfg: Any, loader_name: str) -> ImageDataset:
    """Build any registered dataset as an `ImageDataset`.

    Args:
        dataset_cfg: The dataset config.
        loader_name: The dataloader that uses the dataset: "train", "val" or "test".

    Returns:
        The dataset.

    Raises:
        UserError: If the config's type is not registered.
    """
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        return DATASETS.build(wrap_dataset_config(dataset_cfg, loader_name))
