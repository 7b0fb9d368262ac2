"""Recognition of directories and labels that are not classes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from mscvit_mm.datasets.labels import count_classes
from mscvit_mm.utils.errors import UserError, format_truncated_list

from .samples import MASK_PATTERN, SampleSet, parse_split_name, strip_split_name

_UNLABELED_PATTERN = re.compile(r"no[ _-]?label|unlabell?ed|unsorted|to[ _-]?label", re.IGNORECASE)
# Names that describe a container of images, and no content.
_CONTAINER_PATTERN = re.compile(r"data(sets?)?|images|imgs|examples|archive|(fold|split)[ _-]?\d+")
# 'mask' is also a class, as in the detection of face masks.
_ANNOTATION_PATTERN = re.compile(r"masks|segmentations|gt|ground_?truth|annotations|labels")
# Beside these classes, 'valid' and 'test' are classes too.
_OPPOSITES = {"invalid", "control"}
_MIN_CONTINUOUS_VALUES = 8


def is_unlabeled_directory(name: str) -> bool:
    """Return whether a class directory's name says that its images have no label."""
    return bool(_UNLABELED_PATTERN.fullmatch(name))


def is_mask_directory(name: str, class_name: str) -> bool:
    """Return whether a directory inside a class directory holds segmentation masks."""
    is_mask = re.fullmatch(MASK_PATTERN, name.lower())
    return bool(is_mask) and name.lower().rstrip("s") not in class_name.lower()


def _find_wrapper(samples: SampleSet) -> str | None:
    """Find a 'class' with only subdirectories, and nearly all images or a generic name."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in samples.entries:
        name, child, *rest = samples.get_relative_path(sample.path).split(os.sep)
        counts[name][child if rest else ""] += 1
    for name, children in counts.items():
        if len(children) > 1 and "" not in children and not parse_split_name(name):
            other_count = len(samples.entries) - children.total()
            is_dominant = other_count < min(*children.values(), children.total() / 10)
            if is_dominant or _CONTAINER_PATTERN.fullmatch(name.lower()):
                return name
    return None


def check_class_directories(samples: SampleSet) -> None:
    """Reject class directories that are wrappers, splits or annotations.

    Raises:
        UserError: With the directory to pass or to exclude.
    """
    root, classes = samples.root, sorted(count_classes(sample.label for sample in samples.entries))
    if wrapper := _find_wrapper(samples):
        raise UserError(
            f"{root / wrapper} looks like a dataset, not like a class. Pass that directory, or one "
            "table with the columns path, label and, to keep a given split, split. "
            "If it is a class, move its images out of their subdirectories, or rename it."
        )
    lower_names = [name.lower() for name in classes]
    splits = [
        name
        for name in classes
        if parse_split_name(name) in ("val", "test") and _OPPOSITES.isdisjoint(lower_names)
        if not (stem := strip_split_name(name)) or _CONTAINER_PATTERN.fullmatch(stem)
    ]
    remedy = "Use the layout [SPLIT/]CLASS/IMAGE, or pass a table of paths and labels."
    if splits:
        exclusion = f" Or add --exclude '{splits[0]}'." * (len(classes) - len(splits) > 1)
        raise UserError(f"In {root}, {splits[0]} is a split, not a class. {remedy}{exclusion}")
    for name in classes:
        is_negated = sum(name.lower() in other for other in lower_names) > 1  # As by 'no_masks'.
        patterns = (_CONTAINER_PATTERN, _ANNOTATION_PATTERN)
        if any(pattern.fullmatch(name.lower()) for pattern in patterns) and not is_negated:
            exclusion = f" Or add --exclude '{name}'." * (len(classes) > 2)
            raise UserError(
                f"In {root}, '{name}' does not look like a class; if it is one, rename its "
                f"directory. {remedy}{exclusion}"
            )


def check_categorical(path: Path, labels: Collection[str]) -> None:
    """Reject a table whose distinct `labels` are measurements.

    Raises:
        UserError: If they are many numbers, some of them fractional.
    """
    numbers = [label for label in labels if re.fullmatch(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?", label)]
    has_fractions = any(re.search(r"[.,]\d*[1-9]", label) for label in numbers)
    if len(numbers) == len(labels) >= _MIN_CONTINUOUS_VALUES and has_fractions:
        raise UserError(
            f"The label column of {path} looks continuous ({format_truncated_list(sorted(labels))}"
            "), and this program trains classifiers. Bin the values, or name the column with "
            "--label-column to make each value a class."
        )
