"""Atomic file writes, CSV and JSON formatting, and the marker of output directories."""

import contextlib
import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from .errors import UserError

_MARKER_FILENAME = ".mscvit"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a file atomically, so that a crash or a full disk never leaves a partial file.

    Args:
        path: Destination. Missing parent directories are created.

    Yields:
        A temporary binary file, which replaces `path` once it is complete and synced to disk.

    Raises:
        UserError: If an `OSError` occurs.
    """
    temp_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temp_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            temp_path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically.

    Args:
        path: Destination.
        text: File content.
    """
    with atomic_write(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def format_json(content: Any) -> str:
    """Format `content` as an indented JSON file."""
    return json.dumps(content, indent=2) + "\n"


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate, such as '=1+1'."""
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
    return f"'{cell}" if is_formula and not re.fullmatch(r"-\d+(\.\d+)?", cell) else cell


def format_csv_row(cells: Iterable[Any]) -> str:
    """Format a CSV row, escaping spreadsheet formulas.

    Args:
        cells: Values of the row.

    Returns:
        The row, including its line terminator.
    """
    buffer = io.StringIO()
    csv.writer(buffer).writerow(map(_escape_formula, cells))
    return buffer.getvalue()


def create_output_directory(directory: Path) -> None:
    """Create a directory with a marker file, so that it is never read as a class directory.

    Args:
        directory: Directory to create. A non-empty directory is left unchanged.
    """
    if not directory.is_dir() or not any(directory.iterdir()):
        write_text(directory / _MARKER_FILENAME, "")


def is_output_directory(directory: str) -> bool:
    """Check whether a directory contains this package's output.

    Args:
        directory: Directory to check.

    Returns:
        True if it is named `work_dirs`, or contains the marker file or a run's result files.
    """
    marker_sets = ([_MARKER_FILENAME], ["split.json", "report.html", "model.pth"])
    return os.path.basename(directory) == "work_dirs" or any(
        all(os.path.exists(os.path.join(directory, name)) for name in names)
        for names in marker_sets
    )
