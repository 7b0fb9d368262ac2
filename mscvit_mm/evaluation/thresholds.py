"""Decision thresholds: their selection on held-out images, their validation and their flag."""

import math
import shlex
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import expit

from mscvit_mm.utils.errors import UserError, format_truncated_list

DEFAULT_THRESHOLD = 0.5
_SIGNIFICANT_DIGITS = 4


def _round_threshold(value: float, rounding: str | None = None) -> float:
    """Round a probability, with further digits if it is close to 1."""
    digits = _SIGNIFICANT_DIGITS - math.ceil(math.log10(max(1 - value, 1e-6)))
    return float(Context(digits, rounding).create_decimal(float(value)))


def find_threshold(scores: np.ndarray, is_true: np.ndarray, target: str, percent: int) -> float:
    """Find the threshold that just reaches a rate.

    Args:
        scores: One class's probability for each image.
        is_true: Whether each image has that class. Both values must occur.
        target: 'sensitivity' or 'specificity'.
        percent: The minimum of that rate.

    Returns:
        The threshold, rounded so that the image that defines it stays on its side.
    """
    if target == "sensitivity":
        ranked = np.sort(scores[is_true])[::-1]
        return _round_threshold(ranked[math.ceil(percent * len(ranked) / 100) - 1], ROUND_FLOOR)
    ranked = np.sort(scores[~is_true])
    highest_rejected = ranked[math.ceil(percent * len(ranked) / 100) - 1]
    return min(1.0, _round_threshold(np.nextafter(highest_rejected, 2), ROUND_CEILING))


def fit_f1_thresholds(logits: np.ndarray, labels: np.ndarray) -> list[float]:
    """Choose the threshold with the highest F1 for each class.

    Args:
        logits: Held-out logits, (images, classes).
        labels: Multi-hot labels of that shape.

    Returns:
        `DEFAULT_THRESHOLD` where it is as good as any, or where a class has no image or every
        image; else the midpoint of the logits on either side of the best cut.
    """
    thresholds = []
    for scores, is_true in zip(logits.T.astype(float), labels.T, strict=True):
        order = np.argsort(-scores, kind="stable")
        ranked = np.append(scores[order], scores.min() - 1)
        f1 = is_true[order].cumsum() / (np.arange(1, len(scores) + 1) + is_true.sum())
        f1[ranked[:-1] == ranked[1:]] = 0  # No threshold separates equal scores.
        best, default_count = int(f1.argmax()), int((scores >= 0).sum())
        is_default_best = default_count and f1[default_count - 1] == f1[best]
        if is_default_best or not 0 < is_true.sum() < len(scores):
            thresholds.append(DEFAULT_THRESHOLD)
        else:
            thresholds.append(_round_threshold(expit(ranked[best : best + 2].mean())))
    return thresholds


def format_threshold_flag(class_name: str, threshold: float) -> str:
    """Format the flag that sets a threshold, quoted for a shell."""
    separator = "=" if class_name.startswith("-") else " "
    return f"--threshold{separator}{shlex.quote(f'{class_name}={threshold}')}"


def check_thresholds(thresholds: Any, classes: Sequence[str]) -> dict[str, float]:
    """Validate a mapping from class names to probabilities, and return it with plain types.

    Raises:
        UserError: For an unknown class, or a value that is not from 0 to 1.
    """
    if not isinstance(thresholds, Mapping):
        raise UserError(
            f"thresholds must map class names to probabilities, got {thresholds!r:.40}."
        )
    for name, value in thresholds.items():
        if str(name) not in classes:
            raise UserError(
                f"The model has no class {str(name)!r:.60} to set a threshold for. "
                f"Its classes are {format_truncated_list(classes, 8)}."
            )
        if not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise UserError(f"The threshold of {name} must be from 0 to 1, got {value!r:.20}.")
    return {str(name): float(value) for name, value in thresholds.items()}
