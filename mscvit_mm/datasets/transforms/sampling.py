"""Sampling of per-image augmentation parameters on the CPU."""

import math

import torch
from torch import Tensor

_MAX_ATTEMPTS = 10


def sample_uniform(count: int, bound: float) -> Tensor:
    """Sample uniformly from `-bound` to `bound`.

    Args:
        count: The number of values.
        bound: The maximum absolute value.

    Returns:
        A (count,) float tensor.
    """
    return torch.empty(count).uniform_(-bound, bound)


def sample_bernoulli_mask(count: int, probability: float) -> Tensor:
    """Sample independent booleans.

    Args:
        count: The number of values.
        probability: The probability of True.

    Returns:
        A (count,) bool tensor.
    """
    return torch.rand(count) < probability


def sample_rectangles(
    aspect_ratios: Tensor, area_range: tuple[float, float], ratio_range: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Sample a rectangle that fits in each image, as torchvision's `RandomResizedCrop` does.

    Args:
        aspect_ratios: The (B,) width-to-height ratios of the images.
        area_range: The bounds of the uniformly distributed fraction of the image area.
        ratio_range: The bounds of the rectangle's log-uniformly distributed aspect ratio.

    Returns:
        The (B,) widths and heights, as fractions of each image's width and height.
    """
    shape = (len(aspect_ratios), _MAX_ATTEMPTS)
    areas = torch.empty(shape).uniform_(*area_range)
    ratios = torch.empty(shape).uniform_(math.log(ratio_range[0]), math.log(ratio_range[1])).exp()
    # The last attempt always fits: it is the largest rectangle of an allowed aspect ratio.
    ratios[:, -1] = aspect_ratios.clamp(*ratio_range)
    relative_ratios = ratios / aspect_ratios[:, None]
    max_areas = torch.minimum(relative_ratios[:, -1], 1 / relative_ratios[:, -1])
    areas[:, -1] = max_areas.clamp(max=area_range[1])
    widths, heights = (areas * relative_ratios).sqrt(), (areas / relative_ratios).sqrt()
    first_fit = (torch.maximum(widths, heights) <= 1 + 1e-5).byte().argmax(1, keepdim=True)
    return widths.gather(1, first_fit)[:, 0], heights.gather(1, first_fit)[:, 0]


def move_to_device(values: Tensor, images: Tensor) -> Tensor:
    """Move a tensor to the device of `images` without blocking.

    Args:
        values: The tensor to move.
        images: A tensor on the target device.

    Returns:
        `values` on that device.
    """
    return values.to(images.device, non_blocking=True)
