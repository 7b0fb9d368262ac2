"""The MSCViT block: LFE, LMSSA in parallel with CFF, and a convolutional feed-forward network."""

from functools import partial
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from mscvit_mm.utils.errors import UserError

from .archs import Arch, ModuleConfig
from .attention import LMSSA
from .layers import (
    FusedDepthwiseConv,
    GELU2d,
    LayerNorm2d,
    Linear2d,
    ResidualDepthwiseConv,
    create_conv_norm_gelu,
)
from .wavelet import WTConv


def _build_part(cfg: ModuleConfig, build_default: partial[Any]) -> nn.Module:
    """Build the module of `cfg` with the channels of the default part, or else that part."""
    if not cfg:
        return build_default()
    arguments = dict(cfg)
    name = arguments.pop("type", None)
    module_class = MODELS.get(name) if isinstance(name, str) else name
    if not callable(module_class):
        raise UserError(f"{name!r} is not registered in MODELS. Add its module to custom_imports.")
    module = module_class(build_default.args[0], **arguments)
    for layer in module.modules():
        layer.is_replacement = True  # `init_release_weights` leaves it as it is.
    return module


class LFE(FusedDepthwiseConv):
    """Local feature extraction as in the official release, `dw1x1(dw3x3(x) + x)`.

    It runs as a single convolution.

    Args:
        channels: Number of input and output channels.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = ResidualDepthwiseConv(channels)
        self.scale = nn.Conv2d(channels, channels, 1, groups=channels)

    def get_fused_kernel(self) -> tuple[Tensor, Tensor | None]:
        (weight, bias), scale = self.conv.get_fused_kernel(), self.scale.weight
        return weight * scale, bias * scale.flatten() + self.scale.bias  # type: ignore[operator]


class PaperLFE(nn.Module):
    """Local feature extraction as defined by Eq. 1 of the paper.

    Args:
        channels: Number of input and output channels.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
            nn.BatchNorm2d(channels),
            nn.GELU(),
            nn.Conv2d(channels, channels, 1, groups=channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class CFF(nn.Module):
    """Convolutional feature fusion, which applies WTConv and then a dense convolution.

    Args:
        channels: Number of input and output channels.
        kernel_size: Kernel size of the dense convolution.
        wavelet: Name of a discrete PyWavelets wavelet.
        levels: Number of wavelet levels.
    """

    def __init__(self, channels: int, kernel_size: int, wavelet: str, levels: int) -> None:
        super().__init__()
        self.wtconv = WTConv(channels, wavelet, levels)
        self.fuse = create_conv_norm_gelu(
            nn.Conv2d(channels, channels, kernel_size, padding=kernel_size // 2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.fuse(self.wtconv(x))


class Mixer(nn.Module):
    """A token mixer that applies CFF to the first quarter of the channels and LMSSA to the rest.

    Args:
        arch: Architecture settings.
        stage_index: Stage index, from 0 to 3.
    """

    def __init__(self, arch: Arch, stage_index: int) -> None:
        super().__init__()
        channels, levels = arch.widths[stage_index], arch.wavelet_levels[stage_index]
        cff_channels = channels // 4 if arch.cff else 0
        self.split_sizes = [cff_channels, channels - cff_channels]
        kernel_size = arch.cff_kernels[stage_index]
        build_cff = partial(CFF, cff_channels, kernel_size, arch.wavelet, levels)
        self.cff = _build_part(arch.cff_cfg[stage_index], build_cff) if arch.cff else None
        num_heads, shares = arch.heads[stage_index], arch.shares[stage_index]
        build_lmssa = partial(LMSSA, self.split_sizes[1], num_heads, shares, arch.dense_reduction)
        self.lmssa = _build_part(arch.attention_cfg[stage_index], build_lmssa)
        self.proj = Linear2d(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        if self.cff is None:
            return self.proj(self.lmssa(x))
        cff_input, lmssa_input = (
            chunk.contiguous(memory_format=torch.channels_last)
            for chunk in x.split(self.split_sizes, 1)
        )
        return self.proj(torch.cat([self.lmssa(lmssa_input), self.cff(cff_input)], 1))


class FFN(nn.Sequential):
    """A feed-forward network with a residual depthwise convolution between two 1x1 convolutions.

    Args:
        channels: Number of input and output channels.
        expansion_ratio: Ratio of hidden channels to `channels`.
    """

    def __init__(self, channels: int, expansion_ratio: int) -> None:
        hidden_channels = expansion_ratio * channels
        super().__init__(
            nn.Conv2d(channels, hidden_channels, 1),
            GELU2d(),
            nn.BatchNorm2d(hidden_channels),
            ResidualDepthwiseConv(hidden_channels),
            GELU2d(),
            nn.BatchNorm2d(hidden_channels),
            nn.Conv2d(hidden_channels, channels, 1),
            nn.BatchNorm2d(channels),
        )


class FusedFFN(nn.Sequential):
    """An FFN whose first two convolutions are replaced by a dense 3x3, as in EfficientNetV2.

    On a large feature map with few channels, the extra arithmetic costs less than the memory
    traffic that it saves.

    Args:
        channels: Number of input and output channels.
        expansion_ratio: Ratio of hidden channels to `channels`.
    """

    def __init__(self, channels: int, expansion_ratio: int) -> None:
        hidden_channels = expansion_ratio * channels
        super().__init__(
            nn.Conv2d(channels, hidden_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(hidden_channels),
            GELU2d(),
            nn.Conv2d(hidden_channels, channels, 1, bias=False),
            nn.BatchNorm2d(channels),
        )


class Block(nn.Module):
    """An MSCViT block, which applies LFE, a residual token mixer and a residual FFN.

    Args:
        arch: Architecture settings.
        stage_index: Stage index, from 0 to 3.
        drop_path_rate: Stochastic depth rate of both residual branches.
    """

    def __init__(self, arch: Arch, stage_index: int, drop_path_rate: float) -> None:
        super().__init__()
        self.keep_prob, channels = 1 - drop_path_rate, arch.widths[stage_index]
        lfe_class = {"release": LFE, "paper": PaperLFE, None: nn.Identity}[arch.lfe]
        self.lfe = _build_part(arch.lfe_cfg[stage_index], partial(lfe_class, channels))
        self.norm1 = LayerNorm2d(channels, eps=1e-6)
        self.mixer = Mixer(arch, stage_index)
        self.norm2 = LayerNorm2d(channels, eps=1e-6)
        ffn_class = FusedFFN if stage_index < arch.fused_stages else FFN
        build_ffn = partial(ffn_class, channels, arch.ffn_ratios[stage_index])
        self.ffn = _build_part(arch.ffn_cfg[stage_index], build_ffn)

    def forward(self, x: Tensor) -> Tensor:
        x = self.lfe(x)
        x = self._add_residual(x, self.mixer(self.norm1(x)))
        return self._add_residual(x, self.ffn(self.norm2(x)))

    def _add_residual(self, x: Tensor, branch: Tensor) -> Tensor:
        """Add `branch` to `x`, with stochastic depth during training."""
        if not self.training or self.keep_prob == 1:
            return x + branch
        scaled_mask = (
            branch.new_empty(x.shape[0], 1, 1, 1).bernoulli_(self.keep_prob) / self.keep_prob
        )
        return x + branch * scaled_mask

    @torch.no_grad()
    def init_near_identity(self) -> None:
        """Initialize near the identity; the published LFE attenuates its input in each block."""
        if isinstance(self.lfe, LFE):
            self.lfe.scale.weight.fill_(1)
        if isinstance(self.ffn, FFN | FusedFFN):
            self.ffn[-1].get_parameter("weight").fill_(0.2)
