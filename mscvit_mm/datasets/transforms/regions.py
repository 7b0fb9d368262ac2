"""Random erasing, Mixup and CutMix on normalized images."""

import torch
from torch import Tensor

from .sampling import move_to_device, sample_bernoulli_mask, sample_rectangles


def _sample_box_masks(images: Tensor, widths: Tensor, heights: Tensor) -> Tensor:
    """Return (B, 1, H, W) masks of boxes of these relative sizes, entirely inside the images."""

    def sample_interval_masks(fractions: Tensor, size: int) -> Tensor:
        lengths = (fractions * size).round()
        starts = (torch.rand(len(fractions)) * (size - lengths + 1)).floor()
        offsets = torch.arange(size) - starts[:, None]
        return move_to_device((offsets >= 0) & (offsets < lengths[:, None]), images)

    row_masks = sample_interval_masks(heights, images.shape[2])
    column_masks = sample_interval_masks(widths, images.shape[3])
    return row_masks[:, None, :, None] & column_masks[:, None, None, :]


def erase_random_boxes(images: Tensor, probability: float) -> Tensor:
    """Fill a random box of 2% to 33% of the image area with standard normal noise, in place.

    Args:
        images: (B, C, H, W) normalized images.
        probability: The probability that an image is erased.

    Returns:
        `images`.
    """
    indices = sample_bernoulli_mask(len(images), probability).nonzero()[:, 0]
    if not len(indices):
        return images
    aspect_ratios = torch.full((len(indices),), images.shape[3] / images.shape[2])
    widths, heights = sample_rectangles(aspect_ratios, (0.02, 1 / 3), (0.3, 1 / 0.3))
    box_masks = _sample_box_masks(images, widths, heights)
    indices = move_to_device(indices, images)
    selected = images.index_select(0, indices)
    noise = torch.randn(selected.shape, device=images.device)
    return images.index_copy_(0, indices, torch.where(box_masks, noise, selected))


def mix_batch(
    images: Tensor,
    targets: Tensor,
    probability: float,
    mixup_alpha: float = 0.8,
    cutmix_alpha: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Mix images with their predecessors in the batch, by Mixup or CutMix with equal probability.

    Args:
        images: (B, C, H, W) normalized images.
        targets: (B, classes) target probabilities.
        probability: The probability that an image is mixed.
        mixup_alpha: The parameter of Mixup's Beta distribution; 0 disables Mixup.
        cutmix_alpha: The parameter of CutMix's Beta distribution; 0 disables CutMix.

    Returns:
        The mixed images and targets.
    """
    batch_size = len(images)
    cutmix_prob = 0.5 if mixup_alpha and cutmix_alpha else float(cutmix_alpha > 0)
    use_cutmix = sample_bernoulli_mask(batch_size, cutmix_prob)
    alpha = torch.where(use_cutmix, float(cutmix_alpha), float(mixup_alpha))
    mix_ratios = torch.distributions.Beta(alpha, alpha).sample() * sample_bernoulli_mask(
        batch_size, probability
    )
    box_sizes = (mix_ratios * use_cutmix).sqrt()
    box_masks = _sample_box_masks(images, box_sizes, box_sizes)
    weights = box_masks + move_to_device(mix_ratios * ~use_cutmix, images).view(-1, 1, 1, 1)
    return (
        torch.lerp(images, images.roll(1, 0), weights),
        torch.lerp(targets, targets.roll(1, 0), weights.mean((2, 3))),
    )
