"""A pretrained network's features, computed once for each image and stored on disk."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.dist import all_gather_object, get_dist_info

from mscvit_mm.datasets.io.cache import DiskArray, get_file_state, read_in_parallel
from mscvit_mm.datasets.io.decode import UnreadableImageError
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.transforms.input_spec import InputSpec
from mscvit_mm.utils.console import create_progress_bar, print_message
from mscvit_mm.utils.device import disable_tf32, get_default_device, get_fastest_dtype

from .pretrained import PretrainedSource, load_backbone

if TYPE_CHECKING:
    from mscvit_mm.engine import MSCViTRunner

# The side of the patch-feature grid that a student learns from.
_GRID_SIZE = 8
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 64


class FeatureStore:
    """Holds one row of `vectors`, and optionally of `grids`, for each image.

    Args:
        source: The pretrained network.
        transform: The preprocessing of its input.
        with_grids: Also store patch features of shape (channels, 8, 8).
    """

    def __init__(
        self, source: PretrainedSource, transform: EvalTransform, with_grids: bool
    ) -> None:
        self.source, self.transform = source, transform
        self.input_spec = InputSpec(transform, list(source.mean), list(source.std))
        self.network = load_backbone(source, transform.shape[0])
        grid, vector = self.network.extract_features(torch.zeros(1, *self.input_spec.shape))
        self.vectors = DiskArray(vector.shape[1:], np.float32)
        grid_shape = (grid.shape[1], _GRID_SIZE, _GRID_SIZE)
        self.grids = DiskArray(grid_shape, np.float16) if with_grids else None
        self._rows: dict[str, int] = {}
        self._file_states: dict[str, tuple[int, ...]] = {}

    def get_rows(self, paths: Iterable[str]) -> np.ndarray:
        """Return the row of each path."""
        return np.array([self._rows[path] for path in paths], dtype=int)

    def get_vectors(self, paths: Iterable[str]) -> torch.Tensor:
        """Return the (images, features) vectors of `paths`."""
        return torch.from_numpy(self.vectors[self.get_rows(paths)])

    def add_images(self, paths: Sequence[str]) -> None:
        """Compute the features of new and changed files. All processes call this, and share it."""
        states = {path: get_file_state(path) for path in paths}
        # Sorted, so that an image is in the same batch whichever split or fold requests it first.
        pending = sorted(path for path in states if self._file_states.get(path) != states[path])
        if not pending:
            return
        print_message(
            f"Running {self.source.model_name} (licence: {self.source.license}) once on each of "
            f"{len(pending):,} images, at {self.transform.shape[0]} px"
        )
        (rank, world_size), device = get_dist_info(), get_default_device()
        network = self.network if device.type == "cpu" else copy.deepcopy(self.network).to(device)
        step = world_size * (_CPU_BATCH_SIZE if device.type == "cpu" else _GPU_BATCH_SIZE)
        batches = [pending[start : start + step] for start in range(0, len(pending), step)]
        images = read_in_parallel(self.transform.read, pending[rank::world_size], _GPU_BATCH_SIZE)
        with create_progress_bar() as bar:
            for batch in bar.track(batches, description="Features"):
                shard = [(path, next(images)) for path in batch[rank::world_size]]
                for features in all_gather_object(self._extract(network, shard, device)):
                    for path, vector, grid in features:
                        self._rows[path], self._file_states[path] = self.vectors.count, states[path]
                        self.vectors.append(vector)
                        if self.grids:
                            self.grids.append(grid)

    @torch.no_grad()
    def _extract(self, network: Any, batch: list[Any], device: torch.device) -> list[Any]:
        """Return (path, vector, grid) for each (path, pixels) of `batch`."""
        if not batch:
            return []
        paths, images = zip(*batch, strict=True)
        for error in (image for image in images if isinstance(image, UnreadableImageError)):
            raise error
        inputs = self.input_spec.to_tensor(np.stack(images), device)
        # A teacher's features are only targets. A probe's must equal those of `test`, in float32.
        use_bfloat16 = self.grids is not None and get_fastest_dtype(device) == torch.bfloat16
        with disable_tf32(), torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
            maps, vectors = (output.float() for output in network.extract_features(inputs))
        grids = F.adaptive_avg_pool2d(maps, _GRID_SIZE).clamp(-6e4, 6e4).half().cpu().numpy()
        return list(zip(paths, vectors.cpu().numpy(), grids, strict=True))


# One store serves both splits and every fold.
_get_feature_store = functools.lru_cache(maxsize=1)(FeatureStore)


def compute_features(
    runner: MSCViTRunner,
    source: PretrainedSource,
    transform: EvalTransform,
    with_grids: bool = False,
) -> FeatureStore:
    """Return the shared `FeatureStore`, with the runner's training and validation images in it."""
    store = _get_feature_store(source, transform, with_grids)
    store.add_images([path for dataset in runner.datasets for path in dataset.listing.images])
    return store
