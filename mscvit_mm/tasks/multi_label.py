"""Supervised classification with any number of labels for each image."""

import numpy as np
import torch
from mmengine import Config
from torch import Tensor

from mscvit_mm.evaluation.multi_label import MultiLabelResult
from mscvit_mm.evaluation.thresholds import DEFAULT_THRESHOLD, fit_f1_thresholds
from mscvit_mm.models.builder import has_multi_label_head
from mscvit_mm.utils.errors import UserError

from .base import Decisions, Task, is_near_threshold

_SINGLE_LABEL_METRICS = ("Accuracy", "BatchAccuracy", "SingleLabelMetric", "ConfusionMatrix")


class MultiLabelTask(Task):
    """A sigmoid and a threshold for each class, and the mean average precision."""

    result_class = MultiLabelResult
    primary_metric = primary_metric_name = "mAP"
    is_multi_label = True

    @staticmethod
    def configure_head(cfg: Config) -> None:
        """Replace the single-label head and metrics of a custom dataset's config, in place.

        Raises:
            UserError: If the head has no multi-label counterpart.
        """
        head = cfg.model.head
        if head.type == "BatchLinearHead":
            head.type = "BatchMultiLabelHead"
            head.loss = {"type": "CrossEntropyLoss", "use_sigmoid": True}
        elif not has_multi_label_head(cfg.model):
            raise UserError(
                f"An image has several labels, but {head.type} predicts one. Set model.head.type "
                "to BatchMultiLabelHead, or to one of mmpretrain's multi-label heads."
            )
        for key in ("val_evaluator", "test_evaluator"):
            if evaluator := cfg.get(key):
                metrics = [evaluator] if isinstance(evaluator, dict) else evaluator
                cfg[key] = [m for m in metrics if m["type"] not in _SINGLE_LABEL_METRICS]

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def compute_logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.logit(torch.finfo(probabilities.dtype).eps)

    def decide_classes(self, probabilities: np.ndarray, thresholds: np.ndarray) -> Decisions:
        thresholds = np.nan_to_num(thresholds, nan=DEFAULT_THRESHOLD)
        is_ambiguous = is_near_threshold(probabilities, thresholds)
        return Decisions(probabilities.argmax(1), is_ambiguous, probabilities >= thresholds)

    def fit_temperature(self, logits: np.ndarray, labels: np.ndarray) -> None:
        """Return None: the thresholds calibrate the decisions."""

    def fit_thresholds(self, logits: np.ndarray, labels: np.ndarray) -> list[float]:
        return fit_f1_thresholds(logits, labels)
