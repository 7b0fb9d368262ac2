"""Groups of related images, inferred from their paths and confirmed by their pixels.

Within a class, a path is a list of tokens, and images with a common prefix form a group: the
directory of a patient, the frames of a clip, or the augmented versions of a photo. Groups whose
neighbors in name order look alike are a sequence, which is divided into contiguous blocks.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import mannwhitneyu

from mscvit_mm.datasets.inspection import get_natural_sort_key
from mscvit_mm.datasets.labels import Label, count_classes, list_classes
from mscvit_mm.datasets.sources.samples import parse_split_name, strip_split_name

# Prefixes are lengthened until a class has this many groups, or else the fewest that can be split.
_TARGET_GROUP_COUNT, _MIN_GROUP_COUNT = 8, 3
_MIN_BLOCK_COUNT = 5
_MAX_TESTED_PAIRS = 300
# Pairs are related if this fraction of them is closer than a random pair, with this significance.
_MIN_AUC, _MAX_P_VALUE = 0.75, 1e-3
_SEPARATORS = re.compile(r"[\W_]+")
_TRAILING_NUMBER = re.compile(r"(.*\D)(\d+)")

_Prefix = tuple[str, ...]


@dataclass
class PathGroups:
    """The groups that paths imply.

    Attributes:
        keys: Each image's group key. Equal keys are one group, also across classes.
        prefix_example: A prefix that several images share, if there is one.
        has_blocks: Whether a sequence was divided into contiguous blocks.
    """

    keys: list[str] = field(default_factory=list)
    prefix_example: str | None = None
    has_blocks: bool = False


def _tokenize(path: str, label: str) -> _Prefix:
    """Return the directories other than those of the class and the split, and the name's words."""
    *directories, name = os.path.splitext(path)[0].split(os.sep)
    directories = [
        directory
        for directory in directories
        if directory != label
        and not (parse_split_name(directory) and len(strip_split_name(directory)) <= 3)
    ]
    *words, last = _SEPARATORS.split(name)
    number = _TRAILING_NUMBER.fullmatch(last)
    return (*(f"{d}/" for d in directories), *words, *(number.groups() if number else [last]))


def _compute_distances(features: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return (2, pairs) distances: of the pixels, and of the pixels at equal exposure."""
    pixels = features[pairs].astype(np.float32)
    centered = pixels - pixels.mean(2, keepdims=True)
    normalized = centered / (np.linalg.norm(centered, axis=2, keepdims=True) + 1e-3)
    return np.stack([np.linalg.norm(x[0] - x[1], axis=1) for x in (pixels, normalized)])


def are_related(features: np.ndarray, pairs: np.ndarray, population: np.ndarray) -> bool:
    """Test whether pairs of images are more alike than random pairs.

    Args:
        features: Each image's low-resolution pixels, (images, pixels).
        pairs: The (2, N) image indices.
        population: The indices that the random pairs are drawn from.

    Returns:
        The decision.
    """
    if pairs.shape[1] < _MIN_BLOCK_COUNT:
        return False
    rng = np.random.default_rng(0)
    random_pairs = rng.choice(population, (2, _MAX_TESTED_PAIRS))
    random_pairs = random_pairs[:, random_pairs[0] != random_pairs[1]]
    pairs = pairs[:, :: math.ceil(pairs.shape[1] / _MAX_TESTED_PAIRS)]
    distances = [_compute_distances(features, indices) for indices in (random_pairs, pairs)]
    test = mannwhitneyu(*distances, alternative="greater", method="asymptotic", axis=1)
    auc = test.statistic / (random_pairs.shape[1] * pairs.shape[1])
    return bool(((auc >= _MIN_AUC) & (test.pvalue < _MAX_P_VALUE)).any())


def _list_partitions(
    tokens: Sequence[_Prefix], indices: list[int]
) -> list[dict[_Prefix, list[int]]]:
    """List ever finer partitions by prefix, in each of which no group is most of the class."""
    groups: dict[_Prefix, list[int]] = {(): indices}
    partitions, limit = [], len(indices) / 2
    while True:
        is_balanced = max(map(len, groups.values())) <= limit
        if is_balanced:
            partitions.append(groups)
            if len(groups) >= _TARGET_GROUP_COUNT:
                return partitions
        refined = defaultdict(list)
        for prefix, members in groups.items():
            length = len(prefix) + (is_balanced or len(members) > limit)
            for index in members:
                refined[tokens[index][:length]].append(index)
        if refined.keys() == groups.keys():
            return partitions
        groups = dict(refined)


def _divide_into_blocks(distances: np.ndarray) -> np.ndarray:
    """Return each item's block, given the distances of neighbors. Cuts prefer a change of scene."""
    count = len(distances) + 1
    block_count = min(count, max(_MIN_BLOCK_COUNT, round(math.sqrt(count))))
    reach, is_start = count // block_count // 3, np.zeros(count, int)
    for center in np.arange(1, block_count) * count // block_count:
        window = np.arange(center - reach, center + reach + 1)
        is_start[window[distances[window - 1].argmax()]] = 1
    return is_start.cumsum()


def infer_path_groups(
    paths: Sequence[str], labels: Sequence[str], features: np.ndarray
) -> PathGroups:
    """Group each class's images by the shortest path prefixes that allow a split.

    Args:
        paths: The paths, relative to the dataset's root.
        labels: Each image's class name.
        features: Each image's low-resolution pixels, (images, pixels).

    Returns:
        The groups.
    """
    tokens, classes = list(map(_tokenize, paths, labels)), defaultdict(list)
    for index, label in enumerate(labels):
        classes[label].append(index)
    result = PathGroups([f"\0{index}" for index in range(len(paths))])
    for label, indices in classes.items():
        *coarser, finest = _list_partitions(tokens, indices) or [{}]
        prefixes = sorted(finest, key=lambda prefix: get_natural_sort_key(" ".join(prefix)))
        first_members = np.array([finest[prefix][0] for prefix in prefixes], int)
        neighbors = np.stack([first_members[:-1], first_members[1:]])
        is_sequence = are_related(features, neighbors, np.array(indices))
        # Groups of one image separate nothing, and neither do the frames of a sequence.
        is_too_fine = is_sequence or len(finest) == len({tokens[index] for index in indices})
        parents = [partition for partition in coarser if len(partition) >= _MIN_GROUP_COUNT]
        parents = [partition for partition in parents if len(partition) < len(finest)]
        if is_sequence and not parents:
            blocks = _divide_into_blocks(_compute_distances(features, neighbors)[1])
            for prefix, block in zip(prefixes, blocks.tolist(), strict=True):
                for index in finest[prefix]:
                    result.keys[index] = f"\0{label}\0{block}"
            result.has_blocks = True
        elif parents or not is_too_fine:
            for prefix, members in (parents[-1] if parents and is_too_fine else finest).items():
                if len({tokens[index] for index in members}) > 1:
                    key = " ".join(prefix).replace("/ ", "/")
                    result.prefix_example = result.prefix_example or key
                    for index in members:
                        result.keys[index] = key
    return result


def infer_path_classes(
    paths: Sequence[str], labels: Sequence[Label], features: np.ndarray
) -> list[str]:
    """Return the class within which each path is compared, as `labels` of `infer_path_groups`.

    A patient's images may have any combinations of labels, so multi-label images share one class,
    unless their paths are organized by label.
    """
    if all(isinstance(label, str) for label in labels):
        return list(map(str, labels))
    classes = [
        next((name for name in label if name in path.split(os.sep)[:-1]), "")
        for path, label in zip(paths, labels, strict=True)
    ]
    keys, class_sizes = infer_path_groups(paths, classes, features).keys, count_classes(labels)
    pairs = zip(keys, labels, strict=True)
    counts = Counter((key, name) for key, label in pairs for name in list_classes(label))
    sizes = Counter(keys)
    # A prefix stands for a label if all its images have it, and they are many of that label's.
    class_keys = {
        key
        for (key, name), count in counts.items()
        if count == sizes[key] >= _MIN_BLOCK_COUNT and 4 * count > class_sizes[name]
    }
    if 2 * sum(sizes[key] for key in class_keys) <= len(paths):
        return classes
    return [key if key in class_keys else name for key, name in zip(keys, classes, strict=True)]
