"""Stems, and the downsampling layer between stages."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import GELU2d

# Luminance, red minus blue, and red plus blue minus twice green.
_OPPONENT_COLORS = ((1.0, 1.0, 1.0), (1.0, 0.0, -1.0), (1.0, -2.0, 1.0))
# The factor on the logits of the gate, which must settle before the bands are memorized.
_GATE_RATE = 12
_GATE_ENTROPY_WEIGHT = 0.1


def create_conv_stem(
    in_channels: int, out_channels: int, depth: int, stride: int, norm_first: bool
) -> nn.Sequential:
    """Create a stem of 3x3 convolutions, each followed by GELU and BatchNorm.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels of every convolution.
        depth: Number of convolutions.
        stride: Stride of the first convolution.
        norm_first: Whether BatchNorm precedes GELU.

    Returns:
        The stem.
    """
    layers: list[nn.Module] = []
    for channels, conv_stride in [(in_channels, stride)] + [(out_channels, 1)] * (depth - 1):
        act_and_norm = [GELU2d(), nn.BatchNorm2d(out_channels)]
        layers += [
            nn.Conv2d(channels, out_channels, 3, conv_stride, 1),
            *(act_and_norm[::-1] if norm_first else act_and_norm),
        ]
    return nn.Sequential(*layers)


class HaarStem(nn.Module):
    """A parameter-free stem that whitens each 2 x 2 patch.

    Whitening gives low-contrast edges the same magnitude as luminance from the first step. Haar
    wavelets of opponent colors approximate a patch's principal components, and require no data.
    Each subband is normalized to unit variance, and GELU is applied to it and to its negation.

    With `gated`, the channels compete for a fixed total weight. A network that learns from a few
    hundred images would otherwise memorize the bands that say nothing about the class.

    Args:
        in_channels: Number of input channels.
        stride: Stride between patches, 1 or 2.
        gated: Whether to learn a weight for each input channel.
    """

    filters: Tensor

    def __init__(self, in_channels: int, stride: int, gated: bool = False) -> None:
        super().__init__()
        color_basis = torch.tensor(_OPPONENT_COLORS) if in_channels == 3 else torch.eye(in_channels)
        haar_basis = F.normalize(torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
        filters = torch.einsum(
            "oc,ah,bw->oabchw", F.normalize(color_basis), haar_basis, haar_basis
        ).flatten(0, 2)
        self.register_buffer("filters", filters.contiguous(), persistent=False)
        # The large eps avoids amplifying a subband that contains only quantization noise.
        self.norm = nn.BatchNorm2d(len(filters), eps=5e-4, affine=False)
        self.gate = nn.Parameter(torch.zeros(in_channels)) if gated else None
        self.act, self.stride, self.out_channels = GELU2d(), stride, 2 * len(filters)

    def _compute_gate_log_probabilities(self) -> Tensor:
        assert self.gate is not None
        return (_GATE_RATE * self.gate).log_softmax(0)

    def compute_gate_loss(self) -> Tensor:
        """Return a penalty on the gate's entropy, which closes the bands that add little."""
        log_probabilities = self._compute_gate_log_probabilities()
        return -_GATE_ENTROPY_WEIGHT * (log_probabilities.exp() * log_probabilities).sum()

    def forward(self, x: Tensor) -> Tensor:
        pad_bottom, pad_right = (1 if self.stride == 1 else int(size) % 2 for size in x.shape[2:])
        if pad_bottom or pad_right:
            x = F.pad(x, (0, pad_right, 0, pad_bottom), mode="replicate")
            x = x.contiguous(memory_format=torch.channels_last)  # GPU padding drops the format.
        subbands = self.norm(F.conv2d(x, self.filters, stride=self.stride))
        if self.gate is not None:
            weights = self._compute_gate_log_probabilities().exp() * len(self.gate)
            subbands = subbands * weights.repeat_interleave(4)[:, None, None].to(subbands.dtype)
        return self.act(torch.cat([subbands, -subbands], 1))


class PooledConv(nn.Sequential):
    """A near-identity 3x3 convolution followed by max pooling, BatchNorm and GELU.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        pool_size: Kernel size and stride of the max pooling; 1 disables it.
    """

    def __init__(self, in_channels: int, out_channels: int, pool_size: int = 1) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
            *([nn.MaxPool2d(pool_size, ceil_mode=True)] if pool_size > 1 else []),
            nn.BatchNorm2d(out_channels),
            GELU2d(),
        )
        self.init_near_identity()

    @torch.no_grad()
    def init_near_identity(self) -> None:
        """Initialize the first filters as the identity, and the rest randomly."""
        weight = self.get_parameter("0.weight")
        nn.init.kaiming_uniform_(weight, a=5**0.5)  # torch's default, for the extra channels.
        # With more inputs than filters, as for many bands, the identity takes evenly spaced ones.
        out_channels, in_channels = weight.shape[:2]
        sources = torch.arange(0, in_channels, math.ceil(in_channels / out_channels))
        weight[: len(sources)] = 0
        weight[torch.arange(len(sources)), sources, 1, 1] = 1
