"""Necks that pool the last feature map into a vector, for MSCViT and MSCViT-Lean."""

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from .layers import init_release_weights, to_nhwc


@MODELS.register_module()
class MSCViTNeck(nn.Module):
    """The published neck, which applies a wide 1x1 convolution and global average pooling.

    Args:
        in_channels: Number of channels of the last feature map.
        out_channels: Length of the output feature vector.
    """

    def __init__(self, in_channels: int, out_channels: int = 1280) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.layers = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 1), nn.BatchNorm2d(out_channels), nn.SiLU()
        )
        self.apply(init_release_weights)

    def forward(self, inputs: tuple[Tensor, ...] | Tensor) -> tuple[Tensor]:
        feature_map = inputs if isinstance(inputs, Tensor) else inputs[-1]
        features = to_nhwc(self.layers(feature_map)).mean((1, 2))
        # Cast to the weights' dtype for heads that disable autocast, such as ArcFace.
        return (features.to(self.get_parameter("layers.0.weight")),)


@MODELS.register_module()
class GlobalMaxPooling(nn.Module):
    """A neck that returns each channel's maximum over the last feature map."""

    def forward(self, inputs: tuple[Tensor, ...] | Tensor) -> tuple[Tensor]:
        features = (inputs if isinstance(inputs, Tensor) else inputs[-1]).amax((2, 3))
        # Cast to at least float32 for heads that disable autocast, such as ArcFace.
        return (features.to(torch.promote_types(features.dtype, torch.float32)),)
