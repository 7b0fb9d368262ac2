"""Sample types, split-name parsing and validation shared by directory and table sources."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from mscvit_mm.datasets.labels import Label
from mscvit_mm.utils.errors import UserError, format_truncated_list

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MASK_PATTERN = r"masks?|seg|segmentations?|gt|ground_?truth|annotations?|labels?"
_SPLIT_PATTERN = (
    r"(train(?:ing|val)?|val(?:idation|id)?|test(?:ing)?)[ _-]?(?:set|data|images|imgs)?"
)


class Sample(NamedTuple):
    """An image of a custom dataset.

    Args:
        path: Absolute path of the image.
        label: Class name, tuple of class names, or '' if the image is unlabeled.
        split: 'train', 'val' or 'test'; 'train' if the source specifies none.
        groups: Group keys. Images that share a key are assigned to the same split.
    """

    path: str
    label: Label
    split: str
    groups: tuple[str, ...] = ()


@dataclass
class SampleSet:
    """The images of a custom dataset.

    Args:
        root: Directory to which image names are relative.
        entries: Labeled samples.
        notes: Messages on how the source was read and what was ignored.
        unlabelled: Samples from table rows without a label.
    """

    root: Path
    entries: list[Sample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unlabeled_entries: list[Sample] = field(default_factory=list, kw_only=True)
    # Images in a class directory that are not training data, such as masks.
    ignored_entries: list[Sample] = field(default_factory=list, kw_only=True)

    @property
    def is_multi_label(self) -> bool:
        """Whether an image can have any number of labels."""
        return any(isinstance(entry.label, tuple) for entry in self.entries)

    def get_relative_path(self, path: str) -> str:
        """Convert an absolute path to a relative one.

        Args:
            path: Absolute path.

        Returns:
            The path relative to `root`.
        """
        prefix = os.path.join(self.root, "")
        return path[len(prefix) :] if path.startswith(prefix) else os.path.relpath(path, self.root)

    def get_absolute_path(self, name: str) -> str:
        """Convert a relative path to an absolute one.

        Args:
            name: Path relative to `root`.

        Returns:
            The normalized absolute path.
        """
        return os.path.normpath(os.path.join(self.root, name))

    def record_ignored(self, paths: Sequence[str], description: str) -> None:
        """Add a note that lists ignored paths, if there are any.

        Args:
            paths: Absolute paths that were ignored.
            description: Text that follows the count, such as "file(s) matching --exclude".
        """
        if paths:
            self.notes.append(
                f"Ignored {len(paths)} {description}: "
                f"{format_truncated_list(map(self.get_relative_path, paths))}"
            )


@dataclass(frozen=True)
class DataSource:
    """The location and reading options of a custom dataset; see `mscvit train --help`.

    Args:
        path: Dataset directory or label table.
        root: Image directory of a label table (`--data`).
        path_column: Name or 1-based number of the path column.
        label_column: Label column, or comma-separated one-hot columns.
        split_column: Split columns, or 'none' to disable their detection.
        group_column: Group columns, or 'none' to disable their detection.
        exclude: Glob patterns of the files and directories to ignore.
        unlabelled: Directory of unlabeled images.
        encoding: Text encoding of the tables.
        multi_label: Whether an image can have any number of labels. None lets the table decide.
        known_classes: Class names that are never split into several labels.
    """

    path: str
    root: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    exclude: Sequence[str] = ()
    unlabelled: str | None = None
    encoding: str | None = None
    multi_label: bool | None = None
    known_classes: Sequence[str] = ()

    @property
    def infers_groups(self) -> bool:
        """Whether groups are inferred from paths, which `--group-column none` turns off."""
        return (self.group_column or "").lower() != "none"

    def is_unlabeled(self, path: str) -> bool:
        """Check whether a path belongs to an unlabeled directory inside the dataset directory.

        Args:
            path: Absolute path of a file or directory.

        Returns:
            Whether `path` is in `self.unlabelled` and that directory is below `self.path`.
        """
        is_nested = self.unlabelled and self.unlabelled.startswith(os.path.join(self.path, ""))
        return bool(is_nested) and os.path.join(path, "").startswith(f"{self.unlabelled}{os.sep}")

    def is_excluded(self, name: str) -> bool:
        """Match a path against the `exclude` patterns, ignoring case.

        Args:
            name: Path relative to the dataset root.

        Returns:
            Whether a pattern matches one or more consecutive components of `name`.
        """
        patterns = (pattern.removeprefix("./").strip("/").casefold() for pattern in self.exclude)
        return any(fnmatchcase(f"/{name.casefold()}/", f"*/{pattern}/*") for pattern in patterns)


def normalize_class_name(name: str) -> str:
    """Normalize the accents of a class name, which macOS stores decomposed.

    Args:
        name: Directory name or table cell.

    Returns:
        `name` in Unicode form NFC.
    """
    return unicodedata.normalize("NFC", name)


def parse_split_name(name: str) -> str | None:
    """Extract the split from a name such as 'seg_train', 'testset' or 'valImages'.

    Args:
        name: Directory name or file stem.

    Returns:
        'train', 'val' or 'test', or None unless `name` contains exactly one of these splits.
    """
    words = re.findall(rf"(?<![a-z]){_SPLIT_PATTERN}(?![a-z])", name.lower())
    splits = {SPLIT_NAMES.get(word, "train") for word in words}
    return splits.pop() if len(splits) == 1 else None


def strip_split_name(name: str) -> str:
    """Reduce a name to the stem that all splits of a dataset share.

    Args:
        name: Directory name or file stem, such as 'seg_train'.

    Returns:
        The lowercase letters of `name` without its split words, such as 'seg'.
    """
    return re.sub(rf"{_SPLIT_PATTERN}|[\W\d_]", "", name.lower())


def infer_split_from_directories(directory_names: Iterable[str], label: Label) -> str:
    """Infer the split of an image from its parent directories.

    'test', 'test_2' and 'LABEL_test' are splits; 'blood test' and 'train station' are not.

    Args:
        directory_names: Names of the parent directories, outermost first.
        label: Label of the image.

    Returns:
        The first 'val' or 'test' split found, or else 'train'.
    """
    label = label if isinstance(label, str) else ""
    for name in directory_names:
        is_split = name != label and strip_split_name(name) in ("", strip_split_name(label))
        if is_split and (split := parse_split_name(name)) in ("val", "test"):
            return split
    return "train"


def check_similar_labels(source_path: Path, labels: Iterable[str]) -> None:
    """Reject labels that are probably variants of one class name, such as 'Cat' and 'cat'.

    Args:
        source_path: Dataset path to name in the error message.
        labels: Labels to check.

    Raises:
        UserError: If labels differ only in case, whitespace, Unicode form, number format or a
            trailing period.
    """
    variants_by_key = defaultdict(set)
    for label in set(labels):
        normalized_label = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
        key = re.sub(r"^0+(?=\d+(\.0+)?$)|(?<=\d)\.0+$|\.$", "", normalized_label)
        variants_by_key[key].add(label)
    for variants in variants_by_key.values():
        # Single-letter classes can legitimately differ by case, as in handwriting datasets.
        if len(variants) > 1 and max(map(len, variants)) > 1:
            raise UserError(
                f"{source_path} has nearly identical labels: "
                f"{format_truncated_list(map(repr, sorted(variants)))}. "
                "Use one spelling if they are the same class, or clearly distinct names if not."
            )


def check_mask_pairs(samples: SampleSet) -> None:
    """Reject segmentation masks, which are stored next to their images under similar names.

    Args:
        samples: Samples to check. Pairs that appear coincidental only add a note.

    Raises:
        UserError: If paired images have a mask marker in their names or are frequent.
    """
    suffix_pattern = rf"(_lesion)?[ _.-]({MASK_PATTERN})([ _-]?\d+)?$"
    marker_pattern = re.compile(
        rf"{suffix_pattern}|(?<![^/])(({MASK_PATTERN})[/_-]|(images?|imgs?)/)"
    )
    names_by_stem = defaultdict(list)
    for entry in samples.entries:
        name = samples.get_relative_path(entry.path)
        stem = os.path.splitext(name)[0].lower()
        names_by_stem[marker_pattern.sub("", stem) or stem].append(name)

    def find_mask_marker(name: str) -> str:
        matches = marker_pattern.finditer(os.path.splitext(name)[0].lower())
        return next((match[0] for match in matches if not match[0].startswith("im")), "")

    # If every name has a marker, like the segments of a recording, there is no image-mask pair.
    pairs = [
        names
        for names in names_by_stem.values()
        if len(names) > 1 and not all(map(find_mask_marker, names))
    ]
    if not pairs:
        return
    examples = format_truncated_list((" and ".join(names[:2]) for names in pairs), 2)
    marker = max(map(find_mask_marker, pairs[0]))
    # A few pairs without a mask marker occur by chance among downloaded files.
    if marker or len(pairs) >= max(3, len(names_by_stem) / 5):
        exclude_pattern = (
            f"*{marker.rstrip('0123456789')}*"
            if marker
            else "*" + max(Path(name).suffix for name in pairs[0])
        )
        exclude_pattern = marker[:-1] if marker.endswith("/") else exclude_pattern
        raise UserError(
            f"{len(pairs)} pair(s) of images share a base name: {examples}.\nIf each pair includes "
            f"a mask or a duplicate, exclude those, e.g. with --exclude '{exclude_pattern}'. "
            "Otherwise, rename the files."
        )
    samples.notes.append(
        f"{len(pairs)} pair(s) of images share a base name; both images are used: {examples}"
    )
