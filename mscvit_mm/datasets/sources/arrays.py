"""Reading MedMNIST-style `.npz` files, which hold each split's images and labels."""

import re
import zipfile
from pathlib import Path

import numpy as np

from mscvit_mm.utils.errors import UserError, format_truncated_list

from .in_memory import save_as_table
from .samples import parse_split_name


def is_array_file(path: Path | None) -> bool:
    """Return whether `path` names a `.npz` file."""
    return path is not None and path.suffix.lower() == ".npz"


def convert_array_file(path: Path, work_dir: Path) -> Path:
    """Save the images of a `.npz` file in `work_dir`, with a label table.

    Args:
        path: A file with `SPLIT_images` and `SPLIT_labels`, or with `x_SPLIT` and `y_SPLIT`.
        work_dir: The output directory.

    Returns:
        The table.

    Raises:
        UserError: If the file is damaged, holds Python objects, or has no such arrays.
    """
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not a .npz file of plain arrays ({error}).") from error
    pairs: list[tuple[np.ndarray, np.ndarray]] = []
    splits = []
    for name, images in arrays.items():
        label_name = re.sub(r"^x(?=_|$)", "y", name.lower().replace("images", "labels"))
        if label_name == name.lower() or label_name not in arrays:
            continue
        if len(images) != len(arrays[label_name]):
            raise UserError(f"In {path}, {name} and {label_name} have different lengths.")
        pairs += zip(images, arrays[label_name], strict=True)
        splits += [parse_split_name(name) or "train"] * len(images)
    if not pairs:
        raise UserError(
            f"{path} needs arrays such as train_images and train_labels, and has "
            f"{format_truncated_list(arrays, 6) or 'none'}."
        )
    return save_as_table(pairs, work_dir, path.stem, splits)
