"""Progress output, the log, and the check that the loss is finite."""

import itertools
import math
import time
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from torch import Tensor

from mscvit_mm.engine.loop import is_milestone_epoch, unwrap_model
from mscvit_mm.tasks import Task
from mscvit_mm.utils.console import create_progress_bar, format_duration, print_message
from mscvit_mm.utils.errors import UserError

# Without a progress bar, as in redirected output.
_STATUS_LINE_INTERVAL_SECONDS = 60


def list_step_scales(runner: Runner) -> list[float]:
    """List each step's image size as a fraction of the final one, under progressive resizing."""
    get_scale = getattr(unwrap_model(runner).data_preprocessor, "get_scale", lambda _: 1.0)
    return [get_scale((step + 1) / runner.max_iters) for step in range(runner.max_iters)]


def compute_cumulative_cost(runner: Runner) -> list[float]:
    """Return the cost before each step, in steps at the final size. Time follows the side."""
    return list(itertools.accumulate(list_step_scales(runner), initial=0.0))


@HOOKS.register_module()
class MonitorHook(Hook):
    """Logs progress. Reading the loss waits for a GPU, so it is read only at intervals.

    Args:
        interval: The steps between log lines. The loss is also read before each checkpoint.
        scalars: Write scalars, under the names that mmpretrain's `analyze_logs.py` reads.
            Off beside mmengine's `LoggerHook`, which writes them too.

    Attributes:
        history: The losses and the primary metric at each milestone.
        start_time: The `time.monotonic` at which this process began the run.
        prints_test_metrics: Whether a test's metrics go to the terminal.
    """

    priority = "VERY_HIGH"

    def __init__(self, interval: int = 50, scalars: bool = True) -> None:
        self.interval, self.scalars = interval, scalars
        self.history: list[dict[str, float]] = []
        self.start_time, self.prints_test_metrics = time.monotonic(), True
        self._bar = create_progress_bar()
        self._resumed_seconds = self._step_seconds = 0.0
        self._pending_losses: list[Tensor] = []
        self._milestone_losses: list[float] = []
        self._val_metrics: dict[str, Any] = {}

    @property
    def elapsed_seconds(self) -> float:
        """The duration of the run, including the time before any resume."""
        return self._resumed_seconds + time.monotonic() - self.start_time

    def close(self, *_: Any) -> None:
        """Restore the terminal's cursor, after an error too."""
        if not self._bar.disable:
            self._bar.stop()

    after_run = close

    def before_train(self, runner: Runner) -> None:
        self._costs, self._first_step = compute_cumulative_cost(runner), runner.iter
        self._last_print_time = self._loop_start_time = time.monotonic()
        self._train_task = self._bar.add_task("Training", total=self._costs[-1])
        self._bar.start()

    def before_train_epoch(self, runner: Runner) -> None:
        self._step_start_time, self._val_metrics = time.monotonic(), {}

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._pending_losses.append(outputs["loss"].detach())
        self._step_seconds += time.monotonic() - self._step_start_time
        self._step_start_time, step = time.monotonic(), runner.iter + 1
        self._bar.update(self._train_task, completed=self._costs[step])
        if step % self.interval == 0:
            self._log_loss(runner, step)

    def _log_loss(self, runner: Runner, step: int) -> None:
        if not self._pending_losses:
            return
        mean, count = torch.stack(self._pending_losses).mean(), len(self._pending_losses)
        all_reduce(mean, "mean")
        loss, lr = mean.item(), runner.optim_wrapper.get_lr()["lr"][0]
        if not math.isfinite(loss):
            raise UserError(
                f"The loss is not finite by step {step}, so training stopped; earlier checkpoints "
                "are intact. Lower optim_wrapper.optimizer.lr, or try --no-amp."
            )
        self._write_scalars(
            runner, {"lr": lr, "loss": loss, "time": self._step_seconds / count}, step
        )
        self._milestone_losses += [loss] * count
        self._pending_losses, self._step_seconds = [], 0.0
        line = f"step {step}/{runner.max_iters}  loss {loss:.4f}  lr {lr:.2e}"
        runner.logger.info(line)
        is_due = time.monotonic() - self._last_print_time > _STATUS_LINE_INTERVAL_SECONDS
        if self._bar.disable and is_due:
            self._print_status(line, step)

    def before_val(self, runner: Runner) -> None:
        self._eval_task = self._bar.add_task("Validating", total=len(runner.val_dataloader))

    def before_test(self, runner: Runner) -> None:
        self._eval_task = self._bar.add_task("Testing", total=len(runner.test_dataloader))
        self._bar.start()

    def _after_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        """Count a validation or test batch."""
        self._bar.advance(self._eval_task)

    def after_val(self, runner: Runner) -> None:
        self._bar.remove_task(self._eval_task)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any]) -> None:
        renamed = {"val_loss" if name == "loss" else name: value for name, value in metrics.items()}
        self._val_metrics = {k: v for k, v in renamed.items() if isinstance(v, float)}

    def after_test_epoch(self, runner: Runner, metrics: dict[str, Any]) -> None:
        values = (f"{k}: {v:.4f}" for k, v in metrics.items() if isinstance(v, float))
        line = f"{len(runner.test_dataloader.dataset)} images  {'  '.join(values)}"
        runner.logger.info(line)
        if self.prints_test_metrics:
            print_message(line)

    def after_whole_epoch(self, runner: Runner) -> None:
        if not (is_milestone_epoch(runner) or self._val_metrics):
            return
        self._log_loss(runner, runner.iter)
        loss, metrics = sum(self._milestone_losses) / len(self._milestone_losses), self._val_metrics
        self._milestone_losses.clear()
        row = {"epoch": runner.epoch, "step": runner.iter, "train_loss": loss}
        line = f"epoch {runner.epoch}/{runner.max_epochs}  train loss {loss:.4f}"
        self._write_scalars(runner, metrics, runner.iter)
        task: Task | None = getattr(runner, "task", None)  # A plain `Runner` has none.
        if task and task.primary_metric in metrics:
            score = metrics[task.primary_metric]
            row |= {"val_loss": metrics["val_loss"], f"val_{task.primary_metric}": score}
            line += f"  val loss {row['val_loss']:.4f}  val {task.primary_metric_name} {score:.2f}%"
        else:
            line += "".join(f"  {name} {value:.2f}" for name, value in metrics.items())
        self.history.append({**row, "seconds": self.elapsed_seconds})
        runner.logger.info(line)
        self._print_status(line, runner.iter)

    def _write_scalars(self, runner: Runner, scalars: dict[str, float], step: int) -> None:
        if self.scalars and scalars:
            runner.visualizer.add_scalars(scalars, step=step, file_path=f"{runner.timestamp}.json")

    def _print_status(self, line: str, step: int) -> None:
        self._last_print_time = time.monotonic()
        completed = self._costs[step] - self._costs[self._first_step]
        remaining = self._costs[-1] - self._costs[step]
        seconds = (self._last_print_time - self._loop_start_time) / completed * remaining
        print_message(f"{line}  ({format_duration(seconds)} left)" if remaining else line)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if "progress" in checkpoint:
            checkpoint["progress"] |= {"history": self.history, "seconds": self.elapsed_seconds}

    def after_resume(self, runner: Runner, progress: dict[str, Any]) -> None:
        self.history, self._resumed_seconds = progress["history"], progress["seconds"]
