"""Time training and prediction on 13 bands and on 80 labels, beside RGB images with one label."""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile

import mscvit_mm

from .timing import describe_machine

# The band count and dtype of each kind of data, and whether an image has several labels.
KINDS = {
    "RGB, one label": (3, np.uint8, False),
    "13 bands of 16 bits": (13, np.uint16, False),
    "RGB, 80 labels": (3, np.uint8, True),
}
_CLASS_COUNT, _IMAGE_SIZE = 80, 64


def write_dataset(directory: Path, kind: str, image_count: int) -> Path:
    """Write random TIFFs of one of `KINDS` under `directory`, and return their label table."""
    band_count, dtype, is_multi_label = KINDS[kind]
    rng, lines = np.random.default_rng(0), ["path,label"]
    (directory / "images").mkdir(parents=True)
    for index in range(image_count):
        blocks: np.ndarray = rng.integers(
            np.iinfo(dtype).max, size=(16, 16, band_count), dtype=dtype
        )
        tifffile.imwrite(
            directory / (name := f"images/{index}.tif"),
            blocks.repeat(_IMAGE_SIZE // 16, 0).repeat(_IMAGE_SIZE // 16, 1),
            photometric="rgb" if band_count == 3 else "minisblack",
            planarconfig="contig",
        )
        labels = rng.choice(_CLASS_COUNT, rng.integers(1, 6) if is_multi_label else 1, False)
        lines.append(f"{name},{'|'.join(f'class{label}' for label in labels)}")
    (table := directory / "labels.csv").write_text("\n".join(lines))
    return table


def time_kind(kind: str, image_count: int, step_count: int) -> tuple[float, float]:
    """Return the seconds of a whole run of `step_count` steps, and of predicting every image."""
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(None):
        table = write_dataset(directory := Path(name), kind, image_count)
        options = {"train_cfg.max_steps": step_count, "train_cfg.milestones": 1, "all_images": 0}
        start_time = time.perf_counter()
        mscvit_mm.train(table, work_dir=directory / "run", cfg_options=options)
        train_end_time = time.perf_counter()
        mscvit_mm.Classifier(directory / "run/model.pth").predict(directory / "images")
        return train_end_time - start_time, time.perf_counter() - train_end_time


def main(arguments: list[str] | None = None) -> None:
    """Run the benchmark with `arguments` (default: the command line)."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args(arguments)
    time_kind(next(iter(KINDS)), 200, 1)  # The first run pays for lazy imports.
    print(f"{describe_machine()}\n\n| images | data | train (s) | predict (s) |")
    print("| --- " * 4 + "|")
    for image_count in args.images:
        for kind in KINDS:
            train, predict = time_kind(kind, image_count, args.steps)
            print(f"| {image_count:,} | {kind} | {train:.1f} | {predict:.1f} |", flush=True)


if __name__ == "__main__":
    main()
