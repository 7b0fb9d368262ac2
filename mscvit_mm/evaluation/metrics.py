"""Single-label metrics. Each is a function of (images, classes) logits and (images,) labels."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import log_softmax

Interval = tuple[float, float]


def compute_top1(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the top-1 accuracy in percent."""
    return 100 * float((logits.argmax(1) == labels).mean())


def compute_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean cross-entropy."""
    return float(-log_softmax(logits.astype(float), 1)[np.arange(len(labels)), labels].mean())


def compute_mean_recall(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean recall of the classes that have images, in percent."""
    counts = np.bincount(labels)
    correct_counts = np.bincount(labels, logits.argmax(1) == labels)
    return 100 * float((correct_counts[counts > 0] / counts[counts > 0]).mean())


# Computed at every validation and test, under their names in the log and in `metrics.json`.
CLASSIFICATION_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "top1": compute_top1,
    "loss": compute_loss,
    "mean_recall": compute_mean_recall,
}


def compute_wilson_interval(percent: float, count: float) -> Interval:
    """Compute the 95% Wilson interval of a proportion. SciPy's rejects fractional counts.

    Args:
        percent: The observed proportion, in percent.
        count: The effective number of independent cases.

    Returns:
        The lower and upper bound, in percent.
    """
    proportion, z2 = percent / 100, 1.959964**2
    center = proportion + z2 / (2 * count)
    radius = math.sqrt(z2 * (proportion * (1 - proportion) / count + z2 / (4 * count**2)))
    low, high = (100 * (center + offset) / (1 + z2 / count) for offset in (-radius, radius))
    return abs(round(low, 4)), round(high, 4)
