"""The batched augmentation policy: a crop, a flip, a rotation, a shift and RandAugment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from . import color, geometry
from .rand_augment import apply_color_ops, make_geometric_matrices, sample_ops
from .sampling import move_to_device, sample_bernoulli_mask, sample_uniform


@dataclass
class BatchAugment:
    """Augments a batch of uncropped uint8 RGB images, returning floats from 0 to 255.

    Args:
        size: The output's edge length, or its height and width.
        min_area: The minimum fraction of the image area that a random crop covers.
        flip: Whether to flip each image horizontally with probability 0.5.
        dihedral: The probability that a vertical flip, a quarter or half turn, or a transposition
            replaces that choice. At 0.75, all eight orientations are equally likely. A non-square
            output keeps its axes. It needs `flip`.
        rotate: The maximum rotation, in degrees.
        shift: The maximum translation, as a fraction of the shorter edge, rounded to pixels.
        jitter: The maximum relative change of brightness.
        rand_ops: The number of RandAugment operations sampled per image.
        rand_prob: The probability that a sampled operation is applied.
        magnitude: RandAugment's magnitude, from 0 to 10, with a standard deviation of 0.5.
        color: Whether to apply brightness jitter and RandAugment's color operations.
        keep_whole: The fraction of images that get no crop and no color operation. Half of those
            are slightly zoomed out and shifted; the others are framed as at test time.
        sharp: Whether to downsample those images with the evaluation transform's bicubic filter
            instead of average pooling.
    """

    size: int | Sequence[int]
    min_area: float = 1.0
    flip: bool = True
    rotate: float = 0.0
    shift: float = 0.0
    jitter: float = 0.0
    rand_ops: int = 2
    rand_prob: float = 0.0
    magnitude: float = 9.0
    color: bool = True
    keep_whole: float = 0.0
    sharp: bool = False
    dihedral: float = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        """The output's (height, width)."""
        return (
            (self.size, self.size) if isinstance(self.size, int) else (self.size[0], self.size[1])
        )

    def with_strength(self, strength: float) -> "BatchAugment":
        """Scale the crop, the rotation, the jitter and the RandAugment probability.

        Args:
            strength: The scale factor. At 0, only flips and shifts remain.

        Returns:
            A new policy.
        """
        return replace(
            self,
            min_area=1 - (1 - self.min_area) * strength,
            rotate=self.rotate * strength,
            jitter=self.jitter * strength,
            rand_prob=self.rand_prob * strength,
        )

    def __call__(self, images: Tensor, aspect_ratios: Tensor) -> Tensor:
        """Return only the images from `apply_with_metadata`."""
        return self.apply_with_metadata(images, aspect_ratios)[0]

    def apply_with_metadata(
        self, images: Tensor, aspect_ratios: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Augment a batch, with independent random parameters for each image.

        Args:
            images: (B, 3, H, W) RGB images from 0 to 255.
            aspect_ratios: The (B,) width-to-height ratios of the original images, on the CPU.

        Returns:
            The augmented images; the flags that `Targets.augmentation_flags` describes;
            and the (B, 3, 3) matrices that `geometry.warp_affine` takes.
        """
        batch_size, (height, width) = len(images), self.shape
        op_indices, levels = sample_ops(self.rand_ops, batch_size, self.rand_prob, self.magnitude)
        max_shift = round(self.shift * min(height, width))
        edge_lengths, output_ratio = torch.tensor([[width], [height]]), width / height
        crops = geometry.sample_crop_matrices(aspect_ratios, self.min_area)
        orientations = self._sample_orientations(batch_size)
        flips = geometry.make_dihedral_matrices(orientations)
        rotations = geometry.make_rotation_matrices(sample_uniform(batch_size, self.rotate))
        shifts = torch.randint(-max_shift, max_shift + 1, (2, batch_size)) / edge_lengths
        matrices = (
            crops
            @ flips
            @ geometry.adapt_to_aspect_ratio(rotations, output_ratio)
            @ geometry.make_translation_matrices(*shifts)
        )
        if self.rand_prob:
            rotations, shears, translations = make_geometric_matrices(op_indices, levels)
            matrices = (
                matrices
                @ geometry.adapt_to_aspect_ratio(rotations, output_ratio)
                @ geometry.adapt_to_aspect_ratio(shears, output_ratio)
                @ translations
            )
        if self.keep_whole:
            is_augmented = ~sample_bernoulli_mask(batch_size, self.keep_whole)
            op_indices[:, ~is_augmented] = -1
            images = self._warp_subsets(images, matrices, flips, is_augmented)
        else:
            is_augmented = torch.ones(batch_size, dtype=torch.bool)
            images = geometry.warp_affine(images.float(), matrices, self.shape)
        if self.color and self.jitter:
            factors = 1 + sample_uniform(batch_size, self.jitter) * is_augmented
            factors = move_to_device(factors, images)
            images = color.adjust_brightness(images, factors.view(-1, 1, 1, 1))
        if self.color and self.rand_prob:
            for layer_op_indices, layer_levels in zip(op_indices, levels, strict=True):
                apply_color_ops(images, layer_op_indices, layer_levels)
        one_hot = F.one_hot(orientations, len(geometry.DIHEDRAL_GROUP))
        flags = torch.cat([one_hot[:, 1:2], is_augmented[:, None], one_hot[:, 2:]], 1)
        return images, move_to_device(flags.float(), images), matrices

    def _sample_orientations(self, batch_size: int) -> Tensor:
        """Return each image's index in `geometry.DIHEDRAL_GROUP`."""
        indices = sample_bernoulli_mask(batch_size, 0.5 * self.flip).long()
        if not (self.flip and self.dihedral):
            return indices
        height, width = self.shape
        others = torch.randint(2, 8 if height == width else 4, (batch_size,))
        return torch.where(sample_bernoulli_mask(batch_size, self.dihedral), others, indices)

    def _warp_subsets(
        self, images: Tensor, matrices: Tensor, flips: Tensor, is_augmented: Tensor
    ) -> Tensor:
        """Warp the augmented images, resize the others uncropped, and update their `matrices`."""
        cropped_indices, uncropped_indices = (
            mask.nonzero()[:, 0] for mask in (is_augmented, ~is_augmented)
        )
        images_to_crop, images_to_resize = (
            images.index_select(0, move_to_device(indices, images)).float()
            for indices in (cropped_indices, uncropped_indices)
        )
        zoom_amounts = sample_uniform(len(uncropped_indices), 2 * self.shift).clamp(min=0)
        uncropped_matrices = (
            geometry.sample_zoom_out_matrices(zoom_amounts) @ flips[uncropped_indices]
        )
        matrices[uncropped_indices] = uncropped_matrices
        # Downsample first: `warp_affine` does not antialias, so it could skip a small feature.
        if self.sharp and len(uncropped_indices):
            resized = F.interpolate(images_to_resize, self.shape, mode="bicubic", antialias=True)
            resized = resized.clamp_(0, 255)
        else:
            resized = F.adaptive_avg_pool2d(images_to_resize, self.shape)
        subsets = [
            geometry.warp_affine(images_to_crop, matrices[cropped_indices], self.shape),
            geometry.warp_affine(resized, uncropped_matrices, self.shape),
        ]
        original_order = torch.cat([cropped_indices, uncropped_indices]).argsort()
        return torch.cat(subsets).index_select(0, move_to_device(original_order, images))
