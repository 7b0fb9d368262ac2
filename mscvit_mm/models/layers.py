"""Basic layers and tensor utilities shared by the blocks.

Every feature map has the shape (batch, channels, height, width) and the channels-last memory
format, so that convolutions, LayerNorm and linear layers all read it without a copy.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def to_nhwc(x: Tensor) -> Tensor:
    """Return a (B, H, W, C) view of the (B, C, H, W) tensor `x`."""
    return x.permute(0, 2, 3, 1)


def to_nchw(x: Tensor) -> Tensor:
    """Return a (B, C, H, W) view of the (B, H, W, C) tensor `x`."""
    return x.permute(0, 3, 1, 2)


def get_static_shape(x: Tensor) -> list[int]:
    """Get a shape as Python integers, so that an exported graph needs no shape operators.

    Args:
        x: Tensor whose first dimension is the batch.

    Returns:
        The shape of `x` without the batch dimension.
    """
    return [int(size) for size in x.shape[1:]]


def is_cpu_training(x: Tensor) -> bool:
    """Check whether oneDNN's backward kernels, some of which are very slow, will process `x`.

    Args:
        x: Input of a layer.

    Returns:
        True if `x` is on the CPU and requires a gradient.
    """
    return x.requires_grad and x.device.type == "cpu"


def apply_depthwise_conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a zero-padded depthwise 3x3 convolution.

    Args:
        x: Input of shape (B, C, H, W).
        weight: Kernel of shape (C, 1, 3, 3).
        bias: Optional bias of shape (C,).

    Returns:
        A tensor with the shape of `x`.
    """
    if is_cpu_training(x) and min(x.shape[2:]) < 3:
        # oneDNN's weight gradient is 50 times slower on inputs smaller than the kernel (Zen 5).
        padded = to_nchw(F.pad(to_nhwc(x), (0, 0, 1, 1, 1, 1)))
        return F.conv2d(padded, weight, bias, groups=weight.shape[0])
    return F.conv2d(x, weight, bias, padding=1, groups=weight.shape[0])


class FusedDepthwiseConv(nn.Module):
    """Base class for published layer sequences that run as one equivalent depthwise 3x3 conv.

    Attributes:
        prepared_kernel: Its `weight` and `bias` inside `prepare_weights`, and else empty.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.prepared_kernel: dict[str, Any] = {}

    def get_fused_kernel(self) -> tuple[Tensor, Tensor | None]:
        """Compute the equivalent weight and bias, each channel from its own parameters only."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        kernel = self.prepared_kernel.values() or self.get_fused_kernel()
        return apply_depthwise_conv3x3(input, *kernel)


class ResidualDepthwiseConv(FusedDepthwiseConv, nn.Conv2d):
    """A layer that computes `dw3x3(x) + x` by adding 1 to the center of the kernel.

    Args:
        channels: Number of input and output channels.
    """

    identity_kernel: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1, groups=channels)
        self.register_buffer(
            "identity_kernel", F.pad(torch.ones(1, 1), (1, 1, 1, 1)), persistent=False
        )

    def get_fused_kernel(self) -> tuple[Tensor, Tensor | None]:
        return self.weight + self.identity_kernel, self.bias


class GELU2d(nn.GELU):
    """GELU for feature maps.

    oneDNN's kernel, which is 1.6 times faster on Zen 5, is used only for a (B, H, W, C) view.
    """

    def forward(self, x: Tensor) -> Tensor:
        return to_nchw(super().forward(to_nhwc(x)))


class LayerNorm2d(nn.LayerNorm):
    """LayerNorm over the channels of a feature map."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            # Autocast would convert the feature map to float32, and the next layers back again.
            weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
            with torch.autocast("cuda", enabled=False):
                return to_nchw(F.layer_norm(to_nhwc(x), weight.shape, weight, bias, self.eps))
        if is_cpu_training(x) and x.shape[1] < 16:
            # The bfloat16 kernel is up to 5 times slower with fewer than 16 channels (Zen 5).
            return to_nchw(super().forward(to_nhwc(x).to(self.weight))).to(x.dtype)
        return to_nchw(super().forward(to_nhwc(x)))


class Linear2d(nn.Linear):
    """A linear layer over the channels of a feature map."""

    def forward(self, x: Tensor) -> Tensor:
        return to_nchw(super().forward(to_nhwc(x)))


def create_conv_norm_gelu(conv: nn.Conv2d) -> nn.Sequential:
    """Append LayerNorm and GELU to a convolution.

    Args:
        conv: First layer.

    Returns:
        The sequence of the three layers.
    """
    return nn.Sequential(conv, LayerNorm2d(conv.out_channels), GELU2d())


def replace_norms(module: nn.Module, norm_class: type, build: Callable[[int], nn.Module]) -> None:
    """Replace every affine normalization layer of a class, in place.

    Args:
        module: Root of the module tree to convert.
        norm_class: The class to replace.
        build: Returns the new layer, given the number of channels.
    """
    for name, child in module.named_children():
        if isinstance(child, norm_class) and isinstance(child.weight, Tensor):
            setattr(module, name, build(len(child.weight)))
        replace_norms(child, norm_class, build)


def run_checkpointed(module: nn.Module, x: Tensor) -> Tensor:
    """Run a module with activation checkpointing, updating BatchNorm statistics only once.

    Args:
        module: Module to recompute in the backward pass.
        x: Input of `module`.

    Returns:
        The result of `module(x)`.
    """

    @contextlib.contextmanager
    def preserve_batch_norm_statistics() -> Iterator[None]:
        norms = [m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        saved_buffers = [
            (norm, name, value)
            for norm in norms
            for name, value in norm.named_buffers(recurse=False)
        ]
        for norm, name, value in saved_buffers:
            setattr(norm, name, value.clone())
        try:
            yield
        finally:
            for norm, name, value in saved_buffers:
                setattr(norm, name, value)

    if torch.compiler.is_compiling():  # A compiled graph already updates each buffer only once.
        return checkpoint(module, x, use_reentrant=False)
    contexts = (contextlib.nullcontext(), preserve_batch_norm_statistics())
    return checkpoint(module, x, use_reentrant=False, context_fn=lambda: contexts)


def init_release_weights(module: nn.Module) -> None:
    """Initialize a linear or convolutional layer as the official release does.

    Args:
        module: Layer passed by `Module.apply`. Other layer types, and the layers of a user's
            replacement for a part of the block, are left unchanged.
    """
    if getattr(module, "is_replacement", False):
        return
    if isinstance(module, nn.Linear):
        # The release's truncation at +-2 is omitted: that is 100 standard deviations.
        nn.init.normal_(module.weight, std=0.02)
    elif isinstance(module, nn.Conv2d):
        nn.init.kaiming_normal_(module.weight, mode="fan_out")
    else:
        return
    if module.bias is not None:
        nn.init.zeros_(module.bias)
