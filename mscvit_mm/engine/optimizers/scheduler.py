"""A learning-rate schedule defined in fractions of the run, so that it suits any run length."""

import math
from typing import Any

from mmengine.optim.scheduler import _ParamScheduler
from mmpretrain.registry import PARAM_SCHEDULERS

from mscvit_mm.utils.errors import UserError


@PARAM_SCHEDULERS.register_module()
class WarmupDecayLR(_ParamScheduler):
    """A schedule with a linear warmup, a constant phase and a decay.

    Args:
        optimizer: Optimizer or optimizer wrapper.
        end: Total number of scheduler steps.
        warmup: Fraction of the steps used for warmup.
        decay: Final fraction of the steps used for decay; None means all steps after the warmup.
        shape: Decay curve, 'cosine' or 'linear'.
        start: Initial learning rate, as a fraction of the peak.
        finish: Final learning rate, as a fraction of the peak.
        by_epoch: Whether the scheduler steps once per epoch instead of once per iteration.
        epoch_length: Unused; accepted because mmengine's runner passes it.

    Raises:
        UserError: If `shape` is invalid.
    """

    def __init__(
        self,
        optimizer: Any,
        end: int,
        warmup: float,
        decay: float | None = None,
        shape: str = "cosine",
        start: float = 0.0,
        finish: float = 0.0,
        by_epoch: bool = False,
        epoch_length: int | None = None,
    ) -> None:
        if shape not in ("cosine", "linear"):
            raise UserError(
                f"WarmupDecayLR's shape must be 'cosine' or 'linear', but got {shape!r}."
            )
        self.warmup, self.decay = warmup, decay or 1 - warmup
        self.shape, self.start, self.finish = shape, start, finish
        super().__init__(optimizer, "lr", end=end, by_epoch=by_epoch)

    def _compute_lr_factor(self, progress: float) -> float:
        """Return the fraction of the peak learning rate at `progress`, which is from 0 to 1."""
        if progress < self.warmup:
            return self.start + (1 - self.start) * progress / self.warmup
        remaining = min(1.0, (1 - progress) / self.decay)
        decay_factor = (
            remaining if self.shape == "linear" else (1 - math.cos(math.pi * remaining)) / 2
        )
        return self.finish + (1 - self.finish) * decay_factor

    def _get_value(self) -> list[float]:
        # Use the midpoint of the step, so that no step of a very short run has lr=0.
        factor = self._compute_lr_factor((self.last_step + 0.5) / self.end)
        return [peak_lr * factor for peak_lr in self.base_values]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore only the step count, because a resumed run may have been extended."""
        self.last_step = self._global_step = state_dict["_global_step"]
        for group, lr in zip(self.optimizer.param_groups, self._get_value(), strict=True):
            group["lr"] = lr
