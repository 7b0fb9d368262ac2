"""Muon (Jordan et al., 2024) for weight matrices, with AdamW for all other parameters.

The updates equal those of timm's Muon. This implementation orthogonalizes matrices of the same
shape in one batch and uses fused AdamW, because kernel launch overhead dominates in small networks.
In float32, it iterates on the smaller Gram matrix of a wide weight.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from mmpretrain.registry import OPTIMIZERS
from torch import Tensor
from torch.optim.adamw import adamw

from mscvit_mm.utils.device import get_fastest_dtype

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# From this ratio of columns to rows, iterating on the Gram matrix takes fewer operations.
_MIN_GRAM_ASPECT_RATIO = 2
# Its rounding error in float32 is 2e-4 after 5 iterations, and grows sevenfold per iteration.
_GRAM_ITERATION_COUNTS = range(2, 6)


def orthogonalize(matrices: Tensor, iterations: int) -> Tensor:
    """Approximately orthogonalize matrices by Newton-Schulz iteration.

    Args:
        matrices: Tensor of shape (batch, rows, columns), with rows <= columns.
        iterations: Number of iterations.

    Returns:
        Matrices of the same shape whose singular values are moved toward 1.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    use_bfloat16 = get_fastest_dtype(matrices.device) == torch.bfloat16
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_(min=1e-7)
    x = (matrices / norms).to(torch.bfloat16 if use_bfloat16 else torch.float32)
    is_wide = x.shape[2] >= _MIN_GRAM_ASPECT_RATIO * x.shape[1]
    if is_wide and iterations in _GRAM_ITERATION_COUNTS and not use_bfloat16:
        return _compute_left_factor(x @ x.mT, iterations) @ x
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _compute_left_factor(gram: Tensor, iterations: int) -> Tensor:
    """Return the product of the factors that the iterations apply to X, from `gram` = X X^T."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    factors: list[Tensor] = []
    for _ in range(iterations):
        if factors:
            gram = factors[-1] @ gram @ factors[-1].mT
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return functools.reduce(torch.bmm, reversed(factors))


def _view_as_wide_matrix(weight: Tensor) -> Tensor:
    """Return a 2-D view of `weight` with no more rows than columns."""
    matrix = weight.view(len(weight), -1)
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


@OPTIMIZERS.register_module()
class Muon(torch.optim.Optimizer):
    """An optimizer that applies Muon to groups with `matrices=True` and AdamW to the others.

    The Muon update is scaled so that both algorithms can use the same learning rate.

    Args:
        params: Parameter groups, of which at least one must have `matrices=True`.
        lr: Learning rate.
        weight_decay: Decoupled weight decay.
        momentum: Nesterov momentum of Muon.
        iterations: Number of Newton-Schulz iterations.
        betas: Moment decay rates of AdamW.
        eps: Denominator offset of AdamW.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        iterations: int = 5,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        defaults["iterations"] = iterations
        super().__init__(params, {**defaults, "betas": betas, "eps": eps, "matrices": False})
        if not any(group["matrices"] for group in self.param_groups):
            raise ValueError(
                "Muon requires a parameter group with matrices=True. Use GroupedOptimConstructor."
            )

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                apply_update = self._apply_muon if group["matrices"] else self._apply_adamw
                apply_update(params, [p.grad for p in params], group)

    def _get_state_tensors(
        self, params: list[Tensor], name: str, scalar: bool = False
    ) -> list[Tensor]:
        """Return the state tensor `name` of each parameter, initialized to zero if missing."""
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = param.new_zeros(()) if scalar else torch.zeros_like(param)
        return [self.state[param][name] for param in params]

    def _apply_muon(self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]) -> None:
        momentum_buffers = self._get_state_tensors(params, "momentum")
        torch._foreach_lerp_(momentum_buffers, grads, 1 - group["momentum"])
        nesterov_updates = torch._foreach_lerp(grads, momentum_buffers, group["momentum"])
        torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
        pairs_by_shape = defaultdict(list)
        for param, update in zip(params, nesterov_updates, strict=True):
            matrix = _view_as_wide_matrix(param)
            pairs_by_shape[matrix.shape].append((matrix, _view_as_wide_matrix(update)))
        for (_, columns), pairs in pairs_by_shape.items():
            weights, updates = zip(*pairs, strict=True)
            orthogonal_updates = (
                orthogonalize(torch.stack(updates), group["iterations"])
                .to(weights[0].dtype)
                .unbind()
            )
            torch._foreach_add_(
                weights, orthogonal_updates, alpha=-group["lr"] * 0.2 * columns**0.5
            )

    def _apply_adamw(
        self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]
    ) -> None:
        adamw(
            params,
            grads,
            self._get_state_tensors(params, "exp_avg"),
            self._get_state_tensors(params, "exp_avg_sq"),
            [],
            self._get_state_tensors(params, "step", scalar=True),
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state and move the step counters to their parameters' devices."""
        super().load_state_dict(state_dict)
        for param, state in self.state.items():
            if "step" in state:  # torch loads it on the CPU; the fused kernel reads it on the GPU.
                state["step"] = state["step"].to(param.device)
