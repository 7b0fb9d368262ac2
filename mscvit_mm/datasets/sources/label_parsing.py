"""Parsing of a table's label cells, and the decision whether an image can have several labels."""

import ast
import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from mscvit_mm.datasets.labels import Label
from mscvit_mm.utils.errors import UserError, format_truncated_list

from .samples import DataSource, normalize_class_name
from .table_parsing import MISSING_VALUES, Table, normalize_column_name

TRUE_VALUES, FALSE_VALUES = {"1", "1.0", "true", "yes", "y"}, {"0", "0.0", "false", "no", "n"}
# A comma or a space may also be part of a class name.
CLEAR_SEPARATORS, ALL_SEPARATORS = "|;", "|;, "
_QUOTED_PATTERN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_VECTOR_ENTRY_PATTERN = re.compile(r"-?[01](\.0*)?|0\.\d+|True|False")
# If fewer rows than this have several columns set, they may be errors in a one-hot table.
_MIN_MULTI_HOT_FRACTION = 0.02


def parse_labels(
    table: Table, columns: list[int], source: DataSource, separators: str = ALL_SEPARATORS
) -> list[Label]:
    """Parse the label of each row.

    Args:
        table: Parsed table.
        columns: Index of the label column, or indices of the one-hot or multi-hot columns.
        source: Dataset options. If `multi_label` is None, the cells decide.
        separators: The characters that may join class names, in order of precedence.

    Returns:
        A class name for each row, or else a tuple of class names for each; '' if it is unlabeled.

    Raises:
        UserError: If the kind of label is ambiguous, or contradicts `source.multi_label`.
    """
    if len(columns) > 1:
        return _parse_indicator_columns(table, columns, source.multi_label)
    cells = table.get_column(columns[0])
    missing = {""} if table.file.suffix.lower() in (".json", ".jsonl") else MISSING_VALUES
    distinct_cells = set(cells) - missing
    lists = {cell: row for cell in distinct_cells if (row := _parse_list(cell)) is not None}
    separator = (
        None if lists else _find_separator(table, columns[0], distinct_cells, source, separators)
    )
    names = {c: lists.get(c, c.split(separator) if separator else [c]) for c in distinct_cells}
    names = _decode_vectors(table, names) if lists or separator else names
    is_several = {c: len(row) > 1 or (not row and c != "[]") for c, row in names.items()}
    labels: dict[str, Label] = dict.fromkeys(missing, "")
    if source.multi_label is False and any(is_several.values()):
        row_index = next(index for index, cell in enumerate(cells) if is_several.get(cell))
        raise _make_single_label_error(table, row_index, names[cells[row_index]])
    if source.multi_label or any(is_several.values()):
        labels |= {cell: _normalize_names(row) for cell, row in names.items()}
        # Beside lists, `[]` says that an image has no label, except in Label Studio's flat exports.
        if not lists or "annotation_id" in table.column_names:
            labels[""] = ()
    else:
        # Unless it is quoted as in a list, a name such as '[other]' keeps its brackets.
        labels |= {c: c if [c[1:-1]] == row else "".join(row) for c, row in names.items()}
    return [labels[cell] for cell in cells]


def _normalize_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({normalize_class_name(name.strip()) for name in names} - {""}))


def _parse_list(cell: str) -> list[str] | None:
    """Parse a JSON, Python or NumPy collection, or Label Studio's `{"choices": [...]}`."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError):
        if re.match(r'\{\s*"choices"', cell):
            return list(map(str, json.loads(cell)["choices"]))
        if re.fullmatch(r"""[\[({]\s*(np\.str_\()?["'].*[\])}]""", cell, re.S):
            texts = _QUOTED_PATTERN.findall(cell)
            return [json.loads(x) if x[0] == '"' else ast.literal_eval(x) for x in texts]
    if match := re.fullmatch(r"\[([^][]*)\]", cell):
        has_words = "," in match[1] or re.search(r"[^\d\s.+-]", match[1])
        return [part.strip() for part in match[1].split("," if has_words else None) if part.strip()]
    return None


def _decode_vectors(table: Table, rows: dict[str, list[str]]) -> dict[str, list[str]]:
    """Replace one-hot and multi-hot vectors by their class indices, if all rows are vectors."""
    lengths, entries = set(map(len, rows.values())), {x for row in rows.values() for x in row}
    if (
        len(lengths) > 1
        or min(lengths) < 2
        or not all(map(_VECTOR_ENTRY_PATTERN.fullmatch, entries))
    ):
        return rows
    values = {entry: float({"True": "1", "False": "0"}.get(entry, entry)) for entry in entries}
    if invalid := [entry for entry, value in values.items() if value not in (0, 1)]:
        raise UserError(
            f"A label vector of {table.file} has {min(invalid)}, but only 1 and 0 are valid."
        )
    return {cell: [str(i) for i, x in enumerate(row) if values[x]] for cell, row in rows.items()}


def has_plural_name(table: Table, column: int) -> bool:
    """Return whether a column's name suggests several labels in a cell."""
    name = normalize_column_name(table.column_names[column])
    return name == "tags" or name.endswith("labels")


def _find_separator(
    table: Table, column: int, cells: Collection[str], source: DataSource, separators: str
) -> str | None:
    """Return the character that joins several class names in a cell, if there is one."""
    known_text, text = "".join(source.known_classes), "".join(cells)
    separator = next((s for s in separators if s in text and s not in known_text), None)
    if not separator or source.multi_label is False:
        return None
    rows = {
        cell: [part.strip() for part in cell.split(separator) if part.strip()] for cell in cells
    }
    is_plural = has_plural_name(table, column)
    if separator in CLEAR_SEPARATORS:
        is_joined = source.multi_label or is_plural or _classify_paths(rows)
    elif source.multi_label:  # Without a shared word, 'lung mass' and 'no finding' are names.
        words = [word for row in rows.values() for word in row]
        is_joined = bool(source.known_classes) or len(set(words)) < len(words)
    else:
        is_joined = _classify_phrases(rows, separator, is_plural)
    if is_joined is None:
        example = min(rows, key=lambda cell: (-len(rows[cell]), cell))
        raise UserError(
            f"In {table.file}, {example!r:.60} may be several labels or one class name. "
            "Add --multi-label for several, or --no-multi-label for one."
        )
    return separator if is_joined else None


def _classify_paths(rows: Mapping[str, list[str]]) -> bool | None:
    """Return True for sets of labels, False for paths of a taxonomy, and None if in doubt."""
    parents = defaultdict(set)
    for row in rows.values():
        for parent, part in zip([None, *row], row, strict=False):
            parents[part].add(parent)
    if any(len(candidates) > 1 for candidates in parents.values()):
        return True
    return False if len(set(map(len, rows.values()))) == 1 else None


def _classify_phrases(
    rows: Mapping[str, list[str]], separator: str, is_plural: bool
) -> bool | None:
    """Return True for sets of labels, False for names of several words, and None if in doubt."""
    words = {word for row in rows.values() for word in row}
    if not all(re.search(r"\w", word) for word in words):  # As in the grade '3 + 4'.
        return False
    # In names such as 'red apple', a word that comes first in one does so in all.
    is_mixed = not {r[0] for r in rows.values() if r}.isdisjoint(
        w for r in rows.values() for w in r[1:]
    )
    is_numeric = all(map(str.isdecimal, words))
    may_be_decimal = separator == "," and max(map(len, rows.values())) <= 2
    # Numbers, and names that join their words with underscores, contain no separator.
    if (is_numeric and not may_be_decimal) or (is_plural and is_mixed and "_" in "".join(words)):
        return True
    has_compound = any(len(row) > 1 and rows.keys() >= set(row) for row in rows.values())
    is_combinatorial = not is_numeric and is_mixed and len(rows) > len(words)
    has_extension = any(cell.rpartition(separator)[0] in rows for cell in rows)
    return None if has_compound or is_combinatorial or (is_plural and has_extension) else False


def _make_single_label_error(table: Table, row_index: int, names: Iterable[str]) -> UserError:
    return UserError(
        f"{table.file}, row {table.rows[row_index][0]}: expected one label, got "
        f"{format_truncated_list(names) or 'none'}. Correct the row, select one column with "
        "--label-column, or train a new model with --multi-label."
    )


def _parse_indicator_columns(
    table: Table, columns: list[int], multi_label: bool | None
) -> list[Label]:
    names = [table.column_names[index] for index in columns]
    cell_rows = list(zip(*map(table.get_column, columns), strict=True))
    rows = [
        [name for name, cell in zip(names, cells, strict=True) if cell.lower() in TRUE_VALUES]
        for cells in cell_rows
    ]
    multi_hot_indices = [index for index, row in enumerate(rows) if len(row) > 1]
    if multi_label is None:
        # Two columns are as likely to be a label and an attribute, except in Roboflow's export.
        has_attributes = len({name.lower().startswith(("is_", "has_")) for name in names}) > 1
        has_class_columns = (
            len(columns) > 2 and not has_attributes
        ) or table.file.stem == "_classes"
        is_frequent = len(multi_hot_indices) >= max(2, _MIN_MULTI_HOT_FRACTION * len(rows))
        multi_label = has_class_columns and is_frequent
    if multi_hot_indices and not multi_label:
        raise _make_single_label_error(table, multi_hot_indices[0], rows[multi_hot_indices[0]])
    # If the table has no zeros, a blank cell stands for one.
    has_zeros = any(cell.lower() in FALSE_VALUES for cells in cell_rows for cell in cells)
    missing = MISSING_VALUES if has_zeros else MISSING_VALUES - {""}
    labels: list[Label] = []
    for (row_number, _), row, cells in zip(table.rows, rows, cell_rows, strict=True):
        values = set(map(str.lower, cells)) - {""}
        if "unlabeled" in map(str.lower, row) or set(cells) <= missing:
            labels.append("")
        elif multi_label and (invalid := values - TRUE_VALUES - FALSE_VALUES):
            raise UserError(
                f"{table.file}, row {row_number}: a label column has {min(invalid)!r:.30}, but "
                "only 1, 0 and blank are valid. Replace an uncertain or negative mark by 1 or 0."
            )
        else:
            labels.append(_normalize_names(row) if multi_label else "".join(row))
    return labels
