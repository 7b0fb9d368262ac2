"""Export of in-memory images to files and a label table, so they load like any custom dataset."""

import contextlib
import hashlib
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mscvit_mm.datasets.io.bands import RGB_CHANNEL_COUNT, is_planar
from mscvit_mm.datasets.io.decode import (
    ImageSource,
    ValueRangeRequiredError,
    read_band_count,
    read_image,
)
from mscvit_mm.utils.errors import UserError
from mscvit_mm.utils.files import create_output_directory, write_text


def _encode_image(image: Image.Image | np.ndarray) -> tuple[bytes, str]:
    """Return the lossless encoding of `image` and its suffix: PNG, or else TIFF."""
    buffer, is_array = io.BytesIO(), not isinstance(image, Image.Image)
    pixels = np.asarray(image)
    has_channels_first = is_array and is_planar(pixels.shape)
    pixels = np.moveaxis(pixels, 0, 2) if has_channels_first else pixels
    channel_count = pixels.shape[2] if pixels.ndim == 3 else 1
    # Whether the last of 2 or 4 channels is alpha is decided later, for the whole dataset.
    if is_array and channel_count not in (1, RGB_CHANNEL_COUNT):
        read_band_count(image)  # Raises for an invalid array.
    else:
        with contextlib.suppress(ValueRangeRequiredError):
            read_image(image, require_value_range=True).save(buffer, "png", compress_level=1)
            return buffer.getvalue(), "png"
    import tifffile

    may_have_alpha = channel_count in (2, 4) and not has_channels_first
    is_color = channel_count - may_have_alpha == RGB_CHANNEL_COUNT
    options: dict[str, Any] = {"photometric": "rgb" if is_color else "minisblack"}
    if channel_count > 1:
        options["planarconfig"] = "contig"
    if may_have_alpha:
        options["extrasamples"] = ["unassalpha"]
    pixels = pixels.astype(np.uint8) * 255 if pixels.dtype == bool else pixels
    tifffile.imwrite(buffer, pixels.reshape(pixels.shape[: 2 + (channel_count > 1)]), **options)
    return buffer.getvalue(), "tif"


def _format_label(label: Any) -> str | dict[str, list[str]] | None:
    """Convert a scalar, a collection of classes or a vector to a cell for `parse_labels`."""
    label = np.ravel(label.tolist()).tolist() if hasattr(label, "tolist") else label
    if isinstance(label, Mapping):
        raise UserError(f"A label is a class, a list of classes or a vector, not {label!r:.60}.")
    values = list(label) if isinstance(label, list | tuple | Set) else [label]
    values = [value.item() if hasattr(value, "item") else value for value in values]
    if len(values) != 1:
        return {"choices": list(map(str, values))}
    # NaN differs from itself.
    return None if values[0] is None or values[0] != values[0] else str(values[0])


def save_as_table(
    pairs: Iterable[tuple[ImageSource, Any]],
    work_dir: Path,
    name: str = "images",
    splits: Sequence[str] = (),
) -> Path:
    """Save in-memory images, and write a table of their paths and labels.

    File names include a content hash, so saving different images overwrites nothing.

    Args:
        pairs: The images and their labels.
        work_dir: The output directory.
        name: The start of the table's file name.
        splits: Each image's split, if the splits are given.

    Returns:
        The table, with the columns `path`, `label` and optionally `split`.
    """
    create_output_directory(work_dir)
    (work_dir / "images").mkdir(exist_ok=True)
    lines = []
    for index, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UserError("Expected (image, label) pairs, such as zip(images, labels).")
        image, label = pair
        if isinstance(image, str | os.PathLike):
            image_path = os.path.abspath(os.path.expanduser(image))
        else:
            content, suffix = _encode_image(image)
            image_path = f"images/{index}-{hashlib.sha256(content).hexdigest()[:8]}.{suffix}"
            # Not truncated on opening, since another process of the run may be reading it.
            with open(
                os.open(work_dir / image_path, os.O_WRONLY | os.O_CREAT, 0o666), "wb"
            ) as file:
                file.write(content)
        row = {"path": image_path, "label": _format_label(label)}
        lines.append(json.dumps(row | ({"split": splits[index]} if splits else {})) + "\n")
    # In JSON, unlike CSV, a class may be named 'NA'.
    digest = hashlib.sha256((text := "".join(lines)).encode()).hexdigest()[:8]
    write_text(table_path := work_dir / f"{name}-{digest}.jsonl", text)
    return table_path
