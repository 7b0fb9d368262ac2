"""Lightweight multi-scale self-attention (LMSSA)."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mscvit_mm.utils.errors import UserError

from .layers import create_conv_norm_gelu, get_static_shape, is_cpu_training, to_nchw, to_nhwc

# The operation of a head group: attention to the feature map downsampled by a ratio R, attention
# without downsampling ("plain"), or a 3x3 convolution ("conv").
HeadGroupSpec = int | Literal["plain", "conv"]
# Attention scores per chunk on a CPU: 4 MB in bfloat16, which fits in the cache.
_MAX_SCORES_PER_CHUNK = 2**21


def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute scaled dot-product attention with the fastest kernel for the device.

    Args:
        q: Queries of shape (batch, heads, query tokens, channels).
        k: Keys of shape (batch, heads, key tokens, channels).
        v: Values with the shape of `k`.

    Returns:
        A tensor with the shape of `q`.
    """
    if torch.compiler.is_exporting():  # The exporter's attention adds copy and shape operators.
        return _compute_unfused_attention(q, k * q.shape[3] ** -0.5, v)
    if q.is_cuda and (padding := -q.shape[3] % 8):
        # The fused kernels require a multiple of 8 channels; zero padding preserves dot products.
        scale = q.shape[3] ** -0.5
        q, k, v = (F.pad(tensor, (0, padding)) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, scale=scale)[..., :-padding]
    if not (is_cpu_training(q) and q.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v)
    # The fused CPU kernel's bfloat16 backward pass is 2 to 10 times slower than matmul (Zen 5).
    k = k * q.shape[3] ** -0.5
    chunk_size = max(1, _MAX_SCORES_PER_CHUNK // (q.shape[1] * q.shape[2] * k.shape[2]))
    if 4 * chunk_size > len(q):
        return _compute_unfused_attention(q, k, v)
    # Recomputing the scores of a chunk costs no more than reading them from main memory.
    chunks = zip(q.split(chunk_size), k.split(chunk_size), v.split(chunk_size), strict=True)
    return torch.cat(
        [checkpoint(_compute_unfused_attention, *chunk, use_reentrant=False) for chunk in chunks]
    )


def _compute_unfused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute attention with matrix products; `k` must already be scaled."""
    if k.shape[2] < 32:  # Too few keys to fill a vector register: make the query axis innermost.
        return (k @ q.mT).softmax(2).mT @ v
    return (q @ k.mT).softmax(3) @ v


class SpatialReduction(nn.Conv2d):
    """An R x R convolution of stride R that downsamples the source of keys and values.

    Args:
        channels: Number of input and output channels.
        ratio: Reduction ratio R.
        dense: Whether the convolution is dense instead of depthwise.
    """

    def __init__(self, channels: int, ratio: int, dense: bool) -> None:
        super().__init__(channels, channels, ratio, ratio, groups=1 if dense else channels)

    def forward(self, x: Tensor) -> Tensor:
        ratio = self.stride[0]
        if self.groups == 1 or ratio == 1 or not is_cpu_training(x):
            return super().forward(x)
        # oneDNN has a fast backward kernel at these sizes only for dense convolutions.
        diagonal = torch.eye(self.groups, dtype=self.weight.dtype)[..., None, None]
        return F.conv2d(x, self.weight * diagonal, self.bias, ratio)


class AttentionHeadGroup(nn.Module):
    """A group of heads that compute their keys and values at the same scale.

    Args:
        channels: Number of input channels.
        group_channels: Total number of channels of the heads in this group.
        head_dim: Number of channels per head.
        reduce: Module that downsamples the input before the key-value projection.
    """

    def __init__(
        self, channels: int, group_channels: int, head_dim: int, reduce: nn.Module
    ) -> None:
        super().__init__()
        self.group_channels, self.head_dim = group_channels, head_dim
        self.reduce = reduce
        self.kv = nn.Linear(channels, 2 * group_channels)

    def forward(self, x: Tensor, queries: Tensor) -> Tensor:
        """Map `x` (B, C, H, W) and `queries` (B, H, W, C/n) to (B, H, W, C/n), for n groups."""
        keys, values = self.kv(to_nhwc(self.reduce(x))).split(self.group_channels, 3)
        q, k, v = (self._split_heads(tensor) for tensor in (queries, keys, values))
        return compute_attention(q, k, v).transpose(1, 2).reshape(-1, *get_static_shape(queries))

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape (B, H, W, C) to (B, heads, H * W, head_dim)."""
        height, width, channels = get_static_shape(x)
        num_heads = channels // self.head_dim
        return x.reshape(-1, height * width, num_heads, self.head_dim).transpose(1, 2)


class ConvHeadGroup(nn.Module):
    """A group of heads that apply a 3x3 convolution instead of attention.

    As in the official release, its queries are computed but unused.

    Args:
        channels: Number of input channels.
        group_channels: Number of output channels.
    """

    def __init__(self, channels: int, group_channels: int) -> None:
        super().__init__()
        self.reduce = create_conv_norm_gelu(nn.Conv2d(channels, group_channels, 3, padding=1))

    def forward(self, x: Tensor, queries: Tensor) -> Tensor:
        return to_nhwc(self.reduce(x))


class LMSSA(nn.Module):
    """Self-attention with equally sized head groups, each of which has its own scale.

    Args:
        channels: Number of input and output channels.
        num_heads: Total number of heads.
        shares: For each head group, a reduction ratio, 'plain' or 'conv'.
        dense_reduction: Whether the reduction convolutions are dense instead of depthwise.

    Raises:
        UserError: If `len(shares)` does not divide `num_heads`, or no group applies attention.
    """

    def __init__(
        self,
        channels: int,
        num_heads: int,
        shares: Sequence[HeadGroupSpec],
        dense_reduction: bool = False,
    ) -> None:
        super().__init__()
        if not shares or num_heads % len(shares) or all(spec == "conv" for spec in shares):
            raise UserError(
                f"Invalid shares={shares} for heads={num_heads}: the number of entries must divide "
                "heads, and at least one entry must differ from 'conv'."
            )
        group_channels, head_dim = channels // len(shares), channels // num_heads
        self.group_channels = group_channels
        self.q = nn.Linear(channels, channels)
        self.shares = nn.ModuleList()
        for spec in shares:
            if spec == "conv":
                self.shares.append(ConvHeadGroup(channels, group_channels))
            elif spec == "plain":
                self.shares.append(
                    AttentionHeadGroup(channels, group_channels, head_dim, nn.Identity())
                )
            else:
                reduce = create_conv_norm_gelu(SpatialReduction(channels, spec, dense_reduction))
                self.shares.append(AttentionHeadGroup(channels, group_channels, head_dim, reduce))

    def forward(self, x: Tensor) -> Tensor:
        queries = self.q(to_nhwc(x)).split(self.group_channels, 3)
        outputs = [group(x, q) for group, q in zip(self.shares, queries, strict=True)]
        return to_nchw(torch.cat(outputs, 3))
