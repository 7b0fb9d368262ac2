"""Supervised classification, with one label for each image."""

import numpy as np
import torch
from torch import Tensor

from mscvit_mm.evaluation.calibration import fit_temperature
from mscvit_mm.evaluation.classification import ClassificationResult

from .base import AMBIGUITY_RATIO, Decisions, Task, is_near_threshold


class ClassificationTask(Task):
    """One label for each image: softmax, top-1 accuracy and temperature scaling."""

    result_class = ClassificationResult
    primary_metric = "top1"
    primary_metric_name = "top-1"

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def compute_logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()

    def decide_classes(self, probabilities: np.ndarray, thresholds: np.ndarray) -> Decisions:
        """Decide a class with a threshold if and only if it reaches it, and else the most probable.

        Of several classes that reach their thresholds, the most probable is decided.
        """
        is_reached, has_no_threshold = probabilities >= thresholds, np.isnan(thresholds)
        is_candidate = np.where(is_reached.any(1, keepdims=True), is_reached, has_no_threshold)
        is_undecided = ~is_candidate.any(1)
        scores = np.where(is_candidate | is_undecided[:, None], probabilities, -1)
        second, first = np.partition(scores, -2, axis=1)[:, -2:].T
        is_ambiguous = (first < AMBIGUITY_RATIO * second) | is_near_threshold(
            probabilities, thresholds
        )
        return Decisions(scores.argmax(1), is_ambiguous | is_undecided)

    def fit_temperature(self, logits: np.ndarray, labels: np.ndarray) -> float | None:
        return fit_temperature(logits, labels)
