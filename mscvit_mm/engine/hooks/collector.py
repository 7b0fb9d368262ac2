"""Collection of the logits of a validation or test into an `EvalResult`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmpretrain.structures import DataSample
from torch import Tensor

from mscvit_mm.datasets import ImageDataset
from mscvit_mm.evaluation.results import EvalResult
from mscvit_mm.models import BatchLinearHead

if TYPE_CHECKING:
    from mscvit_mm.engine.runner import MSCViTRunner


class PredictionCollector(Hook):
    """Collects each image's logits, and adds the task's metrics to those of the evaluator.

    Attributes:
        result: The result of the latest validation or test, in every process.
    """

    priority = "HIGHEST"  # The other hooks read the metrics that it adds.

    def __init__(self) -> None:
        self.result: EvalResult | None = None
        self._batches: list[Tensor] = []
        self._head_outputs: list[Tensor] = []

    def before_val_epoch(self, runner: MSCViTRunner) -> None:
        self._batches, self._head_outputs = [], []
        self._handle = runner.network.head.register_forward_hook(
            lambda head, inputs, output: self._head_outputs.append(output)
        )

    before_test_epoch = before_val_epoch

    def after_val_iter(
        self, runner: MSCViTRunner, batch_idx: int, data_batch: Any, outputs: Sequence[DataSample]
    ) -> None:
        if len(self._head_outputs) == 1 and isinstance(runner.network.head, BatchLinearHead):
            logits = self._head_outputs[0].float()
        else:  # Test-time augmentation and other heads may derive the probabilities in any way.
            probabilities = torch.stack([sample.pred_score for sample in outputs])
            logits = runner.task.compute_logits(probabilities.float())
        self._batches.append(logits)
        if thresholds := list(runner.metadata.thresholds.values()):  # For --out and --show-dir.
            is_positive = logits.sigmoid().cpu() >= torch.tensor(thresholds)
            for sample, mask in zip(outputs, is_positive, strict=True):
                sample.set_pred_label(mask.nonzero()[:, 0])
        self._head_outputs.clear()

    after_test_iter = after_val_iter

    def after_val_epoch(self, runner: MSCViTRunner, metrics: dict[str, Any]) -> None:
        self._create_result(runner, runner.val_dataloader.dataset, metrics)

    def after_test_epoch(self, runner: MSCViTRunner, metrics: dict[str, Any]) -> None:
        self._create_result(runner, runner.test_dataloader.dataset, metrics)

    def _create_result(
        self, runner: MSCViTRunner, dataset: ImageDataset, metrics: dict[str, Any]
    ) -> None:
        self._handle.remove()
        listing, indices = dataset.listing, np.arange(len(dataset))
        shards = all_gather_object(torch.cat(self._batches).cpu().numpy())
        # The sampler deals the images to the processes in turn, and may pad the last round.
        logits = np.empty((len(dataset), shards[0].shape[1]))
        for rank, shard in enumerate(shards):
            logits[rank :: len(shards)] = shard[: len(indices[rank :: len(shards)])]
        temperature = runner.metadata.temperature
        self.result = runner.task.result_class(
            split=dataset.split,
            classes=dataset.CLASSES,
            names=[dataset.get_image_name(index) for index in range(len(dataset))],
            labels=listing.labels,
            logits=logits * (temperature or 1),  # A calibrated head has the division built in.
            groups=indices if listing.groups is None else listing.groups,
            load_image=dataset.load_image,
            temperature=temperature,
            thresholds=runner.metadata.thresholds,
            evaluator_metrics={
                name.removeprefix("accuracy/"): value
                for name, value in metrics.items()
                if isinstance(value, float)
            },
        )
        metrics.update(self.result.metrics)
