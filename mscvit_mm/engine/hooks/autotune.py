"""cuDNN's kernel search, enabled only where a run is long enough to gain from it."""

from collections import Counter

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from .monitor import list_step_scales

# The search takes 15 to 28 s for each input shape on an H100, which is about 1,000 steps.
_MIN_STEPS_PER_SHAPE = 10_000


class CudnnAutotuneHook(Hook):
    """Sets `cudnn.benchmark` for each training step, and clears it for validation.

    Validation then uses the same kernels as a test of the saved model.
    """

    priority = "HIGHEST"

    def before_train(self, runner: Runner) -> None:
        self._scales, self._previous = list_step_scales(runner), torch.backends.cudnn.benchmark
        self._step_counts = Counter(self._scales)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        step_count = self._step_counts[self._scales[runner.iter]]
        is_long = step_count >= _MIN_STEPS_PER_SHAPE
        torch.backends.cudnn.benchmark = is_long and not torch.backends.cudnn.deterministic

    def after_train_epoch(self, runner: Runner) -> None:
        torch.backends.cudnn.benchmark = self._previous
