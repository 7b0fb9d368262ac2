"""The inputs and the result of one training run, besides its config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mmengine.hooks import Hook
from torch import Tensor

from mscvit_mm.checkpoint.work_dir import MODEL_FILE
from mscvit_mm.evaluation.results import EvalResult

if TYPE_CHECKING:
    from .runner import MSCViTRunner


@dataclass(frozen=True)
class TrainResult:
    """The outcome of a finished run.

    Attributes:
        state_dict: The final weights before calibration, with the `training_only` ones.
            Empty for a model that is not trained iteratively.
        step_count: The number of optimizer steps.
        picked_epoch: The epoch that early stopping selected.
        temperature: The calibration temperature of the saved model.
        history: The losses and the primary metric at each milestone.
        seconds: The duration, including the time before any resume.
        notes: Remarks on the model that affect how its metrics must be read.
        evaluation: The saved model's result on the validation split, if there is one.
        reference_metrics: The result of `Task.compute_reference_metrics`.
    """

    state_dict: dict[str, Tensor]
    step_count: int
    picked_epoch: int | None
    temperature: float | None
    history: Sequence[Mapping[str, float]]
    seconds: float
    notes: Sequence[str]
    evaluation: EvalResult | None
    reference_metrics: Mapping[str, Any]


@dataclass(frozen=True)
class StageContext:
    """What `mscvit train` passes to a runner. mmpretrain's `train.py` gets the defaults.

    Attributes:
        options: The run options that checkpoints record for `--resume`.
        output_name: The file name of the finished model.
        start_time: The `time.monotonic` at which the preparation of this stage began.
        parent: For a refit, the run that it continues.
        parent_digest: The weight digest of that run's saved model.
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    output_name: str = MODEL_FILE
    start_time: float | None = None
    parent: TrainResult | None = None
    parent_digest: str | None = None


class WarmStartHook(Hook):
    """Loads initial weights, after `EMAHook` has created the average that must get them too."""

    priority = "HIGHEST"

    def __init__(self, state_dict: dict[str, Tensor]) -> None:
        self.state_dict = state_dict

    def before_train(self, runner: MSCViTRunner) -> None:
        if runner.iter == 0:
            runner.set_weights(self.state_dict)
