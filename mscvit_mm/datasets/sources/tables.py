"""Parsing of delimited text, Excel and JSON tables into rows of string cells."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from mscvit_mm.utils.errors import UserError

from .directories import has_image_suffix

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".jsonl", ".json")
# The row number that messages report, and the row's cells.
Row = tuple[int, list[str]]
_WHITESPACE_DELIMITER = " "
_SNIFF_LINE_COUNT = 50


def read_text(file: Path, encoding: str | None = None) -> str:
    """Read a text file, with its line endings normalized.

    Args:
        file: The file.
        encoding: A Python codec. By default UTF-8, UTF-16 or UTF-32, as its first bytes say.

    Returns:
        The text.

    Raises:
        UserError: If the file is not in that encoding.
    """
    content = file.read_bytes()
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except LookupError as error:
        raise UserError(f"--encoding {encoding} is unknown. Try cp1252, cp1251 or gbk.") from error
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(
            f"{file} is not {encoding or 'UTF-8'} text. Save it as 'CSV UTF-8', or name "
            "its encoding: --encoding cp1252 (Western Europe), cp1251 (Cyrillic), gbk (Chinese)."
        )
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def read_class_names(file: Path, encoding: str | None = None) -> list[str]:
    """Read a file with one class name per line, in an `encoding` as for `read_text`."""
    return [line.strip() for line in read_text(file, encoding).split("\n") if line.strip()]


def _split_on_whitespace(line: str) -> list[str]:
    """Split `line`, keeping everything up to an image suffix as one path that may have spaces."""
    for token in re.finditer(r"\S+", line):
        if has_image_suffix(token[0]):
            return [line[: token.end()], *line[token.end() :].split()]
    return line.split()


def _parse_delimited_text(file: Path, text: str, delimiter: str) -> Iterator[Row]:
    if delimiter == _WHITESPACE_DELIMITER:
        yield from enumerate(map(_split_on_whitespace, text.split("\n")), 1)
        return
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    row_number = 1
    try:
        for cells in reader:
            yield row_number, cells
            row_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, row {row_number}: {error}. Check for an unclosed quote."
        ) from error


def _read_text_rows(file: Path, encoding: str | None) -> Iterator[Row]:
    """Read a text table, detecting the delimiter from its first lines."""
    text = read_text(file, encoding)
    first_lines = "\n".join(text.split("\n", _SNIFF_LINE_COUNT)[:_SNIFF_LINE_COUNT])

    def compute_delimiter_score(delimiter: str) -> tuple[int, int]:
        """Count the multi-cell rows with an image name, and those of the most common width."""
        rows = [
            cells
            for _, cells in _parse_delimited_text(file, first_lines, delimiter)
            if len(cells) > 1
        ]
        # Whitespace also splits rows whose actual delimiter is padded with spaces.
        if delimiter == _WHITESPACE_DELIMITER:
            rows = [cells for cells in rows if not re.search(r"[,;|]", "".join(cells[1:]))]
        image_row_count = sum(
            any(has_image_suffix(cell.strip()) for cell in cells) for cells in rows
        )
        return image_row_count, max(Counter(map(len, rows)).values(), default=0)

    scores = {
        delimiter: compute_delimiter_score(delimiter)
        for delimiter in "\t;,|" + _WHITESPACE_DELIMITER
    }
    if (
        any(
            row_count
            for delimiter, (_, row_count) in scores.items()
            if delimiter != _WHITESPACE_DELIMITER
        )
        and not scores[_WHITESPACE_DELIMITER][0]
    ):
        del scores[_WHITESPACE_DELIMITER]
    return _parse_delimited_text(file, text, max(scores, key=scores.__getitem__))


def _format_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _format_cell(value[0])
    if isinstance(value, dict | list):
        return json.dumps(value)
    return "" if value is None else str(value)


def _read_sheet(sheet: Any) -> list[Row]:
    """Read a worksheet's cells that have a value, and repeat a merged cell in each of its rows."""
    # `iter_rows` would create every cell up to a stray formatted one, such as XFD1048576.
    values = {key: cell.value for key, cell in sheet._cells.items() if cell.value is not None}
    row_numbers = {row for row, _ in values}
    for area in sheet.merged_cells.ranges:
        for row in row_numbers.intersection(range(area.min_row + 1, area.max_row + 1)):
            values[row, area.min_col] = values.get((area.min_row, area.min_col))
    columns = range(1, max((column for _, column in values), default=0) + 1)
    return [
        (row, [_format_cell(values.get((row, c))) for c in columns]) for row in sorted(row_numbers)
    ]


def _read_excel_rows(file: Path, encoding: str | None) -> list[Row]:
    import openpyxl

    try:
        with file.open(
            "rb"
        ) as stream:  # Read-only mode trusts the stored, often stale, dimensions.
            workbook = openpyxl.load_workbook(stream, data_only=True)
        sheets = {sheet.title: _read_sheet(sheet) for sheet in workbook.worksheets}
    except Exception as error:  # A corrupt archive can fail in any layer of the reader.
        raise UserError(f"{file} is not a readable Excel workbook ({error}).") from error
    tables = {name: rows for name, rows in sheets.items() if len(rows) > 1 and len(rows[0][1]) > 1}
    image_tables = {
        name: rows
        for name, rows in tables.items()
        if 2 * sum(any(map(has_image_suffix, cells)) for _, cells in rows) >= len(rows)
    }
    if len(candidates := image_tables or tables) > 1:
        raise UserError(
            f"{file} has multiple sheets that may list images: {', '.join(candidates)}. "
            "Save the label sheet as a separate file."
        )
    return max((candidates or sheets).values(), key=len, default=[])


def _read_answers(task: dict[str, Any]) -> dict[str, list[str]] | None:
    """Return the choices by question of a Label Studio task, or None if it has no annotation."""
    answers = []
    for annotation in task.get("annotations", []):
        choices = defaultdict(set)
        for result in annotation["result"]:
            if selected := result.get("value", {}).get("choices"):
                choices[result.get("from_name", "label")].update(selected)
        if not annotation.get("was_cancelled"):
            answers.append({question: sorted(names) for question, names in choices.items()})
    answers = [answer for answer in answers if answer] or answers
    if any(answer != answers[0] for answer in answers):
        raise UserError(f"The annotations of {task['data']!s:.100} disagree. Keep one of them.")
    return answers[0] if answers else None


def _flatten_tasks(records: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """Flatten Label Studio's full export, which nests each task's image and its labels."""
    answers = {n: _read_answers(r) for n, r in records.items() if isinstance(r.get("data"), dict)}
    questions = sorted({question for answer in answers.values() for question in answer or ()})
    columns = {question: question if len(questions) > 1 else "label" for question in questions}
    return records | {
        number: records[number]["data"]
        | {name: None if answer is None else answer.get(q, []) for q, name in columns.items()}
        for number, answer in answers.items()
    }


def _read_json_rows(file: Path, encoding: str | None) -> Iterator[Row]:
    text = read_text(file, encoding)
    try:
        if file.suffix.lower() == ".jsonl":
            lines = enumerate(text.split("\n"), 1)
            records = {row_number: json.loads(line) for row_number, line in lines if line.strip()}
        else:
            records = dict(enumerate(json.loads(text), 1))
        records = _flatten_tasks(records)
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{file} is not JSON with one object per image ({error}).") from error
    column_names = list(dict.fromkeys(name for record in records.values() for name in record))
    yield 0, column_names
    for row_number, record in records.items():
        yield row_number, [_format_cell(record.get(name)) for name in column_names]


def read_rows(file: Path, encoding: str | None = None) -> tuple[list[Row], dict[int, int]]:
    """Read a table in the format that its suffix indicates.

    Args:
        file: The table.
        encoding: As for `read_text`.

    Returns:
        The rows that are not blank, without their trailing empty cells; and each row's cell count
        with those cells, by row number.
    """
    readers: dict[str, Callable[[Path, str | None], Iterable[Row]]]
    readers = {".xlsx": _read_excel_rows, ".json": _read_json_rows, ".jsonl": _read_json_rows}
    rows, widths = [], {}
    for row_number, raw_cells in readers.get(file.suffix.lower(), _read_text_rows)(file, encoding):
        cells = [cell.strip().strip("\ufeff") for cell in raw_cells]
        widths[row_number] = len(cells)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((row_number, cells))
    return rows, widths
