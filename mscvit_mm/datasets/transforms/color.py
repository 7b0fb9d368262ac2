"""Batched versions of Pillow's color operations, on (B, 3, H, W) RGB floats from 0 to 255.

Each operation also takes one argument per image, of shape (B, 1, 1, 1), and returns new images.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def _convert_to_grayscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _blend_images(degenerate: Tensor, images: Tensor, factor: Tensor) -> Tensor:
    """Interpolate from `degenerate` at factor 0 to `images` at 1, as `ImageEnhance` does."""
    return (images * factor).add_(degenerate * (1 - factor)).clamp_(0, 255)


def adjust_brightness(images: Tensor, factor: Tensor) -> Tensor:
    """Adjust the brightness, as `ImageEnhance.Brightness` does.

    Args:
        images: The batch.
        factor: 0 gives a black image, and 1 the original.

    Returns:
        The adjusted images.
    """
    return (images * factor).clamp_(0, 255)


def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    """Adjust the contrast, as `ImageEnhance.Contrast` does.

    Args:
        images: The batch.
        factor: 0 gives a solid gray image, and 1 the original.

    Returns:
        The adjusted images.
    """
    return _blend_images(_convert_to_grayscale(images.mean((2, 3), keepdim=True)), images, factor)


def adjust_saturation(images: Tensor, factor: Tensor) -> Tensor:
    """Adjust the saturation, as `ImageEnhance.Color` does.

    Args:
        images: The batch.
        factor: 0 gives a grayscale image, and 1 the original.

    Returns:
        The adjusted images.
    """
    return _blend_images(_convert_to_grayscale(images), images, factor)


def adjust_sharpness(images: Tensor, factor: Tensor) -> Tensor:
    """Adjust the sharpness, as `ImageEnhance.Sharpness` does.

    Args:
        images: The batch.
        factor: 0 gives a blurred image, and 1 the original.

    Returns:
        The adjusted images, whose border pixels are unchanged.
    """
    row_sums = images[:, :, :-2] + images[:, :, 1:-1] + images[:, :, 2:]
    box_sums = row_sums[..., :-2] + row_sums[..., 1:-1] + row_sums[..., 2:]
    blur_residual = F.pad((box_sums - 9 * images[:, :, 1:-1, 1:-1]) / 13, (1, 1, 1, 1))
    return _blend_images(images + blur_residual, images, factor)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    """Reduce the bit depth of each channel.

    Args:
        images: The batch.
        bits: The number of high bits to keep.

    Returns:
        The posterized images.
    """
    step = 2 ** (8 - bits)
    return (images / step).floor_().mul_(step)


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    """Invert the values at or above a threshold.

    Args:
        images: The batch.
        threshold: The lowest value to invert.

    Returns:
        The solarized images.
    """
    return torch.where(images < threshold, images, 255 - images)


def solarize_add(images: Tensor, addend: Tensor) -> Tensor:
    """Brighten the values below 128, as timm's SolarizeAdd does.

    Args:
        images: The batch.
        addend: The amount to add.

    Returns:
        The adjusted images.
    """
    return (images + (images < 128) * addend).clamp_(max=255)


def invert(images: Tensor, _: Tensor) -> Tensor:
    """Invert all values.

    Args:
        images: The batch.

    Returns:
        The inverted images.
    """
    return 255 - images


def autocontrast(images: Tensor, _: Tensor) -> Tensor:
    """Stretch each channel that is not constant to the range 0 to 255.

    Args:
        images: The batch.

    Returns:
        The adjusted images.
    """
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    has_contrast = high - low >= 1
    return (images - low * has_contrast) * torch.where(has_contrast, 255 / (high - low), 1)


def equalize(images: Tensor, _: Tensor) -> Tensor:
    """Equalize the histogram of each channel.

    Args:
        images: The batch.

    Returns:
        The equalized images.
    """
    levels = images.flatten(2).round().long()
    histogram = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(
        2, levels, torch.ones_like(levels)
    )
    last_bin_count = histogram.gather(2, levels.amax(2, keepdim=True))
    step = (levels.shape[2] - last_bin_count) // 255
    lut = ((histogram.cumsum(2) - histogram + step // 2) // step.clamp(min=1)).clamp_(max=255)
    lut = torch.where(step > 0, lut, torch.arange(256, device=images.device))
    return lut.float().gather(2, levels).view_as(images)
