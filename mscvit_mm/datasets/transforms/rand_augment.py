"""timm's "increasing" RandAugment on batches, with an operation and a level for each image.

A level runs from -1 to 1, which is magnitude 10 in either direction.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import color, geometry
from .sampling import move_to_device


def _compute_enhance_factor(level: Tensor) -> Tensor:
    return 1 + 0.9 * level


# An operation's index is its position in these two tables, taken together.
GEOMETRIC_OPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
# Each operation is paired with the function that converts a level to its argument.
COLOR_OPS: tuple[tuple[Callable[[Tensor, Tensor], Tensor], Callable[[Tensor], Tensor]], ...] = (
    (color.autocontrast, torch.abs),
    (color.equalize, torch.abs),
    (color.invert, torch.abs),
    (color.posterize, lambda level: 4 - (4 * level.abs()).floor()),
    (color.solarize, lambda level: 256 - 256 * level.abs()),
    (color.solarize_add, lambda level: 110 * level.abs()),
    (color.adjust_saturation, _compute_enhance_factor),
    (color.adjust_contrast, _compute_enhance_factor),
    (color.adjust_brightness, _compute_enhance_factor),
    (color.adjust_sharpness, _compute_enhance_factor),
)


def sample_ops(
    layer_count: int, batch_size: int, probability: float, magnitude: float, with_color: bool = True
) -> tuple[Tensor, Tensor]:
    """Sample each image's operations.

    Args:
        layer_count: The number of operations for each image.
        batch_size: The number of images.
        probability: The probability that a sampled operation is applied.
        magnitude: The mean magnitude, from 0 to 10. Its standard deviation is 0.5.
        with_color: Whether to sample color operations too.

    Returns:
        The operation indices (-1 for none) and the signed levels, both (layers, batch size).
    """
    shape = (layer_count, batch_size)
    op_indices = torch.randint(len(GEOMETRIC_OPS) + with_color * len(COLOR_OPS), shape)
    op_indices[torch.rand(shape) >= probability] = -1
    levels = ((magnitude + 0.5 * torch.randn(shape)) / 10).clamp(0, 1)
    return op_indices, levels * (2 * torch.randint(2, shape) - 1)


def make_geometric_matrices(op_indices: Tensor, levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (B, 3, 3) rotations, shears and shifts of `sample_ops`, summed over layers."""
    angle, shear_x, shear_y, shift_x, shift_y = (
        (levels * (op_indices == op_index)).sum(0) for op_index in range(len(GEOMETRIC_OPS))
    )
    return (
        geometry.make_rotation_matrices(30 * angle),
        geometry.make_shear_matrices(0.3 * shear_x, 0.3 * shear_y),
        geometry.make_translation_matrices(0.45 * shift_x, 0.45 * shift_y),
    )


def apply_color_ops(images: Tensor, op_indices: Tensor, levels: Tensor) -> None:
    """Apply the color operations of one layer of `sample_ops` to `images`, in place."""
    for op_index, (apply_op, level_to_arg) in enumerate(COLOR_OPS, start=len(GEOMETRIC_OPS)):
        indices = (op_indices == op_index).nonzero()[:, 0]
        if len(indices):
            op_args = move_to_device(level_to_arg(levels[indices]), images).view(-1, 1, 1, 1)
            indices = move_to_device(indices, images)
            images.index_copy_(0, indices, apply_op(images.index_select(0, indices), op_args))
