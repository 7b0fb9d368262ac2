"""A validation and test loader for GPUs, whose batches have one shape and stay on the device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader


class DeviceEvalLoader:
    """Wraps a deterministic loader. It pads the last batch, since cuDNN warms up for each shape.

    Evaluators drop the padding, as they drop a distributed sampler's.

    Args:
        loader: Yields `inputs` as one tensor, and `data_samples` as a list.
        device: The device of the batches.
        max_bytes: Keep the batches on the device if they need at most this much memory.
    """

    def __init__(self, loader: DataLoader, device: torch.device, max_bytes: int) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self.batch_size = loader.batch_size or 1
        self._loader, self._length = loader, len(loader)
        self._device, self._max_bytes = device, max_bytes
        self._batches: list[dict[str, Any]] = []

    def __len__(self) -> int:
        return self._length

    def _get_cache_limit(self) -> int:
        """Lower `max_bytes` to half of the memory that training leaves free at its peak."""
        if not (self._max_bytes and self._device.type == "cuda"):
            return self._max_bytes
        released_bytes = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        return min(self._max_bytes, (torch.cuda.mem_get_info()[0] - released_bytes) // 2)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._batches:
            yield from map(dict, self._batches)
            return
        batches, max_bytes = [], self._get_cache_limit()
        for batch in self._loader:
            inputs, samples = (
                batch["inputs"].to(self._device, non_blocking=True),
                batch["data_samples"],
            )
            if len(self) > 1 and (padding := self.batch_size - len(inputs)):
                inputs = torch.cat([inputs, inputs[-1:].expand(padding, -1, -1, -1)])
                samples = [*samples, *(samples[-1].clone() for _ in range(padding))]
            if inputs.nbytes * len(self) <= max_bytes:
                batches.append({"inputs": inputs, "data_samples": samples})
            yield {"inputs": inputs, "data_samples": samples}
        if batches:
            self._batches = batches
            del self._loader  # This ends its workers.
