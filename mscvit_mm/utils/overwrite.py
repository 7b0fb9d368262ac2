"""The one rule for replacing a file: only if it is unchanged output of the same kind.

Each directory of outputs has a hidden ledger with the kind, SHA-256 and name of every file written.
The kind keeps one command's `--out` from replacing another's results, or a run's own files.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import UserError
from .files import atomic_write

LEDGER_FILE = ".mscvit-outputs"
RUN_KIND = "run"


def _format_record(kind: str, name: str, content_path: Path) -> bytes:
    with content_path.open("rb") as file:
        return f"{kind} {hashlib.file_digest(file, 'sha256').hexdigest()} {name!a}\n".encode()


def _read_records(directory: Path) -> list[bytes]:
    ledger = directory / LEDGER_FILE
    return ledger.read_bytes().splitlines(keepends=True) if ledger.is_file() else []


def has_run_records(directory: Path) -> bool:
    """Return whether the ledger of `directory` lists any of a run's own files."""
    return any(record.startswith(f"{RUN_KIND} ".encode()) for record in _read_records(directory))


def record_output(path: Path, content_path: Path | None = None, kind: str = RUN_KIND) -> None:
    """Record `path` as an output, with its own content or with that of `content_path`."""
    with path.with_name(LEDGER_FILE).open("ab") as ledger:  # Appends do not interleave.
        ledger.write(_format_record(kind, path.name, content_path or path))


def is_replaceable(path: Path, kind: str = RUN_KIND) -> bool:
    """Return whether writing to `path` would destroy nothing but an unchanged output of `kind`."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return True
    return path.is_file() and _format_record(kind, path.name, path) in _read_records(path.parent)


def check_output_path(
    path: Path, input_paths: Iterable[str | Path] = (), kind: str = RUN_KIND
) -> None:
    """Check that a command may write to `path`.

    Args:
        path: The output file.
        input_paths: Files that the command or its model reads, which are never replaced.
        kind: The kind of output, in one word.

    Raises:
        UserError: If `path` is an input, or is not replaceable.
    """
    if path.is_dir() or os.path.realpath(path) in map(os.path.realpath, input_paths):
        raise UserError(f"{path} is an input or a directory. Choose another path for the output.")
    if not is_replaceable(path, kind):
        raise UserError(
            f"{path} would be overwritten, but this command did not write it, or it was edited "
            "since. Move or delete it, or choose another path for the output."
        )


@contextlib.contextmanager
def open_output(path: Path, kind: str = RUN_KIND, check: bool = True) -> Iterator[BinaryIO]:
    """Write an output file atomically, and record it.

    Args:
        path: The output file.
        kind: The kind of output.
        check: Apply `check_output_path`. Off if the new content was derived from the old.

    Yields:
        The temporary file to write to.
    """
    with atomic_write(path) as file:
        yield file
        file.flush()
        if check:  # At the last moment, since the user may have edited it meanwhile.
            check_output_path(path, kind=kind)
        record_output(path, Path(file.name), kind)


def write_output(path: Path, text: str, kind: str = RUN_KIND, check: bool = True) -> None:
    """Write UTF-8 text through `open_output`."""
    with open_output(path, kind, check) as file:
        file.write(text.encode(errors="surrogateescape"))
