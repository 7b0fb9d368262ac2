"""The accuracy metric that the shipped configs name, for mmpretrain's tools and hooks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmpretrain.evaluation import Accuracy
from mmpretrain.registry import METRICS


@METRICS.register_module()
class BatchAccuracy(Accuracy):
    """`Accuracy` with one device transfer per batch. It gathers arrays, which pickle faster."""

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        scores = torch.stack([sample["pred_score"] for sample in data_samples]).float().cpu()
        labels = torch.cat([sample["gt_label"] for sample in data_samples]).tolist()
        self.results.extend(zip(scores.numpy(), labels, strict=True))

    def compute_metrics(self, results: list[tuple[np.ndarray, int]]) -> dict[str, Any]:
        scores, labels = (
            torch.from_numpy(np.array(column)) for column in zip(*results, strict=True)
        )
        rows = zip(scores, labels[:, None], strict=True)
        return super().compute_metrics([{"pred_score": s, "gt_label": label} for s, label in rows])
