"""Decoding of the TIFF files that Pillow cannot read exactly."""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from mscvit_mm.utils.process import MAX_PIXELS

from .bands import MAX_BAND_COUNT, RGB_CHANNEL_COUNT, is_planar
from .high_bit_depth import (
    HighBitDepthImage,
    PixelsAndAlpha,
    get_max_value,
    is_plausible_alpha,
    make_band_count_error,
    split_alpha,
)

# The compressions that Pillow decodes: none, fax, LZW, JPEG, Deflate and PackBits.
_PILLOW_CODECS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)
_MAX_INSPECTED_PAGES = 50


def open_tiff(path: str | Path) -> HighBitDepthImage | None:
    """Open a TIFF file with tifffile.

    Args:
        path: The TIFF file.

    Returns:
        The image, or None for an ordinary 8-bit image, which Pillow decodes.

    Raises:
        ValueError: If the file is a camera raw file, or has too many bands or unequal pages.
    """
    import tifffile

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tifffile.TiffFile(path))
        first: Any = file.pages.first
        if first.is_dng or first.is_reduced:
            raise ValueError("camera raw files are not supported; convert it to TIFF or PNG")
        # Much smaller pages are previews or pyramid levels.
        pages: Any = (frame.aspage() for frame in file.pages[:_MAX_INSPECTED_PAGES])
        pages = [page for page in pages if not page.is_mask and 3 * page.size > first.size]
        equal_pages = [page for page in pages if page.size >= first.size]
        pages = equal_pages if len(equal_pages) > 1 else pages  # A stack may end in a thumbnail.
        declared_count = max(first.imagedepth, (file.imagej_metadata or {}).get("images", 1))
        is_stack = max(len(pages), declared_count) > 1
        image = _open_stack(file, pages, declared_count) if is_stack else _open_page(first)
        if image:
            image.orientation = int(first.tags.valueof("Orientation", 1))
            image.close = stack.pop_all().close
        return image


def _check_size(size: tuple[int, int], band_count: int) -> None:
    if band_count > MAX_BAND_COUNT:
        raise make_band_count_error(band_count)
    if band_count > 4 and math.prod(size) * band_count > 4 * MAX_PIXELS:
        raise ValueError(f"over the limit of {4 * MAX_PIXELS // 10**6} million values")


def _mask_no_data(array: np.ndarray, page: Any) -> np.ndarray:
    """Replace a GeoTIFF's no-data value by NaN. For integers, range estimation ignores it."""
    if array.dtype.kind == "f" and (text := page.tags.valueof("GDAL_NODATA")):
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            array[array == array.dtype.type(float(text))] = np.nan
    return array


def _open_stack(file: Any, pages: list[Any], declared_count: int) -> HighBitDepthImage:
    """Open a file whose pages are its bands."""
    first = pages[0]
    if declared_count > len(pages) < _MAX_INSPECTED_PAGES or any(
        page.shape != first.shape or page.ndim != 2 for page in pages
    ):
        raise ValueError(
            "the TIFF has several pages that are not grayscale bands of one size; save each page, "
            "or a projection, as a separate file"
        )
    # By default, tifffile writes each row of a (height, width, bands) array as a page.
    shape: Any = file.series[0].shape if file.is_shaped and file.series[0].axes[0] == "Q" else ()
    is_by_rows = len(shape) == 3 and not is_planar(shape)
    is_by_rows = is_by_rows and (shape[2] <= MAX_BAND_COUNT or shape[0] == shape[1])
    band_count = shape[2] if is_by_rows else len(pages)
    size = (shape[1], shape[0]) if is_by_rows else (first.imagewidth, first.imagelength)
    _check_size(size, len(file.pages) if band_count == _MAX_INSPECTED_PAGES else band_count)

    def load_bands() -> np.ndarray:
        if is_by_rows:
            return file.series[0].asarray(maxworkers=1)
        planes = np.stack([page.asarray(maxworkers=1) for page in pages])
        return _mask_no_data(planes, first).transpose(1, 2, 0)

    def load_pixels() -> PixelsAndAlpha:
        if band_count > RGB_CHANNEL_COUNT:
            raise make_band_count_error(band_count)
        return load_bands(), None

    return HighBitDepthImage(size, load_pixels, first.dtype != np.uint8, load_bands=load_bands)


def _open_page(page: Any) -> HighBitDepthImage | None:
    photometric, band_count = page.photometric.name, page.samplesperpixel
    size = page.imagewidth, page.imagelength
    _check_size(size, band_count)
    # OpenCV writes RGBA without declaring the fourth band in ExtraSamples.
    has_alpha = (
        page.extrasamples[-1] in (1, 2)
        if page.extrasamples
        else photometric == "RGB" and band_count == 4
    )
    needs_scaling = page.bitspersample > 8 or page.dtype == np.int8
    has_bands = band_count > (RGB_CHANNEL_COUNT if photometric == "RGB" else 1)
    is_ordinary = page.compression in _PILLOW_CODECS and not (needs_scaling or has_bands)
    if is_ordinary or photometric not in ("MINISBLACK", "MINISWHITE", "RGB"):
        return None

    def load_bands() -> np.ndarray:
        array = page.asarray(maxworkers=1)
        array = _mask_no_data(array, page)
        return np.moveaxis(array, 0, 2) if page.axes.startswith("S") else array

    def load_pixels() -> PixelsAndAlpha:
        if band_count - has_alpha > RGB_CHANNEL_COUNT:
            raise make_band_count_error(band_count)
        array = load_bands()
        pixels, alpha = split_alpha(array, has_alpha)
        is_premultiplied = page.extrasamples[-1:] == (1,)
        # No color exceeds a premultiplied alpha, which tells it from a fourth band.
        colors, last_band = np.split(array, [-1], axis=-1)
        is_alpha = is_premultiplied and (colors <= last_band).all()
        if alpha is not None and not (is_alpha or is_plausible_alpha(alpha)):
            raise make_band_count_error(band_count)
        if alpha is not None and is_premultiplied:
            limit = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "ui" else np.inf
            divisor = np.expand_dims(alpha, -1)
            divisor = np.maximum(divisor, 1e-6)
            straight = pixels / divisor
            pixels = straight.clip(max=limit).astype(pixels.dtype)
        if photometric == "MINISWHITE":
            pixels = (2**page.bitspersample - 1 if pixels.dtype.kind == "u" else 1) - pixels
        return pixels, alpha

    return HighBitDepthImage(
        size,
        load_pixels,
        needs_scaling,
        max_value=get_max_value(page.bitspersample),
        load_bands=load_bands if band_count > 1 else None,
        has_alpha=has_alpha,
        is_rgb=band_count > 1 and not has_bands,
    )
