"""The conversion of an image to the pixels of a network's input, at test time."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from PIL import Image

from mscvit_mm.utils.errors import UserError

from .bands import MAX_BAND_COUNT, RGB_CHANNEL_COUNT, DecodedImage, convert_for_display
from .decode import BandRanges, ImageSource, ValueRange, read_bands, read_image

_MAX_ASPECT_RATIO = 16


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class EvalTransform:
    """The test-time preprocessing: either a resize to `size`, or a resize and a center crop.

    Args:
        resize: The length to which the shorter edge is resized before cropping.
        crop: The edge length of the square center crop.
        size: The (height, width) to which the image is resized, ignoring its aspect ratio.
        values: The value range, as for `read_image`; or one range for each band.

    Raises:
        UserError: If the sizes are out of range, or both `size` and `crop` are given.
    """

    resize: int = 0
    crop: int = 0
    size: tuple[int, int] | None = None
    values: ValueRange | BandRanges | None = None

    def __post_init__(self) -> None:
        for name in ("size", "values"):  # Configs and checkpoints store these as lists.
            object.__setattr__(self, name, _convert_to_tuples(getattr(self, name)))
        valid_size = self.size and not self.crop and 1 <= min(self.size) <= max(self.size) <= 8192
        if not (valid_size or (not self.size and 1 <= self.crop <= self.resize <= 4096)):
            raise UserError(
                f"Invalid {self}: set either 1 <= size <= 8192, or 1 <= crop <= resize <= 4096."
            )
        if (ranges := self.band_ranges) and not (
            2 <= len(ranges) <= MAX_BAND_COUNT
            and all(np.shape(pair) == (2,) and pair[0] < pair[1] for pair in ranges)
        ):
            raise UserError(
                f"values needs a pair low < high for each of 2 to {MAX_BAND_COUNT} bands."
            )

    @property
    def band_ranges(self) -> BandRanges:
        """Each band's value range, or () for RGB images."""
        is_nested = self.values and isinstance(self.values[0], tuple)
        return cast(BandRanges, self.values) if is_nested else ()

    @property
    def channel_count(self) -> int:
        """The output's number of channels."""
        return len(self.band_ranges) or RGB_CHANNEL_COUNT

    @property
    def shape(self) -> tuple[int, int]:
        """The output's (height, width)."""
        return self.size or (self.crop, self.crop)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are set, as keyword arguments for `LoadTestImage`."""
        return {name: value for name, value in vars(self).items() if value}

    def __call__(self, image: DecodedImage) -> np.ndarray:
        """Resize and crop `image` to an (H, W, C) uint8 array."""
        if self.size:
            return np.asarray(
                image.resize(self.size[::-1], Image.Resampling.BICUBIC, reducing_gap=3)
            )
        max_length = _MAX_ASPECT_RATIO * min(image.size)
        if max(image.size) > max_length:  # A one-pixel strip would be upscaled to gigabytes.
            image = _crop_center(image, min(image.width, max_length), min(image.height, max_length))
        width, height = (length * self.resize // min(image.size) for length in image.size)
        resized = image.resize((width, height), Image.Resampling.BICUBIC)
        return np.asarray(_crop_center(resized, self.crop, self.crop))

    def decode_image(self, source: ImageSource, require_value_range: bool = False) -> DecodedImage:
        """Decode an image at a sufficient resolution for this transform, without applying it.

        Args:
            source: A path, a Pillow image or an array.
            require_value_range: Passed to `read_image`.

        Returns:
            An 8-bit image, in RGB unless this transform has bands.
        """
        return self._decode_source(source, self.resize or max(self.shape), require_value_range)

    def read_for_display(self, source: ImageSource, min_side: int) -> Image.Image:
        """Decode an image as RGB. A large JPEG is reduced, but not below `min_side` pixels."""
        return convert_for_display(self._decode_source(source, min_side))

    def _decode_source(
        self, source: ImageSource, size: int, require_range: bool = False
    ) -> DecodedImage:
        if self.band_ranges:
            return read_bands(source, self.band_ranges)
        return read_image(source, size, cast(ValueRange | None, self.values), require_range)

    def read(self, source: ImageSource) -> np.ndarray:
        """Decode an image and apply this transform.

        Args:
            source: A path, a Pillow image or an array.

        Returns:
            An (H, W, C) uint8 array.
        """
        return self(self.decode_image(source))


def _crop_center(image: DecodedImage, width: int, height: int) -> DecodedImage:
    # Round as torchvision's CenterCrop does, which the paper's released code uses.
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
