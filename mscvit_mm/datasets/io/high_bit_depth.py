"""Decoding of images that Pillow would clip or truncate: over 8 bits, or with non-RGB bands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from .bands import MAX_BAND_COUNT, RGB_CHANNEL_COUNT, is_planar

_MAX_SPAN_RATIO = 8
PixelsAndAlpha = tuple[np.ndarray, np.ndarray | None]


@dataclass
class HighBitDepthImage:
    """An opened image whose pixels are loaded as an array, possibly lazily.

    Attributes:
        size: The width and height.
        load: Returns the (H, W, 1 to 3) pixels, and the alpha channel from 0 to 1 or None.
        needs_scaling: Whether the pixels need a value range to be converted to uint8.
        orientation: The EXIF orientation.
        close: Releases the file.
        max_value: The white level that the file declares, if it is below that of its dtype.
        accepts_fractions: Whether floats from 0 to 1 are fractions of any value range.
        load_bands: Returns every channel as (H, W, C), if one of them may not be color or alpha.
        has_alpha: Whether the last of those channels is declared, or may be, alpha.
        is_rgb: Whether those channels are declared as red, green and blue.
    """

    size: tuple[int, int]
    load: Callable[[], PixelsAndAlpha]
    needs_scaling: bool = True
    orientation: int = 1
    close: Callable[[], None] = lambda: None
    max_value: int | None = None
    accepts_fractions: bool = False
    load_bands: Callable[[], np.ndarray] | None = None
    has_alpha: bool = False
    is_rgb: bool = False

    def count_bands(self) -> int | None:
        """Return the number of channels if they are bands, or None if they are color and alpha."""
        if self.load_bands is None:
            return None
        pixels = self.load_bands()
        if self.is_rgb:  # One range for all three would leave a narrow one only a few levels.
            spans = np.ptp(np.nan_to_num(pixels[::2, ::2]).astype(float), (0, 1))
            return RGB_CHANNEL_COUNT if 0 < _MAX_SPAN_RATIO * spans.min() < spans.max() else None
        if self.has_alpha and pixels.shape[2] in (2, 4):
            colors, alpha = split_alpha(pixels, True)
            if alpha is None:
                return None
            # A sparse fluorescence channel is mostly 0 too, but would hide the others' content.
            hidden = colors[alpha == 0]
            if is_plausible_alpha(alpha) and (alpha.mean() > 0.5 or (hidden == hidden[:1]).all()):
                return None
        return pixels.shape[2]

    def to_8_bits(self, value_range: Sequence[float] | None) -> Image.Image:
        """Load the image, and scale it by `value_range` or else by its declared bit depth."""
        pixels, alpha = self.load()
        is_fraction = pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1
        if self.accepts_fractions and is_fraction and value_range and value_range[1] >= 255:
            value_range = (0, 1)
        if not value_range and self.max_value:
            value_range = (0, self.max_value)
        return _scale_to_8_bits(
            pixels, alpha, (value_range[0], value_range[1]) if value_range else None
        )


def split_alpha(pixels: np.ndarray, has_alpha: bool) -> PixelsAndAlpha:
    """Return the color channels, and the alpha channel from 0 to 1 unless absent or constant."""
    pixels = np.atleast_3d(pixels)
    if not has_alpha:
        return pixels, None
    alpha = pixels[..., -1]
    if alpha.min() == alpha.max():  # A constant alpha means opaque, at any bit depth.
        return pixels[..., :-1], None
    max_alpha = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "ui" else 1
    return pixels[..., :-1], alpha / np.float32(max_alpha)


def get_max_value(bit_depth: int) -> int | None:
    """Return the white level of a bit depth that does not fill its dtype."""
    return 2**bit_depth - 1 if 8 < bit_depth < 16 else None


def _read_jpeg_xl_depth(content: bytes) -> int:
    """Read the bits per sample from a JPEG XL header, which imagecodecs does not report."""
    start = (
        0
        if content.startswith(b"\xff\x0a")
        else content.find(b"\xff\x0a", content.find(b"jxl", 28))
    )
    bits = iter(
        np.unpackbits(np.frombuffer(content[start + 2 :][:32], np.uint8), bitorder="little")
    )

    def read_bits(count: int) -> int:
        return sum(int(next(bits, 0)) << index for index in range(count))

    def skip_side(is_small: int) -> None:
        read_bits(5 if is_small else (9, 13, 18, 30)[read_bits(2)])

    skip_side(is_small := read_bits(1))
    if not read_bits(3):  # Without an aspect ratio, the width follows.
        skip_side(is_small)
    # The default metadata, extra fields or floats: the decoded dtype is taken for the depth.
    if read_bits(1) or read_bits(1) or read_bits(1):
        return 16
    selector = read_bits(2)
    return read_bits(6) + 1 if selector == 3 else (8, 10, 12)[selector]


def is_plausible_alpha(alpha: np.ndarray) -> bool:
    """Writers tag any fourth band as alpha. Real alpha is mostly 0 or 1; infrared is not."""
    return bool(np.isin(alpha, (0, 1)).mean() >= 0.5)


def make_band_count_error(band_count: int, expected_count: int | None = None) -> ValueError:
    """Create the error for an image that does not have `expected_count` bands, or is not RGB."""
    if band_count > MAX_BAND_COUNT:
        return ValueError(f"{band_count} bands or pages, over the limit of {MAX_BAND_COUNT}")
    expected = f"have {expected_count}" if expected_count else "are grayscale or RGB"
    return ValueError(f"{band_count} band(s), but the training images {expected}")


def from_jpeg_xl(path: str | Path) -> HighBitDepthImage:
    """Decode a JPEG XL file.

    Args:
        path: The JPEG XL file.

    Returns:
        The first frame.
    """
    import imagecodecs

    content = Path(path).read_bytes()
    return _wrap_pixels(imagecodecs.jpegxl_decode(content, index=0), _read_jpeg_xl_depth(content))


def from_array(
    pixels: np.ndarray, allow_wide_integers: bool = False, band_count: int | None = None
) -> HighBitDepthImage:
    """Validate an array and wrap it as an image.

    Args:
        pixels: An array of shape (H, W), (H, W, C) or (C, H, W).
        allow_wide_integers: Whether to accept an integer dtype of more than 16 bits, because the
            data is known to have a high bit depth.
        band_count: The expected C, if the image is read as bands.

    Returns:
        The image.

    Raises:
        ValueError: If the shape or the dtype is not supported.
    """
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise ValueError(f"expected an array of shape (height, width[, bands]), got {pixels.shape}")
    pixels = np.moveaxis(pixels, 0, 2) if is_planar(pixels.shape, band_count) else pixels
    pixels = np.atleast_3d(pixels.astype(np.uint8) * 255 if pixels.dtype.kind == "b" else pixels)
    channel_count = pixels.shape[2]
    if channel_count > MAX_BAND_COUNT:
        raise make_band_count_error(channel_count)
    is_integer = pixels.dtype.kind in "ui" and (
        allow_wide_integers or channel_count > 4 or bool(band_count)
    )
    if not (pixels.dtype.kind == "f" or pixels.itemsize <= 2 or is_integer):
        raise ValueError(
            f"unsupported dtype {pixels.dtype}; convert the array to uint8, uint16 or float32"
        )
    has_alpha = channel_count in (2, 4)

    def load_pixels() -> PixelsAndAlpha:
        colors, alpha = split_alpha(pixels, has_alpha)
        if channel_count > 4 or (alpha is not None and not is_plausible_alpha(alpha)):
            raise make_band_count_error(channel_count)
        return colors, alpha

    return HighBitDepthImage(
        (pixels.shape[1], pixels.shape[0]),
        load_pixels,
        pixels.dtype != np.uint8,
        load_bands=None if channel_count in (1, RGB_CHANNEL_COUNT) else lambda: pixels,
        has_alpha=has_alpha,
    )


def _wrap_pixels(pixels: np.ndarray, bit_depth: int) -> HighBitDepthImage:
    pixels_and_alpha = split_alpha(pixels, np.atleast_3d(pixels).shape[2] in (2, 4))
    return HighBitDepthImage(
        (pixels.shape[1], pixels.shape[0]),
        lambda: pixels_and_alpha,
        pixels.dtype != np.uint8,
        max_value=get_max_value(bit_depth),
    )


def from_pillow(image: Any, path: str | Path) -> HighBitDepthImage | None:
    """Wrap a file that Pillow has opened, if Pillow might lose some of its bit depth.

    Args:
        image: The opened Pillow image, not yet loaded.
        path: Its file.

    Returns:
        The image, or None if it is known to have 8 bits per channel.
    """
    codec, codec_args = image.tile[0][::3] if image.tile else ("", [0])
    is_grayscale = image.mode.startswith("I") or image.mode == "F"
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        import imagecodecs

        content = Path(path).read_bytes()
        # The SIZ segment follows the start of the codestream, and has each component's depth.
        bit_depth = content[content.index(b"\xff\x4f\xff\x51") + 42] % 128 + 1
        return _wrap_pixels(imagecodecs.jpeg2k_decode(content), bit_depth)
    is_16_bit_png = image.format == "PNG" and ";16" in str(codec_args)
    if not (is_grayscale or is_16_bit_png or (codec == "ppm" and codec_args[-1] > 255)):
        return None

    def load_pixels() -> PixelsAndAlpha:
        if is_grayscale:
            return split_alpha(np.asarray(image), False)
        # Pillow keeps only the high byte of each color channel.
        bgr: Any = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
        if bgr is None:
            raise ValueError("the file is truncated or corrupt")
        pixels, alpha = split_alpha(bgr, bgr.shape[2] == 4)
        return pixels[..., ::-1], alpha

    max_value = codec_args[-1] if codec == "ppm" and not is_grayscale else None
    return HighBitDepthImage(image.size, load_pixels, close=image.close, max_value=max_value)


def scale_to_uint8(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` and NaN to 0, and `high` to 255."""
    scaled = np.nan_to_num(pixels, nan=low) if pixels.dtype.kind == "f" else pixels
    scaled = np.subtract(scaled, low, dtype=np.promote_types(pixels.dtype, np.float32))
    scaled.clip(0, high - low, out=scaled)
    scaled *= 255 / (high - low)
    return np.rint(scaled, out=scaled).astype(np.uint8)


def _scale_to_8_bits(
    pixels: np.ndarray, alpha: np.ndarray | None, value_range: tuple[float, float] | None
) -> Image.Image:
    """Convert an array to an 8-bit Pillow image.

    Args:
        pixels: An (H, W, 1 to 3) array. A uint8 array is not rescaled.
        alpha: The (H, W) alpha channel from 0 to 1, or None.
        value_range: The range that is mapped to 0 to 255. The default is 0 to 1 for floats and
            0 to 65535 for integers.

    Returns:
        A grayscale or RGB image, with an alpha channel if `alpha` is given.

    Raises:
        ValueError: If `value_range` is None and `pixels` exceeds the default range.
    """
    if pixels.dtype != np.uint8:
        low, high = value_range or (0, 1 if pixels.dtype.kind == "f" else 65535)
        if value_range is None and not (pixels.min() >= low and pixels.max() <= high):
            raise ValueError(
                f"pixel values outside {low} to {high}, with unknown black and white levels. "
                "The model was trained on 8-bit images, so pass uint8, or floats from 0 to 1"
            )
        pixels = scale_to_uint8(pixels, low, high)
    if pixels.shape[2] == 2:
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)))
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if alpha is not None:
        image.putalpha(Image.fromarray(np.rint(255 * alpha.clip(0, 1)).astype(np.uint8)))
    return image
