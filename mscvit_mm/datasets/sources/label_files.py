"""Reading of a label table and the sibling tables of its held-out splits."""

import os
import re
from dataclasses import replace
from pathlib import Path

from mscvit_mm.datasets.labels import Label, count_classes, list_classes
from mscvit_mm.utils.errors import UserError, format_truncated_list

from .columns import assign_column_roles, parse_splits
from .held_out_tables import find_held_out_tables
from .label_parsing import ALL_SEPARATORS, CLEAR_SEPARATORS, parse_labels
from .path_resolver import PathResolver
from .samples import (
    SPLIT_NAMES,
    DataSource,
    Sample,
    SampleSet,
    infer_split_from_directories,
    normalize_class_name,
    parse_split_name,
)
from .table_parsing import MISSING_VALUES, NoLabeledImagesError, parse_table
from .tables import read_class_names

_MAX_REPORTED_ERRORS = 20


class LabelFile:
    """A label table with its columns assigned and its image paths resolved.

    Args:
        file: Path of the table.
        source: Dataset options.
        split: Split of all rows, if the table belongs to a single split.
        label_column_names: Label columns of the training table. They select the same columns here.
        require_labels: Whether the table must have a label column.

    Raises:
        NoLabeledImagesError: If the table lists no images or lacks the required labels.
        UserError: If the table is malformed or a column is ambiguous.
    """

    def __init__(
        self,
        file: Path,
        source: DataSource,
        split: str | None = None,
        label_column_names: list[str] | None = None,
        require_labels: bool = True,
    ) -> None:
        self.file, self.source, self.split = file, source, split
        self.resolver = PathResolver(file, Path(source.root) if source.root else None, split)
        self.table, self.path_column = parse_table(file, self.resolver, source)
        if label_column_names and len(label_column_names) == 1 and self.table.has_header:
            if label_column_names[0].casefold() not in map(str.casefold, self.table.column_names):
                raise NoLabeledImagesError(
                    f"{file} has no labels: column {label_column_names[0]!r} is missing."
                )
            source = replace(source, label_column=label_column_names[0])
        elif label_column_names and set(label_column_names) <= set(self.table.column_names):
            numbers = (self.table.column_names.index(name) + 1 for name in label_column_names)
            has_numeric_names = any(map(str.isdecimal, self.table.column_names))
            if not has_numeric_names:  # A name takes precedence over a column's number.
                source = replace(source, label_column=",".join(map(str, numbers)))
        self.roles = assign_column_roles(self.table, self.path_column, source, require_labels)
        self.image_names = self.table.get_column(self.path_column)
        self.splits = parse_splits(self.table, self.roles.splits)
        if split in ("val", "test"):
            self.splits = [
                split if row_split == "train" else row_split for row_split in self.splits
            ]
        self.matches = self.resolver.resolve_paths(self.image_names, splits=self.splits)

    def get_labels(self) -> list[Label]:
        """Return the labels, mapping the class indices of a .txt list to class names.

        Returns:
            The label of each row, or '' if the row is unlabeled.

        Raises:
            NoLabeledImagesError: If no row has a label.
            UserError: If a label is ambiguous, or a class index is missing or out of range.
        """
        # With a row for each label, a space belongs to a name.
        has_repeats = 100 * len(set(self.image_names)) < 99 * len(self.image_names)
        separators = CLEAR_SEPARATORS if has_repeats and self.source.multi_label else ALL_SEPARATORS
        labels = parse_labels(self.table, self.roles.labels, self.source, separators)
        if not any(labels):
            raise NoLabeledImagesError(f"{self.file} has no labels for its images.")
        # A split whose cells are all blank has not been labeled.
        pairs = list(zip(self.splits, labels, strict=True))
        labeled_splits = {split for split, label in pairs if label}
        labels = [label if split in labeled_splits else "" for split, label in pairs]
        is_list = self.file.suffix.lower() == ".txt"
        if is_list and all(map(str.isdecimal, filter(None, count_classes(labels)))):
            return self._name_class_indices(labels)
        return labels

    def _name_class_indices(self, labels: list[Label]) -> list[Label]:
        # A classes.txt next to an mmpretrain annotation list has one class name per line.
        classes_file = self.file.with_name("classes.txt")
        class_names = (
            read_class_names(classes_file, self.source.encoding) if classes_file.is_file() else None
        )
        named: list[Label] = []
        for (row_number, _), label in zip(self.table.rows, labels, strict=True):
            if label == "":
                raise UserError(
                    f"{self.file}, row {row_number}: expected a path and a class index."
                )
            indices = list(map(int, list_classes(label)))
            if class_names and max(indices, default=0) >= len(class_names):
                raise UserError(
                    f"{self.file}, row {row_number}: class index {max(indices)} is out of range "
                    f"for {classes_file}."
                )
            names = sorted({class_names[i] if class_names else str(i) for i in indices})
            named.append(names[0] if isinstance(label, str) else tuple(names))
        return named

    def get_groups(self) -> list[tuple[str, ...]]:
        """Return the group keys of each row.

        Returns:
            One tuple of 'column=value' strings per row, excluding missing values.
        """
        table = self.table
        columns = {
            re.sub(r"[\W_]", "", table.column_names[index].casefold()): table.get_column(index)
            for index in self.roles.groups
        }
        return [
            tuple(
                f"{name}={cells[row_index].casefold().removesuffix('.0')}"
                for name, cells in columns.items()
                if cells[row_index] not in MISSING_VALUES
            )
            for row_index in range(len(self.image_names))
        ]

    def check_rows(self, row_errors: list[tuple[int, str]]) -> None:
        """Validate the split column and report its errors together with `row_errors`.

        Args:
            row_errors: (row index, message) pairs that the caller has collected.

        Raises:
            UserError: If any row is invalid.
        """
        hint = "is not train, val or test (--split-column none ignores that column)"
        split_errors = [
            (row_index, f"the split {split!r} {hint}")
            for row_index, split in enumerate(self.splits)
            if split not in SPLIT_NAMES
        ]
        lines = [
            f"row {self.table.rows[row_index][0]}: {message}"
            for row_index, message in sorted(row_errors + split_errors)
        ]
        footer = [f"and {len(lines) - _MAX_REPORTED_ERRORS} more"] * (
            len(lines) > _MAX_REPORTED_ERRORS
        )
        if lines:
            raise UserError(
                "\n  ".join(
                    [f"{self.file} has invalid rows:", *lines[:_MAX_REPORTED_ERRORS], *footer]
                )
            )

    def describe_columns(self, table_name: str, include_labels: bool = True) -> str:
        """Describe the role of each column.

        Args:
            table_name: Name of the table in the description.
            include_labels: If False, the label columns are listed as not used.

        Returns:
            A one-line note for the dataset summary.
        """
        role_columns = {"paths": [self.path_column], "labels": self.roles.labels * include_labels}
        role_columns |= {"groups": self.roles.groups, "split": self.roles.splits}
        names = self.table.column_names
        role_columns["not used"] = [
            index
            for index in range(len(names))
            if not any(index in columns for columns in role_columns.values())
        ]
        descriptions = (
            f"{role}: {', '.join(names[index] or str(index + 1) for index in columns)}"
            for role, columns in role_columns.items()
            if columns
        )
        return f"Columns of {table_name}: {'; '.join(descriptions)}"

    def add_samples(self, samples: SampleSet) -> None:
        """Add the table's rows and notes to `samples`.

        Args:
            samples: Sample set to extend in place.

        Raises:
            NoLabeledImagesError: If no row has a label.
            UserError: If any row is invalid.
        """
        source, labels, groups = self.source, self.get_labels(), self.get_groups()
        row_errors, unlabeled_rows, excluded_names = [], [], []
        merged_labels: dict[str, tuple[str, ...]] = {}  # An image may have a row for each label.
        for name, label in zip(self.image_names, labels, strict=True):
            if isinstance(label, tuple):
                merged_labels[name] = tuple(sorted({*merged_labels.get(name, ()), *label}))
        first_occurrences: dict[str, tuple[int, Sample]] = {}
        for index, (name, label, matches) in enumerate(
            zip(self.image_names, labels, self.matches, strict=True)
        ):
            row_number = self.table.rows[index][0]
            paths = [
                path for path in matches if not source.is_excluded(samples.get_relative_path(path))
            ]
            if source.is_excluded(name) or (matches and not paths):
                excluded_names.append(name)
            elif label == "":
                unlabeled_rows.append(row_number)
                if len(paths) == 1:
                    samples.unlabeled_entries.append(
                        Sample(paths[0], "", self.splits[index], groups[index])
                    )
            elif "\n" in "".join(label):
                row_errors.append((index, f"unclosed quote in the label of {name!r}"))
            elif not paths:
                row_errors.append((index, f"no file {name!r} in {self.resolver.search_root}"))
            elif len(paths) > 1:
                candidates = format_truncated_list(map(samples.get_relative_path, paths), 2)
                row_errors.append((index, f"{name!r} matches multiple files: {candidates}"))
            else:
                label = merged_labels.get(name, label)
                label = normalize_class_name(label) if isinstance(label, str) else label
                entry = Sample(paths[0], label, self.splits[index], groups[index])
                first_row_number, first_entry = first_occurrences.setdefault(
                    entry.path, (row_number, entry)
                )
                if first_entry.label != entry.label:
                    conflict = (
                        f"{samples.get_relative_path(entry.path)} is already labeled "
                        f"{first_entry.label!r} "
                        f"in row {first_row_number}"
                    )
                    hint = "; expected one label for each image, or --multi-label"
                    row_errors.append((index, conflict + hint * isinstance(label, str)))
                elif first_entry is entry or first_entry != entry:
                    samples.entries.append(entry)
        self.check_rows(row_errors)
        table_name = samples.get_relative_path(str(self.file))
        samples.notes.append(self.describe_columns(table_name))
        if unlabeled_rows:
            row_list = format_truncated_list(unlabeled_rows)
            samples.notes.append(
                f"{len(unlabeled_rows)} row(s) of {table_name} are unlabeled and used only with "
                f"--teacher: {row_list}"
            )
        if excluded_names:
            samples.notes.append(
                f"Ignored {len(excluded_names)} file(s) matching --exclude: "
                f"{format_truncated_list(excluded_names)}"
            )


def read_label_file(file: Path, source: DataSource) -> SampleSet:
    """Read a label table and the tables of its held-out splits.

    Args:
        file: Path of the table.
        source: Dataset options.

    Returns:
        The samples of all tables.

    Raises:
        UserError: If a table is invalid or ambiguous, or `file` has no labeled images.
    """
    default_root = file.parent.parent if SPLIT_NAMES.get(file.parent.name.lower()) else file.parent
    samples = SampleSet(Path(os.path.abspath(source.root or default_root)))
    main_file = LabelFile(file, source, parse_split_name(file.stem) and "train")
    main_file.add_samples(samples)
    held_out_tables = find_held_out_tables(file)
    if not (main_file.roles.splits or held_out_tables or source.split_column):
        _assign_splits_from_directories(samples)
    label_column_names = [
        main_file.table.column_names[index]
        for index in main_file.roles.labels
        if main_file.table.has_header
    ]
    classes = list(count_classes(entry.label for entry in samples.entries))
    source = replace(source, multi_label=samples.is_multi_label, known_classes=classes)
    for path, split in held_out_tables.items():
        try:
            LabelFile(path, source, split, label_column_names).add_samples(samples)
        except NoLabeledImagesError as error:  # For example, Kaggle's unlabeled test.csv.
            samples.notes.append(f"Not used: {error}")
    return samples


def _assign_splits_from_directories(samples: SampleSet) -> None:
    """Take the splits from directories such as train/ and test/, if the table defines none."""
    parent_names = (
        samples.get_relative_path(entry.path).split(os.sep)[:-1] for entry in samples.entries
    )
    splits = [
        infer_split_from_directories(names, entry.label)
        for names, entry in zip(parent_names, samples.entries, strict=True)
    ]
    if "train" in splits:
        samples.entries = [
            entry._replace(split=split)
            for entry, split in zip(samples.entries, splits, strict=True)
        ]
