"""mmengine's epoch-based training loop, with its length in steps."""

import itertools
import math
from typing import Any

from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmpretrain.registry import LOOPS
from torch import nn

from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.errors import UserError

_LARGE_SPLIT_SIZE = 2000  # A smaller split is validated in a few seconds.


def unwrap_model(runner: Runner) -> Any:
    """Return the runner's classifier, without the wrappers for DDP and test-time augmentation."""
    model = runner.model
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.module
    return model


def is_milestone_epoch(runner: Runner, interval: int | None = None) -> bool:
    """Return whether the epoch that has just ended is the last, or is due for a checkpoint.

    Args:
        runner: The runner.
        interval: The epochs between checkpoints, by default the loop's.
    """
    loop = runner.train_loop
    is_last = loop.stop_training or runner.iter >= runner.max_iters
    default = min(loop.val_interval, getattr(loop, "milestone_interval", loop.val_interval))
    return is_last or runner.epoch % (interval or default) == 0


@LOOPS.register_module()
class StepBudgetLoop(EpochBasedTrainLoop):
    """Trains for a number of epochs or steps.

    Args:
        runner: The runner.
        dataloader: The training loader, or its config.
        max_epochs: The length in epochs. It takes precedence over `max_steps`.
        max_steps: The length in steps.
        val_interval: The epochs between validations. By default, each milestone has one.
        milestones: The approximate number of checkpoints, without `val_interval`.
        trained_per_scored: Validate a large split only after this many training images for each
            of its images.
        options: Further arguments of `EpochBasedTrainLoop`.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        val_interval: int | None = None,
        milestones: int = 10,
        trained_per_scored: int = 0,
        **options: Any,
    ) -> None:
        if isinstance(dataloader, dict):
            if dataloader.get("batched") and not hasattr(runner, "network"):
                raise UserError("A batched loader needs its runner: use RUNNERS.build(cfg).")
            dataloader = runner.build_dataloader(dataloader, seed=runner.seed)
        step_count = max_epochs * len(dataloader) if max_epochs else max_steps
        if not step_count or step_count < 1:
            raise UserError("train_cfg needs a positive max_epochs or max_steps.")
        if max_epochs and max_steps:
            print_message(f"train_cfg.max_epochs={max_epochs} overrides max_steps={max_steps}.")
        epoch_count = math.ceil(step_count / len(dataloader))
        interval = val_interval or math.ceil(epoch_count / milestones)
        get_scale = getattr(unwrap_model(runner).data_preprocessor, "get_scale", lambda _: 1)
        if get_scale(0) < 1 and milestones > 1 and not val_interval:
            # Validate before each resize: just after it, BatchNorm's statistics are stale.
            interval = max(1, (epoch_count - 1) // milestones)
        self.milestone_interval = interval
        if trained_per_scored and not val_interval and runner.val_loop:
            val_size = len(runner.val_dataloader.dataset)
            if val_size >= _LARGE_SPLIT_SIZE:
                images_per_interval = interval * len(dataloader.dataset)
                interval *= math.ceil(trained_per_scored * val_size / images_per_interval)
        super().__init__(runner, dataloader, epoch_count, val_interval=interval, **options)
        self._max_iters = step_count

    def run(self) -> nn.Module:
        # A run that ended inside an epoch may have been extended since.
        remaining_epochs = math.ceil((self.max_iters - self.iter) / len(self.dataloader))
        self._max_epochs = self._epoch + remaining_epochs
        return super().run()

    def run_epoch(self) -> None:
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        batches = itertools.islice(self.dataloader, self.max_iters - self.iter)
        for index, batch in enumerate(batches):
            self.run_iter(index, batch)
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1
