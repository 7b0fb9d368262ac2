"""Batched preparation of a backbone's weights for one training step.

Autocast casts each weight separately, and each fused depthwise layer builds its own kernel.
Together that is a third of a step's operations. Here they are a few, with the same results.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .layers import FusedDepthwiseConv, LayerNorm2d
from .wavelet import WaveletTransform

# In elements. cuDNN and cuBLAS use their fastest kernels only on aligned addresses.
_ALIGNMENT = 128

# A tensor's location: the dict of its module that holds it, and its key there.
_Slot = tuple[dict[str, Any], str]


def cast_tensors(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return contiguous copies of `tensors` in `dtype`, made by one multi-tensor copy."""
    sizes = (-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
    *offsets, total = itertools.accumulate(sizes, initial=0)
    buffer = tensors[0].new_empty(total, dtype=dtype)
    copies = [
        buffer[offset : offset + tensor.numel()].view(tensor.shape)
        for tensor, offset in zip(tensors, offsets, strict=True)
    ]
    # One tensor of another layout would turn the whole call into a loop.
    for is_contiguous in (True, False):
        pairs = zip(copies, tensors, strict=True)
        if subset := [pair for pair in pairs if pair[1].is_contiguous() == is_contiguous]:
            destinations, sources = zip(*subset, strict=True)
            torch._foreach_copy_(destinations, sources)
    return copies


class _BatchedCast(torch.autograd.Function):
    """`cast_tensors` of float32 tensors, whose gradients are cast back in the same way."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        copies = cast_tensors(tensors, dtype)
        ctx.mark_non_differentiable(
            *itertools.compress(copies, (not t.requires_grad for t in tensors))
        )
        return tuple(copies)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        copies = iter(cast_tensors([g for g in gradients if g is not None], torch.float32))
        return None, *(None if gradient is None else next(copies) for gradient in gradients)


def _fuse_kernels(layers: Sequence[FusedDepthwiseConv]) -> None:
    """Set the kernels of layers of one class. The formula is per channel, so they concatenate."""
    names = [name for name, _ in layers[0].named_parameters()]
    columns = zip(*(list(layer.parameters()) for layer in layers), strict=True)
    concatenated = {name: torch.cat(column) for name, column in zip(names, columns, strict=True)}
    with _replace_tensors([_find_slot(layers[0], n) for n in names], [*concatenated.values()]):
        weight, bias = layers[0].get_fused_kernel()
    sizes = [len(next(layer.parameters())) for layer in layers]
    biases = [None] * len(layers) if bias is None else bias.split(sizes)
    for layer, layer_weight, layer_bias in zip(layers, weight.split(sizes), biases, strict=True):
        layer.prepared_kernel.update(weight=layer_weight, bias=layer_bias)


def _find_slot(module: nn.Module, name: str) -> _Slot:
    *path, key = name.split(".")
    return functools.reduce(getattr, path, module)._parameters, key


@contextlib.contextmanager
def _replace_tensors(slots: Sequence[_Slot], tensors: Sequence[Tensor]) -> Iterator[None]:
    originals = [container[key] for container, key in slots]
    try:
        for (container, key), tensor in zip(slots, tensors, strict=True):
            container[key] = tensor
        yield
    finally:
        for (container, key), original in zip(slots, originals, strict=True):
            container[key] = original


def _iter_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the submodules that run, which excludes the parts of a fused layer."""
    for child in module.children():
        yield child
        if not isinstance(child, FusedDepthwiseConv):
            yield from _iter_layers(child)


def _get_castable_tensors(layer: nn.Module, on_gpu: bool) -> dict[str, Any]:
    """Return the dict of the layer's tensors that it uses in autocast's dtype, or {}."""
    if isinstance(layer, FusedDepthwiseConv):
        return layer.prepared_kernel
    if isinstance(layer, WaveletTransform):
        return layer._buffers
    is_cast = isinstance(layer, nn.Conv2d | nn.Linear) or (
        on_gpu and isinstance(layer, LayerNorm2d)
    )
    # A forward pre-hook, as of pruning or weight normalization, may compute the weight.
    return layer._parameters if is_cast and not layer._forward_pre_hooks else {}


@contextlib.contextmanager
def prepare_weights(backbone: nn.Module, device_type: str) -> Iterator[None]:
    """Fuse the backbone's depthwise kernels and cast its weights, for one training pass.

    It does nothing in eval mode, under a compiler, or if blocks are recomputed outside the context.

    Args:
        backbone: The module.
        device_type: The type of the device that it runs on.
    """
    is_active = backbone.training and not torch.compiler.is_compiling()
    layers = list(dict.fromkeys(_iter_layers(backbone))) if is_active else []
    if not layers or any(vars(layer).get("with_cp") for layer in layers):
        yield
        return
    fused_layers = [layer for layer in layers if isinstance(layer, FusedDepthwiseConv)]
    groups = defaultdict(list)
    for layer in fused_layers:
        signature = ((name, p.requires_grad) for name, p in layer.named_parameters())
        groups[type(layer), *signature].append(layer)
    try:
        for group in groups.values():
            _fuse_kernels(group)
        slots: list[_Slot] = []
        if torch.is_autocast_enabled(device_type):
            containers = (_get_castable_tensors(x, device_type == "cuda") for x in layers)
            slots = [
                (container, key)
                for container in containers
                for key, tensor in container.items()
                if tensor is not None and tensor.dtype == torch.float32
            ]
        tensors = [container[key] for container, key in slots]
        dtype = torch.get_autocast_dtype(device_type)
        with _replace_tensors(slots, _BatchedCast.apply(dtype, *tensors) if slots else ()):
            yield
    finally:
        for layer in fused_layers:
            layer.prepared_kernel.clear()
