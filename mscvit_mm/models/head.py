"""A linear head that takes a batch's labels as one tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.models import LinearClsHead
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample, label_to_onehot
from torch import Tensor, nn

from mscvit_mm.structures import Targets

from .layers import init_release_weights


class FlipAveragedFeatures(tuple[Tensor, ...]):
    """A neck's output whose one entry is the mean of an image's features and its horizontal flip's.

    Attributes:
        flipped: The features of the flipped image.
    """

    flipped: Tensor | None = None


@MODELS.register_module()
class BatchLinearHead(LinearClsHead):
    """A `LinearClsHead` whose loss does not require a `DataSample` for each training image.

    It accepts `Targets`, class indices (B,), class probabilities (B, classes) or `DataSample`s.

    Args:
        for_alterations: Add logit corrections that apply only to augmented training images. A
            flip, a crop or color jitter may change an image's class. The corrections absorb that
            change, so `fc` remains correct for unaugmented images.
        for_mirrors: Retain the correction for flipped images after training, so that flip
            averaging is correct even if a horizontal flip changes the class.
        for_dihedral: With `for_alterations`, add a correction for each other flip and turn.
    """

    def __init__(
        self,
        *args: Any,
        init_cfg: Any = None,
        for_alterations: bool = False,
        for_mirrors: bool = False,
        for_dihedral: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, init_cfg=init_cfg, **kwargs)
        init_release_weights(self.fc)
        # One for each column of the augmentation flags, except the one that `mirror` provides.
        correction_count = (8 if for_dihedral else 2) - for_mirrors
        self.mirror = self._build_correction_layer(1) if for_mirrors else None
        self.training_only = (
            self._build_correction_layer(correction_count) if for_alterations else None
        )

    def _build_correction_layer(self, correction_count: int) -> nn.Linear:
        """Build a zero-initialized layer that outputs `correction_count` vectors of logits."""
        layer = nn.Linear(self.in_channels, correction_count * self.num_classes)
        for param in layer.parameters():
            nn.init.zeros_(param)
        return layer

    def forward(self, feats: tuple[Tensor, ...]) -> Tensor:
        """Return the (B, classes) logits, with the flip correction for flip-averaged features."""
        logits = super().forward(feats)
        if self.mirror is not None and (flipped := getattr(feats, "flipped", None)) is not None:
            logits = logits + self.mirror(self.pre_logits((flipped,))) / 2
        return logits

    def loss(self, feats: tuple[Tensor], data_samples: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Compute the loss, with the corrections for each image's augmentations."""
        logits, flags = self(feats), getattr(data_samples, "augmentation_flags", None)
        layers = [layer for layer in (self.mirror, self.training_only) if layer is not None]
        if layers:
            corrections = torch.cat([layer(self.pre_logits(feats)) for layer in layers], 1)
            corrections = corrections.unflatten(1, (-1, self.num_classes))
            mask = 0 if flags is None else flags[:, : corrections.shape[1], None]
            logits = logits + (corrections * mask).sum(1)
        return self._get_loss(logits, data_samples, **kwargs)

    def _get_loss(self, cls_score: Tensor, data_samples: Any, **kwargs: Any) -> dict[str, Tensor]:
        targets = data_samples
        if isinstance(targets, Targets) and not self.cal_acc:
            targets = targets.scores
        if not isinstance(targets, Tensor):
            return super()._get_loss(cls_score, targets, **kwargs)
        if targets.ndim == 1:  # mmpretrain's one-hot conversion synchronizes with the GPU.
            targets = F.one_hot(targets, self.num_classes).float()
        return {"loss": self.loss_module(cls_score.float(), targets, **kwargs)}


@MODELS.register_module()
class BatchMultiLabelHead(BatchLinearHead):
    """A `BatchLinearHead` with a sigmoid for each class, for any number of labels per image."""

    def _get_loss(self, cls_score: Tensor, data_samples: Any, **kwargs: Any) -> dict[str, Tensor]:
        if not isinstance(data_samples, Targets | Tensor):
            one_hots = (label_to_onehot(s.gt_label, self.num_classes) for s in data_samples)
            data_samples = torch.stack(list(one_hots)).float()
        return super()._get_loss(cls_score, data_samples, **kwargs)

    def _get_predictions(self, cls_score: Tensor, data_samples: Any) -> list[DataSample]:
        scores = cls_score.sigmoid()
        samples = [
            DataSample() if sample is None else sample
            for sample in data_samples or [None] * len(scores)
        ]
        for sample, score, mask in zip(samples, scores, (scores >= 0.5).cpu(), strict=True):
            sample.set_pred_score(score).set_pred_label(mask.nonzero()[:, 0])
        return samples
