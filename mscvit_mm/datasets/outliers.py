"""Out-of-distribution detection from simple statistics of color, layout and texture.

The network's own outputs are not used: trained from scratch on few images, it classifies even pure
noise with high confidence.
"""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Maps uint8 RGB to the opponent color space: brightness, red-green and yellow-blue.
_RGB_TO_OPPONENT = (
    torch.tensor([[1 / 3, 1 / 3, 1 / 3], [1 / 2, -1 / 2, 0], [1 / 4, 1 / 4, -1 / 2]]) / 255
)
_PYRAMID_LEVELS, _LOG_EPSILON = 4, 1e-3
_FOLD_COUNT, _INLIER_QUANTILE, _THRESHOLD_MARGIN = 5, 0.97, 1.25


def compute_image_statistics(pixels: np.ndarray) -> Tensor:
    """Compute the color, layout and texture statistics of each image.

    Args:
        pixels: (B, H, W, C) uint8 images.

    Returns:
        A (B, features) float64 tensor.
    """
    x, band_statistics = torch.tensor(pixels).float(), []
    if (band_count := x.shape[3]) == len(_RGB_TO_OPPONENT):
        basis = _RGB_TO_OPPONENT
    else:  # The first three cosines across the bands stand for brightness and chroma.
        phases = torch.pi * torch.outer(torch.arange(3.0), (torch.arange(band_count) + 0.5))
        basis = (phases / band_count).cos() / (255 * band_count)
        samples = x[:, ::2, ::2].flatten(1, 2) / 255
        band_means = samples.mean(1)
        deviations = (samples - band_means[:, None]).square_().mean(1).sqrt()
        band_statistics = [5 * band_means, (deviations + _LOG_EPSILON).log()]
    x = (x @ basis.T).permute(0, 3, 1, 2).contiguous()
    x = F.avg_pool2d(x, max(1, min(x.shape[2:]) // 64))
    mean = x.mean((2, 3))
    layout = F.adaptive_avg_pool2d(x[:, :1], 3).flatten(1) - mean[:, :1]
    contrasts = [x.flatten(2).std(2)]
    for _ in range(_PYRAMID_LEVELS):
        x = F.pad(x, (0, int(x.shape[3] < 2), 0, int(x.shape[2] < 2)), mode="replicate")
        grad_x, grad_y = (x.diff(dim=axis).abs().flatten(2) for axis in (3, 2))
        chroma = grad_x[:, 1:].mean((1, 2)) + grad_y[:, 1:].mean((1, 2))
        edges = [grad_x[:, 0].mean(1), grad_y[:, 0].mean(1), grad_x[:, 0].square().mean(1).sqrt()]
        contrasts.append(torch.stack([*edges, chroma], 1))
        x = F.avg_pool2d(x, 2)
    log_contrasts = (torch.cat(contrasts, 1) + _LOG_EPSILON).log()
    return torch.cat([5 * mean, 5 * layout, log_contrasts, *band_statistics], 1).double()


def _fit_gaussian(features: Tensor) -> dict[str, Tensor]:
    sample_count, feature_count = features.shape
    covariance = torch.cov(features.T, correction=0)
    # With few images the correlations are mostly noise, so shrink them toward zero.
    shrinkage = 0.02 + feature_count / (feature_count + 4 * sample_count)
    regularized = (1 - shrinkage) * covariance + torch.diag(
        shrinkage * covariance.diagonal() + 0.03**2
    )
    return {"mean": features.mean(0), "precision": torch.linalg.inv(regularized)}


def _compute_squared_mahalanobis(gaussian: Mapping[str, Tensor], features: Tensor) -> Tensor:
    offsets = features - gaussian["mean"]
    return ((offsets @ gaussian["precision"]) * offsets).sum(1)


def fit_outlier_detector(
    train_features: Tensor, held_out_features: Tensor | None = None
) -> dict[str, Tensor]:
    """Fit a Gaussian and a distance threshold that few in-distribution images exceed.

    Args:
        train_features: The result of `compute_image_statistics` for training images.
        held_out_features: The same for held-out images, which can only raise the threshold.

    Returns:
        The Gaussian's `mean` and `precision`, and the `limit` on the squared Mahalanobis distance.
    """
    gaussian = _fit_gaussian(train_features)
    folds = torch.arange(len(train_features)) % _FOLD_COUNT
    out_of_fold_distances = [
        _compute_squared_mahalanobis(
            _fit_gaussian(train_features[folds != fold]), train_features[folds == fold]
        )
        for fold in folds.unique()
    ]
    distance_sets = [torch.cat(out_of_fold_distances)]
    if held_out_features is not None:
        distance_sets.append(_compute_squared_mahalanobis(gaussian, held_out_features))
    threshold = max(
        distances.quantile(_INLIER_QUANTILE, interpolation="higher") for distances in distance_sets
    )
    return {**gaussian, "limit": _THRESHOLD_MARGIN * threshold}


def detect_outliers(detector: Mapping[str, Tensor], pixels: np.ndarray) -> list[bool]:
    """Detect out-of-distribution images.

    Args:
        detector: The result of `fit_outlier_detector`.
        pixels: (B, H, W, C) uint8 images.

    Returns:
        Whether each image is out of distribution.
    """
    distances = _compute_squared_mahalanobis(detector, compute_image_statistics(pixels))
    return (distances > detector["limit"]).tolist()
