"""A plain convolutional network, the strongest baseline on small datasets."""

from collections.abc import Sequence

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from .stems import HaarStem, PooledConv


@MODELS.register_module()
class PlainCNN(nn.Module):
    """A `HaarStem` followed by stages of two convolutions with max pooling between them.

    Args:
        widths: Number of channels of each stage.
        stem_stride: Stride of the stem.
        in_channels: Number of input channels.
    """

    def __init__(
        self, widths: Sequence[int] = (64, 256, 256), stem_stride: int = 2, in_channels: int = 3
    ) -> None:
        super().__init__()
        self.stem = HaarStem(in_channels, stem_stride)
        self.stages = nn.Sequential(
            *(
                nn.Sequential(PooledConv(channels, width, pool_size=2), PooledConv(width, width))
                for channels, width in zip([self.stem.out_channels, *widths], widths, strict=False)
            )
        )

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.stages(self.stem(x.contiguous(memory_format=torch.channels_last))),)
