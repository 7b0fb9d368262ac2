"""Images of different sizes in one tensor, from which a batch of crops is a single gather."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mscvit_mm.utils.console import create_progress_bar

from .cache import read_in_parallel
from .decode import UnreadableImageError, ValueRange, read_image, read_image_size


def _limit_area(width: int, height: int, max_area: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(max_area / (width * height)))
    return math.ceil(scale * width), math.ceil(scale * height)


class PackedImages:
    """Uncropped uint8 RGB images, stored one after another on a device.

    Args:
        shapes: The (N, 2) heights and widths, on the CPU.
        device: The device.
    """

    def __init__(self, shapes: Tensor, device: torch.device) -> None:
        self.shapes = shapes
        sizes = 3 * shapes.prod(1)
        self._offsets = sizes.cumsum(0) - sizes
        # A row of a narrow box is read at the width of the widest box, past the last image too.
        padding = 3 * int(shapes.max())
        self._pixels = torch.zeros(int(sizes.sum()) + padding, dtype=torch.uint8, device=device)

    @classmethod
    def load(
        cls,
        images: Sequence[str] | np.ndarray,
        device: torch.device,
        max_bytes: int,
        max_area: int,
        value_range: ValueRange | None = None,
    ) -> Self | None:
        """Decode a dataset onto a device.

        Args:
            images: File paths, or one (N, H, W, 3) array.
            device: The device.
            max_bytes: The memory limit.
            max_area: A file with more pixels is reduced to this many, at its aspect ratio.
            value_range: As in `read_image`.

        Returns:
            The images, or None if they exceed `max_bytes`.
        """
        if isinstance(images, np.ndarray):
            if images.nbytes > max_bytes:
                return None
            packed = cls(torch.tensor(images.shape[1:3]).repeat(len(images), 1), device)
            packed._write(0, images)
            return packed
        sizes = []
        for size in read_in_parallel(read_image_size, images):
            if isinstance(size, UnreadableImageError):
                raise size
            sizes.append(_limit_area(*size, max_area))
        if 3 * sum(map(math.prod, sizes)) > max_bytes:
            return None

        def decode(index: int) -> np.ndarray:
            image, size = read_image(images[index], max(sizes[index]), value_range), sizes[index]
            if (image.width > image.height) != (size[0] > size[1]):
                size = size[1], size[0]  # A PNG's header gives its size before EXIF rotation.
            return np.asarray(image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3))

        packed = cls(torch.tensor(sizes).flip(1), device)
        with create_progress_bar() as bar:
            decoded = read_in_parallel(decode, range(len(images)), 64)
            for index, pixels in enumerate(bar.track(decoded, len(images), description="Reading")):
                if isinstance(pixels, UnreadableImageError):
                    raise pixels
                packed.shapes[index] = torch.tensor(pixels.shape[:2])
                packed._write(index, pixels)
        return packed

    def _write(self, index: int, pixels: np.ndarray) -> None:
        offset = int(self._offsets[index])
        self._pixels[offset : offset + pixels.size] = torch.from_numpy(pixels.flatten())

    def gather_boxes(self, indices: Tensor, boxes: Tensor) -> Tensor:
        """Copy a box from each of some images.

        Args:
            indices: The (B,) image indices, on the CPU.
            boxes: The (B, 4) top, left, height and width of each box, on the CPU.

        Returns:
            (B, H, W, 3) pixels at the largest height and width. Values outside a box are arbitrary.
        """
        top, left, heights, widths = boxes.T
        strides = 3 * self.shapes[indices, 1]
        starts = self._offsets[indices] + top * strides + 3 * left
        layout = torch.stack([starts, strides, heights - 1])[..., None]
        starts, strides, last_rows = layout.to(self._pixels.device, non_blocking=True)
        rows = torch.arange(int(heights.max()), device=starts.device).minimum(last_rows)
        windows = self._pixels.unfold(0, 3 * int(widths.max()), 1)
        return windows[starts + rows * strides].unflatten(2, (-1, 3))
