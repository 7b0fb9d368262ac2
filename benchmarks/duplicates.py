"""Measure the recall of duplicate detection, and the images grouped with no duplicates added."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from mscvit_mm.datasets.inspection import compute_fingerprints
from mscvit_mm.datasets.io.cache import get_image_cache, require_readable
from mscvit_mm.datasets.io.decode import read_image
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.sources.directories import has_image_suffix, iter_files
from mscvit_mm.datasets.splitting.duplicates import find_duplicates

DUPLICATES_PER_TRANSFORM = 50
# Each result is then saved as a JPEG of quality 75. The keys are the table's column names.
TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "re-encoded": lambda image: image,
    "2/3 the size": lambda image: image.resize((image.width * 2 // 3, image.height * 2 // 3)),
    "mirrored": ImageOps.mirror,
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "1.3x as bright": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "half as bright": lambda image: ImageEnhance.Brightness(image).enhance(0.5),
}


def benchmark_directory(image_directory: Path, temporary_directory: Path) -> str:
    """Run duplicate detection on a directory's images, with and without synthetic duplicates.

    Args:
        image_directory: The directory of original images.
        temporary_directory: The directory in which to save the duplicates.

    Returns:
        A Markdown table row whose cells have the form "likely (certain)".
    """
    paths = list(filter(has_image_suffix, iter_files(image_directory)))
    image_count, duplicate_paths = len(paths), []
    duplicate_count = DUPLICATES_PER_TRANSFORM * len(TRANSFORMS)
    original_indices = np.random.RandomState(0).permutation(image_count)[:duplicate_count]
    for indices, (transform_index, transform) in zip(
        np.split(original_indices, len(TRANSFORMS)), enumerate(TRANSFORMS.values()), strict=True
    ):
        for index in indices:
            duplicate_paths.append(str(temporary_directory / f"{transform_index}_{index}.jpg"))
            transform(read_image(paths[index])).save(duplicate_paths[-1], quality=75)
    image_size = 32 if max(read_image(paths[0]).size) < 48 else 96
    cache = get_image_cache(EvalTransform(size=(image_size, image_size)))
    cache_entries = require_readable(cache.load(paths + duplicate_paths), "")
    fingerprints = compute_fingerprints(cache_entries, [""] * len(cache_entries))
    baseline, detected = find_duplicates(fingerprints[:image_count]), find_duplicates(fingerprints)
    baseline_counts = (
        np.sum(np.bincount(groups)[groups] > 1) for groups in (baseline.likely, baseline.certain)
    )
    likely_counts, certain_counts = (
        (groups[original_indices] == groups[image_count:]).reshape(len(TRANSFORMS), -1).sum(1)
        for groups in (detected.likely, detected.certain)
    )
    cells = (
        f"{likely} ({certain})"
        for likely, certain in (*zip(likely_counts, certain_counts, strict=True), baseline_counts)
    )
    return f"| {image_directory.name}, {image_count:,} | {' | '.join(cells)} |"


def main(arguments: list[str] | None = None) -> None:
    """Print a Markdown table with one row per directory.

    Args:
        arguments: The command-line arguments. The default is `sys.argv[1:]`.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directories", nargs="+", type=Path, metavar="FOLDER", help="each with at least 300 images"
    )
    directories = parser.parse_args(arguments).directories
    print(f"Duplicates detected out of {DUPLICATES_PER_TRANSFORM}: likely (certain)\n")
    print(f"| images | {' | '.join(TRANSFORMS)} | joined with none planted |")
    print("| --- " * (len(TRANSFORMS) + 2) + "|")
    for directory in directories:
        with tempfile.TemporaryDirectory() as temporary_directory:
            print(benchmark_directory(directory, Path(temporary_directory)), flush=True)


if __name__ == "__main__":
    main()
