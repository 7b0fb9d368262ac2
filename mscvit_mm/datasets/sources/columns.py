"""Detection of a label table's label, split and group columns by name and content."""

import re
from collections import Counter
from dataclasses import dataclass

from .label_parsing import FALSE_VALUES, TRUE_VALUES, has_plural_name, parse_labels
from .samples import SPLIT_NAMES, DataSource
from .table_parsing import (
    LABEL_COLUMN_NAMES,
    MISSING_VALUES,
    NoLabeledImagesError,
    Table,
    normalize_column_name,
)

_SPLIT_COLUMN_NAMES = ("split", "subset", "set", "partition")
_SPLIT_ALIASES = SPLIT_NAMES | {
    "trainval": "train",
    "dev": "val",
    "eval": "val",
    "evaluation": "val",
}
_SPLIT_ALIASES |= dict.fromkeys(("holdout", "publictest", "privatetest"), "test")
_GROUP_COLUMN_PATTERN = re.compile(
    r"(patient|subject|lesion|group|participant|specimen|slide|donor|k?fold)"
    r"(id|uid|no|nr|num|number|name|code|key)?|(case|part|study)(id|no|nr|number)"
)
# Columns such as video_id, StudyInstanceUID or session, and values such as v12 or 1.2.840.113.
_IDENTIFIER_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(id|[gu]?uid)$|^(video|clip|person|session|series|sequence|scene|plate|well)"
    r"(id)?$)|[a-z](Id|ID|UID|Uid)$"
)
_IDENTIFIER_VALUE_PATTERN = re.compile(r"[a-z]+[_-]?\d[\w.-]*|\d+(\.\d+){3,}|[0-9a-f-]{16,}")
_MIN_IDENTIFIER_COUNT = 5
_LABEL_LIST_PATTERN = re.compile(r"^[\[{]|[|;]|^\d+( \d+)+$")
# A boolean column such as is_valid marks the rows of the split in its name.
_BOOLEAN_SPLIT_PATTERN = re.compile(
    r"(?:is|in)?(train|val|test|holdout)(?:ing|id|idation)?(?:image|set)?"
)


@dataclass
class ColumnRoles:
    """Indices of the columns that are used in addition to the path column.

    Args:
        labels: Label column, or multiple one-hot or multi-hot columns.
        splits: Split columns.
        groups: Group columns.
    """

    labels: list[int]
    splits: list[int]
    groups: list[int]


def assign_column_roles(
    table: Table, path_column: int, source: DataSource, require_labels: bool = True
) -> ColumnRoles:
    """Select the label, split and group columns.

    Args:
        table: Parsed table.
        path_column: Index of the path column.
        source: Dataset options, whose `*_column` fields override the detection.
        require_labels: Whether the table must have a label column.

    Returns:
        The column indices for each role.

    Raises:
        NoLabeledImagesError: If labels are required and no column can contain them.
        UserError: If a requested column does not exist, or the label column is ambiguous.
    """

    def parse_column_option(value: str | None, flag: str) -> list[int]:
        if not value or value.lower() == "none":
            return []
        return [
            table.find_column(name.strip(), flag)
            for name in ([value] if value in table.column_names else value.split(","))
        ]

    labels = parse_column_option(source.label_column, "--label-column")
    splits = parse_column_option(source.split_column, "--split-column")
    groups = parse_column_option(source.group_column, "--group-column")
    names = [normalize_column_name(name) for name in table.column_names]
    unassigned = [i for i in range(len(names)) if i not in (path_column, *labels, *splits, *groups)]
    labels = (
        labels
        or _find_one_hot_columns(table, unassigned, source.multi_label)
        or _find_label_column_by_name(table, unassigned)
    )
    unassigned = [i for i in unassigned if i not in labels]
    if not source.split_column:
        has_labels = bool(labels) or not require_labels
        splits = [
            i
            for i in unassigned
            if names[i] in _SPLIT_COLUMN_NAMES or _is_split_column(table, i, has_labels)
        ]
    if not source.group_column:
        group_candidates = [
            i for i in unassigned if _GROUP_COLUMN_PATTERN.fullmatch(names[i]) and i not in splits
        ]
        groups = [i for i in group_candidates if len(table.get_unique_values(i)) > 1]
        # A column named 'group' or 'lesion' is equally likely to be the label.
        if not labels and require_labels and any(names[i] in ("group", "lesion") for i in groups):
            raise table.make_column_error("has no unambiguous label column", "--label-column")
    unassigned = [i for i in unassigned if i not in (*splits, *groups)]
    identifiers = [i for i in unassigned if _is_shared_identifier(table, i)]
    if not labels and require_labels:
        others = [i for i in unassigned if i not in identifiers and table.get_unique_values(i)]
        labels = _infer_label_columns(table, others or unassigned, groups, source.multi_label)
    if identifiers and not source.group_column:
        # A combination of several labels may well occur in only one video or patient.
        parsed = parse_labels(table, labels, source) if labels else []
        is_multi_label = any(isinstance(label, tuple) for label in parsed)
        groups += [
            i
            for i in identifiers
            if i not in labels and (is_multi_label or not _is_class_attribute(table, i, labels))
        ]
    return ColumnRoles(labels, splits, groups)


def _is_shared_identifier(table: Table, index: int) -> bool:
    """Return whether a column's name or values look like identifiers that several rows share."""
    values, cells = table.get_unique_values(index), table.get_column(index)
    if not _MIN_IDENTIFIER_COUNT <= len(values) < sum(cell not in MISSING_VALUES for cell in cells):
        return False
    has_name = _IDENTIFIER_NAME_PATTERN.search(table.column_names[index])
    return bool(has_name) or all(map(_IDENTIFIER_VALUE_PATTERN.fullmatch, values))


def _is_class_attribute(table: Table, index: int, label_columns: list[int]) -> bool:
    """Return whether a column is constant within most classes, as `class_id` or `genus_id` is."""
    rows = set(zip(*map(table.get_column, [index, *label_columns]), strict=True))
    value_counts = Counter(row[1:] for row in rows)
    return 2 * sum(count == 1 for count in value_counts.values()) > len(value_counts)


def _find_label_column_by_name(table: Table, candidates: list[int]) -> list[int]:
    names = [normalize_column_name(name) for name in table.column_names]
    columns = [i for alias in LABEL_COLUMN_NAMES for i in candidates if names[i] == alias]
    # 'label' and 'class' take precedence over the other names.
    if columns and names[columns[0]] in LABEL_COLUMN_NAMES[:2]:
        columns = [i for i in columns if names[i] == names[columns[0]]]
    if columns and not _has_same_partition(table, columns):
        raise table.make_column_error("has multiple candidate label columns", "--label-column")
    return columns[:1]


def _count_true_per_row(table: Table, columns: list[int]) -> list[int]:
    rows = zip(*map(table.get_column, columns), strict=True)
    return [sum(cell.lower() in TRUE_VALUES for cell in cells) for cells in rows]


def _find_one_hot_columns(
    table: Table, candidates: list[int], multi_label: bool | None
) -> list[int]:
    """Return `candidates` if they are at least three one-hot or multi-hot columns, else [].

    One-hot columns may have any name, because 'target', 'lesion' and 'train' can be class names.
    """
    is_binary = len(candidates) > 2 and all(
        table.get_unique_values(i) <= TRUE_VALUES | FALSE_VALUES for i in candidates
    )
    counts = set(_count_true_per_row(table, candidates)) if is_binary else set()
    names = [normalize_column_name(table.column_names[i]) for i in candidates]
    has_label = not multi_label and not set(names).isdisjoint(LABEL_COLUMN_NAMES)
    has_roles = has_label or any(map(_BOOLEAN_SPLIT_PATTERN.fullmatch, names))
    is_multi_hot = table.has_header and max(counts, default=0) > 1 and not has_roles
    return candidates if counts == {1} or is_multi_hot else []


def _has_same_partition(table: Table, columns: list[int]) -> bool:
    """Return whether all `columns` partition the rows identically, like class name and index."""
    combinations = set(zip(*map(table.get_column, columns), strict=True))
    return all(len(set(table.get_column(i))) == len(combinations) for i in columns)


def _is_split_column(table: Table, index: int, has_labels: bool) -> bool:
    """Return whether a column is a boolean split indicator or contains mostly split names."""
    cells = list(map(normalize_column_name, filter(None, table.get_column(index))))
    name = normalize_column_name(table.column_names[index])
    if (
        _BOOLEAN_SPLIT_PATTERN.fullmatch(name)
        and table.get_unique_values(index) <= TRUE_VALUES | FALSE_VALUES
    ):
        return has_labels or name.startswith("is")  # In a one-hot table, 'train' is a class.
    splits = [_SPLIT_ALIASES[cell] for cell in cells if cell in _SPLIT_ALIASES]
    # In a label column, 'train' may be a vehicle class.
    is_unambiguous = has_labels or len(splits) == len(cells) or len(set(splits)) > 1
    return 2 * len(splits) > len(cells) and is_unambiguous


def parse_splits(table: Table, columns: list[int]) -> list[str]:
    """Parse the split of each row, holding a row out if any column does.

    Args:
        table: Parsed table.
        columns: Indices of the split columns.

    Returns:
        'train', 'val' or 'test' for each row, or the raw cell if it is not a split name.
    """
    splits = ["train"] * len(table.rows)
    for index in columns:
        boolean_match = _BOOLEAN_SPLIT_PATTERN.fullmatch(
            normalize_column_name(table.column_names[index])
        )
        aliases = _SPLIT_ALIASES
        if boolean_match:
            true_split = _SPLIT_ALIASES[boolean_match[1]]
            false_split = "test" if true_split == "train" else "train"
            aliases = (
                aliases
                | dict.fromkeys(TRUE_VALUES, true_split)
                | dict.fromkeys(FALSE_VALUES, false_split)
            )
        cells = [
            aliases.get(cell.lower(), aliases.get(normalize_column_name(cell), cell))
            for cell in table.get_column(index)
        ]
        # A column without any 'train' cell marks only the held-out rows.
        default_split = "" if "train" in cells else "train"
        for row_index, cell in enumerate(cells):
            if splits[row_index] == "train" or cell == "val":
                splits[row_index] = cell or default_split
    return splits


def _infer_label_columns(
    table: Table, candidates: list[int], groups: list[int], multi_label: bool | None
) -> list[int]:
    """Infer from content the only column that can contain labels, or the one-hot columns."""
    unique_counts = {i: len(table.get_unique_values(i)) for i in candidates}
    nonempty = [i for i in candidates if unique_counts[i]]
    joined = [i for i in nonempty if any(map(_LABEL_LIST_PATTERN.search, table.get_column(i)))]
    named = [
        i
        for i in joined
        if table.column_names[i].casefold().endswith("labels")
        or any(cell.startswith('{"choices"') for cell in table.get_column(i))
    ]
    if len(named) == 1:
        return named
    # A row number or a measurement differs in nearly every row. So may a combination of labels.
    categorical = [
        i
        for i in nonempty
        if unique_counts[i] <= max(10, len(table.rows) * 0.75)
        or i in joined
        or has_plural_name(table, i)
    ]
    binary = [i for i in categorical if table.get_unique_values(i) <= TRUE_VALUES | FALSE_VALUES]
    if table.has_header and len(binary) > 1 and binary == categorical:
        counts = _count_true_per_row(table, binary)
        if multi_label or max(counts) > 1 or 5 * counts.count(0) < len(table.rows):
            return binary
        # The columns are independent attributes: an all-zero row is negative, not unlabeled.
        raise table.make_column_error(
            "has no unambiguous label column", "--multi-label, or --label-column"
        )
    if len(categorical) == 1 and (
        len(nonempty) == 1 or not table.column_names[min(nonempty)].strip()
    ):
        return categorical
    if len(binary) > 2:
        raise table.make_column_error("has no unambiguous label column", "--label-column A,B,C")
    if not nonempty and not groups:
        raise NoLabeledImagesError(f"{table.file} has no labels for its images.")
    raise table.make_column_error("has no unambiguous label column", "--label-column")
