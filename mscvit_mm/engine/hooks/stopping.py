"""Ending a run before its last step: early stopping, and pausing at a time limit."""

from __future__ import annotations

import copy
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine.dist import broadcast_object_list
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS

if TYPE_CHECKING:
    from mscvit_mm.engine.runner import MSCViTRunner


@HOOKS.register_module()
class BestModelHook(Hook):
    """Early stopping on the task's primary metric, with ties broken by the loss.

    Args:
        patience: Stop after this many consecutive validations without improvement.

    Attributes:
        best: The best `score` so far, its `epoch` and `state_dict`, and the validations since.
    """

    def __init__(self, patience: int) -> None:
        self.patience = patience
        self.best: dict[str, Any] = {"score": [-1.0, 0.0], "waited": 0}

    def after_val(self, runner: MSCViTRunner) -> None:
        metrics = runner.get_eval_result().metrics
        score = [metrics[runner.task.primary_metric], -metrics["loss"]]
        if score > self.best["score"]:
            weights = copy.deepcopy(runner.get_saved_weights())
            self.best = {"score": score, "waited": 0, "epoch": runner.epoch, "state_dict": weights}
        else:
            self.best["waited"] += 1
        runner.train_loop.stop_training |= self.best["waited"] >= self.patience

    def before_save_checkpoint(self, runner: MSCViTRunner, checkpoint: dict[str, Any]) -> None:
        if "progress" in checkpoint:
            checkpoint["progress"]["best"] = self.best

    def after_resume(self, runner: MSCViTRunner, progress: dict[str, Any]) -> None:
        self.best = progress.get("best", self.best)
        runner.train_loop.stop_training = self.best["waited"] >= self.patience


class TrainingPaused(Exception):
    """Raised once a run has reached its time limit and saved a checkpoint."""


class PauseHook(Hook):
    """Pauses at the end of the first epoch after a time limit. One instance serves all stages.

    Args:
        timeout: The limit in seconds, counted from the start of the first stage's loop.
    """

    priority = "LOWEST"

    def __init__(self, timeout: float) -> None:
        self.timeout, self._deadline, self._is_paused = timeout, 0.0, False

    def before_train(self, runner: MSCViTRunner) -> None:
        self._deadline = self._deadline or time.monotonic() + self.timeout

    def after_train_epoch(self, runner: MSCViTRunner) -> None:
        decision = [time.monotonic() > self._deadline and runner.iter < runner.max_iters]
        broadcast_object_list(decision)
        self._is_paused = decision[0]
        runner.train_loop.stop_training |= self._is_paused

    def after_whole_epoch(self, runner: MSCViTRunner) -> None:
        if self._is_paused and not Path(runner.work_dir, f"epoch_{runner.epoch}.pth").exists():
            runner.save_checkpoint(runner.work_dir, f"epoch_{runner.epoch}.pth")

    def after_run(self, runner: MSCViTRunner) -> None:
        if self._is_paused:
            raise TrainingPaused(
                f"Paused after epoch {runner.epoch}. Repeat the command with --resume to continue."
            )
