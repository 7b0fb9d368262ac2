"""The data preprocessor of both the paper's recipe and the fast recipe."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.models import ClsDataPreprocessor
from mmpretrain.registry import MODELS
from torch import Tensor

from mscvit_mm.structures import Targets
from mscvit_mm.utils.errors import UserError

from . import BatchAugment, erase_random_boxes, mix_batch
from .geometry import warp_affine

# The image size in each sixth of a run, as a fraction of the final size.
_PROGRESSIVE_SCALES = (1 / 3, 1 / 2, 1 / 2, 2 / 3, 2 / 3, 1)
_MIN_PROGRESSIVE_SIZE = 32  # Below this, the loss of accuracy outweighs the time saved.


def normalize_images(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Normalize images per channel.

    Args:
        images: (B, C, H, W) images of any dtype.
        mean: The means, broadcastable to `images`.
        std: The standard deviations, broadcastable to `images`.

    Returns:
        A new float tensor.
    """
    return (images.float() - mean).div_(std)


@MODELS.register_module()
class BatchPreprocessor(ClsDataPreprocessor):
    """A `ClsDataPreprocessor` that also accepts RGB batches with a single `labels` tensor.

    Args:
        augment: The arguments of `BatchAugment`, applied to `BatchLoader`'s uncropped images.
        erase_prob: The probability of random erasing, which follows normalization.
        mix_prob: The probability of Mixup or CutMix, sampled per image. The inherited
            `batch_augments` samples once per batch, as DeiT does.
        strength: A factor from 0 to 1 that scales all of the above, except flips and shifts.
        progressive: Whether to start training on smaller images and end at the size in `augment`.
            A sequence gives the scale factor in each of that many equal parts of the run.
        **kwargs: Passed to `ClsDataPreprocessor`.

    Attributes:
        progress: The completed fraction of the run, which sets the progressive image size.
    """

    def __init__(
        self,
        augment: dict[str, Any] | None = None,
        erase_prob: float = 0.0,
        mix_prob: float = 0.0,
        strength: float | None = 1.0,
        progressive: bool | Sequence[float] = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        strength = 1.0 if strength is None else strength
        self.augment = BatchAugment(**augment).with_strength(strength) if augment else None
        self.progressive, self.progress = progressive, 1.0
        self.erase_prob = erase_prob * strength
        self.mix_prob = mix_prob * strength

    def get_scale(self, progress: float) -> float:
        """Return the scale factor of progressive resizing.

        Args:
            progress: The completed fraction of the run.

        Returns:
            The image size at `progress` over the final image size.
        """
        if not (self.progressive and self.augment):
            return 1.0
        scales = _PROGRESSIVE_SCALES if isinstance(self.progressive, int) else self.progressive
        scale = scales[min(int(progress * len(scales)), len(scales) - 1)]
        final_size = min(self.augment.shape)
        scaled_size = max(_MIN_PROGRESSIVE_SIZE, 16 * math.ceil(scale * final_size / 16))
        return min(1.0, scaled_size / final_size)

    def _scale_shape(self, shape: Sequence[int]) -> list[int]:
        """Scale `shape` by the current factor of progressive resizing."""
        return [round(length * self.get_scale(self.progress)) for length in shape]

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Move a batch to the device, then augment and normalize it."""
        if "labels" not in data:  # An mmpretrain batch, with a DataSample for each image.
            batch = super().forward(data, training)
            if training and (self.augment or self.mix_prob):
                raise UserError(
                    "data_preprocessor.augment and data_preprocessor.mix_prob require "
                    "MSCViTRunner and its default collate_fn."
                )
            if training:
                erase_random_boxes(batch["inputs"], self.erase_prob)
            elif self.get_scale(self.progress) < 1:
                # Metrics are meaningless at an image size that training has not reached.
                shape = self._scale_shape(batch["inputs"].shape[2:])
                batch["inputs"] = F.interpolate(batch["inputs"], shape, mode="bilinear")
            return batch

        images, labels = (
            data[key].to(self.device, non_blocking=True) for key in ("inputs", "labels")
        )
        with torch.autocast("cpu", enabled=False):  # Autocast would round the affine matrices.
            augment_flags, teacher_features = None, data.get("teacher_features")
            # This replaces a pipeline, so it ignores `training` and also runs for PreciseBNHook.
            if self.augment:
                augment = replace(self.augment, size=self._scale_shape(self.augment.shape))
                aspect_ratios = data.get("aspect_ratios", torch.ones(len(images)))
                images, augment_flags, matrices = augment.apply_with_metadata(images, aspect_ratios)
                if teacher_features:
                    grids = teacher_features["grids"]
                    warped_grids = warp_affine(grids, matrices, grids.shape[2:])
                    teacher_features = {**teacher_features, "grids": warped_grids}
            images = (images if self.to_rgb else images.flip(1)).float()
            if self._enable_normalize:
                images = normalize_images(images, self.mean, self.std)
            scores = (F.one_hot(labels, self.num_classes) if labels.ndim == 1 else labels).float()
            scores = data.get("scores", scores)
            if training:
                images = erase_random_boxes(images, self.erase_prob)
                if self.mix_prob:
                    images, scores = mix_batch(images, scores, self.mix_prob)
                if self.batch_augments:
                    images, scores = self.batch_augments(images, scores)
        images = images.contiguous(memory_format=torch.channels_last)  # For the baseline models.
        is_soft = bool(self.mix_prob or self.to_onehot or teacher_features)
        targets = Targets(labels, scores, is_soft, augment_flags, teacher_features)
        return {"inputs": images, "data_samples": targets}
