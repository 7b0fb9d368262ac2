"""Seeded, stratified assignment of images to folds."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from mscvit_mm.datasets.labels import LabelIndex, count_classes, list_classes

# The class of the images that have no label of a multi-label dataset.
_NO_CLASS = -1


def assign_folds(labels: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Assign the shuffled images of each class of a fixed dataset to folds, round-robin.

    Args:
        labels: (N,) class indices, or (N, classes) multi-hot labels, of which the first is used.
        fold_count: The number of folds.
        seed: The seed of the shuffle.

    Returns:
        The fold index of each image, or -1 for the only image of a class.
    """
    if labels.ndim > 1:
        labels = labels.argmax(1)
    order = np.random.RandomState(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    class_sizes = np.bincount(labels)[labels]
    eligible_indices = order[class_sizes[order] > 1]
    fold_indices = np.full(len(labels), -1)
    fold_indices[eligible_indices] = np.arange(len(eligible_indices)) % fold_count
    return fold_indices


def assign_grouped_folds(
    labels: Sequence[LabelIndex],
    groups: Sequence[int],
    keys: Sequence[str],
    fold_count: int,
    seed: int,
) -> np.ndarray:
    """Assign each group to one fold, balancing the image count of each class across folds.

    Groups are visited in the order of a hash of their images' `keys`, so adding images changes
    little of an earlier split. scikit-learn's splitters reassign every image in that case, and
    reject small classes.

    Args:
        labels: The class index, or the class indices, of each image.
        groups: The group ID of each image.
        keys: A stable identifier of each image.
        fold_count: The number of folds.
        seed: The salt of the hash.

    Returns:
        The fold index of each image. A group that contains an entire class gets -1, because it
        must always be in the training split.
    """
    group_counts: dict[int, Counter[int]] = defaultdict(Counter)
    group_keys: dict[int, str] = {}
    for label, group, key in zip(labels, groups, keys, strict=True):
        group_counts[group].update(list_classes(label) or (_NO_CLASS,))
        group_keys[group] = min(key, group_keys.get(group, key))
    class_sizes = count_classes(list_classes(label) or _NO_CLASS for label in labels)
    unassigned = [
        group
        for group, counts in group_counts.items()
        if all(count < class_sizes[label] for label, count in counts.items())
    ]
    unassigned.sort(
        key=lambda group: hashlib.sha256(
            f"{seed} {group_keys[group]}".encode(errors="replace")
        ).digest()
    )
    deciding_counts = group_counts
    if any(isinstance(label, tuple) for label in labels):
        # Iterative stratification (Sechidis et al., 2011): a group's rarest class decides its fold.
        rarest = {g: min((class_sizes[c], c) for c in group_counts[g]) for g in unassigned}
        deciding_counts = {g: Counter({c: group_counts[g][c]}) for g, (_, c) in rarest.items()}
        unassigned.sort(key=rarest.__getitem__)
    fold_by_group: dict[int, int] = {}
    for fold in range(fold_count - 1):
        remaining_counts: Counter[int] = Counter()
        for group in unassigned:
            remaining_counts.update(group_counts[group])
        target_counts = {
            label: count / (fold_count - fold) for label, count in remaining_counts.items()
        }
        candidates = {group: group_counts[group] for group in unassigned}
        for group in _select_groups(
            target_counts, class_sizes, candidates, deciding_counts, fold_count - fold - 1
        ):
            fold_by_group[group] = fold
        unassigned = [group for group in unassigned if group not in fold_by_group]
    fold_by_group |= dict.fromkeys(unassigned, fold_count - 1)
    return np.array([fold_by_group.get(group, -1) for group in groups], dtype=int)


def _select_groups(
    target_counts: dict[int, float],
    class_sizes: Counter[int],
    group_counts: dict[int, Counter[int]],
    deciding_counts: dict[int, Counter[int]],
    reserved_count: int,
) -> list[int]:
    """Greedily fill one fold toward `target_counts`, leaving `reserved_count` groups unselected."""
    selected: dict[int, None] = {}
    selected_counts: Counter[int] = Counter()

    def try_select(group: int) -> None:
        leaves_training_images = all(
            selected_counts[label] + count < class_sizes[label]
            for label, count in group_counts[group].items()
        )
        if leaves_training_images and (
            not selected or len(group_counts) - len(selected) > reserved_count
        ):
            selected[group] = None
            selected_counts.update(group_counts[group])

    for group in group_counts:
        # The change in the sum of squared errors, each divided by its class size.
        error_change = sum(
            count
            * (2 * (selected_counts[label] - target_counts[label]) + count)
            / class_sizes[label]
            for label, count in deciding_counts[group].items()
        )
        if error_change < 0:
            try_select(group)
    # A class whose target count is below half a group would otherwise miss the first folds.
    for group in sorted(group_counts, key=lambda group: group_counts[group].total()):
        if group not in selected and any(
            not selected_counts[label] for label in group_counts[group]
        ):
            try_select(group)
    return list(selected)


def sample_fixed_indices(count: int, limit: int) -> np.ndarray:
    """Sample indices without replacement, with a fixed seed.

    Args:
        count: The size of the population.
        limit: The maximum number of indices.

    Returns:
        The indices, in ascending order.
    """
    return np.sort(np.random.RandomState(0).permutation(count)[:limit])
