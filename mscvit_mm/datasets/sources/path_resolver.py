"""Resolution of the image names in a label table to file paths."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from .directories import has_image_suffix, iter_files
from .samples import MASK_PATTERN, SPLIT_NAMES, parse_split_name


def _split_path(path: str) -> list[str]:
    """Split `path` into case-folded components, in NFC because macOS decomposes accents."""
    return re.split(r"[/=]", unicodedata.normalize("NFC", path).casefold())


class _Directory(NamedTuple):
    """A directory's components below the search root, and the masks and splits that they name."""

    parents: tuple[str, ...]
    masks: set[str]
    splits: set[str | None]
    named_splits: set[str | None]

    @classmethod
    def from_path(cls, path: str) -> "_Directory":
        parents = tuple(_split_path(path)[1:])
        masks = {parent for parent in parents if re.fullmatch(MASK_PATTERN, parent)}
        splits = {SPLIT_NAMES.get(parent) for parent in parents} - {None}
        return cls(parents, masks, splits, set(map(parse_split_name, parents)))


class PathResolver:
    """Resolves image names against candidate base directories, or else by trailing components.

    Args:
        table_path: Path of the label table.
        root: Image directory from `--data`, if any.
        split: Split of the entire table, if its file or directory name specifies one.
    """

    def __init__(self, table_path: Path, root: Path | None, split: str | None) -> None:
        # The paths in mmpretrain's meta/train.txt are relative to train/, a sibling of meta/.
        parents = [root] if root else [table_path.parent, table_path.parent.parent, Path.cwd()]
        subdirectories = ("", table_path.stem, "images", f"{table_path.stem}_images")
        self.base_directories = [
            parent / name
            for parent in parents
            for name in subdirectories
            if (parent / name).is_dir()
        ]
        self.search_root, self.split = root or table_path.parent, split
        self._suffix_indexes: dict[str, dict[tuple[str, ...], list[str]]] = {}

    def _find_file(self, base_directory: Path, name: str) -> str | None:
        """Return the absolute path of `name` under `base_directory`, also trying NFC and NFD."""
        variants = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        paths = (
            os.path.abspath(os.path.join(base_directory, variant))
            for variant in dict.fromkeys(variants)
        )
        return next(filter(os.path.isfile, paths), None)

    @functools.cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        """All images under `search_root`, indexed by file name and by stem."""
        index = defaultdict(list)
        for path in filter(has_image_suffix, iter_files(os.path.abspath(self.search_root))):
            name = _split_path(os.path.basename(path))[-1]
            index[name].append(path)
            stem = os.path.splitext(name)[0]
            for key in {stem, stem.lstrip("0") or "0"}:  # Excel drops a number's leading zeros.
                index[key].append(path)
        return index

    @functools.cached_property
    def _directories(self) -> dict[str, _Directory]:
        """The description of each directory that contains an image."""
        root_length = len(os.path.abspath(self.search_root))
        paths = {os.path.dirname(path) for paths in self._paths_by_name.values() for path in paths}
        return {path: _Directory.from_path(path[root_length:]) for path in paths}

    def _match_trailing_components(self, name: str, split: str) -> list[str]:
        """Return the images whose paths best match the end of `name`, preferring `split`."""
        # Label Studio URL-encodes names and prefixes uploaded files with eight hex digits.
        for variant in (name, unquote(name), re.sub(r"/[0-9a-f]{8}-", "/", unquote(name))):
            *parents, file_name = _split_path(variant)
            if file_name in self._paths_by_name:
                break
        else:
            return []
        expected_splits = {SPLIT_NAMES.get(parent) for parent in parents} - {None}
        # The longest matching suffix decides. Its index keeps the time linear in the row count.
        for start in range(len(parents) + 1):
            suffix = tuple(parents[start:])
            candidates = {
                path: directory
                for path in self._index_by_suffix(file_name).get(suffix, ())
                if (directory := self._directories[os.path.dirname(path)]).masks <= {*parents}
                if not (expected_splits and directory.splits) or expected_splits & directory.splits
            }
            if candidates:
                preferred = [path for path in candidates if split in candidates[path].named_splits]
                return preferred or list(candidates)
        return []

    def _index_by_suffix(self, file_name: str) -> dict[tuple[str, ...], list[str]]:
        """Index the images of one name by every suffix of their parent directories."""
        if file_name not in self._suffix_indexes:
            index = self._suffix_indexes[file_name] = defaultdict(list)
            for path in self._paths_by_name[file_name]:
                parents = self._directories[os.path.dirname(path)].parents
                for start in range(len(parents) + 1):
                    index[parents[start:]].append(path)
        return self._suffix_indexes[file_name]

    def resolve_paths(
        self, names: Sequence[str], search: bool = True, splits: Sequence[str] = ()
    ) -> list[list[str]]:
        """Resolve all names with the single strategy that fits most of them.

        Args:
            names: Image paths, file names or stems from the table.
            search: Whether to match by trailing components if no base directory resolves at
                least half of the names.
            splits: Split of each name, used to break ties. Defaults to the table's split.

        Returns:
            The matching files of each name: none if it is missing, several if it is ambiguous.
        """
        names = [name.replace("\\", "/") for name in names]
        sampled_names = names[:: max(1, len(names) // 100)]
        hit_counts = {
            directory: sum(bool(self._find_file(directory, name)) for name in sampled_names)
            for directory in self.base_directories
        }
        base_directory = max(hit_counts, key=hit_counts.__getitem__, default=self.search_root)
        if not search or 2 * hit_counts.get(base_directory, 0) >= len(sampled_names):
            return [
                [path] if (path := self._find_file(base_directory, name)) else [] for name in names
            ]
        pairs = zip(names, splits or [self.split or "train"] * len(names), strict=True)
        return [
            self._match_trailing_components(name, split) if name else [] for name, split in pairs
        ]
