"""Streaming output of predictions as CSV or JSON."""

import contextlib
import json
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

from mscvit_mm.utils.files import format_csv_row
from mscvit_mm.utils.overwrite import open_output

from .predict import Prediction

SUFFIXES = (".csv", ".json")


def _format_csv_record(prediction: Prediction, is_first: bool) -> str:
    ranks = range(2, len(prediction["top"]) + 1)
    top_k_columns = [f"{column}_{rank}" for rank in ranks for column in ("class", "score")]
    top_k_cells = (cell for entry in prediction["top"] for cell in entry.values())
    cells = {"path": prediction["path"]}
    if "classes" in prediction:
        cells["classes"] = "|".join(prediction["classes"])
    cells |= dict(zip(["class", "score", *top_k_columns], top_k_cells, strict=True))
    cells |= {key: prediction[key] for key in ("unsure", "reason")}
    return (format_csv_row(cells) if is_first else "") + format_csv_row(cells.values())


def _format_json_record(prediction: Prediction, is_first: bool) -> str:
    return ("[\n" if is_first else ",\n") + textwrap.indent(json.dumps(prediction, indent=1), " ")


class _NoPredictionsError(Exception):
    """Aborts the atomic write when there is nothing worth writing."""


@contextlib.contextmanager
def open_prediction_writer(path: Path) -> Iterator[Callable[[Prediction], None]]:
    """Open a file for writing predictions one at a time.

    If the caller raises an exception other than `OSError`, the predictions written so far are
    saved as a valid file, unless that would replace an earlier one.

    Args:
        path: Output file; JSON if its suffix is `.json`, otherwise CSV.

    Yields:
        A function that writes one prediction.

    Raises:
        UserError: If the file cannot be written.
    """
    is_json, deferred_error = path.suffix.lower() == ".json", None
    with contextlib.suppress(_NoPredictionsError), open_output(path, "predict") as file:

        def write_prediction(prediction: Prediction) -> None:
            text = (_format_json_record if is_json else _format_csv_record)(
                prediction, not file.tell()
            )
            file.write(text.encode(errors="surrogateescape"))

        try:
            yield write_prediction
        except OSError:
            raise
        except BaseException as error:
            deferred_error = error
        if not file.tell() or (deferred_error and path.exists()):
            raise _NoPredictionsError
        file.write(b"\n]\n" * is_json)
    if deferred_error:
        raise deferred_error
