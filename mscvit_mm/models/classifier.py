"""A classifier with horizontal-flip test-time augmentation."""

from typing import Any

import torch
from mmpretrain.models import ImageClassifier
from mmpretrain.registry import MODELS
from torch import Tensor

from .head import FlipAveragedFeatures
from .stems import HaarStem


@MODELS.register_module()
class MirrorClassifier(ImageClassifier):
    """A classifier that averages the features of each image and its horizontal flip.

    Averaging applies only in eval mode, and doubles the computation.

    Args:
        mirror: False disables averaging, for a network trained without horizontal flips.
    """

    def __init__(self, *args: Any, mirror: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mirror = mirror

    def loss(self, inputs: Tensor, data_samples: Any) -> dict[str, Tensor]:
        """Compute the head's losses, and the penalty of a gated stem."""
        losses, stem = super().loss(inputs, data_samples), getattr(self.backbone, "stem", None)
        if isinstance(stem, HaarStem) and stem.gate is not None:
            losses["loss_gate"] = stem.compute_gate_loss()
        return losses

    def extract_feat(self, inputs: Tensor, stage: str = "neck") -> Any:
        """Extract features, with flip averaging if enabled and `stage` is 'neck'."""
        if self.training or not self.mirror or stage != "neck":
            return super().extract_feat(inputs, stage)
        features = super().extract_feat(torch.cat([inputs, inputs.flip(3)]))[-1]
        original, flipped = features.unflatten(0, (2, -1))
        averaged = FlipAveragedFeatures([(original + flipped) / 2])
        averaged.flipped = flipped
        return averaged


def get_network_name(classifier: ImageClassifier) -> str:
    """Get the display name of a network, which distinguishes MSCViT-Lean from MSCViT.

    Args:
        classifier: Classifier to name.

    Returns:
        The backbone's `name` attribute, or else its class name.
    """
    return str(getattr(classifier.backbone, "name", type(classifier.backbone).__name__))
