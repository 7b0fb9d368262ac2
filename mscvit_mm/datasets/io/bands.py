"""Images whose channels are not colors, such as satellite bands or fluorescence channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

RGB_CHANNEL_COUNT, MAX_BAND_COUNT = 3, 32


@dataclass
class BandImage:
    """One 8-bit Pillow image for each band, with the geometric methods of `Image.Image`."""

    bands: Sequence[Image.Image]

    @property
    def size(self) -> tuple[int, int]:
        return self.bands[0].size

    @property
    def width(self) -> int:
        return self.size[0]

    @property
    def height(self) -> int:
        return self.size[1]

    def resize(self, *args: Any, **kwargs: Any) -> "BandImage":
        return BandImage([band.resize(*args, **kwargs) for band in self.bands])

    def crop(self, box: tuple[int, int, int, int]) -> "BandImage":
        return BandImage([band.crop(box) for band in self.bands])

    def transpose(self, method: Image.Transpose) -> "BandImage":
        return BandImage([band.transpose(method) for band in self.bands])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        planes = np.frombuffer(b"".join(band.tobytes() for band in self.bands), np.uint8)
        return np.ascontiguousarray(planes.reshape(-1, *self.size[::-1]).transpose(1, 2, 0), dtype)


DecodedImage = Image.Image | BandImage


def select_display_bands(band_count: int) -> list[int]:
    """Return the indices of three evenly spaced bands, to be shown as red, green and blue."""
    return [(2 * index + 1) * band_count // 6 for index in range(RGB_CHANNEL_COUNT)]


def describe_display_bands(band_count: int) -> str:
    """Name the bands that `select_display_bands` returns, counting from 1."""
    red, green, blue = (index + 1 for index in select_display_bands(band_count))
    return f"bands {red}, {green} and {blue} of {band_count} as red, green and blue"


def convert_for_display(image: DecodedImage) -> Image.Image:
    """Return an RGB image unchanged, or the display bands of any other."""
    if isinstance(image, Image.Image):
        return image
    return Image.merge("RGB", [image.bands[i] for i in select_display_bands(len(image.bands))])


def is_planar(shape: Sequence[int], band_count: int | None = None) -> bool:
    """Return whether an array is (bands, height, width) rather than (height, width, bands).

    Args:
        shape: The array's shape.
        band_count: The expected number of bands, if it is known.
    """
    if len(shape) != 3:
        return False
    first, middle, last = shape
    if (first == band_count) != (last == band_count):
        return first == band_count
    if first > MAX_BAND_COUNT or first == middle or last <= 4:
        return False
    return middle == last or first < last
