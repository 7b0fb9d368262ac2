"""Building loaders from their configs. A key that a loader cannot honor is an error."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine import Config
from mmengine.registry import FUNCTIONS
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from mscvit_mm.datasets import BatchPreprocessor, ImageDataset
from mscvit_mm.datasets.eval_loader import DeviceEvalLoader
from mscvit_mm.datasets.io.packed import PackedImages
from mscvit_mm.datasets.loaders import (
    BatchLoader,
    DeviceAugmentLoader,
    PipelineLoader,
    TrainLoader,
    get_image_memory_limit,
)
from mscvit_mm.datasets.transforms.deit_augment import DeitAugment
from mscvit_mm.datasets.transforms.loading import get_eval_transform
from mscvit_mm.utils.config import get_pipeline
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.device import get_default_device
from mscvit_mm.utils.errors import UserError

_STOCK_COLLATE_TYPES = ("default_collate", "pseudo_collate")
# The options that `DeviceAugmentLoader` honors, and those that only tune workers.
_PORTABLE_OPTIONS = {"batch_size", "sampler", "balanced"}
_PORTABLE_OPTIONS |= {"num_workers", "persistent_workers", "pin_memory", "prefetch_factor"}


def _get_loader_options(loader_cfg: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in loader_cfg.items() if key != "dataset"}
    # mmpretrain's train.py sets these two everywhere, and torch rejects them where they are void.
    if not options.get("num_workers"):
        options.pop("persistent_workers", None)
    if not torch.cuda.is_available() or options.get("batched"):
        options.pop("pin_memory", None)
    return options


def _pop_on_device(options: dict[str, Any]) -> bool:
    """Remove the `on_device` key, and return its value. By default it is set on a GPU."""
    return options.pop("on_device", torch.cuda.is_available())


def _runs_only_pipeline(dataset: ImageDataset) -> bool:
    return type(dataset).__getitem__ is ImageDataset.__getitem__


def build_eval_loader(
    loader_cfg: Mapping[str, Any], dataset: ImageDataset, seed: int, is_reused: bool = False
) -> DataLoader | DeviceEvalLoader:
    """Build a validation or test loader, which yields the images in the dataset's order.

    Args:
        loader_cfg: The loader's config.
        dataset: The dataset that it names.
        seed: The run's seed.
        is_reused: Whether it is iterated more than once, so that a GPU should keep its batches.

    Returns:
        The loader.
    """
    dataset.full_init()
    options = _get_loader_options(loader_cfg)
    if options.get("sampler", {}).get("type") == "DefaultSampler":  # It shuffles by default.
        options["sampler"] = {**options["sampler"], "shuffle": False}
    on_device = _pop_on_device(options)
    loader = Runner.build_dataloader({**options, "dataset": dataset}, seed)
    steps = [step["type"] for step in get_pipeline(loader_cfg["dataset"])]
    is_deterministic = _runs_only_pipeline(dataset) and steps == ["LoadTestImage", "PackInputs"]
    is_stacked = options.get("collate_fn") == {"type": "default_collate"}
    if not (on_device and is_deterministic and is_stacked and loader.batch_size):
        return loader
    device = get_default_device()
    return DeviceEvalLoader(loader, device, get_image_memory_limit(device) if is_reused else 0)


def _build_device_augment_loader(
    pipeline: Sequence[Mapping[str, Any]], dataset: ImageDataset, seed: int, options: dict[str, Any]
) -> DeviceAugmentLoader | None:
    """Build the loader if the pipeline is DeiT's and the images fit on the device."""
    augment, device = DeitAugment.from_pipeline(pipeline), get_default_device()
    if not (augment and _runs_only_pipeline(dataset) and options.keys() <= _PORTABLE_OPTIONS):
        return None
    limits = get_image_memory_limit(device), augment.max_useful_area
    images = PackedImages.load(dataset.listing.images, device, *limits, pipeline[0].get("values"))
    if images is None:
        print_message("Augmenting on the CPU: the images need over a quarter of the GPU's memory.")
        return None
    sampling = {key: options[key] for key in ("sampler", "balanced") if key in options}
    return DeviceAugmentLoader(dataset, options["batch_size"], seed, images, augment, **sampling)


def build_train_loader(
    cfg: Config,
    loader_cfg: Mapping[str, Any],
    dataset: ImageDataset,
    preprocessor: nn.Module,
    seed: int,
) -> TrainLoader:
    """Build the training loader.

    Args:
        cfg: The run's config.
        loader_cfg: The loader's config.
        dataset: The dataset that it names.
        preprocessor: The model's data preprocessor, which receives the batches.
        seed: The run's seed.

    Returns:
        A `BatchLoader` if `batched` is set; else on a GPU a `DeviceAugmentLoader` if it is
        equivalent to the pipeline; else a `PipelineLoader`.

    Raises:
        UserError: For a key that the loader would ignore.
    """
    options = _get_loader_options(loader_cfg)
    collate = dict(options.pop("collate_fn", {"type": _STOCK_COLLATE_TYPES[0]}))
    takes_tensors = (
        isinstance(preprocessor, BatchPreprocessor) and collate["type"] in _STOCK_COLLATE_TYPES
    )
    if options.pop("drop_last", True) is not True:
        raise UserError("train_dataloader.drop_last must be True: every batch is a full one.")
    on_device, pipeline = _pop_on_device(options), get_pipeline(loader_cfg["dataset"])
    if not options.pop("batched", False):
        if not takes_tensors:
            options["collate_fn"] = functools.partial(FUNCTIONS.get(collate.pop("type")), **collate)
        elif on_device and (
            loader := _build_device_augment_loader(pipeline, dataset, seed, options)
        ):
            return loader
        return PipelineLoader(dataset, seed=seed, **options)
    transform = get_eval_transform(cfg)
    for is_violated, requirement in (
        (pipeline, "runs no training pipeline"),
        (options.pop("num_workers", 0), "has no num_workers"),
        (not takes_tensors, "needs BatchPreprocessor, and no custom collate_fn"),
        (transform is None, "needs the test pipeline LoadTestImage, PackInputs"),
    ):
        if is_violated:
            raise UserError(
                f"A batched loader {requirement}. Or set train_dataloader.batched=False."
            )
    assert transform is not None
    options |= {"device": get_default_device(), "uncropped": preprocessor.augment is not None}
    return BatchLoader(dataset, seed=seed, transform=transform, **options)
