"""Backbones from timm, for pretrained networks and for baselines that mmpretrain lacks."""

import math
from typing import Any

import timm
import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from mscvit_mm.utils.errors import UserError

from .layers import to_nchw


def create_timm_model(name: str, **kwargs: Any) -> Any:
    """Create a timm model without its classifier.

    Args:
        name: timm model name, optionally with a pretrained tag.
        **kwargs: Arguments for `timm.create_model`.

    Returns:
        The model.

    Raises:
        UserError: If timm has no such model.
    """
    if name.partition(".")[0] not in timm.list_models():
        raise UserError(f"Unknown timm model {name!r}: see timm.list_models().")
    return timm.create_model(name, num_classes=0, **kwargs)


@MODELS.register_module()
class PooledTimmBackbone(nn.Module):
    """A randomly initialized timm network that includes its pooling, so it needs no neck.

    Only the arguments below are forwarded to timm, because others would let a checkpoint's
    architecture config specify a file or a download.

    Args:
        model_name: timm model name.
        img_size: Input size, for models that require a fixed size.
        drop_path_rate: Stochastic depth rate.
    """

    def __init__(
        self, model_name: str, img_size: int | None = None, drop_path_rate: float = 0.0
    ) -> None:
        super().__init__()
        self.name = model_name
        self.network = create_timm_model(
            model_name, img_size=img_size, drop_path_rate=drop_path_rate
        )

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.network(x),)


@MODELS.register_module()
class FrozenTimmBackbone(nn.Module):
    """A frozen timm network that extracts one feature vector per image.

    The vector concatenates the network's pooled features with the per-channel mean and standard
    deviation of its last feature map. The standard deviation captures small defects that pooling
    removes. This class never downloads weights.

    Args:
        model_name: timm model name.
        img_size: Input size, for models that require a fixed size.
        model_args: Numeric arguments of the architecture, such as its depth.
    """

    def __init__(
        self, model_name: str, img_size: int | None = None, model_args: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.name, options = f"frozen {model_name}", {**(model_args or {}), "img_size": img_size}
        self.network = create_timm_model(model_name, **options).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "FrozenTimmBackbone":
        """Stay in eval mode regardless of `mode`."""
        return super().train(False)

    def extract_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Extract the last feature map and the feature vectors.

        Args:
            x: Batch of normalized images.

        Returns:
            The feature map (B, C, H, W) and the feature vectors (B, D).
        """
        features = self.network.forward_features(x)
        pooled = self.network.forward_head(features, pre_logits=True)
        if features.ndim == 3:  # Class tokens come first, and are fewer than one row of patches.
            grid_size = math.isqrt(features.shape[1])
            features = to_nchw(
                features[:, -grid_size * grid_size :].unflatten(1, (grid_size, grid_size))
            )
        elif features.shape[1] == features.shape[2] != features.shape[3]:
            features = to_nchw(features)
        mean = features.mean((2, 3), keepdim=True)
        std = (features - mean).square().mean((2, 3)).add(1e-6).sqrt()
        return features, torch.cat([pooled, mean.flatten(1), std], 1)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.extract_features(x)[1],)
