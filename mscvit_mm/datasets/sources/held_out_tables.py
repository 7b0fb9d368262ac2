"""Discovery of the validation and test tables beside a training table."""

import re
from pathlib import Path

from .samples import parse_split_name, strip_split_name
from .tables import TABLE_SUFFIXES


def find_held_out_tables(file: Path) -> dict[Path, str]:
    """Find the validation and test tables that accompany a training table.

    Examples are val.csv for train.csv, and test/metadata.csv for train/metadata.csv.

    Args:
        file: Path of the training table.

    Returns:
        A mapping from each table's path to 'val' or 'test'.
    """
    candidates: dict[Path, str | None] = {}
    if parse_split_name(file.stem) == "train":
        candidates |= {
            path: parse_split_name(path.stem) for path in file.parent.glob(f"*{file.suffix}")
        }
    if parse_split_name(file.parent.name) == "train":
        sibling_directories = (
            directory
            for directory in file.parent.parent.iterdir()
            if strip_split_name(directory.name) == strip_split_name(file.parent.name)
        )
        candidates |= {
            path: parse_split_name(directory.name)
            for directory in sibling_directories
            for path in directory.glob(f"{'*' if parse_split_name(file.stem) else file.stem}.*")
        }
    tables = {
        path: split
        for path, split in sorted(candidates.items())
        if split in ("val", "test") and path.suffix.lower() in TABLE_SUFFIXES and path.is_file()
        if strip_split_name(path.stem) == strip_split_name(file.stem)
    }

    def is_same_fold(path: Path) -> bool:
        numbers = (re.findall(r"\d+", f"{x.parent.name}/{x.stem}") for x in (path, file))
        return next(numbers) == next(numbers)

    # Of numbered folds, only the tables with the training table's number belong to it.
    numbered_splits = {split for path, split in tables.items() if is_same_fold(path)}
    is_numbered = re.search(
        r"\d", file.stem + file.parent.name * bool(parse_split_name(file.parent.name))
    )
    return {
        path: split
        for path, split in tables.items()
        if is_same_fold(path) or not (is_numbered and split in numbered_splits)
    }
