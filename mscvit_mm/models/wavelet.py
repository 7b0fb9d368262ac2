"""WTConv (Finder et al., ECCV 2024), which applies depthwise convolutions to a wavelet pyramid."""

import pywt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mscvit_mm.utils.errors import UserError

from .layers import FusedDepthwiseConv, get_static_shape, to_nchw, to_nhwc


def _create_subband_filters(low_pass: list[float], high_pass: list[float]) -> Tensor:
    """Return the four 2-D subband filters, in the order of `pywt.dwt2`."""
    low, high = torch.tensor([low_pass, high_pass], dtype=torch.float64)
    pairs = ((low, low), (high, low), (low, high), (high, high))
    return torch.stack(
        [torch.outer(vertical, horizontal) for vertical, horizontal in pairs]
    ).float()


class WaveletTransform(nn.Module):
    """One level of `pywt.dwt2(mode="zero")`, which maps channel c to channels 4c to 4c + 3.

    Args:
        channels: Number of input channels.
        wavelet: Name of a discrete PyWavelets wavelet.
        grouped: Whether to use a grouped convolution even for the Haar wavelet.

    Raises:
        UserError: If `wavelet` is unknown.
    """

    analysis: Tensor
    synthesis: Tensor

    def __init__(self, channels: int, wavelet: str, grouped: bool = False) -> None:
        super().__init__()
        self.channels, self.wavelet = channels, wavelet
        if wavelet not in pywt.wavelist(kind="discrete"):
            raise UserError(f"Unknown wavelet {wavelet!r}: see pywt.wavelist(kind='discrete').")
        filter_bank = pywt.Wavelet(wavelet)
        self.padding = filter_bank.dec_len - 2
        # Haar runs as a dense conv that is mostly zeros: libraries have fast dense kernels, but
        # none for groups of 1 input and 4 output channels. Longer filters would be too large.
        self.groups = channels if grouped or self.padding else 1
        channel_matrix = torch.eye(channels) if self.groups == 1 else torch.ones(channels, 1)
        for name, filters in (
            (
                "analysis",
                _create_subband_filters(filter_bank.dec_lo[::-1], filter_bank.dec_hi[::-1]),
            ),
            ("synthesis", _create_subband_filters(filter_bank.rec_lo, filter_bank.rec_hi)),
        ):
            weight = torch.einsum("oi,bhw->obihw", channel_matrix, filters).flatten(0, 1)
            self.register_buffer(name, weight.contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        _, height, width = get_static_shape(x)
        if height % 2 or width % 2:
            x = F.pad(x, (0, width % 2, 0, height % 2))
        return F.conv2d(x, self.analysis, stride=2, padding=self.padding, groups=self.groups)

    def apply_inverse(self, subbands: Tensor, height: int, width: int) -> Tensor:
        """Reconstruct a feature map from its subbands.

        Args:
            subbands: Tensor in the layout that `forward` returns.
            height: Height of the original feature map.
            width: Width of the original feature map.

        Returns:
            A tensor of shape (B, channels, height, width).
        """
        x = F.conv_transpose2d(
            subbands, self.synthesis, stride=2, padding=self.padding, groups=self.groups
        )
        return x[..., :height, :width] if height % 2 or width % 2 else x


class ScaledDepthwiseConv(FusedDepthwiseConv, nn.Conv2d):
    """A depthwise 3x3 convolution with a learned per-channel scale fused into its kernel.

    Args:
        channels: Number of input and output channels.
        scale: Initial value of the scale.
        bias: Whether the convolution has a bias.
    """

    def __init__(self, channels: int, scale: float, bias: bool) -> None:
        super().__init__(channels, channels, 3, padding=1, groups=channels, bias=bias)
        # 4-D as in the official release, where this shape makes it subject to weight decay.
        self.scale = nn.Parameter(torch.full((channels, 1, 1, 1), scale))

    def get_fused_kernel(self) -> tuple[Tensor, Tensor | None]:
        bias = None if self.bias is None else self.bias * self.scale.flatten()
        return self.weight * self.scale, bias


class WaveletLevel(nn.Module):
    """One level of the wavelet pyramid.

    It decomposes its input into four subbands, filters them, adds the output of the deeper levels
    to the low-pass subband, and applies the inverse transform.

    Args:
        transform: Wavelet transform shared by all levels.
        channels: Number of input and output channels.
        levels: Number of remaining levels, including this one.
    """

    def __init__(self, transform: WaveletTransform, channels: int, levels: int) -> None:
        super().__init__()
        self.transform = transform
        self.conv = ScaledDepthwiseConv(4 * channels, scale=0.1, bias=False)
        self.deeper = WaveletLevel(transform, channels, levels - 1) if levels > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        subbands = self.transform(x)
        filtered = self.conv(subbands)
        if self.deeper is not None:
            low_pass = self.deeper(to_nchw(to_nhwc(subbands)[..., ::4].contiguous()))
            padded_low_pass = F.pad(to_nhwc(low_pass).unsqueeze(4), (0, 3))
            channels, height, width = get_static_shape(subbands)
            filtered = filtered + to_nchw(padded_low_pass.view(-1, height, width, channels))
        return self.transform.apply_inverse(filtered, *get_static_shape(x)[1:])


class WTConv(nn.Module):
    """The sum of depthwise convolutions of the input and of its wavelet subbands.

    Args:
        channels: Number of input and output channels.
        wavelet: Name of a discrete PyWavelets wavelet.
        levels: Number of wavelet levels; 0 disables the pyramid.
    """

    def __init__(self, channels: int, wavelet: str = "db1", levels: int = 5) -> None:
        super().__init__()
        self.base = ScaledDepthwiseConv(channels, scale=1.0, bias=True)
        transform = WaveletTransform(channels, wavelet)
        self.pyramid = WaveletLevel(transform, channels, levels) if levels else None

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) if self.pyramid is None else self.base(x) + self.pyramid(x)
