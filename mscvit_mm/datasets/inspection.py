"""Inspection of a custom dataset's images: readability, shape, value range and fingerprints."""

import contextlib
import functools
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import cv2
import numpy as np

from mscvit_mm.utils.errors import UserError, format_truncated_list

from .io.cache import CacheEntry, get_image_cache, read_in_parallel, require_readable
from .io.decode import (
    BandRanges,
    UnreadableImageError,
    ValueRange,
    ValueRangeRequiredError,
    read_band_count,
    read_band_samples,
    read_image_size,
    read_value_sample,
)
from .io.eval_transform import EvalTransform
from .io.value_range import ValueSample, estimate_value_range
from .labels import Label, count_classes, get_strata, list_classes
from .sources.samples import Sample, SampleSet
from .splitting.duplicates import (
    FINGERPRINT_DTYPE,
    THUMBNAIL_SIZE,
    compute_perceptual_hashes,
    compute_tone_statistics,
)
from .splitting.folds import sample_fixed_indices

VALIDATION_FOLDS = 5
# The number of images from which the median shape and the value range are estimated.
_ESTIMATION_SAMPLE_SIZE = 128
_BAND_COUNT_SAMPLE_SIZE = 31
# 8-bit images that span fewer levels than this are stretched, as deeper images are.
_DIM_SPAN = 96


class MedianImageShape(NamedTuple):
    """The median size and aspect ratio of a dataset's images.

    Attributes:
        size: The median of sqrt(width * height).
        aspect_ratio: The median of width / height.
    """

    size: int
    aspect_ratio: float


def estimate_median_shape(samples: SampleSet) -> MedianImageShape:
    """Estimate the median shape from the headers of a sample of the training images.

    Args:
        samples: The dataset.

    Returns:
        The median shape, or that of a 1 x 1 image if no sampled image is readable.
    """
    train_entries = [entry for entry in samples.entries if entry.split == "train"]
    sizes = []
    for index in sample_fixed_indices(len(train_entries), _ESTIMATION_SAMPLE_SIZE):
        with contextlib.suppress(UnreadableImageError):  # `check_images` reports it.
            sizes.append(read_image_size(train_entries[index].path))
    widths, heights = np.array(sizes or [(1, 1)], dtype=float).T
    aspect_ratio = np.exp(np.median(np.log(widths / heights)))
    return MedianImageShape(int(np.median(np.sqrt(widths * heights))), float(aspect_ratio))


def compute_fingerprints(
    cache_entries: Sequence[CacheEntry], labels: Sequence[Label]
) -> np.ndarray:
    """Compute the fingerprints that `find_duplicates` compares.

    Args:
        cache_entries: The decoded images.
        labels: The label of each image, or "" if it is unlabeled.

    Returns:
        An array of `FINGERPRINT_DTYPE`.
    """
    fingerprints = np.zeros(len(cache_entries), FINGERPRINT_DTYPE)
    buffer = np.frombuffer(b"".join(entry.thumbnail for entry in cache_entries), np.uint8)
    thumbnails = buffer.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    fingerprints["digest"] = compute_perceptual_hashes(thumbnails)
    fingerprints["tones"] = compute_tone_statistics(thumbnails)
    fingerprints["pixels"] = np.array([entry.pixel_digest for entry in cache_entries], np.uint64)
    fingerprints["label"] = [
        zlib.crc32(label.encode(errors="replace")) for label in get_strata(labels)
    ]
    return fingerprints


def compute_coarse_pixels(cache_entries: Sequence[CacheEntry]) -> np.ndarray:
    """Return each image's gray levels on an 8 x 8 grid, as (images, 64)."""
    pixels = np.frombuffer(b"".join(entry.thumbnail for entry in cache_entries), np.uint8)
    # Stacked vertically, the thumbnails are reduced as one image.
    stacked = pixels.reshape(-1, THUMBNAIL_SIZE)
    size = (8, 8 * len(cache_entries))
    return cv2.resize(stacked, size, interpolation=cv2.INTER_AREA).reshape(-1, 64)


@dataclass
class CheckedImages(SampleSet):
    """A sample set whose images have all been decoded.

    Attributes:
        classes: The class names.
        cache_entries: The cache entry of each element of `entries`.
        eval_transform: The transform that decoded the images, with their value range.
    """

    classes: Sequence[str] = ()
    cache_entries: Sequence[CacheEntry] = ()
    eval_transform: EvalTransform = EvalTransform(1, 1)


def get_natural_sort_key(name: str) -> list[Any]:
    """Return a key that sorts '2' before '10'."""
    parts = re.split(r"(\d{1,18})", name)
    return [[int(part) if index % 2 else part for index, part in enumerate(parts)], name]


def _sample_paths(entries: Sequence[Sample]) -> list[str]:
    """Return a fixed sample that has at least one image of every class."""
    indices = {*sample_fixed_indices(len(entries), _ESTIMATION_SAMPLE_SIZE).tolist()}
    indices |= {
        *{name: i for i, e in enumerate(entries) for name in list_classes(e.label)}.values()
    }
    return [entries[index].path for index in sorted(indices)]


def count_bands(samples: SampleSet) -> int | None:
    """Return the band count of most training images, or None if most are grayscale or color."""
    paths = [entry.path for entry in samples.entries if entry.split == "train"]
    paths = [paths[index] for index in sample_fixed_indices(len(paths), _BAND_COUNT_SAMPLE_SIZE)]
    results = read_in_parallel(read_band_count, paths)
    counts = Counter(count for count in results if not isinstance(count, UnreadableImageError))
    return max(counts, key=lambda count: (counts[count], count or 0), default=None)


def read_band_ranges(samples: SampleSet, band_count: int) -> BandRanges:
    """Estimate the value range of each band from the training split."""
    paths = _sample_paths([entry for entry in samples.entries if entry.split == "train"])
    results = read_in_parallel(functools.partial(read_band_samples, band_count=band_count), paths)
    rows = [row for row in results if isinstance(row, list)]
    bands = ([row[index] for row in rows if row[index]] for index in range(band_count))
    return tuple(
        estimate_value_range(cast(list[ValueSample], band)) if band else (0.0, 1.0)
        for band in bands
    )


def _read_value_range(entries: Sequence[Sample]) -> tuple[float, float] | None:
    results = read_in_parallel(read_value_sample, _sample_paths(entries))
    value_samples = [result for result in results if isinstance(result, ValueSample)]
    return estimate_value_range(value_samples) if value_samples else None


def _find_dim_range(
    entries: Sequence[Sample], results: Sequence[Any], transform: EvalTransform
) -> ValueRange | None:
    """Return the value range of 8-bit training images that use little of their scale."""
    pairs = zip(entries, results, strict=True)
    training = [
        pair for pair in pairs if pair[0].split == "train" and isinstance(pair[1], CacheEntry)
    ]
    rows = [
        training[i][1].row for i in sample_fixed_indices(len(training), _ESTIMATION_SAMPLE_SIZE)
    ]
    if not rows:
        return None
    # The cached images rule out most datasets, without reading a file again.
    low, high = np.quantile(get_image_cache(transform).eval_images[np.array(rows)], [0.001, 0.999])
    values = _read_value_range([entry for entry, _ in training]) if high - low < _DIM_SPAN else None
    return (*values, 8) if values and values[1] - values[0] < _DIM_SPAN else None


def check_images(
    samples: SampleSet,
    transform: EvalTransform,
    skip_unreadable: bool = False,
    limit: int | None = None,
    classes: list[str] | None = None,
) -> CheckedImages:
    """Decode every image into the cache and validate the labels.

    Args:
        samples: The dataset.
        transform: The evaluation transform.
        skip_unreadable: Whether to drop unreadable images, with a note, instead of raising.
        limit: If given, use at most `limit * VALIDATION_FOLDS` images of each split, so that a
            validation split derived from it still has `limit` images.
        classes: A trained model's classes, in which case `transform` is used unchanged. If None,
            the train split determines the classes, and the value range if `transform` has none.

    Returns:
        The readable images.

    Raises:
        UserError: If an image is unreadable, the train split has fewer than two classes, or a
            label is not one of the classes.
    """
    entries, notes = samples.entries, list(samples.notes)
    if limit:
        entries_by_split = [
            [entry for entry in entries if entry.split == split_name]
            for split_name in ("train", "val", "test")
        ]
        max_count = limit * VALIDATION_FOLDS
        entries = [
            split_entries[index]
            for split_entries in entries_by_split
            for index in sample_fixed_indices(len(split_entries), max_count)
        ]

    paths = [entry.path for entry in entries]
    results = get_image_cache(transform).load(paths, require_value_range=classes is None)
    if high_bit_depth_entries := [
        entry
        for entry, result in zip(entries, results, strict=True)
        if isinstance(result, ValueRangeRequiredError)
    ]:
        train_entries = [entry for entry in high_bit_depth_entries if entry.split == "train"]
        transform = replace(transform, values=_read_value_range(train_entries))
        results = get_image_cache(transform).load(paths)
    elif (
        classes is None
        and not transform.values
        and (values := _find_dim_range(entries, results, transform))
    ):
        transform = replace(transform, values=values)
        results = get_image_cache(transform).load(paths)
    skipped = set()
    if skip_unreadable:
        notes += [f"Skipped {result}" for result in results if not isinstance(result, CacheEntry)]
        skipped = {
            entry
            for entry, result in zip(entries, results, strict=True)
            if not isinstance(result, CacheEntry)
        }
        entries = [entry for entry in entries if entry not in skipped]
        results = [result for result in results if isinstance(result, CacheEntry)]
    cache_entries = require_readable(results, "Repair or remove them, or pass --skip-unreadable:")

    class_source = "the model" if classes else "the train split"
    if classes is None:
        train_labels = count_classes(
            entry.label
            for entry in samples.entries
            if entry.split == "train" and entry not in skipped
        )
        classes = sorted(train_labels, key=get_natural_sort_key)
        if len(classes) < 2:
            raise UserError(
                f"Training requires at least two classes, but the train split of {samples.root} "
                f"has {format_truncated_list(classes) or 'none'}. "
                "Pass the parent directory of the class directories."
            )
    if unknown_labels := sorted(
        count_classes(entry.label for entry in entries).keys() - set(classes)
    ):
        raise UserError(
            f"{samples.root} has classes that {class_source} lacks: "
            f"{format_truncated_list(unknown_labels, 10)}."
        )
    return CheckedImages(samples.root, entries, notes, classes, cache_entries, transform)
