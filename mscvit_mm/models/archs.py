"""Architecture settings of the published MSCViT and of MSCViT-Lean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from mscvit_mm.utils.errors import UserError

from .attention import HeadGroupSpec

ModuleConfig = Mapping[str, Any] | None
_SINGLE_SCALE_HEAD_GROUPS: Sequence[Sequence[HeadGroupSpec]] = ((8,), (4,), (2,), ("plain",))


@dataclass(frozen=True)
class Arch:
    """The architecture settings of a backbone, which default to the official release.

    A sequence has one entry for each of the four stages; a scalar applies to all four.

    Attributes:
        stem_width: Channels of the convolutional stem. None selects the parameter-free `HaarStem`.
        widths: Number of channels.
        depths: Number of blocks.
        heads: Number of attention heads.
        shares: The operation of each equally sized head group: a reduction ratio R, 'plain'
            (attention without reduction) or 'conv' (a 3x3 convolution).
        pools: None downsamples by 2 with a strided convolution. An integer selects a 3x3
            convolution of stride 1, followed by max pooling with this kernel size.
        ffn_ratios: Expansion ratio of the feed-forward network.
        fused_stages: Number of leading stages that use `FusedFFN`.
        lfe: 'release', 'paper' (Eq. 1 of the paper), or None to disable LFE.
        lmssa: False selects single-scale attention (R = 8, 4, 2, plain), unless `shares` is
            overridden too.
        cff: False disables CFF and assigns its channels to the attention.
        cff_kernels: Kernel size of CFF's dense convolution.
        dense_reduction: Whether the R x R convolutions are dense instead of depthwise.
        wavelet: Name of any discrete PyWavelets wavelet.
        wavelet_levels: Number of levels in WTConv's wavelet pyramid.
        pos_embed_size: If set, each stage adds a learned position embedding for this image size.
        stem_stride: 2, or 1 to retain four times as many tokens for small images.
        stem_order: 'release' (conv, GELU, BN) or 'paper' (conv, BN, GELU).
        gated_stem: Whether `HaarStem` learns a weight for each input channel.
        wide_stem: Whether the stem has two convolutions with `widths[0]` channels, instead of
            three with `stem_width` channels.
        embed_kernel: Kernel size of the strided convolution: 2, or 3 for overlapping patches.
        norm: 'layer', or 'batch' to replace every LayerNorm with BatchNorm.
        init: 'published', or 'identity' to initialize each block close to the identity.
        lfe_cfg: The config of a registered module that replaces LFE. It is built as
            `TYPE(channels, **arguments)`, initializes itself, and keeps the shape (B, C, H, W).
        attention_cfg: The same for LMSSA, which has three quarters of the channels.
        cff_cfg: The same for CFF, which has the other quarter.
        ffn_cfg: The same for the feed-forward network. The block adds the residual.
    """

    stem_width: int | None
    widths: Sequence[int]
    depths: Sequence[int]
    heads: Sequence[int] = (2, 4, 8, 16)
    shares: Sequence[Sequence[HeadGroupSpec]] = (
        (8, 4),
        (4, 2, 1, "conv"),
        (2, 1, "conv", "conv"),
        ("plain",),
    )
    pools: Sequence[int | None] = (None,) * 4
    ffn_ratios: Sequence[int] = (8, 8, 4, 4)
    fused_stages: int = 0
    lfe: str | None = "release"
    lmssa: bool = True
    cff: bool = True
    cff_kernels: Sequence[int] = (3, 3, 5, 5)
    dense_reduction: bool = False
    wavelet: str = "db1"
    wavelet_levels: Sequence[int] = (5,) * 4
    pos_embed_size: int | None = None
    stem_stride: int = 2
    stem_order: str = "release"
    gated_stem: bool = False
    wide_stem: bool = False
    embed_kernel: int = 2
    norm: str = "layer"
    init: str = "published"
    lfe_cfg: Sequence[ModuleConfig] = (None,) * 4
    attention_cfg: Sequence[ModuleConfig] = (None,) * 4
    cff_cfg: Sequence[ModuleConfig] = (None,) * 4
    ffn_cfg: Sequence[ModuleConfig] = (None,) * 4


_LEAN_BASE = Arch(
    stem_width=None,
    widths=(32, 96, 192, 256),
    depths=(1, 1, 1, 1),
    heads=(2, 2, 4, 4),
    shares=((8, 4), (4, 2), (2, "plain"), ("plain",)),
    pools=(2, 2, 2, 1),
    ffn_ratios=(1, 1, 1, 1),
    fused_stages=4,
    cff_kernels=(3, 3, 3, 3),
    wavelet_levels=(1, 1, 1, 0),
    norm="batch",
    init="identity",
)
ARCHS = {
    "t": Arch(16, (32, 64, 128, 256), (1, 2, 4, 1)),
    "xs": Arch(24, (48, 96, 192, 384), (1, 1, 3, 2)),
    "s": Arch(32, (64, 128, 256, 512), (2, 2, 4, 2)),
    "lean-t": _LEAN_BASE,
    "lean-xs": replace(_LEAN_BASE, widths=(64, 192, 256, 384), depths=(1, 1, 2, 1)),
    "lean-s": replace(_LEAN_BASE, widths=(96, 256, 384, 512), depths=(1, 2, 2, 1)),
}
MODEL_SIZES = ("t", "xs", "s")
_FIELD_CHOICES = {
    "lfe": ("release", "paper", None),
    "stem_order": ("release", "paper"),
    "stem_stride": (1, 2),
    "init": ("published", "identity"),
    "embed_kernel": (2, 3),
    "fused_stages": range(5),
    "norm": ("layer", "batch"),
    "cff_kernels": range(1, 15, 2),
    "pools": (None, 1, 2),
    "depths": range(1, 101),
    "wavelet_levels": range(101),
}


def check_choice(name: str, value: Any, allowed: Any) -> None:
    """Check that an MSCViT argument has a valid value.

    Args:
        name: Argument name for the error message.
        value: Value to check.
        allowed: Container of the valid values.

    Raises:
        UserError: If `value` is not in `allowed`.
    """
    if value not in allowed:
        choices = allowed if isinstance(allowed, range) else list(allowed)
        raise UserError(f"MSCViT's {name} must be one of {choices}, but got {value!r}.")


def resolve_arch(name: str, overrides: dict[str, Any]) -> Arch:
    """Apply overrides to a named architecture and validate the result.

    Args:
        name: A key of `ARCHS`.
        overrides: New values for fields of `Arch`.

    Returns:
        The architecture, with every per-stage field expanded to four entries.

    Raises:
        UserError: If `name` is unknown, or a field has an invalid value or length.
    """
    check_choice("arch", name, ARCHS)
    if overrides.get("shares", ()) is None:
        overrides = {key: value for key, value in overrides.items() if key != "shares"}
    arch, resolved_fields = replace(ARCHS[name], **overrides), {}
    for field in fields(arch):
        values = [value := getattr(arch, field.name)]
        if isinstance(getattr(ARCHS[name], field.name), tuple):
            values = resolved_fields[field.name] = (
                list(value) if isinstance(value, Sequence) else values * 4
            )
            if len(values) != 4:
                raise UserError(
                    f"MSCViT's {field.name} must have 4 entries (one per stage), but got {value!r}."
                )
        for entry in values if field.name in _FIELD_CHOICES else ():
            check_choice(field.name, entry, _FIELD_CHOICES[field.name])
    if not arch.lmssa and "shares" not in overrides:
        resolved_fields["shares"] = list(_SINGLE_SCALE_HEAD_GROUPS)
    return replace(arch, **resolved_fields)  # type: ignore[arg-type]
