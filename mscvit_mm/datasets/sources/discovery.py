"""Conversion of a dataset directory or label table into a `SampleSet`."""

import hashlib
import os
import re
from collections import Counter
from pathlib import Path

from mscvit_mm.datasets.labels import count_classes, list_classes
from mscvit_mm.utils.errors import UserError, format_truncated_list

from .arrays import is_array_file
from .directories import scan_directory
from .held_out_tables import find_held_out_tables
from .label_files import LabelFile, read_label_file
from .label_parsing import parse_labels
from .layout import check_categorical, check_class_directories
from .samples import (
    SPLIT_NAMES,
    DataSource,
    Sample,
    SampleSet,
    check_similar_labels,
    parse_split_name,
)
from .table_parsing import NoLabeledImagesError
from .tables import TABLE_SUFFIXES

# The table names that Hugging Face, Roboflow and Kaggle use.
_TABLE_NAME_PATTERN = re.compile(r".*metadata|_classes|(.*[ _-])?labels|train(ing)?")
# The directories of a multi-part download, which are not classes.
_SHARD_NAME_PATTERN = re.compile(r"(part|images|imgs|batch)[ _-]?\d+$", re.IGNORECASE)


def is_custom_dataset(path: Path) -> bool:
    """Distinguish a custom dataset from a config.

    Args:
        path: Source argument of a command.

    Returns:
        Whether `path` is a directory or a label table.
    """
    # A JSON table is an array, whereas a JSON config is an object.
    if path.suffix.lower() == ".json" and path.is_file():
        return path.read_bytes().lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    return path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES or is_array_file(path)


def _list_tables(root: Path, source: DataSource) -> list[Path]:
    """List the tables in `root` and in its training split directory."""
    directories = [
        root,
        *(child for child in root.iterdir() if SPLIT_NAMES.get(child.name.lower()) == "train"),
    ]
    files = (
        file
        for directory in directories
        if directory.is_dir()
        for file in sorted(directory.iterdir())
    )
    tables = (
        file for file in files if file.suffix.lower() in TABLE_SUFFIXES and file.name[0] not in ".~"
    )
    return [
        table
        for table in tables
        if table.is_file() and not source.is_excluded(str(table.relative_to(root)))
    ]


def _read_directory(root: Path, source: DataSource, check_labels: bool) -> SampleSet:
    """Read the class directories of `root` plus any table metadata, or else its only table."""
    samples, tables = scan_directory(source), _list_tables(root, source)
    classes = count_classes(entry.label for entry in samples.entries)
    known_tables = [table for table in tables if _TABLE_NAME_PATTERN.fullmatch(table.stem.lower())]
    known_tables = [
        table for table in known_tables if parse_split_name(table.stem) not in ("val", "test")
    ]
    is_sharded = all(map(_SHARD_NAME_PATTERN.search, classes))
    if len(classes) < 2 or source.label_column or (is_sharded and tables):
        tables = known_tables or [table for table in tables if table.suffix.lower() != ".txt"]
        tables = [table for table in tables if parse_split_name(table.stem) not in ("val", "test")]
        if len(tables) == 1:
            try:
                return _read_table(tables[0], source, check_labels)
            except NoLabeledImagesError:
                check_class_directories(samples)  # Its advice may work where the table's cannot.
                raise
        if tables or source.label_column:
            raise UserError(
                "Pass the label table instead of its directory: "
                f"{format_truncated_list(tables or ['a .csv file'])}."
            )
    if not samples.entries:
        raise UserError(
            f"{root} has no class directories with images. Use the layout {root}/CLASS/IMAGE, "
            "or pass a table of paths and labels."
        )
    if check_labels:
        check_class_directories(samples)
    split_lists = _find_split_lists(tables, known_tables)
    unused_tables = [
        table for table in tables if table.suffix.lower() != ".txt" and table not in known_tables
    ]
    metadata_tables: dict[Path, str | None] = {**split_lists}
    for table in known_tables:
        metadata_tables |= {table: None, **find_held_out_tables(table)}
    unused_tables = [table for table in unused_tables if table not in metadata_tables]
    for table, split in metadata_tables.items():
        try:
            _merge_table_metadata(LabelFile(table, source, split, require_labels=False), samples)
        except NoLabeledImagesError:
            unused_tables.append(table)
    samples.record_ignored(
        list(map(str, unused_tables)), "table(s), because the class directories define the labels"
    )
    if {source.group_column, source.split_column} - {None, "none"} and not known_tables:
        raise UserError(
            "--group-column and --split-column require a table. "
            f"Pass the table instead of the directory {root}."
        )
    return samples


def _find_split_lists(tables: list[Path], known_tables: list[Path]) -> dict[Path, str]:
    """Find the lists of validation and test images that are beside the class directories."""
    splits = {table: parse_split_name(table.stem) for table in tables if table not in known_tables}
    held_out = {table: split for table, split in splits.items() if split in ("val", "test")}
    for split in ("val", "test"):
        names = sorted({table.name for table in held_out if held_out[table] == split})
        if len({Path(name).stem for name in names}) > 1:
            raise UserError(
                f"There are several {split} lists: {format_truncated_list(names)}. Keep one by "
                f"excluding the others, as in --exclude '{names[-1]}'."
            )
    return held_out


def _read_table(path: Path, source: DataSource, check_labels: bool) -> SampleSet:
    samples = read_label_file(path, source)
    if check_labels and not source.label_column:
        check_categorical(path, count_classes(sample.label for sample in samples.entries))
    return samples


def _merge_table_metadata(label_file: LabelFile, samples: SampleSet) -> None:
    """Apply a table's groups and splits; directory labels and held-out splits take precedence."""
    path_to_row = {
        paths[0]: index for index, paths in enumerate(label_file.matches) if len(paths) == 1
    }
    if label_file.roles.labels:
        labels = parse_labels(label_file.table, label_file.roles.labels, label_file.source)
        label_pairs = {
            (entry.label, labels[path_to_row[entry.path]])
            for entry in samples.entries
            if entry.path in path_to_row
        }
        directory_labels, table_labels = ({pair[i] for pair in label_pairs} for i in (0, 1))
        if not directory_labels & table_labels and len(label_pairs) > min(
            len(directory_labels), len(table_labels)
        ):
            raise UserError(
                f"The class directories of {samples.root} "
                f"({format_truncated_list(sorted(map(str, directory_labels)))}) and its table "
                f"define different labels.\nRun `mscvit train {label_file.file}`, "
                f"or add --exclude {label_file.file.name}."
            )
    label_file.check_rows([])
    groups = label_file.get_groups()
    for index, entry in enumerate(samples.entries):
        if (row_index := path_to_row.get(entry.path)) is not None:
            split = label_file.splits[row_index] if entry.split == "train" else entry.split
            samples.entries[index] = entry._replace(
                split=split, groups=groups[row_index] or entry.groups
            )
    samples.notes.append(
        label_file.describe_columns(
            samples.get_relative_path(str(label_file.file)), include_labels=False
        )
    )


def _merge_copies(entries: list[Sample]) -> list[Sample]:
    """Give a file that has been copied into several class directories all of their labels."""
    name_counts = Counter(os.path.basename(entry.path) for entry in entries)
    merged: dict[tuple[str, str, bytes], Sample] = {}
    for entry in entries:
        name = os.path.basename(entry.path)
        content = Path(entry.path).read_bytes() if name_counts[name] > 1 else b""
        key = (entry.split, name, hashlib.sha256(content).digest())
        first = merged.get(key, entry)
        labels = {*list_classes(first.label), *list_classes(entry.label)}
        merged[key] = first._replace(label=tuple(sorted(labels)))
    return list(merged.values())


def discover_samples(source: DataSource, check_labels: bool = True) -> SampleSet:
    """Find the labeled images of a custom dataset.

    Args:
        source: Dataset options; `source.path` is the absolute path of a directory or table.
        check_labels: Reject labels that do not look like classes. Off once a model has them.

    Returns:
        The samples, with notes on how they were read.

    Raises:
        UserError: If the path does not exist, or its layout or labels are invalid or ambiguous.
    """
    path = Path(source.path)
    if not os.path.exists(path):
        raise UserError(f"No such file or directory: {path}.")
    samples = (_read_directory if path.is_dir() else _read_table)(path, source, check_labels)
    ungrouped_count = sum(not entry.groups for entry in samples.entries)
    if 0 < ungrouped_count < len(samples.entries):
        samples.notes.append(
            f"{ungrouped_count} image(s) have no group; each is treated as a separate group"
        )
    check_similar_labels(path, count_classes(entry.label for entry in samples.entries))
    if source.multi_label and not samples.is_multi_label:  # Class directories.
        samples.entries = _merge_copies(samples.entries)
    if samples.is_multi_label:
        counts = [len(entry.label) for entry in samples.entries]
        samples.notes.append(
            f"Multi-label: an image has {sum(counts) / len(counts):.1f} labels on average, and "
            f"{counts.count(0):,} image(s) have none"
        )
    return samples
