"""Process-wide settings. Commands apply them, API calls apply them temporarily, imports never."""

import contextlib
import ctypes
import logging
import platform
import warnings
from collections.abc import Iterator

import torch
from PIL import Image, PngImagePlugin

MAX_PIXELS = 500_000_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def _configure_allocator(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for parameter, value in settings.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


def disable_heap_trimming() -> None:
    """Stop glibc from unmapping each large tensor, which the next step would fault in again."""
    _configure_allocator({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


def _raise_image_limits() -> None:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below a recent phone's photos.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Profiles and XMP exceed 1 MB.


@contextlib.contextmanager
def use_large_image_limits() -> Iterator[None]:
    """Raise Pillow's limits on pixels and metadata inside the context."""
    previous = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    _raise_image_limits()
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = previous


def configure_process() -> None:
    """Configure the allocator, Pillow, logging and warnings for a command."""
    disable_heap_trimming()
    torch.set_flush_denormal(True)
    _raise_image_limits()
    logging.raiseExceptions = False  # On a full disk, each log line would print a traceback.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    # DDP warns of 1x1 kernels, whose two layouts differ only along axes of length 1.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("ignore", module="PIL|mmengine|mmcv|mmpretrain")


@contextlib.contextmanager
def use_process_settings() -> Iterator[None]:
    """Apply `configure_process` inside the context only."""
    raised_exceptions = logging.raiseExceptions
    flushed_denormals = bool(torch.tensor(1e-30) * 1e-10 == 0)
    try:
        with warnings.catch_warnings(), use_large_image_limits():
            configure_process()
            yield
    finally:
        logging.raiseExceptions = raised_exceptions
        torch.set_flush_denormal(flushed_denormals)
        # glibc cannot return to adaptive thresholds; these are the values at which adaptation ends.
        _configure_allocator(
            {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
        )
