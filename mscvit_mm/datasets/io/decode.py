"""The image decoder that all commands share."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from mscvit_mm.utils.errors import UserError
from mscvit_mm.utils.process import MAX_PIXELS

from . import high_bit_depth
from .bands import BandImage
from .tiff import open_tiff
from .value_range import VALUE_SAMPLE_SIZE, ValueSample, sample_pixel_values

# An allowlist, because Pillow passes some other formats to external programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000", "QOI")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_EXIF_ORIENTATION_TAG = 0x0112
# Maps each EXIF orientation to the transpose that makes the image upright.
_EXIF_TRANSPOSES = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))
# Images with more pixels than this are decoded one at a time.
_LARGE_IMAGE_PIXELS = 50_000_000
_large_image_lock = threading.Lock()

# The black and white levels of images of more than 8 bits. A third item, 8, extends them to all.
ValueRange = tuple[float, ...]
BandRanges = tuple[tuple[float, float], ...]
ImageSource = str | Path | Image.Image | np.ndarray


class UnreadableImageError(UserError):
    """Raised for an image that cannot be decoded, with the message 'path: reason'."""


class ValueRangeRequiredError(UnreadableImageError):
    """Raised for an image of more than 8 bits if the dataset's value range is not known."""


def _open_in_memory_image(
    image: Image.Image | np.ndarray, band_count: int | None
) -> Image.Image | high_bit_depth.HighBitDepthImage:
    """Return an image that can be closed without closing the caller's."""
    if not isinstance(image, Image.Image):
        opened = high_bit_depth.from_array(np.asarray(image), band_count=band_count)
        return replace(opened, accepts_fractions=True)
    if getattr(image, "tile", None) and getattr(image, "filename", "") and not image.tell():
        return _open_file(image.filename)  # type: ignore[attr-defined]  # Opened, not yet loaded.
    is_high_bit_depth = image.mode.startswith("I") or image.mode == "F"
    return (
        high_bit_depth.from_array(np.asarray(image), image.mode == "I")
        if is_high_bit_depth
        else image.copy()
    )


def _open_file(path: str | Path) -> Image.Image | high_bit_depth.HighBitDepthImage:
    """Select a decoder by the file's signature, and read only the header where it allows that."""
    with open(path, "rb") as file:
        header = file.read(32)
    if not header:
        raise ValueError("empty file")
    if header[4:12] in _HEIF_BRANDS and b"avif" not in header:
        from pillow_heif import HeifImageFile  # Registering it would change Pillow globally.

        image: Image.Image = HeifImageFile(path)
        return high_bit_depth.from_pillow(image, path) or image
    if header.startswith(_JPEG_XL_SIGNATURES):
        return high_bit_depth.from_jpeg_xl(path)
    if header.startswith(_TIFF_SIGNATURES) and (tiff_image := open_tiff(path)):
        return tiff_image
    image = Image.open(path, formats=_PILLOW_FORMATS)
    # An MPO's extra frames are previews and depth maps; `open_tiff` has checked a TIFF's pages.
    if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
        image.close()
        raise ValueError("animations are not supported; save one frame as a separate image")
    if high_bit_depth_image := high_bit_depth.from_pillow(image, path):
        high_bit_depth_image.orientation = _get_orientation(image) if "exif" in image.info else 1
    return high_bit_depth_image or image


@contextlib.contextmanager
def _open_image(
    source: ImageSource, band_count: int | None = None
) -> Iterator[Image.Image | high_bit_depth.HighBitDepthImage]:
    """Open `source`, enforce `MAX_PIXELS`, and convert any error to `UnreadableImageError`."""
    name = source if isinstance(source, str | Path) else "in-memory image"
    size_message = f"{name}: over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        opened_image = (
            _open_file(source)
            if isinstance(source, str | Path)
            else _open_in_memory_image(source, band_count)
        )
        with contextlib.closing(opened_image) as image:
            pixel_count = math.prod(image.size)
            if pixel_count > MAX_PIXELS:
                raise UnreadableImageError(size_message)
            is_large = pixel_count > _LARGE_IMAGE_PIXELS
            with _large_image_lock if is_large else contextlib.nullcontext():
                yield image
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(size_message) from error
    except Image.UnidentifiedImageError as error:
        formats = ", ".join([*_PILLOW_FORMATS, "HEIC", "JPEG XL"])
        raise UnreadableImageError(
            f"{name}: not an image in a supported format ({formats})"
        ) from error
    except Exception as error:  # The decoders raise many exception types for corrupt data.
        raise UnreadableImageError(
            f"{name}: {getattr(error, 'strerror', None) or error}"
        ) from error


def _get_orientation(image: Image.Image | high_bit_depth.HighBitDepthImage) -> int:
    if isinstance(image, high_bit_depth.HighBitDepthImage):
        return image.orientation
    try:
        return int(image.getexif().get(_EXIF_ORIENTATION_TAG, 1))
    except Exception:  # Ignore corrupt EXIF data, as image viewers do.
        return 1


def read_image_size(path: str | Path) -> tuple[int, int]:
    """Read the size of an image from its header.

    Args:
        path: The image file.

    Returns:
        The width and height after the EXIF orientation is applied.

    Raises:
        UnreadableImageError: If the file cannot be opened as an image.
    """
    with _open_image(path) as image:
        # Pillow orients a TIFF itself, and would decode a PNG to search for its EXIF data.
        skip_exif = getattr(image, "format", None) in ("TIFF", "PNG")
        return image.size if skip_exif or _get_orientation(image) < 5 else image.size[::-1]


def read_value_sample(path: str | Path) -> ValueSample | None:
    """Sample the pixel values of an image.

    Args:
        path: The image file.

    Returns:
        The sample, or None if Pillow decodes the image or it has no finite value.

    Raises:
        UnreadableImageError: If the image cannot be decoded.
    """
    with _open_image(path) as image:
        if isinstance(image, high_bit_depth.HighBitDepthImage):
            return sample_pixel_values(image.load()[0])
        return sample_pixel_values(np.asarray(image.convert("RGB")))


def read_band_count(source: ImageSource) -> int | None:
    """Return the number of an image's bands, or None if it is a grayscale or color image."""
    with _open_image(source) as image:
        return image.count_bands() if isinstance(image, high_bit_depth.HighBitDepthImage) else None


def _load_bands(image: Image.Image | high_bit_depth.HighBitDepthImage, count: int) -> np.ndarray:
    """Load all channels as (bands, H, W), and check that there are `count` of them."""
    if isinstance(image, Image.Image):
        pixels = np.atleast_3d(np.asarray(image))
    else:
        pixels = image.load_bands() if image.load_bands else image.load()[0]
    if pixels.shape[2] != count:
        raise high_bit_depth.make_band_count_error(pixels.shape[2], count)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))


def read_band_samples(path: str | Path, band_count: int) -> list[ValueSample | None]:
    """Sample the values of each band, as `read_value_sample` does those of a whole image."""
    with _open_image(path) as image:
        planes = _load_bands(image, band_count)
    count = VALUE_SAMPLE_SIZE // band_count
    return [sample_pixel_values(plane[..., None], count) for plane in planes]


def read_bands(source: ImageSource, ranges: BandRanges) -> BandImage:
    """Decode every band of an image, upright.

    Args:
        source: A path, a Pillow image or an array.
        ranges: The values that are mapped to 0 and 255 in each band.

    Returns:
        The 8-bit bands.

    Raises:
        UnreadableImageError: If the image cannot be decoded, or does not fit `ranges`.
    """
    with _open_image(source, len(ranges)) as image:
        planes, highest = _load_bands(image, len(ranges)), max(high for _, high in ranges)
        if planes.dtype.kind == "f" and highest >= 255 and 0 < np.nanmax(planes) <= 1:
            raise ValueError(
                f"float values up to 1, but the training images reach {highest:g}; "
                "pass the bands at their original scale"
            )
        pairs = zip(planes, ranges, strict=True)
        decoded = BandImage(
            [Image.fromarray(high_bit_depth.scale_to_uint8(plane, *r)) for plane, r in pairs]
        )
        transpose = _EXIF_TRANSPOSES.get(_get_orientation(image))
        return decoded if transpose is None else decoded.transpose(transpose)


def read_image(
    source: ImageSource,
    target_size: int | None = None,
    values: ValueRange | None = None,
    require_value_range: bool = False,
) -> Image.Image:
    """Decode an image as a viewer displays it: upright, and composited over white.

    Args:
        source: A path, a Pillow image or an array.
        target_size: If given, a large JPEG is decoded at a reduced size of at least twice this.
        values: The range that is mapped to 0 to 255 in an image of more than 8 bits. The default
            is 0 to 1 for floats and 0 to 65535 for integers.
        require_value_range: Whether to reject an image of more than 8 bits if `values` is None.

    Returns:
        An 8-bit RGB image.

    Raises:
        UnreadableImageError: If the image cannot be decoded.
        ValueRangeRequiredError: If `require_value_range` rejects the image.
    """
    with _open_image(source) as image:
        if isinstance(image, high_bit_depth.HighBitDepthImage):
            if require_value_range and values is None and image.needs_scaling:
                raise ValueRangeRequiredError(
                    f"{source}: more than 8 bits per channel, but all training images have 8"
                )
            decoded, is_scaled = image.to_8_bits(values), image.needs_scaling
        else:
            if target_size:
                image.draft("RGB", (2 * target_size, 2 * target_size))
            image.load()
            decoded, is_scaled = image, False
        if decoded.has_transparency_data:
            background = Image.new("RGBA", decoded.size, "white")
            decoded = Image.alpha_composite(background, decoded.convert("RGBA"))
        transpose, decoded = _EXIF_TRANSPOSES.get(_get_orientation(image)), decoded.convert("RGB")
        if values and len(values) > 2 and not is_scaled:
            levels = np.interp(np.arange(256), values[:2], (0, 255)).round().astype(int)
            decoded = decoded.point(levels.tolist() * 3)
        return decoded if transpose is None else decoded.transpose(transpose)
