"""The exception that commands report as a short message instead of a traceback."""

import contextlib
import difflib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator

import torch

# How building from a config fails when a key or a type is misspelled.
_CONFIG_ERROR_PATTERN = re.compile(
    "__init__.*(unexpected keyword|missing .* argument)|not in the .*registry"
)


class UserError(ValueError):
    """An error in the user's files, options or machine. The message names cause and remedy."""


def format_truncated_list(items: Iterable[object], limit: int = 3) -> str:
    """Format at most `limit` items for a message, as in 'a, b, c and 7 more'."""
    texts = [str(item) for item in items]
    remainder = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + remainder


def suggest_name(name: str, candidates: Iterable[str], cutoff: float = 0.6) -> str:
    """Return ' Did you mean X?' for the candidate most similar to `name`, or ''."""
    matches = difflib.get_close_matches(name, sorted({*candidates} - {name}), 1, cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""


def _list_constructor_parameters() -> Iterator[str]:
    """Yield the parameters of this package's classes and their bases: the nested config keys."""
    modules = [module for name, module in sys.modules.items() if name.startswith("mscvit_mm.")]
    for module in modules:
        for _, member in inspect.getmembers(module, inspect.isclass):
            for base in member.__mro__ if member.__module__ == module.__name__ else ():
                if inspect.isfunction(constructor := vars(base).get("__init__")):
                    code = constructor.__code__
                    yield from code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]


@contextlib.contextmanager
def convert_user_errors() -> Iterator[None]:
    """Convert the libraries' exceptions for a user's mistake to `UserError`."""
    try:
        yield
    except UserError as error:
        _, separator, message = str(error).rpartition(f"{type(error).__name__}: ")
        if separator:  # An error from a loader's worker has that worker's traceback in its text.
            raise UserError(message.strip()) from error
        raise
    except (TypeError, KeyError) as error:
        if not _CONFIG_ERROR_PATTERN.search(str(error)):
            raise
        message = re.split(r"\. (?:Please|Did you mean)", str(error.args[0]))[0]
        keyword = re.search(r"unexpected keyword argument '(\w+)'", message)
        hint = suggest_name(keyword[1], _list_constructor_parameters()) if keyword else ""
        raise UserError(f"The config is wrong: {message}.{hint}") from error
    except torch.OutOfMemoryError as error:
        raise UserError("The GPU is out of memory. Lower --batch-size.") from error
