"""Tests of multi-label runs, from a table to an exported file."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from mscvit_mm import Classifier
from mscvit_mm.checkpoint.io import read_metadata
from tests.helpers import (
    COLORS,
    TINY_FLAGS,
    has_same_weights,
    make_noisy_image,
    read_metrics,
    run_cli,
    run_cli_expecting_error,
    save_image,
)

FLAGS = (*TINY_FLAGS, "--no-color", "--epochs", 6, "--cfg-options", "train_cfg.milestones=2")


def get_label(index):
    return [name for bit, name in enumerate(COLORS) if index >> bit & 1]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A table of 56 images, each labeled with the color channels that are bright in it."""
    root, lines = tmp_path_factory.mktemp("channels"), ["path,labels"]
    for index in range(56):
        color = [30 + 190 * (name in get_label(index)) for name in COLORS]
        save_image(make_noisy_image(color, index), root / f"images/{index}.png")
        lines.append(f"images/{index}.png,{'|'.join(get_label(index))}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"


@pytest.fixture(scope="module")
def work_dir(table, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("multi_label")
    run_cli("train", table, "--work-dir", work_dir, *FLAGS)
    return work_dir


def test_map_matches_scikit_learn(work_dir):
    with (work_dir / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    is_true = [[name in row["label"].split("|") for name in COLORS] for row in rows]
    scores = [[float(row[name]) for name in COLORS] for row in rows]
    expected = 100 * average_precision_score(is_true, scores)
    assert read_metrics(work_dir)["mAP"] == pytest.approx(expected)
    assert expected > 90


def test_map_interval_reflects_few_images(work_dir):
    low, high = read_metrics(work_dir)["mAP_interval"]
    assert low < 90 < read_metrics(work_dir)["mAP"] <= high


def test_evaluation_excludes_training_images(work_dir, table):
    stdout = run_cli("test", work_dir / "scored.pth", "--data", table, "--work-dir", "test").stdout
    assert "to prevent leakage" in stdout
    for key in ("mAP", "num_images", "macro_f1"):
        assert read_metrics(Path("test"))[key] == pytest.approx(read_metrics(work_dir)[key])


def test_predictions_list_classes(work_dir, table):
    paths = [table.parent / f"images/{index}.png" for index in range(8)]
    predictions = Classifier(work_dir / "scored.pth").predict(paths)
    assert [set(p["classes"]) for p in predictions] == [set(get_label(i)) for i in range(8)]


def test_refit_keeps_thresholds(work_dir):
    expected = {row["name"]: row["threshold"] for row in read_metrics(work_dir)["classes"]}
    assert read_metadata(work_dir / "model.pth").thresholds == expected


def test_csv_has_classes_column(work_dir, table):
    flags = ("--threshold", "green=0", "--out", "rows.csv")
    run_cli("predict", work_dir / "scored.pth", table.parent / "images/1.png", *flags)
    (row,) = csv.DictReader(Path("rows.csv").read_text().splitlines())
    assert row["classes"] == "red|green"


def test_resume_is_exact(work_dir, table):
    run_cli("train", table, "--work-dir", "run", *FLAGS, "--max-minutes", 1e-9)
    run_cli("train", table, "--work-dir", "run", *FLAGS, "--resume")
    assert has_same_weights("run/model.pth", work_dir / "model.pth")


def test_compare_reports_map(work_dir):
    stdout = run_cli("compare", work_dir, "--out", "comparison").stdout
    assert "mAP" in stdout
    assert f"{read_metrics(work_dir)['mAP']:.2f}" in stdout


def test_cross_validated_probe_exports_thresholds(table, weights_path):
    flags = ("--pretrained", weights_path, "--image-size", 32, "--folds", 2)
    run_cli("train", table, "--work-dir", "run", *flags)
    metrics = read_metrics(Path("run"))
    assert metrics["num_images"] == 56
    assert np.mean(metrics["folds"]) > 90
    run_cli("export", "run/model.pth", "--threshold", "blue=0")
    run_cli("predict", "run/model.onnx", table.parent / "images/1.png", "--out", "rows.json")
    assert json.loads(Path("rows.json").read_text())[0]["classes"] == ["red", "blue"]


def test_teacher_is_refused(table, weights_path):
    assert "one label" in run_cli_expecting_error("train", table, "--teacher", weights_path)
