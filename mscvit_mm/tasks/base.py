"""The interface through which the engine and the APIs use a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import logit
from torch import Tensor

from mscvit_mm.evaluation.results import EvalResult

if TYPE_CHECKING:
    from mscvit_mm.engine import MSCViTRunner


# A decision is ambiguous within this ratio of another class's probability, or a threshold's odds.
AMBIGUITY_RATIO = 2


class Decisions(NamedTuple):
    """The decisions on a batch.

    Attributes:
        best: Each image's first class index.
        is_ambiguous: Whether each image is close to another decision.
        is_positive: For multi-label data, whether each image has each class.
    """

    best: np.ndarray
    is_ambiguous: np.ndarray
    is_positive: np.ndarray | None = None


def is_near_threshold(probabilities: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return whether any class of each image is close to its threshold."""
    with np.errstate(invalid="ignore"):  # The log odds of 0 and 1 are infinite.
        return (np.abs(logit(probabilities) - logit(thresholds)) < np.log(AMBIGUITY_RATIO)).any(1)


class Task(ABC):
    """Everything that depends on the kind of label, or on how the model is fitted. Stateless.

    Attributes:
        result_class: Derives the metrics, the terminal summary and the tables from logits.
        primary_metric: The key of `EvalResult.metrics` that early stopping maximizes.
        primary_metric_name: Its name in terminal output.
        is_multi_label: Whether an image can have any number of labels.
        is_iterative: Whether the model is fitted by an optimizer, in epochs.
    """

    result_class: ClassVar[type[EvalResult]]
    primary_metric: ClassVar[str]
    primary_metric_name: ClassVar[str]
    is_multi_label: ClassVar[bool] = False
    is_iterative: ClassVar[bool] = True

    @abstractmethod
    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Convert (images, classes) logits to probabilities."""

    @abstractmethod
    def compute_logits(self, probabilities: Tensor) -> Tensor:
        """Invert `compute_probabilities`, for a model that exposes no logits."""

    @abstractmethod
    def decide_classes(self, probabilities: np.ndarray, thresholds: np.ndarray) -> Decisions:
        """Decide the classes of images.

        Args:
            probabilities: Calibrated probabilities, (images, classes).
            thresholds: Each class's threshold, or NaN for the task's default rule.

        Returns:
            The decisions.
        """

    def list_calibration_data(self, runner: MSCViTRunner) -> list[tuple[np.ndarray, np.ndarray]]:
        """List the held-out (logits, labels) that calibrate a finished run; never a test split."""
        if runner.datasets[-1].split != "val":
            return []
        result = runner.get_eval_result()
        return [(result.logits, result.labels)]

    def fit_temperature(self, logits: np.ndarray, labels: np.ndarray) -> float | None:
        """Return the temperature that calibrates held-out logits, or None for no calibration."""
        return None

    def fit_thresholds(self, logits: np.ndarray, labels: np.ndarray) -> list[float]:
        """Choose each class's threshold on held-out logits, or return [] if none is needed."""
        return []

    def get_notes(self, runner: MSCViTRunner) -> list[str]:
        """Return the remarks that a new run's metrics must carry."""
        return []

    def compute_reference_metrics(self, runner: MSCViTRunner) -> dict[str, Any]:
        """Return further entries of `metrics.json`, once training and validation are finished."""
        return {}
