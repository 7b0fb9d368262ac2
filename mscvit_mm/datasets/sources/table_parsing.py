"""Detection of a label table's header and path column."""

import re
from dataclasses import dataclass
from pathlib import Path

from mscvit_mm.utils.errors import UserError, format_truncated_list

from .directories import has_image_suffix
from .path_resolver import PathResolver
from .samples import DataSource
from .tables import Row, read_rows

# Normalized column names (see `normalize_column_name`), in descending priority.
_PATH_COLUMN_NAMES = (
    "path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename",
    "imageid", "name", "id",
)  # fmt: skip
LABEL_COLUMN_NAMES = ("label", "class", "classname", "category", "labels", "target", "choice")
MISSING_VALUES = {"", "NA", "N/A", "n/a", "#N/A", "#NA", "NaN", "nan", "NULL", "null", "<NA>", "?"}
MISSING_VALUES |= {"#REF!", "#VALUE!", "#NAME?", "#DIV/0!"}


def normalize_column_name(name: str) -> str:
    """Case-fold `name` and remove all characters except letters and digits."""
    return re.sub(r"[\W_]", "", name.casefold())


class NoLabeledImagesError(UserError):
    """Raised when a table lists no images or has no labels."""


@dataclass
class Table:
    """A parsed label table.

    Args:
        file: Path of the table.
        column_names: Header cells, or '1', '2', ... if there is no header.
        has_header: Whether the file has a header row.
        rows: Data rows.
    """

    file: Path
    column_names: list[str]
    has_header: bool
    rows: list[Row]

    def get_column(self, index: int) -> list[str]:
        """Return the cells of a column.

        Args:
            index: Column index.

        Returns:
            One cell per row, or '' where the row is too short.
        """
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]

    def get_unique_values(self, index: int) -> set[str]:
        """Return the distinct values of a column.

        Args:
            index: Column index.

        Returns:
            The case-folded cells, excluding `MISSING_VALUES`.
        """
        return {cell.casefold() for cell in set(self.get_column(index)) - MISSING_VALUES - {"[]"}}

    def find_column(self, name_or_number: str, flag: str) -> int:
        """Find the column that a command-line flag selects.

        Args:
            name_or_number: Column name, or 1-based column number.
            flag: Flag to name in the error message.

        Returns:
            The column index.

        Raises:
            UserError: If no unique column matches.
        """
        for normalize in (str, normalize_column_name):
            names = [normalize(name) for name in self.column_names]
            if names.count(normalize(name_or_number)) == 1:
                return names.index(normalize(name_or_number))
        if name_or_number.isdecimal() and 1 <= int(name_or_number) <= len(self.column_names):
            return int(name_or_number) - 1
        raise self.make_column_error(f"has no column {name_or_number!r}", flag)

    def make_column_error(self, problem: str, flag: str) -> UserError:
        """Create the error for a missing or ambiguous column.

        Args:
            problem: Text that follows the file name, such as "has no column 'x'".
            flag: Flag that selects the column.

        Returns:
            An error that lists each column with its first value.
        """
        descriptions = (
            f"{index + 1} {name if self.has_header else ''} "
            f"(e.g. {self.get_column(index)[0][:24]!r})"
            for index, name in enumerate(self.column_names)
        )
        noun = "columns" if self.has_header else "columns (no header)"
        return UserError(
            f"{self.file} {problem}. Its {len(self.column_names)} {noun} are: "
            f"{format_truncated_list(descriptions, 20).replace('  ', ' ')}.\n"
            f"Pass {flag} with a column name or number."
        )


def _find_path_candidates(rows: list[Row], resolver: PathResolver) -> dict[int, list[list[str]]]:
    """Map each column whose cells resolve to enough distinct files to the matches of each row."""
    for search in (False, True):
        candidates = {}
        for index in range(max(len(cells) for _, cells in rows)):
            cells = [row[index] if index < len(row) else "" for _, row in rows]
            matches = resolver.resolve_paths(cells, search)
            # Labels such as 0, 1 and 2 also match numbered files, but only a few distinct ones.
            file_count = len({paths[0] for paths in matches if paths})
            if file_count and 3 * file_count >= len(set(cells)) and 4 * file_count >= len(rows):
                candidates[index] = matches
        if candidates:
            break
    return candidates


def parse_table(file: Path, resolver: PathResolver, source: DataSource) -> tuple[Table, int]:
    """Detect the header, which may follow a title or be absent, and the path column.

    Args:
        file: Path of the table.
        resolver: Resolver for the table's image paths.
        source: Dataset options; `source.path_column` overrides the detection.

    Returns:
        The table and the index of its path column.

    Raises:
        NoLabeledImagesError: If the table lists no images.
        UserError: If a row has too many cells, or the path column is missing or ambiguous.
    """
    rows, row_widths = read_rows(file, source.encoding)
    if not rows:
        raise NoLabeledImagesError(f"{file} lists no images.")
    first_rows = rows[:100]
    path_candidates = _find_path_candidates(first_rows, resolver)

    def is_data_row(index: int) -> bool:
        cells = first_rows[index][1]
        has_match = any(matches[index] for matches in path_candidates.values())
        return has_match or any(map(has_image_suffix, cells))

    def is_known_header(cells: list[str]) -> bool:
        return len(cells) > 1 and bool(
            {*map(normalize_column_name, cells)} & {*_PATH_COLUMN_NAMES, *LABEL_COLUMN_NAMES}
        )

    data_start = next(filter(is_data_row, range(len(first_rows))), len(first_rows))
    header_candidates = [index for index in range(data_start) if len(first_rows[index][1]) > 1]
    header_index = next(
        (index for index in header_candidates[::-1] if is_known_header(first_rows[index][1])), None
    )
    if header_index is None and header_candidates:
        header_index = (
            header_candidates[-1] if data_start < len(first_rows) else header_candidates[0]
        )
    if header_index is None:
        data_rows = rows[data_start if data_start < len(first_rows) else 0 :]
        widths = [len(cells) for _, cells in data_rows[:100]]
        column_count = max(sorted(set(widths), reverse=True), key=widths.count)
        column_names = [str(index + 1) for index in range(column_count)]
    else:
        column_names = first_rows[header_index][1]
        # Concatenated files repeat the header.
        data_rows = [
            row
            for row in rows[header_index + 1 :]
            if [*map(normalize_column_name, row[1])] != [*map(normalize_column_name, column_names)]
        ]
        # The header may end with unnamed columns.
        width = max((len(cells) for _, cells in data_rows), default=0)
        width = min(width, row_widths[first_rows[header_index][0]])
        column_names = column_names + [""] * (width - len(column_names))
    if not data_rows:
        raise NoLabeledImagesError(f"{file} lists no images.")
    table = Table(file, column_names, header_index is not None, data_rows)
    for row_number, cells in data_rows:
        if len(cells) > len(column_names):
            raise UserError(
                f"{file}, row {row_number}: {len(cells)} cells, expected {len(column_names)}. "
                "Name every column in the header, and quote cells that contain the delimiter."
            )
    if source.path_column:
        return table, table.find_column(source.path_column, "--path-column")
    return table, _select_path_column(table, path_candidates, resolver)


def _select_path_column(
    table: Table, candidates: dict[int, list[list[str]]], resolver: PathResolver
) -> int:
    names = [normalize_column_name(name) for name in table.column_names]
    if not candidates:
        fallback_column = next(
            (i for i in range(len(names)) if has_image_suffix(table.get_column(i)[0])), None
        )
        if fallback_column is not None:
            return fallback_column  # The missing files are then reported row by row.
        raise NoLabeledImagesError(
            f"No column of {table.file} matches images under {resolver.search_root}; its first "
            f"row is {format_truncated_list(table.rows[0][1], 6)}. "
            "Pass the image directory with --data."
        )
    columns = [
        i for i in candidates if any(map(has_image_suffix, table.get_column(i)[:100]))
    ] or list(candidates)
    columns = [i for i in columns if names[i] not in LABEL_COLUMN_NAMES] or columns
    columns = [i for i in columns if names[i]] or columns  # pandas writes an unnamed index column.
    preferred_columns = [i for i in columns if names[i] in _PATH_COLUMN_NAMES[:-2]] or columns
    matches = [[paths for paths in candidates[i] if paths] for i in preferred_columns]
    if any(column_matches != matches[0] for column_matches in matches):
        raise table.make_column_error("has multiple candidate path columns", "--path-column")
    return preferred_columns[0]
