"""Temperature scaling (Guo et al., 2017), which turns a model's outputs into probabilities."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from torch import Tensor

_TEMPERATURE_BOUNDS = (0.2, 10.0)
_LINEAR_LAYERS = ("head.fc.", "head.mirror.")


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Find the temperature that minimizes the cross-entropy on held-out images.

    The targets are smoothed by Laplace's rule, so that 7 correct of 7 does not imply certainty.
    The estimate is shrunk toward 1 by its standard error, so that noise does no harm.

    Args:
        logits: Uncalibrated logits, (images, classes).
        labels: Class indices, (images,).

    Returns:
        The divisor of the logits, rounded to three decimals.
    """
    logits, indices = logits.astype(float), np.arange(len(labels))
    smoothing = 1 / (len(labels) + 2)
    other_logits = logits.copy()
    other_logits[indices, labels] = -np.inf
    targets = smoothing * softmax(other_logits, 1)
    targets[indices, labels] = 1 - smoothing

    def compute_objective(log_temperature: float) -> float:
        return -(targets * log_softmax(logits / np.exp(log_temperature), 1)).sum()

    best = minimize_scalar(compute_objective, bounds=np.log(_TEMPERATURE_BOUNDS), method="bounded")
    # The inverse of the Fisher information is the variance of the log temperature.
    scaled = logits / np.exp(best.x)
    probabilities = softmax(scaled, 1)
    information = (probabilities * (scaled - (probabilities * scaled).sum(1)[:, None]) ** 2).sum()
    squared_z = best.x**2 * information
    return round(float(np.exp(best.x * squared_z / (squared_z + 1))), 3)


def supports_temperature(state: dict[str, Tensor]) -> bool:
    """Return whether the weights have a linear head that can absorb a temperature."""
    return "head.fc.weight" in state


def apply_temperature(state: dict[str, Tensor], temperature: float) -> dict[str, Tensor]:
    """Return the weights with the head divided by `temperature`, so every consumer gets it."""
    return {k: v / temperature if k.startswith(_LINEAR_LAYERS) else v for k, v in state.items()}
