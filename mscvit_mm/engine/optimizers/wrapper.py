"""Parameter grouping, and an optimizer wrapper for mixed precision on any device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from mmpretrain.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS
from torch import Tensor, nn

from mscvit_mm.models.stems import HaarStem
from mscvit_mm.utils.device import get_fastest_dtype

_NO_DECAY_NAMES = ("pos_embed", "cls_token", "relative_position_bias_table", "attention_biases")


def build_parameter_groups(model: nn.Module, decay_scales: bool = True) -> list[dict[str, Any]]:
    """Split the trainable parameters of a model into three optimizer groups.

    Args:
        model: Model to optimize.
        decay_scales: Whether weight decay applies to the per-channel scales of LFE and WTConv.

    Returns:
        The groups of hidden weight matrices (with `matrices=True`), of other parameters with
        weight decay, and of parameters without weight decay.
    """
    dense_weights = [
        module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)
        if "head" not in name.split(".")
    ]
    has_pixel_input = not any(isinstance(module, HaarStem) for module in model.modules())
    # A first layer whose input is raw pixels is not a hidden layer.
    hidden_weight_ids = {id(weight) for weight in dense_weights[has_pixel_input:]}
    matrix_params: list[nn.Parameter] = []
    decay_params: list[nn.Parameter] = []
    no_decay_params: list[nn.Parameter] = []
    for name, param in model.named_parameters():
        if not param.requires_grad:
            continue
        is_scale = param.shape[1:].numel() == 1
        if (
            param.ndim <= 1
            or (is_scale and not decay_scales)
            or name.rpartition(".")[2] in _NO_DECAY_NAMES
        ):
            no_decay_params.append(param)
        else:
            (matrix_params if id(param) in hidden_weight_ids else decay_params).append(param)
    return [
        {"params": matrix_params, "matrices": True},
        {"params": decay_params},
        {"params": no_decay_params, "weight_decay": 0.0},
    ]


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class GroupedOptimConstructor(DefaultOptimWrapperConstructor):
    """An optimizer wrapper constructor that uses the groups of `build_parameter_groups`.

    With a `paramwise_cfg`, it creates one group per tensor as mmengine does, which is slower.

    `optim_wrapper.decay_scales=False` exempts the scales of LFE and WTConv from weight decay, which
    the official release applies. `optim_wrapper.lr_mults` multiplies each group's learning rate,
    and leaves `lr * weight_decay` unchanged.
    """

    def __call__(self, model: nn.Module) -> OptimWrapper:
        model = getattr(model, "module", model)
        wrapper_cfg = {"type": "OptimWrapper", **self.optim_wrapper_cfg}
        groups = build_parameter_groups(model, wrapper_cfg.pop("decay_scales", True))
        lr_mults = wrapper_cfg.pop("lr_mults", (1, 1, 1))
        if self.paramwise_cfg:
            group_indices = {
                id(param): group_index
                for group_index, group in enumerate(groups)
                for param in group["params"]
            }
            groups = []
            self.add_params(groups, model)
            for group in groups:
                group_index = group_indices.get(id(group["params"][0]), 2)
                group["matrices"] = group_index == 0
                self._scale_lr(group, lr_mults[group_index])
        else:
            for group, lr_mult in zip(groups, lr_mults, strict=True):
                self._scale_lr(group, lr_mult)
        optimizer = OPTIMIZERS.build({**self.optimizer_cfg, "params": groups})
        return OPTIM_WRAPPERS.build(wrapper_cfg, default_args={"optimizer": optimizer})

    def _scale_lr(self, group: dict[str, Any], lr_mult: float) -> None:
        """Multiply the group's `lr` by `lr_mult`, and divide its `weight_decay` by `lr_mult`."""
        if lr_mult != 1:
            settings = {"lr": self.base_lr, "weight_decay": self.base_wd or 0, **group}
            group.update(
                lr=settings["lr"] * lr_mult, weight_decay=settings["weight_decay"] / lr_mult
            )


@OPTIM_WRAPPERS.register_module()
class MixedPrecisionWrapper(OptimWrapper):
    """An optimizer wrapper with autocast on the CPU or a GPU, and loss scaling for float16.

    Args:
        optimizer: Optimizer to wrap.
        dtype: 'bfloat16', 'float16', 'float32', or 'auto' for the device's fastest dtype.
        **kwargs: Arguments for `OptimWrapper`.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, dtype: str = "auto", **kwargs: Any
    ) -> None:
        super().__init__(optimizer, **kwargs)
        self.device = next(p.device for group in optimizer.param_groups for p in group["params"])
        self.dtype = get_fastest_dtype(self.device) if dtype == "auto" else getattr(torch, dtype)
        self.scaler = torch.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def autocast(self) -> torch.autocast:
        """Return the autocast context for `dtype`, which is disabled for float32."""
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled)

    @contextlib.contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), self.autocast():
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        super().backward(self.scaler.scale(loss), **kwargs)

    def step(self, **kwargs: Any) -> None:
        if self.clip_grad_kwargs:
            self.scaler.unscale_(self.optimizer)
            self._clip_grad()
        self.scaler.step(self.optimizer, **kwargs)
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "loss_scaler": self.scaler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if scaler_state := state_dict.pop("loss_scaler", None):
            self.scaler.load_state_dict(scaler_state)
        super().load_state_dict(state_dict)
