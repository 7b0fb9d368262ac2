"""The training loaders. They yield full batches of RGB images, with the labels as one tensor.

An epoch's batches depend only on the seed and the epoch, so resuming needs no loader state.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_dist_info
from mmpretrain.registry import DATA_SAMPLERS
from mmpretrain.structures import label_to_onehot
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mscvit_mm.utils.errors import UserError

from .base import NO_LABEL, ImageDataset
from .io.cache import DiskArray, get_image_cache
from .io.eval_transform import EvalTransform
from .io.packed import PackedImages
from .transforms.deit_augment import DeitAugment

_CPU_IMAGE_BYTES = 512 * 2**20


def get_image_memory_limit(device: torch.device) -> int:
    """Return the bytes that one split's images may occupy on `device`."""
    return torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _CPU_IMAGE_BYTES


def derive_seed(*components: int) -> int:
    """Combine integers, such as a run's seed, the epoch and the rank, into one seed."""
    return int(np.random.SeedSequence(components).generate_state(1)[0])


def compute_batch_layout(image_count: int, batch_size: int, world_size: int) -> tuple[int, int]:
    """Divide an epoch into full batches. The remaining images are skipped in that epoch.

    Args:
        image_count: The size of the training split.
        batch_size: The requested batch size of each process.
        world_size: The number of processes.

    Returns:
        The batch size of each process, and the number of steps in an epoch.
    """
    batch_size = min(batch_size, image_count // world_size)
    if batch_size < 2:
        raise UserError("Training needs a batch of at least 2 images in each process.")
    return batch_size, image_count // (batch_size * world_size)


class TrainLoader:
    """Samples each epoch's images. Subclasses load them.

    Args:
        dataset: The training split.
        batch_size: The requested batch size of each process.
        seed: The run's seed.
        sampler: The config of an mmengine sampler. The default is a random permutation.
        balanced: Sample every class equally often, instead of using `sampler`.

    Attributes:
        epoch: The epoch that the next iteration yields.
    """

    def __init__(
        self,
        dataset: ImageDataset,
        batch_size: int,
        seed: int,
        sampler: dict[str, Any] | None = None,
        balanced: bool = False,
    ) -> None:
        if balanced and dataset.listing.is_multi_label:
            raise UserError("--balanced needs one label for each image.")
        self.dataset, self.seed, self.balanced, self.epoch = dataset, seed, balanced, 0
        self.rank, self.world_size = get_dist_info()
        self.batch_size, self.step_count = compute_batch_layout(
            len(dataset), batch_size, self.world_size
        )
        self._sampler = None
        if sampler and not balanced:
            self._sampler = DATA_SAMPLERS.build({"seed": seed, **sampler, "dataset": dataset})

    def __len__(self) -> int:
        return self.step_count

    def sample_indices(self) -> np.ndarray:
        """Return this process's dataset indices for this epoch, as (steps, batch size)."""
        if self._sampler is not None:
            self._sampler.set_epoch(self.epoch)
            indices = np.array(list(self._sampler))[: self.step_count * self.batch_size]
            return indices.reshape(self.step_count, -1)
        rng = np.random.default_rng([self.seed, self.epoch])
        labels = self.dataset.listing.labels
        if self.balanced:
            is_labeled, weights = labels != NO_LABEL, np.ones(len(labels))
            weights[is_labeled] = 1 / np.bincount(labels[is_labeled])[labels[is_labeled]]
            if not is_labeled.all():  # Unlabeled images keep their proportion.
                weights[is_labeled] *= is_labeled.sum() / weights[is_labeled].sum()
            indices = rng.choice(len(labels), len(labels), p=weights / weights.sum())
        else:
            indices = rng.permutation(len(labels))
        indices = indices[: self.step_count * self.world_size * self.batch_size]
        return indices.reshape(self.step_count, self.world_size, -1)[:, self.rank]


class BatchLoader(TrainLoader):
    """Yields decoded images for `BatchPreprocessor` to augment on the device.

    Args:
        dataset: The training split.
        batch_size: The requested batch size of each process.
        seed: The run's seed.
        transform: The test-time transform, which determines the stored resolution.
        device: The device of the batches.
        uncropped: Yield whole images. If False, yield them as `transform` gives them.
        memory: Keep all images on the device if they need at most this many bytes; else stream.
        sampling: `sampler` and `balanced`, as in `TrainLoader`.

    Attributes:
        get_extra_targets: Returns further entries of a batch, given its dataset indices.
    """

    get_extra_targets: Callable[[Tensor], dict[str, Any]] | None = None

    def __init__(
        self,
        dataset: ImageDataset,
        batch_size: int,
        seed: int,
        transform: EvalTransform,
        device: torch.device,
        uncropped: bool = True,
        memory: int | None = None,
        **sampling: Any,
    ) -> None:
        super().__init__(dataset, batch_size, seed, **sampling)
        self.device = device
        images = dataset.listing.images
        self.source: np.ndarray | DiskArray
        if isinstance(images, np.ndarray):
            self.source = (
                images if uncropped else np.stack([transform(Image.fromarray(i)) for i in images])
            )
            self.rows = np.arange(len(images))
            aspect = 1.0 if transform.size else images.shape[2] / images.shape[1]
            self.aspects = torch.full((len(images),), aspect)
        else:
            entries, cache = dataset.decode_files(transform), get_image_cache(transform)
            self.source = cache.training_images if uncropped else cache.eval_images
            self.rows = np.array([entry.row for entry in entries])
            self.aspects = torch.tensor([entry.aspect_ratio for entry in entries])
        if memory is None:
            memory = get_image_memory_limit(device)
        self.labels = torch.from_numpy(dataset.listing.labels).to(device)
        self.resident: Tensor | None = None
        shape = (len(self.rows), *self.source[0].shape)
        if np.prod(shape) <= memory:
            self.resident = torch.empty(shape, dtype=torch.uint8, device=device)
            for start in range(0, len(self.rows), 1024):
                self.resident[start : start + 1024] = self._fetch(slice(start, start + 1024))

    def _fetch(self, indices: np.ndarray | slice) -> Tensor:
        pixels = torch.from_numpy(self.source[self.rows[indices]])
        if self.device.type == "cuda":
            pixels = pixels.pin_memory()
        return pixels.to(self.device, non_blocking=True)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        batches = torch.from_numpy(self.sample_indices())
        device_batches = batches.to(self.device, non_blocking=True)
        for indices, device_indices in zip(batches, device_batches, strict=True):
            if self.resident is None:
                pixels = self._fetch(indices.numpy())
            else:
                pixels = self.resident.index_select(0, device_indices)
            yield {
                "inputs": pixels.permute(0, 3, 1, 2),
                "labels": self.labels[device_indices],
                "aspect_ratios": self.aspects[indices],
                **(self.get_extra_targets(indices) if self.get_extra_targets else {}),
            }


class DeviceAugmentLoader(TrainLoader):
    """Yields what `PipelineLoader` does for DeiT's pipeline, augmented in batches on the device.

    Args:
        dataset: The training split.
        batch_size: The requested batch size of each process.
        seed: The run's seed.
        images: The dataset's images, on the device.
        augment: The equivalent of the dataset's pipeline.
        sampling: `sampler` and `balanced`, as in `TrainLoader`.
    """

    def __init__(
        self,
        dataset: ImageDataset,
        batch_size: int,
        seed: int,
        images: PackedImages,
        augment: DeitAugment,
        **sampling: Any,
    ) -> None:
        super().__init__(dataset, batch_size, seed, **sampling)
        self.images, self.augment = images, augment

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        labels = torch.from_numpy(self.dataset.listing.labels)
        for indices in torch.from_numpy(self.sample_indices()):
            yield {"inputs": self.augment(self.images, indices), "labels": labels[indices]}


class _SeededDataset(Dataset[dict[str, Any]]):
    """Runs the pipeline under a seed that comes with the index, whichever worker does it."""

    def __init__(self, dataset: ImageDataset) -> None:
        self.dataset = dataset

    def __getitem__(self, key: list[int]) -> dict[str, Any]:
        index, seed = key
        outer_state = np.random.get_state()  # Without workers, Mixup uses the same generator.
        np.random.seed(seed)
        random.seed(seed)
        try:
            return self.dataset[index]
        finally:
            np.random.set_state(outer_state)

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Stack the labels, since workers send one tensor far faster than `DataSample`s."""
        labels = [sample["data_samples"].gt_label for sample in samples]
        if self.dataset.listing.is_multi_label:
            labels = [label_to_onehot(label, len(self.dataset.CLASSES))[None] for label in labels]
        rgb = torch.stack([sample["inputs"] for sample in samples]).flip(1)
        return {"inputs": rgb, "labels": torch.cat(labels)}


class PipelineLoader(TrainLoader):
    """Yields images that the dataset's pipeline has transformed one by one, in workers.

    Args:
        dataset: The training split.
        batch_size: The requested batch size of each process.
        seed: The run's seed.
        sampler: As in `TrainLoader`.
        balanced: As in `TrainLoader`.
        collate_fn: Builds a batch from mmpretrain's BGR samples, in place of the default.
        worker_options: Further arguments of `DataLoader`.
    """

    def __init__(
        self,
        dataset: ImageDataset,
        batch_size: int,
        seed: int,
        sampler: dict[str, Any] | None = None,
        balanced: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        **worker_options: Any,
    ) -> None:
        super().__init__(dataset, batch_size, seed, sampler, balanced)
        seeded = _SeededDataset(dataset)
        self._keys: list[list[list[int]]] = []
        self._loader = DataLoader(
            seeded,
            batch_sampler=self._keys,
            collate_fn=collate_fn or seeded.collate,
            generator=torch.Generator(),  # Or starting the workers would draw from the global one.
            **worker_options,
        )

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        indices = self.sample_indices()
        rng = np.random.default_rng([self.seed, self.epoch, self.rank, 1])
        seeds = rng.integers(2**32, size=indices.shape)
        self._keys[:] = np.stack([indices, seeds], axis=-1).tolist()
        return iter(self._loader)
