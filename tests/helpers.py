"""Synthetic datasets, command runners and output readers for the tests."""

import contextlib
import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import mmpretrain
import numpy as np
import torch
from PIL import Image

from mscvit_mm.cli import main
from mscvit_mm.datasets.inspection import check_images
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.sources.discovery import discover_samples
from mscvit_mm.datasets.sources.samples import DataSource
from mscvit_mm.datasets.splitting.splitter import Splitter

from .forkserver import run_script

PROJECT_ROOT = Path(__file__).resolve().parents[1]
MMPRETRAIN_TOOLS_DIRECTORY = Path(mmpretrain.__path__[0], ".mim/tools")
COLORS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
# On tiny batches, a step's time follows the parameter count. `--resume` needs these flags again.
NARROW_OVERRIDES = {"model.backbone.widths": [32, 32, 64, 64], "model.head.in_channels": 64}
NARROW_FLAGS = ("--cfg-options", *(f"{key}={value}" for key, value in NARROW_OVERRIDES.items()))
SMALL_BATCH_FLAGS = ("--image-size", 16, "--batch-size", 8)
# Flags for a run of a few seconds.
TINY_FLAGS = (*NARROW_FLAGS, *SMALL_BATCH_FLAGS)
MODEL_NAME = "test_vit.r160_in1k"  # A tiny timm network.
ENVIRONMENT = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": str(PROJECT_ROOT)}


class CommandResult(NamedTuple):
    """The exit status, stdout and stderr of a command."""

    returncode: int
    stdout: str
    stderr: str


def run_cli(*arguments, expect_success=True):
    """Run `mscvit` in this process.

    Args:
        arguments: The command-line arguments, which are converted to strings.
        expect_success: Whether the exit status must be zero, or else nonzero.

    Returns:
        The `CommandResult`.
    """
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main([str(argument) for argument in arguments])
    assert (status == 0) == expect_success, stderr.getvalue()
    return CommandResult(status, stdout.getvalue(), stderr.getvalue())


def run_cli_expecting_error(*arguments):
    """Run `mscvit` with `arguments`, assert that it fails, and return its stderr."""
    return run_cli(*arguments, expect_success=False).stderr


def run_process(*command, expect_success=True, **options):
    """Run a command in a subprocess.

    Args:
        command: The program and its arguments, which are converted to strings.
        expect_success: Whether the exit status must be zero, or else nonzero.
        options: Keyword arguments of `subprocess.run`.

    Returns:
        The `CommandResult`.
    """
    options = {"env": ENVIRONMENT, **options}
    process = subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, **options
    )
    assert (process.returncode == 0) == expect_success, process.stderr
    return CommandResult(process.returncode, process.stdout, process.stderr)


def run_mmpretrain_tool(name, *arguments):
    """Run mmpretrain's `tools/<name>` with `arguments`, and return its output."""
    return run_script(MMPRETRAIN_TOOLS_DIRECTORY / name, *arguments)


def write_config(base, text, name="mine.py"):
    """Write a config that extends the shipped config `base` with `text`, and return its `name`."""
    Path(name).write_text(f"_base_ = __import__('mscvit_mm').config_path({base!r})\n{text}\n")
    return name


def make_noisy_image(color, seed, size=(24, 20)):
    """Return an image of the RGB `color` plus uniform noise; `size` is (width, height)."""
    noise = np.random.RandomState(seed).randint(-25, 25, (size[1], size[0], 3))
    return Image.fromarray(np.clip(noise + color, 0, 255).astype(np.uint8))


def make_photo(seed, size=(72, 56)):
    """Return a random image with multi-scale structure, which resizing preserves as in a photo."""
    rng = np.random.RandomState(seed)
    layers = (Image.fromarray(rng.randint(190, size=(n, n, 3), dtype=np.uint8)) for n in (4, 14))
    return Image.blend(*(layer.resize(size, Image.Resampling.BICUBIC) for layer in layers), 0.5)


def find_samples(source, **options):
    """Return the samples of the directory or table `source`; `options` are `DataSource` fields."""
    return discover_samples(DataSource(os.path.abspath(source), **options))


def create_splitter(source, **options):
    """Return a `Splitter` for the samples that `find_samples` returns."""
    return Splitter(check_images(find_samples(source, **options), EvalTransform(size=(32, 32))))


def get_split_names(manifest):
    """Return the split name of each image path in `manifest`."""
    return {entry.path: split for split, entries in manifest.splits.items() for entry in entries}


def save_image(image, path, *args, **options):
    """Save `image` with Pillow, creating the parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, *args, **options)
    return path


def make_class_directories(root, counts, seed=0):
    """Write one directory of noisy single-color images for each class.

    Args:
        root: The dataset directory.
        counts: The image count by class name. A name that is not in `COLORS` gets the color at
            its index.
        seed: The seed of the noise.

    Returns:
        `root`.
    """
    palette = list(COLORS.values())
    for class_index, (name, count) in enumerate(counts.items()):
        color = COLORS.get(name, palette[class_index % 3])
        for index in range(count):
            save_image(
                make_noisy_image(color, seed * 10**6 + class_index * 1000 + index),
                root / name / f"{index}.png",
            )
    return root


def make_cifar100(root, train_count=24, test_count=9):
    """Write a dataset in CIFAR-100's format, with red images in class 0 and blue ones in class 1.

    Args:
        root: The data root.
        train_count: The image count of the training split.
        test_count: The image count of the test split.

    Returns:
        `root`.
    """
    directory = root / "cifar-100-python"
    directory.mkdir(parents=True)
    for split, count in (("train", train_count), ("test", test_count)):
        labels = [index % 2 for index in range(count)]
        colors = [COLORS["blue" if label else "red"] for label in labels]
        images = np.stack([make_noisy_image(c, count + i, (32, 32)) for i, c in enumerate(colors)])
        content = {"data": images.transpose(0, 3, 1, 2).reshape(count, -1), "fine_labels": labels}
        (directory / split).write_bytes(pickle.dumps(content))
    (directory / "meta").write_bytes(
        pickle.dumps({"fine_label_names": [f"c{n}" for n in range(100)]})
    )
    return root


def read_metrics(work_dir):
    """Return the content of `metrics.json` in `work_dir`."""
    return json.loads((work_dir / "metrics.json").read_text())


def read_weights(path):
    """Return the state dict of the checkpoint at `path`."""
    return torch.load(path, weights_only=True)["state_dict"]


def has_same_weights(first_path, second_path):
    """Return whether two checkpoints have identical state dicts."""
    first, second = read_weights(first_path), read_weights(second_path)
    return first.keys() == second.keys() and all(
        torch.equal(first[name], second[name]) for name in first
    )


class MaliciousPickle:
    """An object that creates the directory `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)
