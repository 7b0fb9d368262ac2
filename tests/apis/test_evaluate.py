"""Tests of `mscvit test`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import (
    make_class_directories,
    make_noisy_image,
    read_metrics,
    run_cli,
    run_cli_expecting_error,
    save_image,
)


def evaluate_checkpoint(checkpoint_path, *flags):
    """Run `mscvit test` on `checkpoint_path` with `flags`, and return the metrics."""
    run_cli("test", checkpoint_path, "--work-dir", "out", *flags)
    return read_metrics(Path("out"))


def test_checkpoint_reproduces_validation_loss(trained_run):
    metrics = evaluate_checkpoint(trained_run / "model.pth")
    assert metrics["loss"] == read_metrics(trained_run)["loss"]


@pytest.mark.parametrize("is_moved", [False, True])
def test_training_images_are_excluded(trained_run, color_dataset, is_moved):
    data_directory = shutil.copytree(color_dataset, "moved") if is_moved else color_dataset
    metrics = evaluate_checkpoint(trained_run / "model.pth", "--data", data_directory)
    assert metrics["num_images"] == 7


def test_relabeled_training_images_are_excluded(trained_run, color_dataset):
    shutil.copytree(color_dataset, "moved")
    save_image(make_noisy_image((220, 30, 30), 77), Path("moved/red/new.png"))
    Path("moved/blue").rename("moved/other")  # Swap the labels blue and green.
    Path("moved/green").rename("moved/blue")
    Path("moved/other").rename("moved/green")
    metrics = evaluate_checkpoint(trained_run / "model.pth", "--data", "moved")
    assert (metrics["num_images"], metrics["top1"], metrics["split"]) == (8, 50, "val")


def test_training_images_in_test_split_are_excluded(trained_run, color_dataset):
    shutil.copytree(color_dataset, "data/test")
    metrics = evaluate_checkpoint(trained_run / "model.pth", "--data", "data")
    assert (metrics["num_images"], metrics["split"]) == (7, "test")


def test_classes_are_matched_by_name(trained_run, tmp_path):
    make_class_directories(tmp_path / "new", {"red": 3, "green": 2}, seed=1)
    metrics = evaluate_checkpoint(trained_run / "model.pth", "--data", "new")
    assert (metrics["top1"], metrics["num_images"], metrics["split"]) == (100, 5, "test")


def test_unknown_class_is_rejected(trained_run, tmp_path):
    make_class_directories(tmp_path / "new", {"red": 3, "green": 2}, seed=1)
    make_class_directories(tmp_path / "new", {"pink": 1})
    assert "pink" in run_cli_expecting_error(
        "test", trained_run / "model.pth", "--data", "new", "--work-dir", "out"
    )


@pytest.fixture(scope="module")
def evaluated_digits_run(tmp_path_factory):
    """The work directory of a run on a built-in dataset, after `mscvit test` without a config."""
    work_dir = tmp_path_factory.mktemp("digits")
    run_cli("train", "mscvit-t_digits", "--work-dir", work_dir, "--epochs", 1, "--limit", 65)
    run_cli("test", work_dir / "model.pth", "--limit", 65)
    return work_dir


def test_builtin_dataset_needs_no_config(evaluated_digits_run):
    expected_loss = read_metrics(evaluated_digits_run)["loss"]
    assert read_metrics(evaluated_digits_run / "test")["loss"] == expected_loss


def test_training_metrics_are_not_overwritten(evaluated_digits_run):
    assert "train_seconds" in read_metrics(evaluated_digits_run)


@pytest.fixture(scope="module")
def output_directory(trained_run, tmp_path_factory):
    """The outputs of evaluating `trained_run` with `--out` and `--show-dir`."""
    directory = tmp_path_factory.mktemp("evaluation")
    flags = ("--out", directory / "predictions.json", "--show-dir", directory / "visualizations")
    run_cli("test", trained_run / "model.pth", "--work-dir", directory / "out", *flags)
    return directory


def test_out_writes_predictions(output_directory):
    rows = json.loads((output_directory / "predictions.json").read_text())
    assert len(rows) == 7
    assert all(row["pred_label"] == row["gt_label"] for row in rows)


def test_show_dir_writes_rgb_images(output_directory):
    pixels = np.asarray(Image.open(next(output_directory.glob("visualizations/0_*.png"))))
    assert pixels[-1, -1, :3].argmax() == 2  # The first image is blue.


@pytest.mark.parametrize("flag", ["--tta", "--amp"])
def test_inference_flag_changes_loss_slightly(trained_run, output_directory, flag):
    baseline_loss = read_metrics(output_directory / "out")["loss"]
    loss = evaluate_checkpoint(trained_run / "model.pth", flag)["loss"]
    assert loss != baseline_loss
    assert loss == pytest.approx(baseline_loss, abs=0.1)
