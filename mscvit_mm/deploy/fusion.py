"""Mathematically exact layer fusion for inference."""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from mscvit_mm.models import MSCViT
from mscvit_mm.models.layers import FusedDepthwiseConv, get_static_shape
from mscvit_mm.models.wavelet import WaveletLevel

# Up to this pixel count, one matrix per channel is faster than a pyramid's many small operations.
_MAX_MATRIX_PIXELS = 64


class ChannelwiseLinear(nn.Module):
    """One matrix per channel that reproduces a linear module at a fixed input size.

    Args:
        module: Linear, channelwise module whose impulse responses form the matrices.
        example_input: Tensor with the shape, dtype and device of the inputs.
    """

    matrices: Tensor

    def __init__(self, module: nn.Module, example_input: Tensor) -> None:
        super().__init__()
        channels, height, width = example_input.shape[1:]
        impulses = torch.eye(height * width).to(example_input).view(-1, 1, height, width)
        responses = module(impulses.expand(-1, channels, -1, -1))
        self.register_buffer("matrices", responses.flatten(2).transpose(0, 1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        channels, height, width = get_static_shape(x)
        pixels = x.reshape(-1, channels, height * width).transpose(0, 1)
        return (pixels @ self.matrices).transpose(0, 1).reshape(-1, channels, height, width)


def _convert_to_conv2d(layer: FusedDepthwiseConv) -> nn.Conv2d:
    weight, bias = layer.get_fused_kernel()
    channels = len(weight)
    conv = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False, device="meta")
    conv.weight = nn.Parameter(weight)
    conv.bias = None if bias is None else nn.Parameter(bias)
    return conv.eval()


def _can_fuse_bn_conv(norm: object, conv: object) -> bool:
    """Return whether `norm` fuses exactly into the next `conv`, which excludes zero padding."""
    return (
        type(norm) is nn.BatchNorm2d
        and type(conv) is nn.Conv2d
        and conv.padding == (0, 0)
        and conv.groups == 1
        and conv.bias is not None
    )


def _fuse_bn_conv(norm: nn.BatchNorm2d, conv: nn.Conv2d) -> None:
    """Fuse `norm` into the following `conv`, in place."""
    assert norm.running_var is not None and norm.running_mean is not None and conv.bias is not None
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    shift = norm.bias - norm.running_mean * scale
    conv.bias += conv.weight.sum((2, 3)) @ shift
    conv.weight *= scale[:, None, None]


def _fuse_batch_norms(layers: nn.Sequential) -> None:
    """Fuse each BatchNorm in `layers` into an adjacent convolution where that is exact."""
    for index in range(len(layers) - 1):
        first, second = layers[index], layers[index + 1]
        if type(first) is nn.Conv2d and type(second) is nn.BatchNorm2d:
            layers[index], layers[index + 1] = fuse_conv_bn_eval(first, second), nn.Identity()
        elif _can_fuse_bn_conv(first, second):
            _fuse_bn_conv(cast(nn.BatchNorm2d, first), cast(nn.Conv2d, second))
            layers[index] = nn.Identity()


def _fuse_submodules(module: nn.Module, level_inputs: dict[nn.Module, Tensor]) -> None:
    """Fuse the submodules of `module` in place, given the input of each `WaveletLevel`."""
    for name, child in module.named_children():
        if isinstance(child, FusedDepthwiseConv):
            setattr(module, name, _convert_to_conv2d(child))
        elif child in level_inputs and level_inputs[child][0, 0].numel() <= _MAX_MATRIX_PIXELS:
            setattr(module, name, ChannelwiseLinear(child, level_inputs[child]))
        else:
            _fuse_submodules(child, level_inputs)
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        _fuse_batch_norms(module)
    if isinstance(module, MSCViT) and isinstance(module.stem, nn.Sequential):
        last_stem_layer, embed = module.stem[-1], module.stages[0].embed
        if _can_fuse_bn_conv(last_stem_layer, embed):
            _fuse_bn_conv(cast(nn.BatchNorm2d, last_stem_layer), cast(nn.Conv2d, embed))
            module.stem[-1] = nn.Identity()


@torch.no_grad()
def fuse_for_inference(network: nn.Module, input_shape: tuple[int, int, int]) -> nn.Module:
    """Create a copy of a network with its layers fused.

    Args:
        network: Network to copy.
        input_shape: The channels, height and width of an input. The copy supports no other.

    Returns:
        A frozen module that computes the same function as `network` in eval mode.
    """
    network = copy.deepcopy(network).eval()
    level_inputs: dict[nn.Module, Tensor] = {}
    hooks = [
        module.register_forward_pre_hook(lambda level, args: level_inputs.update({level: args[0]}))
        for module in network.modules()
        if isinstance(module, WaveletLevel)
    ]
    if hooks:
        network(next(network.parameters()).new_zeros(1, *input_shape))
    for hook in hooks:
        hook.remove()
    _fuse_submodules(network, level_inputs)
    return network.eval().requires_grad_(False)
