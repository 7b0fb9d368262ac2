"""Discovery of labeled images in class directories."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from mscvit_mm.datasets.io.decode import UnreadableImageError, read_image_size
from mscvit_mm.utils.errors import UserError, format_truncated_list
from mscvit_mm.utils.files import is_output_directory

from .layout import is_mask_directory, is_unlabeled_directory
from .samples import (
    SPLIT_NAMES,
    DataSource,
    Sample,
    SampleSet,
    check_mask_pairs,
    infer_split_from_directories,
    normalize_class_name,
    parse_split_name,
    strip_split_name,
)

_IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .webp .tif .tiff .gif .ppm .pgm .pbm .pnm .avif "  # noqa: SIM905
    ".heic .heif .hif .jxl .jp2 .j2k .qoi".split()
)
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def has_image_suffix(name: str) -> bool:
    """Check a file name for an image suffix.

    Args:
        name: File name or path.

    Returns:
        Whether the suffix, in any case, is that of a supported image format.
    """
    return os.path.splitext(name)[1].lower() in _IMAGE_SUFFIXES


def is_image_file(path: str) -> bool:
    """Check whether a file is an image, by suffix or else by content.

    The suffix is sufficient so that a corrupt image is reported rather than ignored.

    Args:
        path: Path of the file.

    Returns:
        Whether `path` has an image suffix or a readable image header.
    """
    try:
        return has_image_suffix(path) or (os.path.isfile(path) and bool(read_image_size(path)))
    except UnreadableImageError:
        return False


def _is_directory(child: os.DirEntry[str]) -> bool:
    # `DirEntry.is_dir` raises on a symlink loop; `os.path.isdir` does not.
    return os.path.isdir(child) if child.is_symlink() else child.is_dir()


def list_children(directory: str | Path) -> list[os.DirEntry[str]]:
    """List a directory, omitting hidden files, system files and mscvit's output directories.

    Args:
        directory: Directory to list.

    Returns:
        The entries, sorted by name.
    """
    with os.scandir(directory) as children:
        visible_children = (
            child
            for child in children
            if child.name[0] != "." and child.name.lower() not in _SYSTEM_NAMES
        )
        input_children = (
            child
            for child in visible_children
            if not (_is_directory(child) and is_output_directory(child.path))
        )
        return sorted(input_children, key=lambda child: child.name)


def iter_files(directory: str | Path, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Iterate recursively over the files that `list_children` lists, following symlinks.

    Args:
        directory: Directory to traverse.
        ancestors: Real paths of the enclosing directories, skipped to break symlink cycles.

    Yields:
        The path of each file.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    for child in list_children(directory):
        if _is_directory(child):
            yield from iter_files(child.path, ancestors | {real_path})
        elif not child.is_symlink() or os.path.realpath(child) != os.path.abspath(child):
            yield child.path


def list_image_directories(directory: str | Path) -> list[os.DirEntry[str]]:
    """List the subdirectories that contain an image at any depth.

    Args:
        directory: Parent directory.

    Returns:
        The direct subdirectories, sorted by name.
    """
    ancestors = frozenset({os.path.realpath(directory)})
    subdirectories = filter(_is_directory, list_children(directory))
    return [
        child
        for child in subdirectories
        if any(map(is_image_file, iter_files(child.path, ancestors)))
    ]


def _find_split_directories(root: Path, source: DataSource) -> dict[str, str]:
    """Map each directory that contains class directories to its split."""
    children = [
        child for child in list_image_directories(root) if not source.is_excluded(child.name)
    ]
    children = [child for child in children if not source.is_unlabeled(child.path)]
    candidates = {
        child.path: split for child in children if (split := parse_split_name(child.name))
    }
    class_parents = {path for path in candidates if len(list_image_directories(path)) > 1}
    splits = {
        path: candidates[path] for path in candidates if Path(path).name.lower() in SPLIT_NAMES
    }
    # Names such as 'seg_train' and 'testset' count only if at least two splits are present.
    if len(set(candidates.values())) > 1:
        has_common_stem = (
            len(candidates) == len(children)
            and len({strip_split_name(child.name) for child in children}) == 1
        )
        splits |= {
            path: split
            for path, split in candidates.items()
            if path in class_parents or has_common_stem
        }
    non_split_names = [child.name for child in children if child.path not in splits]
    # Next to 'bus' and 'car', a 'train' directory without class directories is a class.
    if not splits or (non_split_names and not class_parents & splits.keys()):
        return {str(root): "train"}
    if non_split_names:
        raise UserError(
            f"{root} mixes split directories "
            f"({format_truncated_list(map(os.path.basename, splits))}) with other image "
            f"directories ({format_truncated_list(non_split_names)}). "
            "Move either set elsewhere, or pass its names to --exclude."
        )
    numbers = {path: re.findall(r"\d+", os.path.basename(path)) for path in splits}
    training_numbers = [numbers[path] for path in splits if splits[path] == "train"]
    folds = {
        (*numbers[p],) for p in splits if splits[p] != "train" and numbers[p] in training_numbers
    }
    if len(folds) > 1:
        raise UserError(
            f"{root} has the splits of several folds. Keep one by excluding the others, as in "
            f"--exclude '*{max(folds)[-1]}/*'."
        )
    return splits


def scan_directory(source: DataSource) -> SampleSet:
    """Read the layout `root/CLASS/...`, `root/SPLIT/CLASS/...` or `root/CLASS/SPLIT/...`.

    Args:
        source: Dataset options; `source.path` is the root directory.

    Returns:
        The labeled images, with notes on the ignored files.

    Raises:
        UserError: If split and class directories are mixed, or images are paired with masks.
    """
    samples = SampleSet(root := Path(source.path))
    excluded_paths, unlabeled_paths, non_image_paths, mask_paths = [], [], [], []
    image_counts: dict[str, int] = {}
    for directory, directory_split in _find_split_directories(root, source).items():
        class_directories = (
            child.path for child in list_children(directory) if _is_directory(child)
        )
        image_counts |= {path: 0 for path in class_directories if not source.is_unlabeled(path)}
        for path in iter_files(
            directory, frozenset({os.path.realpath(root)} - {os.path.realpath(directory)})
        ):
            class_name, _, subpath = path[len(directory) + 1 :].partition(os.sep)
            if source.is_unlabeled(path):
                continue
            if source.exclude and source.is_excluded(samples.get_relative_path(path)):
                excluded_paths.append(path)
            elif not is_image_file(path):
                non_image_paths += [path] if subpath else []
            elif not subpath:
                unlabeled_paths.append(path)
            else:
                subdirectories = subpath.split(os.sep)[:-1]
                split = (
                    infer_split_from_directories(subdirectories, class_name)
                    if directory_split == "train"
                    else directory_split
                )
                sample = Sample(path, normalize_class_name(class_name), split)
                image_counts[os.path.join(directory, class_name)] += 1
                if is_unlabeled_directory(class_name):
                    samples.unlabeled_entries.append(sample._replace(label=""))
                    samples.ignored_entries.append(sample)
                elif any(is_mask_directory(name, class_name) for name in subdirectories):
                    mask_paths.append(path)
                    samples.ignored_entries.append(sample)
                else:
                    samples.entries.append(sample)
    if count := len(samples.unlabeled_entries):
        samples.notes.append(f"{count} image(s) are unlabeled and used only with --teacher")
    samples.record_ignored(mask_paths, "image(s) in mask directories")
    samples.record_ignored(excluded_paths, "file(s) matching --exclude")
    samples.record_ignored(unlabeled_paths, "image(s) outside any class directory")
    samples.record_ignored(non_image_paths, "file(s) not in a supported image format")
    samples.record_ignored(
        [path for path, count in image_counts.items() if not count], "directory(ies) without images"
    )
    check_mask_pairs(samples)
    return samples
