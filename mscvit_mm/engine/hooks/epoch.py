"""Repeatable epochs and consistent validation, for any epoch-based loop."""

import contextlib
import random
from typing import Any

import numpy as np
import torch
from mmengine.dist import is_distributed
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from mscvit_mm.datasets.loaders import derive_seed
from mscvit_mm.engine.loop import unwrap_model
from mscvit_mm.utils.device import disable_tf32


def _selects_checkpoint(runner: Runner) -> bool:
    """Return whether a hook selects a checkpoint by its validation metrics."""
    return any(getattr(h, "save_best", None) or hasattr(h, "patience") for h in runner.hooks)


@HOOKS.register_module()
class EpochHook(Hook):
    """Seeds each epoch, emits `after_whole_epoch` after its validation, and disables TF32 there."""

    priority = "HIGHEST"

    def __init__(self) -> None:
        self._is_in_epoch, self._eval_context = False, contextlib.ExitStack()

    def _before_epoch(self, runner: Runner, mode: str = "train") -> None:
        """Start a validation or a test."""
        self._eval_context.enter_context(disable_tf32())

    def _after_epoch(self, runner: Runner, mode: str = "train") -> None:
        self._eval_context.close()

    def before_train_epoch(self, runner: Runner) -> None:
        self.after_train(runner)
        self._is_in_epoch = True
        # This lets a resumed run continue exactly, with no saved random state.
        seed = derive_seed(runner.seed, runner.epoch, runner.rank)
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        runner.train_dataloader.epoch = runner.epoch

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        # Counted at the end of the step, so that the shortest run ends at the final image size.
        unwrap_model(runner).data_preprocessor.progress = (runner.iter + 1) / runner.max_iters

    def before_val(self, runner: Runner) -> None:
        if _selects_checkpoint(runner):  # It must be evaluated at the size that it is used at.
            unwrap_model(runner).data_preprocessor.progress = 1.0
        # Every process must validate with the BatchNorm statistics that are saved.
        ema_models = [hook.ema_model for hook in runner.hooks if hasattr(hook, "ema_model")]
        for model in [runner.model, *ema_models] if is_distributed() else []:
            for buffer in model.buffers():
                torch.distributed.broadcast(buffer, src=0)

    def after_train(self, runner: Runner) -> None:
        if self._is_in_epoch:
            self._is_in_epoch = False
            runner.call_hook("after_whole_epoch")
