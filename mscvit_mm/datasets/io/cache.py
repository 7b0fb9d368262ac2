"""A per-process cache of decoded images, stored in temporary files instead of memory."""

import functools
import hashlib
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from mscvit_mm.datasets.splitting.duplicates import THUMBNAIL_SIZE
from mscvit_mm.utils.console import create_progress_bar
from mscvit_mm.utils.device import count_usable_cores
from mscvit_mm.utils.errors import UserError

from .bands import DecodedImage
from .decode import UnreadableImageError
from .eval_transform import EvalTransform

# Larger inputs mostly feed a frozen pretrained network, which takes no random crops, so their
# training images are decoded lazily.
_MAX_EAGER_PIXELS = 200**2


def read_in_parallel[Source, Result](
    read: Callable[[Source], Result], paths: Sequence[Source], chunk: int = 256
) -> Iterator[Result | UnreadableImageError]:
    """Apply `read` to each path in a thread pool; Pillow releases the GIL while decoding.

    Args:
        read: The function that decodes one image.
        paths: The arguments for `read`.
        chunk: The number of paths per chunk. One chunk is prefetched.

    Yields:
        The result for each path, in order, or the `UnreadableImageError` that `read` raised.
    """

    def try_read(path: Source) -> Result | UnreadableImageError:
        try:
            return read(path)
        except UnreadableImageError as error:
            return type(error)(str(error))  # Drop the traceback, which references the pixels.

    pool = ThreadPoolExecutor(count_usable_cores())
    try:
        current_chunk: Iterator[Result | UnreadableImageError] = iter(())
        for start in range(0, len(paths), chunk):
            next_chunk = pool.map(try_read, paths[start : start + chunk])
            yield from current_chunk
            current_chunk = next_chunk
        yield from current_chunk
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for two pending chunks.


class DiskArray:
    """An append-only array in an anonymous temporary file, which therefore is never stale.

    Args:
        shape: The shape of one row, such as an image or a feature vector.
        dtype: The element type.
    """

    def __init__(self, shape: Sequence[int], dtype: type = np.uint8) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.count = 0
        # /tmp is often a tmpfs; /var/tmp is meant for large temporary files.
        use_var_tmp = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
        self.directory = "/var/tmp" if use_var_tmp else tempfile.gettempdir()
        self.file = tempfile.TemporaryFile(dir=self.directory, buffering=0)  # noqa: SIM115

    def append(self, row: np.ndarray) -> None:
        """Write one row at the end of the file.

        Args:
            row: An array with this array's `shape` and `dtype`.

        Raises:
            UserError: If the row cannot be written completely.
        """
        try:
            bytes_written = os.pwrite(self.file.fileno(), row.tobytes(), self.count * row.nbytes)
        except OSError:
            bytes_written = 0
        if bytes_written != row.nbytes:
            raise UserError(
                f"Not enough free space in {self.directory} for the image cache. "
                "Set TMPDIR to a directory on a larger disk."
            )
        self.count += 1

    def __getitem__(self, indices: np.ndarray | int) -> np.ndarray:
        # Remap for each read, so that the pages do not stay resident in this process.
        mapped: np.ndarray = np.memmap(self.file, self.dtype, "r", shape=(self.count, *self.shape))
        return np.take(np.asarray(mapped), indices, axis=0)


class CacheEntry(NamedTuple):
    """The metadata of one cached image.

    Attributes:
        row: The index into `ImageCache.eval_images` and `ImageCache.training_images`.
        aspect_ratio: The width over the height, or 1 if the transform does not crop.
        pixel_digest: A 64-bit hash of the resized pixels.
        thumbnail: The grayscale pixels from which the perceptual hash is computed.
        file_digest: The first 16 hex digits of the file's SHA-256.
        file_state: The result of `get_file_state` before decoding.
    """

    row: int
    aspect_ratio: float
    pixel_digest: int
    thumbnail: bytes
    file_digest: str
    file_state: tuple[int, ...]


class ImageCache:
    """Stores each image twice: as an evaluation input, and uncropped for training.

    If `transform` crops, the training image is resized to a square, and `CacheEntry.aspect_ratio`
    records the original aspect ratio.

    Args:
        transform: The evaluation transform.

    Attributes:
        eval_images: The outputs of `transform`, as (H, W, C) uint8 rows.
    """

    def __init__(self, transform: EvalTransform) -> None:
        self.transform, channels = transform, transform.channel_count
        self.eval_images = self._training_images = DiskArray((*transform.shape, channels))
        # Photos get extra resolution, so that a random crop is as sharp as the evaluation input.
        if transform.crop:
            size = (
                transform.resize * 4 // 3 if transform.resize > transform.crop else transform.crop
            )
            self._training_images = DiskArray((size, size, channels))
        elif min(transform.shape) > 32:
            self._training_images = DiskArray(
                (*(size * 3 // 2 for size in transform.shape), channels)
            )
        self._is_eager = self._training_images is not self.eval_images and (
            bool(transform.crop) or math.prod(transform.shape) <= _MAX_EAGER_PIXELS
        )
        self._entries: dict[str, CacheEntry] = {}
        self._paths: list[str] = []

    @property
    def training_images(self) -> DiskArray:
        """The uncropped images that training crops from, decoded now if they are missing."""
        missing_paths = self._paths[self._training_images.count :]
        for result in read_in_parallel(
            lambda path: self._resize_for_training(self.transform.decode_image(path)), missing_paths
        ):
            if isinstance(result, UnreadableImageError):
                raise result
            self._training_images.append(result)
        return self._training_images

    def _resize_for_training(self, image: DecodedImage) -> np.ndarray:
        size = (self._training_images.shape[1], self._training_images.shape[0])
        return np.asarray(image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2))

    def _decode_file(
        self, require_value_range: bool, path: str
    ) -> tuple[np.ndarray, np.ndarray, CacheEntry]:
        """Return the evaluation input, the training image, and an entry whose `row` is unset."""
        file_state = get_file_state(path)
        image = self.transform.decode_image(path, require_value_range)
        eval_pixels = self.transform(image)
        training_pixels = self._resize_for_training(image) if self._is_eager else eval_pixels
        uncropped = eval_pixels if self.transform.size else training_pixels
        if self.transform.band_ranges:
            band_count = self.transform.channel_count
            grayscale = cv2.transform(uncropped, np.full((1, band_count), 1 / band_count))
        else:
            grayscale = cv2.cvtColor(uncropped, cv2.COLOR_RGB2GRAY)
        entry = CacheEntry(
            row=-1,
            aspect_ratio=1.0 if self.transform.size else image.width / image.height,
            pixel_digest=int.from_bytes(hashlib.sha256(uncropped.data).digest()[:8], "little"),
            thumbnail=Image.fromarray(grayscale)
            .resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.HAMMING)
            .tobytes(),
            file_digest=hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16],
            file_state=file_state,
        )
        return eval_pixels, training_pixels, entry

    def load(
        self, paths: Sequence[str], require_value_range: bool = False
    ) -> list[CacheEntry | UnreadableImageError]:
        """Decode the files that are not cached or have changed.

        Args:
            paths: The image files.
            require_value_range: Passed to `read_image`.

        Returns:
            The cache entry or the decoding error for each path.
        """
        pending_paths = [
            path
            for path in dict.fromkeys(paths)
            if path not in self._entries or self._entries[path].file_state != get_file_state(path)
        ]
        errors = {}
        with create_progress_bar() as progress_bar:
            results = progress_bar.track(
                read_in_parallel(
                    functools.partial(self._decode_file, require_value_range), pending_paths
                ),
                len(pending_paths),
                description="Reading images",
            )
            for result, path in zip(results, pending_paths, strict=True):
                if isinstance(result, UnreadableImageError):
                    errors[path] = result
                    continue
                eval_pixels, training_pixels, entry = result
                self._entries[path] = entry._replace(row=self.eval_images.count)
                self.eval_images.append(eval_pixels)
                self._paths.append(path)
                if self._is_eager:
                    self._training_images.append(training_pixels)
        return [errors.get(path) or self._entries[path] for path in paths]


def get_file_state(path: str) -> tuple[int, ...]:
    """Return a value that changes whenever a file is modified or replaced.

    Args:
        path: The file.

    Returns:
        The inode, size, mtime and ctime, or an empty tuple if `stat` fails.
    """
    try:
        stat = Path(path).stat()
    except OSError:
        return ()
    return (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@functools.lru_cache(maxsize=2)
def get_image_cache(transform: EvalTransform) -> ImageCache:
    """Return the cache that the image checks, all splits and all folds share.

    Args:
        transform: The evaluation transform.

    Returns:
        The same cache for equal transforms.
    """
    return ImageCache(transform)


def require_readable(
    results: Sequence[CacheEntry | UnreadableImageError], hint: str
) -> list[CacheEntry]:
    """Check that every image was decoded.

    Args:
        results: The result of `ImageCache.load`.
        hint: The remedy to include in the error message.

    Returns:
        The cache entries.

    Raises:
        UserError: If any result is an error. The message lists all of them.
    """
    errors = [str(result) for result in results if isinstance(result, UnreadableImageError)]
    if errors:
        raise UserError("\n  ".join([f"{len(errors)} image(s) cannot be read. {hint}", *errors]))
    return [result for result in results if isinstance(result, CacheEntry)]
