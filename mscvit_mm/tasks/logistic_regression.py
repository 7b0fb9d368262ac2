"""Logistic regression on features that stay on disk, which scikit-learn would load whole."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mscvit_mm.datasets.base import Listing
from mscvit_mm.datasets.splitting.folds import assign_grouped_folds, sample_fixed_indices

from .features import FeatureStore

# The precision of a normal prior on the weights of standardized features, strongest first.
_PENALTIES = (3000, 1000, 300, 100, 30, 10, 3, 1, 0.3)
_FOLD_COUNT, _MAX_CROSS_VALIDATION_IMAGES, _CHUNK_SIZE = 5, 3000, 8192

ChunkIterator = Callable[[], Iterator[tuple[Tensor, Tensor]]]


class LinearFit(NamedTuple):
    """A fitted linear layer, the L2 penalty that it was fitted with, and that penalty's evidence.

    `held_out_logits` are the cross-validated logits of the images with `held_out_labels`.
    """

    weight: Tensor
    bias: Tensor
    penalty: float
    held_out_logits: Tensor
    held_out_labels: Tensor

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.linear(vectors, self.weight, self.bias)


def _compute_loss(logits: Tensor, labels: Tensor, class_weights: Tensor, reduction: str) -> Tensor:
    """Return the cross-entropy of a softmax, or for multi-hot labels that of sigmoids."""
    if labels.ndim == 1:
        return F.cross_entropy(logits, labels, class_weights, reduction=reduction)
    return F.binary_cross_entropy_with_logits(logits, labels.float(), reduction=reduction)


@torch.enable_grad()
def _solve(
    iter_chunks: ChunkIterator, class_weights: Tensor, penalty: float, initial: Tensor
) -> Tensor:
    """Return the (classes, features + 1) parameters; the last column is the bias."""
    params = initial.clone().requires_grad_()
    solver = torch.optim.LBFGS(
        [params],
        max_iter=100,
        history_size=10,
        tolerance_change=1e-4,
        line_search_fn="strong_wolfe",
    )

    def compute_objective() -> Tensor:
        solver.zero_grad()
        # The small penalty on the bias keeps it finite for a class without images.
        total = (penalty * params[:, :-1].square().sum() + 0.01 * params[:, -1].square().sum()) / 2
        total.backward()
        for features, labels in iter_chunks():
            logits = F.linear(features, params[:, :-1], params[:, -1])
            (loss := _compute_loss(logits, labels, class_weights, "sum")).backward()
            total = total.detach() + loss.detach()
        return total

    solver.step(compute_objective)
    return params.detach()


def _choose_penalty(
    features: Tensor, labels: Tensor, folds: Tensor, class_weights: Tensor
) -> tuple[float, Tensor, Tensor]:
    """Return the penalty with the lowest held-out loss, and its held-out logits and labels."""
    masks = [folds == fold for fold in folds.unique() if fold >= 0 and (folds != fold).any()]
    fits = [torch.zeros(len(class_weights), features.shape[1] + 1) for _ in masks]
    losses: dict[float, float] = {}
    held_out_logits: dict[float, list[Tensor]] = defaultdict(list)
    for penalty in _PENALTIES if masks else ():  # Each fit starts from the previous one.
        losses[penalty] = 0
        for index, is_held_out in enumerate(masks):
            chunks = [(features[~is_held_out], labels[~is_held_out])]
            fit = fits[index] = _solve(chunks.__iter__, class_weights, penalty, fits[index])
            logits = F.linear(features[is_held_out], fit[:, :-1], fit[:, -1])
            held_out_logits[penalty].append(logits)
            losses[penalty] += _compute_loss(
                logits, labels[is_held_out], class_weights, "mean"
            ).item()
        if losses[penalty] > min(losses.values()):
            break
    if not masks:
        return _PENALTIES[len(_PENALTIES) // 2], torch.zeros(0, len(class_weights)), labels[:0]
    best = min(losses, key=losses.__getitem__)
    return best, torch.cat(held_out_logits[best]), torch.cat([labels[mask] for mask in masks])


def fit_head(store: FeatureStore, listing: Listing, balanced: bool = False) -> LinearFit:
    """Fit a linear head, with its penalty chosen by grouped cross-validation.

    Args:
        store: The features.
        listing: The training images.
        balanced: Weight every class equally.

    Returns:
        The head, for features that are not standardized.
    """
    listing = listing.take(np.argsort(store.get_rows(listing.images)))  # For sequential reads.
    rows, labels = store.get_rows(listing.images), torch.from_numpy(listing.labels)
    class_weights = torch.ones(len(listing.classes))
    if balanced:
        counts = torch.bincount(labels, minlength=len(class_weights)).clamp(min=1)
        class_weights = counts.float().mean() / counts
    subset = sample_fixed_indices(len(rows), _MAX_CROSS_VALIDATION_IMAGES)
    sample = torch.from_numpy(store.vectors[rows[subset]])
    mean, std = sample.mean(0), sample.std(0, correction=0)
    std += 0.05 * std.mean() + 1e-8  # A feature that hardly varies holds only noise.

    groups = (rows if listing.groups is None else listing.groups)[subset].tolist()
    keys = [f"{row:09}" for row in rows[subset]]
    folds = assign_grouped_folds(
        listing.take(subset).list_label_indices(), groups, keys, _FOLD_COUNT, seed=0
    )
    standardized = (sample - mean) / std
    penalty, *held_out = _choose_penalty(
        standardized, labels[subset], torch.tensor(folds), class_weights
    )

    def iter_chunks() -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(rows), _CHUNK_SIZE):
            vectors = torch.from_numpy(store.vectors[rows[start : start + _CHUNK_SIZE]])
            yield vectors.sub_(mean).div_(std), labels[start : start + _CHUNK_SIZE]

    fit = _solve(
        iter_chunks, class_weights, penalty, torch.zeros(len(class_weights), len(mean) + 1)
    )
    weight = fit[:, :-1] / std
    return LinearFit(weight, fit[:, -1] - weight @ mean, penalty, *held_out)
