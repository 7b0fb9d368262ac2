"""Estimation of the black and white levels of a dataset, from samples of its pixel values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mscvit_mm.utils.errors import UserError

VALUE_SAMPLE_SIZE = 20_000


class ValueSample(NamedTuple):
    """A sample of one image's pixel values.

    Attributes:
        values: Random finite values, followed by the minimum and the maximum.
        peak: The highest value that a full 2 x 2 block reaches, which excludes hot pixels.
        is_float: Whether the image has a floating-point dtype.
    """

    values: np.ndarray
    peak: float
    is_float: bool


def sample_pixel_values(pixels: np.ndarray, count: int = VALUE_SAMPLE_SIZE) -> ValueSample | None:
    """Sample an image's pixel values with a fixed seed.

    Args:
        pixels: An (H, W, C) array.
        count: The size of the sample.

    Returns:
        The sample, or None if no value is finite.
    """
    finite = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels.ravel()
    if not finite.size:
        return None
    sampled = finite[np.random.RandomState(0).randint(finite.size, size=count)]
    pair_minima = np.minimum(pixels[1:], pixels[:-1])
    block_minima = np.minimum(pair_minima[:, 1:], pair_minima[:, :-1])
    no_data_value = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "ui" else np.inf
    peak = block_minima.max(initial=finite.min(), where=block_minima < no_data_value)
    return ValueSample(
        np.append(sampled, [finite.min(), finite.max()]).astype(float),
        float(peak),
        pixels.dtype.kind == "f",
    )


def estimate_value_range(samples: Sequence[ValueSample]) -> tuple[float, float]:
    """Estimate the black and white levels of a dataset.

    Args:
        samples: One sample per image.

    Returns:
        The values that are mapped to 0 and 255.

    Raises:
        UserError: If float images from 0 to 1 are mixed with integer images.
    """
    float_peaks, integer_peaks = (
        [sample.peak for sample in samples if sample.is_float == is_float]
        for is_float in (True, False)
    )
    if float_peaks and integer_peaks and max(float_peaks) <= 1 < min(integer_peaks):
        raise UserError(
            "Some images have float values from 0 to 1 and others have integer values. "
            "Save all images with the same dtype and scale."
        )
    # Hot pixels, no-data values and an outlier file must not reduce the other images' contrast.
    median = np.median([np.median(sample.values) for sample in samples])
    peak = np.quantile([sample.peak for sample in samples], 0.9, method="higher")
    values = np.concatenate(
        [sample.values for sample in samples if sample.peak - median <= 4 * abs(peak - median)]
    )
    inner = values[(values > values.min()) & (values < values.max())]
    low, high = np.quantile(inner if len(inner) > len(values) / 20 else values, [0.001, 0.999])
    high = max(high, peak)  # Small bright objects have too few pixels to affect a quantile.
    margin = (high - low) / 2 or np.inf
    inliers = values[(values >= low - margin) & (values <= high + margin)]
    low, high = float(inliers.min()), float(max(inliers.max(), peak))
    # Data that fills most of 0 to 1, or of a bit depth, gets that range, like its 8-bit version.
    full_scale = 1.0 if high <= 1 else 2.0 ** np.ceil(np.log2(high + 1)) - 1
    if low >= 0 and high - low >= 0.6 * full_scale:
        return 0.0, float(full_scale)
    return low, high if high > low else low + 1
