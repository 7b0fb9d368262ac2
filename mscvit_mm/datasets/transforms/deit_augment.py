"""DeiT's per-image training pipeline, run on whole batches on any device.

It samples the same distribution as timm's `RandomResizedCrop`, flip and RandAugment, and resamples
as Pillow does. Parameters are drawn on the CPU, so nothing waits for a GPU.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from mmpretrain.datasets.transforms.auto_augment import RANDAUG_POLICIES
from torch import Tensor

from mscvit_mm.datasets.io.packed import PackedImages
from mscvit_mm.utils.config import to_plain_data

from . import geometry
from .rand_augment import GEOMETRIC_OPS, apply_color_ops, make_geometric_matrices, sample_ops
from .sampling import move_to_device, sample_bernoulli_mask

_AREA_RANGE, _RATIO_RANGE, _CROP_ATTEMPTS = (0.08, 1.0), (3 / 4, 4 / 3), 10
# The most float values that resizing holds at once.
_MAX_CHUNK_ELEMENTS = 2**26
# mmpretrain's policies that `--no-color` leaves.
_GEOMETRIC_POLICIES = [
    policy
    for policy in RANDAUG_POLICIES["timm_increasing"]
    if policy["type"] in ("Rotate", "Shear", "Translate")
]


def sample_crops(shapes: Tensor) -> Tensor:
    """Sample the boxes of a random resized crop, in whole pixels.

    Args:
        shapes: The (B, 2) heights and widths of the images.

    Returns:
        The (B, 4) top, left, height and width of each crop.
    """
    count, sides = len(shapes), shapes.double()
    areas = sides.prod(1, keepdim=True) * torch.empty(count, _CROP_ATTEMPTS).uniform_(*_AREA_RANGE)
    ratios = torch.empty(count, _CROP_ATTEMPTS).uniform_(*torch.tensor(_RATIO_RANGE).log()).exp()
    attempts = torch.stack([areas / ratios, areas * ratios], 2).sqrt().round()
    fits = ((attempts <= sides[:, None]) & (attempts > 0)).all(2)
    sizes = attempts[torch.arange(count), fits.byte().argmax(1)]
    corners = (torch.rand(count, 2) * (sides - sizes + 1)).floor()
    # If no attempt fits: the largest centered crop of an allowed aspect ratio.
    center_sizes = torch.minimum(sides, (sides.flip(1) * _RATIO_RANGE[1]).round())
    center_crops = torch.cat([(sides - center_sizes) // 2, center_sizes], 1)
    return torch.where(
        fits.any(1, keepdim=True), torch.cat([corners, sizes], 1), center_crops
    ).long()


def _compute_bicubic_weights(lengths: Tensor, padded_length: int, size: int) -> Tensor:
    """Return Pillow's antialiased filters from (B,) `lengths` to `size`, as (B, size, padded)."""
    scales = lengths.view(-1, 1, 1) / size
    inputs, outputs = (torch.arange(n, device=lengths.device) + 0.5 for n in (padded_length, size))
    x = (inputs - outputs[:, None] * scales).abs_().div_(scales.clamp(min=1)).clamp_(max=2)
    # Keys' cubic with a = -0.5, factored.
    weights = torch.where(x < 1, (1.5 * x - 1) * x - 1, -0.5 * (x - 2).square()).mul_(x - 1)
    weights.mul_(inputs < lengths.view(-1, 1, 1))
    return weights.div_(weights.sum(2, keepdim=True))


def resize_crops(images: PackedImages, indices: Tensor, crops: Tensor, size: int) -> Tensor:
    """Cut out a box from each image, and resize it as Pillow's bicubic filter does.

    Args:
        images: The stored images.
        indices: The (B,) indices into `images`, on the CPU.
        crops: The (B, 4) top, left, height and width of each box, on the CPU.
        size: The side of the outputs.

    Returns:
        (B, 3, size, size) floats with whole values from 0 to 255.
    """
    height, width = crops[:, 2:].amax(0).tolist()
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // (3 * max(height, size) * max(width, size)))
    outputs = []
    for chunk, boxes in zip(indices.split(chunk_size), crops.split(chunk_size), strict=True):
        pixels = images.gather_boxes(chunk, boxes).permute(0, 3, 1, 2)
        x = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        heights, widths = move_to_device(boxes[:, 2:].T.contiguous(), x)
        columns = _compute_bicubic_weights(widths, x.shape[3], size)
        rows = _compute_bicubic_weights(heights, x.shape[2], size)
        # Pillow resizes horizontally first, and stores 8 bits after each pass.
        x = (x.flatten(1, 2) @ columns.mT).round_().clamp_(0, 255).unflatten(1, (3, -1))
        outputs.append((rows[:, None] @ x).round_().clamp_(0, 255))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


@dataclass(frozen=True)
class DeitAugment:
    """A random resized crop, a horizontal flip and timm's "increasing" RandAugment.

    Attributes:
        size: The side of the outputs.
        flip_probability: The probability of a flip.
        op_count: The number of RandAugment operations that each image samples.
        magnitude: Their mean magnitude, from 0 to 10.
        fill: The RGB color of the areas that a geometric operation uncovers.
        color: Whether RandAugment includes its color operations.
    """

    size: int
    flip_probability: float = 0.5
    op_count: int = 2
    magnitude: float = 9
    fill: Sequence[int] = (124, 116, 104)
    color: bool = True

    @classmethod
    def from_pipeline(cls, pipeline: Sequence[Mapping[str, Any]]) -> Self | None:
        """Return the equivalent of a config's pipeline, or None if there is none."""
        steps = {step["type"]: step for step in to_plain_data(pipeline)}
        try:
            rand_augment = steps["RandAugment"]
            augment = cls(
                size=steps["RandomResizedCrop"]["scale"],
                flip_probability=steps.get("RandomFlip", {"prob": 0})["prob"],
                op_count=rand_augment["num_policies"],
                magnitude=rand_augment["magnitude_level"],
                fill=tuple(rand_augment["hparams"]["pad_val"][::-1]),
                color=rand_augment["policies"] == "timm_increasing",
            )
            loader = steps["LoadImage"]
        except (KeyError, TypeError):
            return None
        is_scalar = isinstance(augment.size, int) and isinstance(
            augment.flip_probability, int | float
        )
        expected = to_plain_data([loader, *augment._to_pipeline(), {"type": "PackInputs"}])
        return augment if is_scalar and to_plain_data(pipeline) == expected else None

    def _to_pipeline(self) -> list[dict[str, Any]]:
        bicubic = {"interpolation": "bicubic"}
        flip = {"type": "RandomFlip", "prob": self.flip_probability}
        rand_augment = {
            "type": "RandAugment",
            "policies": "timm_increasing" if self.color else _GEOMETRIC_POLICIES,
            "num_policies": self.op_count,
            "magnitude_level": self.magnitude,
            "magnitude_std": 0.5,
            "hparams": {"pad_val": self.fill[::-1], **bicubic},
        }
        crop = {"type": "RandomResizedCrop", "scale": self.size, "backend": "pillow", **bicubic}
        return [crop, *([flip] if self.flip_probability else []), rand_augment]

    @property
    def max_useful_area(self) -> int:
        """The image area from which even the smallest crop has `size` pixels on both sides."""
        return round(self.size**2 * _RATIO_RANGE[1] / _AREA_RANGE[0])

    def __call__(self, images: PackedImages, indices: Tensor) -> Tensor:
        """Augment the images at (B,) `indices` into (B, 3, size, size) RGB floats from 0 to 255."""
        batch = resize_crops(images, indices, sample_crops(images.shapes[indices]), self.size)
        is_flipped = sample_bernoulli_mask(len(batch), self.flip_probability)
        batch = torch.where(
            move_to_device(is_flipped, batch).view(-1, 1, 1, 1), batch.flip(3), batch
        )
        layers = sample_ops(self.op_count, len(batch), 0.5, self.magnitude, self.color)
        for op_indices, levels in zip(*layers, strict=True):
            self.apply_ops(batch, op_indices, levels)
        return batch

    def apply_ops(self, batch: Tensor, op_indices: Tensor, levels: Tensor) -> None:
        """Apply one RandAugment operation to each image in place, as `sample_ops` describes it."""
        apply_color_ops(batch, op_indices, levels)
        indices = ((op_indices >= 0) & (op_indices < len(GEOMETRIC_OPS))).nonzero()[:, 0]
        if len(indices):
            rotations, shears, shifts = make_geometric_matrices(
                op_indices[None, indices], levels[None, indices]
            )
            shears[:, :2, 2] = shears[:, [0, 1], [1, 0]]  # Pillow shears about the top left corner.
            indices = move_to_device(indices, batch)
            warped = self._warp(batch.index_select(0, indices), rotations @ shears @ shifts)
            batch.index_copy_(0, indices, warped)
        batch.add_(1e-3).floor_().clamp_(0, 255)  # Pillow truncates each result to 8 bits.

    def _warp(self, images: Tensor, matrices: Tensor) -> Tensor:
        grid = geometry.make_grid(images, matrices, self.size)
        warped = F.grid_sample(images, grid, "bicubic", "border", align_corners=False)
        is_inside = (grid.abs() <= 1).all(3)[:, None]
        fill = move_to_device(torch.tensor(self.fill, dtype=images.dtype), images)
        return torch.where(is_inside, warped, fill.view(-1, 1, 1))
