"""Geometric operations as (B, 3, 3) affine matrices, so that any composition resamples once.

A matrix maps output coordinates to input coordinates, both normalized to the range -1 to 1.
`a @ b` is operation a followed by operation b.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .sampling import move_to_device, sample_rectangles, sample_uniform

# The symmetries of a square as flattened 2 x 2 matrices: the identity, the horizontal flip, the
# other two symmetries of a rectangle, and the four that exchange the axes.
DIHEDRAL_GROUP = (
    *((x, 0, 0, y) for y in (1, -1) for x in (1, -1)),
    *((0, x, y, 0) for y in (1, -1) for x in (1, -1)),
)


def _make_matrices(batch_size: int, **entries: Tensor) -> Tensor:
    """Return identity matrices with `entries` set, keyed by row and column (x, y or constant c)."""
    matrices = torch.eye(3).repeat(batch_size, 1, 1)
    for (row, column), values in entries.items():  # type: ignore[str-unpack]
        matrices[:, "xyc".index(row), "xyc".index(column)] = values
    return matrices


def make_crop_matrices(width: Tensor, height: Tensor, center_x: Tensor, center_y: Tensor) -> Tensor:
    """Build crops.

    Args:
        width: The (B,) crop widths, as fractions of the image width.
        height: The (B,) crop heights, as fractions of the image height.
        center_x: The (B,) normalized x coordinates of the centers.
        center_y: The (B,) normalized y coordinates of the centers.

    Returns:
        (B, 3, 3) matrices.
    """
    return _make_matrices(len(width), xx=width, yy=height, xc=center_x, yc=center_y)


def sample_crop_matrices(aspect_ratios: Tensor, min_area: float) -> Tensor:
    """Sample random resized crops.

    Args:
        aspect_ratios: The (B,) width-to-height ratios of the images.
        min_area: The minimum fraction of the image area. With 1, each crop is the largest square
            at a random position.

    Returns:
        (B, 3, 3) matrices.
    """
    if min_area < 1:
        width, height = sample_rectangles(aspect_ratios, (min_area, 1), (3 / 4, 4 / 3))
    else:
        width, height = (1 / aspect_ratios).clamp(max=1), aspect_ratios.clamp(max=1)
    batch_size = len(aspect_ratios)
    return make_crop_matrices(
        width,
        height,
        (1 - width) * sample_uniform(batch_size, 1),
        (1 - height) * sample_uniform(batch_size, 1),
    )


def make_dihedral_matrices(indices: Tensor) -> Tensor:
    """Build flips and quarter turns.

    Args:
        indices: (B,) indices of `DIHEDRAL_GROUP`.

    Returns:
        (B, 3, 3) matrices.
    """
    xx, xy, yx, yy = torch.tensor(DIHEDRAL_GROUP, dtype=torch.float32)[indices].T
    return _make_matrices(len(indices), xx=xx, xy=xy, yx=yx, yy=yy)


def make_rotation_matrices(degrees: Tensor) -> Tensor:
    """Build rotations about the image center.

    Args:
        degrees: The (B,) counterclockwise angles.

    Returns:
        (B, 3, 3) matrices.
    """
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return _make_matrices(len(degrees), xx=cos, xy=-sin, yx=sin, yy=cos)


def make_shear_matrices(shear_x: Tensor, shear_y: Tensor) -> Tensor:
    """Build shears about the image center.

    Args:
        shear_x: The (B,) horizontal shear factors.
        shear_y: The (B,) vertical shear factors.

    Returns:
        (B, 3, 3) matrices.
    """
    return _make_matrices(len(shear_x), xy=shear_x, yx=shear_y)


def make_translation_matrices(shift_x: Tensor, shift_y: Tensor) -> Tensor:
    """Build translations.

    Args:
        shift_x: The (B,) rightward shifts, as fractions of the width.
        shift_y: The (B,) downward shifts, as fractions of the height.

    Returns:
        (B, 3, 3) matrices.
    """
    return _make_matrices(len(shift_x), xc=-2 * shift_x, yc=-2 * shift_y)


def sample_zoom_out_matrices(amounts: Tensor) -> Tensor:
    """Sample transforms that shrink each image, uncropped, to a random position.

    Args:
        amounts: (B,) values; each image is scaled by `1 / (1 + amount)`.

    Returns:
        (B, 3, 3) matrices.
    """
    batch_size = len(amounts)
    return make_crop_matrices(
        1 + amounts,
        1 + amounts,
        amounts * sample_uniform(batch_size, 1),
        amounts * sample_uniform(batch_size, 1),
    )


def adapt_to_aspect_ratio(matrices: Tensor, aspect_ratio: float) -> Tensor:
    """Adapt rotations or shears so that a non-square output does not distort their angles.

    Args:
        matrices: (B, 3, 3) matrices for a square output.
        aspect_ratio: The output's width over its height.

    Returns:
        (B, 3, 3) matrices.
    """
    scale = torch.tensor([aspect_ratio, 1, 1])
    return matrices if aspect_ratio == 1 else matrices * scale / scale[:, None]


def make_grid(images: Tensor, matrices: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Return the (B, H, W, 2) input coordinates of each output pixel, on the images' device."""
    height, width = (size, size) if isinstance(size, int) else size
    y_coords, x_coords = (
        torch.arange(1 - length, length, 2, device=images.device) / length
        for length in (height, width)
    )
    x_weights, y_weights, offsets = move_to_device(matrices[:, None, None, :2], images).unbind(4)
    x_terms = (x_weights * x_coords[:, None] + offsets).flatten(2)  # (B, 1, width * 2)
    y_terms = y_weights[:, 0] * y_coords[:, None]  # (B, height, 2)
    grid = x_terms + y_terms.repeat(1, 1, width)
    return grid.unflatten(2, (width, 2))


def warp_affine(images: Tensor, matrices: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Apply an affine transform to each image, with bilinear sampling and reflection padding.

    Args:
        images: (B, C, H, W) floats.
        matrices: (B, 3, 3) matrices.
        size: The output's edge length, or its height and width.

    Returns:
        The resampled images.
    """
    grid = make_grid(images, matrices, size)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
