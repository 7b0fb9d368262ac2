"""The MSCViT backbone, which consists of a stem and four stages."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import build_norm_layer
from mmpretrain.models.backbones.base_backbone import BaseBackbone
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from mscvit_mm.checkpoint.io import load_pretrained
from mscvit_mm.utils.errors import UserError

from .archs import Arch, check_choice, resolve_arch
from .block import Block
from .layers import LayerNorm2d, init_release_weights, replace_norms, run_checkpointed
from .stems import HaarStem, PooledConv, create_conv_stem
from .weight_preparation import prepare_weights


class Stage(nn.Module):
    """A downsampling layer followed by a sequence of blocks.

    Args:
        arch: Architecture settings.
        index: Stage index, from 0 to 3.
        in_channels: Number of input channels.
        stride: Stride of the stage's output relative to the input image.
        drop_path_rates: Stochastic depth rate of each block.
        with_cp: Whether to use activation checkpointing.
    """

    def __init__(
        self,
        arch: Arch,
        index: int,
        in_channels: int,
        stride: int,
        drop_path_rates: Tensor,
        with_cp: bool,
    ) -> None:
        super().__init__()
        self.with_cp, width, kernel_size = with_cp, arch.widths[index], arch.embed_kernel
        pool_size = arch.pools[index]
        self.embed = (
            PooledConv(in_channels, width, pool_size)
            if pool_size
            else nn.Conv2d(in_channels, width, kernel_size, 2, (kernel_size - 1) // 2)
        )
        self.norm = nn.Identity() if pool_size else LayerNorm2d(width)
        grid_size = (arch.pos_embed_size or 0) // stride
        self.pos_embed = (
            nn.Parameter(0.02 * torch.randn(1, width, grid_size, grid_size)) if grid_size else None
        )
        self.blocks = nn.ModuleList(Block(arch, index, rate) for rate in drop_path_rates.tolist())

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.embed(x))
        if self.pos_embed is not None:
            x = x + F.interpolate(self.pos_embed, x.shape[2:], mode="bilinear").to(x.dtype)
        for block in self.blocks:
            x = run_checkpointed(block, x) if self.with_cp and torch.is_grad_enabled() else block(x)
        return x


def _build_stem(arch: Arch, in_channels: int) -> tuple[nn.Module, int]:
    """Return the stem and its number of output channels."""
    if arch.stem_width is None:
        stem = HaarStem(in_channels, arch.stem_stride, arch.gated_stem)
        return stem, stem.out_channels
    width, depth = (arch.widths[0], 2) if arch.wide_stem else (arch.stem_width, 3)
    norm_first = arch.stem_order == "paper"
    return create_conv_stem(in_channels, width, depth, arch.stem_stride, norm_first), width


@MODELS.register_module()
class MSCViT(BaseBackbone):
    """The MSCViT backbone (Zhang and Zhang, 2025), by default as in the official release.

    Args:
        arch: 't', 'xs' or 's' as published; or 'lean-t', 'lean-xs' or 'lean-s'.
        in_channels: Number of input channels.
        out_indices: Indices (0 to 3) of the stages whose feature maps are returned.
        drop_path_rate: Stochastic depth rate of the last block; it increases linearly from 0.
        frozen_stages: -1 freezes nothing, 0 the stem, n the stem and the first n stages.
        norm_eval: Whether to freeze BatchNorm statistics during training.
        with_cp: Whether to recompute each block in the backward pass, to save memory.
        norm_cfg: The layer that replaces BatchNorm, such as `dict(type="SyncBN")`.
        init_cfg: mmengine's initialization config. Pretrained weights must match exactly.
        **arch_overrides: New values for the fields documented in `mscvit_mm.models.Arch`.

    Attributes:
        stage_strides: The stride of each stage's feature map, relative to the input.

    Raises:
        UserError: If an argument has an invalid value.
    """

    def __init__(
        self,
        arch: str = "t",
        in_channels: int = 3,
        out_indices: int | Sequence[int] = (3,),
        drop_path_rate: float = 0.0,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        init_cfg: dict[str, Any] | list[dict[str, Any]] | None = None,
        norm_cfg: dict[str, Any] | None = None,
        **arch_overrides: Any,
    ) -> None:
        super().__init__(init_cfg)
        self.arch = settings = resolve_arch(arch, arch_overrides)
        self.name = "MSCViT-" + arch.upper().replace("LEAN", "Lean")
        check_choice("frozen_stages", frozen_stages, range(-1, 5))
        indices = [out_indices] if isinstance(out_indices, int) else out_indices
        for index in indices:
            check_choice("out_indices", index, range(-4, 4))
        self.out_indices = tuple(index % 4 for index in indices)
        self.frozen_stages, self.norm_eval = frozen_stages, norm_eval

        self.stem, channels = _build_stem(settings, in_channels)
        self.stages, stride, self.min_size = nn.ModuleList(), settings.stem_stride, 1
        self.stage_strides: list[int] = []
        drop_path_rates = torch.linspace(0, drop_path_rate, sum(settings.depths))
        for index, rates in enumerate(drop_path_rates.split(list(settings.depths))):
            stride *= settings.pools[index] or 2
            self.stage_strides.append(stride)
            ratios = (spec for spec in settings.shares[index] if isinstance(spec, int))
            self.min_size = max(self.min_size, stride * max(ratios, default=1))
            self.stages.append(Stage(settings, index, channels, stride, rates, with_cp))
            channels = settings.widths[index]
        if settings.norm == "batch":
            replace_norms(self, LayerNorm2d, nn.BatchNorm2d)
        if norm_cfg:
            replace_norms(self, nn.BatchNorm2d, lambda width: build_norm_layer(norm_cfg, width)[1])

        self.apply(init_release_weights)
        for module in self.modules():
            if settings.init == "identity" and isinstance(module, Block | PooledConv):
                module.init_near_identity()
        for module in self._get_frozen_modules():
            module.requires_grad_(False)
        self.train()

    @property
    def channels(self) -> tuple[int, ...]:
        """The number of channels of each returned feature map."""
        return tuple(self.arch.widths[index] for index in self.out_indices)

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each returned feature map, relative to the input."""
        return tuple(self.stage_strides[index] for index in self.out_indices)

    def init_weights(self) -> None:
        """Apply `init_cfg`, if set; the constructor has already initialized the weights."""
        if self.init_cfg and not load_pretrained(self):
            super().init_weights()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if min(x.shape[2:]) < self.min_size:
            raise UserError(
                f"MSCViT requires an image size of {self.min_size} px or more, "
                f"but got {x.shape[2]} x {x.shape[3]}."
            )
        feature_maps = []
        with prepare_weights(self, x.device.type):
            x = self.stem(x.contiguous(memory_format=torch.channels_last))
            for stage in self.stages[: max(self.out_indices) + 1]:
                x = stage(x)
                feature_maps.append(x)
        return tuple(feature_maps[index] for index in self.out_indices)

    def train(self, mode: bool = True) -> "MSCViT":
        """Set the training mode, except for modules under `frozen_stages` or `norm_eval`."""
        super().train(mode)
        for module in self._get_frozen_modules():
            module.eval()
        for module in self.modules():
            if self.norm_eval and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def _get_frozen_modules(self) -> list[nn.Module]:
        """Return the frozen stem and stages.

        Stages after the last output are included; otherwise DDP would wait for their gradients.
        """
        modules = [self.stem, *self.stages]
        return modules[: self.frozen_stages + 1] + modules[max(self.out_indices) + 2 :]
