"""The two kinds of label: one class, or a sorted tuple of any number of classes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

# The name '' marks an unlabeled image, and the empty tuple one that has none of the classes.
Label = str | tuple[str, ...]
LabelIndex = int | tuple[int, ...]
_MIN_STRATUM_FRACTION = 0.1


def list_classes[Class: (str, int)](label: Class | tuple[Class, ...]) -> tuple[Class, ...]:
    """Return the class names or indices in a label of either kind."""
    return label if isinstance(label, tuple) else (label,)


def count_classes[Class: (str, int)](labels: Iterable[Class | tuple[Class, ...]]) -> Counter[Class]:
    """Count the labels that contain each class."""
    return Counter(item for label in labels for item in list_classes(label))


def encode_label(label: Label, class_indices: Mapping[str, int]) -> LabelIndex:
    """Replace a label's class names by their indices."""
    if isinstance(label, str):
        return class_indices[label]
    return tuple(sorted(class_indices[name] for name in label))


def decode_label(label: LabelIndex, classes: Sequence[str]) -> Label:
    """Invert `encode_label`."""
    return tuple(sorted(classes[i] for i in label)) if isinstance(label, tuple) else classes[label]


def encode_multi_hot(labels: Sequence[LabelIndex], class_count: int) -> np.ndarray:
    """Return the (labels, classes) indicators of the classes in each label."""
    indicators = np.zeros((len(labels), class_count), np.int64)
    for row, label in zip(indicators, labels, strict=True):
        row[list(list_classes(label))] = 1
    return indicators


def get_strata(labels: Sequence[Label]) -> list[str]:
    """Return a class name for each label, for heuristics that compare a group with its class.

    Rare combinations share one name, or a few duplicates would count as a whole class.
    """
    counts, min_count = Counter(labels), _MIN_STRATUM_FRACTION * len(labels)
    return [
        label if isinstance(label, str) else repr(label if counts[label] >= min_count else None)
        for label in labels
    ]
