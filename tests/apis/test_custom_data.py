"""Tests of training on a custom dataset with the defaults, and of the reported metrics."""

import csv
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image, ImageOps

from mscvit_mm.deploy.saved_model import SavedModel
from tests.helpers import (
    NARROW_FLAGS,
    TINY_FLAGS,
    make_class_directories,
    make_photo,
    read_metrics,
    run_cli,
    run_cli_expecting_error,
    save_image,
)

VALIDATE_ONCE_FLAGS = ("--cfg-options", "train_cfg.milestones=1")
FOLD_FLAGS = (*TINY_FLAGS, "--epochs", 6, *VALIDATE_ONCE_FLAGS)
RESUME_FLAGS = (*NARROW_FLAGS, "--work-dir", "run", "--resume")


class StripRun(NamedTuple):
    """The paths and the stdout of the run on 10-bit strips."""

    data_directory: Path
    work_dir: Path
    stdout: str


def read_csv_rows(path):
    """Return the rows of the CSV file at `path` as dicts."""
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_split_paths(split):
    """Return the image paths of `split` in `run/split.json`."""
    return [row[0] for row in json.loads(Path("run/split.json").read_text())[split]]


def restore_snapshot(root):
    """Reset `root/current` to `root/snapshot`, and return it.

    A run stores its dataset's absolute path, so a test must modify the dataset at that path.
    """
    shutil.rmtree(root / "current")
    return shutil.copytree(root / "snapshot", root / "current")


@pytest.fixture(scope="module")
def strip_run(tmp_path_factory):
    """A run on 48 x 16 px images with 10-bit values in 16-bit files.

    The classes differ only in what augmentation could destroy: the direction of a gradient, the
    brightness, or a mark at the edge. The work directory is inside the dataset's directory.
    """
    data_directory = tmp_path_factory.mktemp("strips")
    for index in range(150):
        rng = np.random.RandomState(index)
        label = ("left", "right", "bright", "marked", "plain")[index % 5]
        pixels = rng.normal(480 if label == "bright" else 400, 20, (16, 48))
        if label in ("left", "right"):
            pixels[4:12, 16:32] = np.linspace(100, 900, 16)[:: 1 if label == "left" else -1]
        if label == "marked":
            pixels[4:12, rng.choice([-4, 0]) + np.arange(4)] = 1000
        image = Image.fromarray(pixels.astype(np.uint16))
        save_image(image, data_directory / f"{label}/{index}.png")
    work_dir = data_directory / "run"
    flags = (*NARROW_FLAGS, "--image-size", 16, "--batch-size", 24, *VALIDATE_ONCE_FLAGS)
    overrides = ("train_cfg.max_steps=150", "data_preprocessor.strength=1")
    result = run_cli("train", data_directory, "--work-dir", work_dir, *flags, *overrides)
    return StripRun(data_directory, work_dir, result.stdout)


def test_summary_states_detected_input_spec(strip_run):
    assert "whole image at 32 x 16 px, with 0 as black and 1023 as white" in strip_run.stdout


def test_augmentation_preserves_class_features(strip_run):
    assert read_metrics(strip_run.work_dir)["top1"] > 95


def test_report_embeds_previews(strip_run):
    assert (strip_run.work_dir / "report.html").read_text().count("data:image/png") == 32


def test_predict_detects_edge_mark(strip_run):
    model_path = strip_run.work_dir / "model.pth"
    run_cli("predict", model_path, strip_run.data_directory / "marked", "--out", "predictions.csv")
    assert sum(row["class"] == "marked" for row in read_csv_rows("predictions.csv")) >= 29


def test_saved_model_omits_training_only_weights(strip_run):
    state_dict = SavedModel.load(strip_run.work_dir / "model.pth").network.state_dict()
    assert not any("training_only" in name for name in state_dict)


@pytest.mark.parametrize(
    ("name", "expected"), [("macro_f1", 100), ("auc", 100), ("majority_top1", 300 / 7)]
)
def test_secondary_metric(trained_run, name, expected):
    assert read_metrics(trained_run)[name] == pytest.approx(expected)


def test_predictions_csv_columns(trained_run):
    rows = read_csv_rows(trained_run / "predictions.csv")
    assert list(rows[0]) == ["path", "label", "class", "score", "blue", "green", "red"]


def test_probabilities_are_calibrated(trained_run):
    rows = read_csv_rows(trained_run / "predictions.csv")
    # With Laplace smoothing, 7 correct predictions of 7 give 8/9. Shrinkage stops short of it.
    assert 0.83 < np.mean([float(row["score"]) for row in rows]) < 8 / 9


def test_correct_labels_yield_no_suspects(trained_run):
    assert read_csv_rows(trained_run / "suspects.csv") == []


def test_predict_flags_out_of_distribution_images(trained_run, color_dataset):
    noise = np.random.RandomState(0).randint(256, size=(24, 24, 3), dtype=np.uint8)
    save_image(Image.fromarray(noise), Path("images/noise"), "PNG")
    save_image(make_photo(0), Path("images/photo.jpg"))
    run_cli("predict", trained_run / "model.pth", "images", color_dataset, "--out", "rows.json")
    reasons = [row["reason"] for row in json.loads(Path("rows.json").read_text())]
    assert reasons[:2] == ["unlike the training images"] * 2
    assert reasons[2:].count(None) >= 32


def test_predict_warns_about_unsupported_file(trained_run):
    save_image(make_photo(0), Path("images/photo.jpg"))
    Path("images/scan.dcm").write_bytes(bytes(128) + b"DICM")
    assert "scan.dcm" in run_cli("predict", trained_run / "model.pth", "images").stderr


def test_predict_flags_low_confidence(trained_run, color_dataset):
    checkpoint = torch.load(trained_run / "model.pth", weights_only=True)
    checkpoint["state_dict"]["head.fc.weight"] /= 100
    torch.save(checkpoint, "low_confidence.pth")
    result = run_cli("predict", "low_confidence.pth", color_dataset / "red/0.png")
    assert "too close to call" in result.stdout


@pytest.fixture(scope="module")
def cross_validation_snapshot(tmp_path_factory):
    """The `restore_snapshot` root of a 2-fold run on a dataset with one mislabeled image."""
    root = tmp_path_factory.mktemp("cross_validation")
    data_directory = root / "current/data"
    make_class_directories(data_directory / "train", {"red": 16, "blue": 16})
    make_class_directories(data_directory / "test", {"red": 2, "blue": 2}, seed=1)
    (data_directory / "train/red/0.png").rename(data_directory / "train/blue/wrong.png")
    run_cli("train", data_directory, "--folds", 2, "--work-dir", root / "current/run", *FOLD_FLAGS)
    shutil.copytree(root / "current", root / "snapshot")
    return root


@pytest.fixture
def cross_validation_metrics(cross_validation_snapshot, monkeypatch):
    """The 2-fold run's metrics. Its `data` and `run` are restored in the working directory."""
    monkeypatch.chdir(restore_snapshot(cross_validation_snapshot))
    return read_metrics(Path("run"))


def test_folds_aggregate_accuracy(cross_validation_metrics):
    first, second = (read_metrics(Path(f"run/fold_{fold}"))["top1"] for fold in (1, 2))
    assert cross_validation_metrics["folds"] == [first, second]
    assert cross_validation_metrics["top1_std"] == pytest.approx(abs(first - second) / 2**0.5)


def test_folds_validate_every_image(cross_validation_metrics):
    paths = {row["path"] for row in read_csv_rows("run/predictions.csv")}
    assert len(paths) == cross_validation_metrics["num_images"] == 32


@pytest.mark.usefixtures("cross_validation_metrics")
def test_folds_detect_mislabeled_image():
    assert read_csv_rows("run/suspects.csv")[0]["path"] == "train/blue/wrong.png"


@pytest.mark.usefixtures("cross_validation_metrics")
def test_folds_final_model_trains_on_all_images():
    assert [len(read_split_paths(split)) for split in ("train", "val", "test")] == [32, 0, 4]


def test_folds_final_model_inherits_temperature(cross_validation_metrics):
    run_cli("test", "run/model.pth")
    assert read_metrics(Path("run/test"))["temperature"] == cross_validation_metrics["temperature"]


@pytest.mark.usefixtures("cross_validation_metrics")
def test_folds_work_dir_is_not_overwritten():
    stderr = run_cli_expecting_error("train", "data", "--work-dir", "run", *FOLD_FLAGS)
    assert "already holds" in stderr


def test_folds_resume_from_saved_config(cross_validation_metrics):
    run_cli("train", "run/mscvit-t_folder.py", "--resume")
    assert read_metrics(Path("run"))["top1"] == cross_validation_metrics["top1"]


@pytest.mark.usefixtures("cross_validation_metrics")
def test_compare_pools_folds():
    metrics = read_metrics(Path("run"))
    stdout = run_cli("compare", "run", "--out", "out").stdout
    assert f"| {metrics['top1']:.2f} | 1 |" in stdout
    assert f"| {metrics['auc']:.2f} |" in stdout


@pytest.mark.usefixtures("cross_validation_metrics")
def test_folds_resume_rejects_added_images():
    shutil.rmtree("run/fold_2")
    make_class_directories(Path("data/train"), {"red/more": 2}, seed=2)
    stderr = run_cli_expecting_error("train", "data", *RESUME_FLAGS, *FOLD_FLAGS)
    assert "have been added" in stderr


@pytest.fixture(scope="module")
def paused_run_snapshot(tmp_path_factory):
    """The `restore_snapshot` root of a run on 24 photos that is paused after epoch 1 of 2."""
    root = tmp_path_factory.mktemp("paused")
    data_directory, work_dir = root / "current/data", root / "current/run"
    for index in range(24):
        save_image(make_photo(index), data_directory / f"{'ab'[index % 2]}/{index}.png")
    flags = ("--image-size", 32, "--batch-size", 16, "--epochs", 2, "--max-minutes", 1e-9)
    run_cli("train", data_directory, "--work-dir", work_dir, *flags, *NARROW_FLAGS)
    shutil.copytree(root / "current", root / "snapshot")
    return root


@pytest.fixture
def split_paths(paused_run_snapshot, monkeypatch):
    """The paused run's paths by split. `data` and `run` are restored in the working directory."""
    monkeypatch.chdir(restore_snapshot(paused_run_snapshot))
    return {split: read_split_paths(split) for split in ("train", "val")}


@pytest.fixture
def leaked_dataset(split_paths):
    """A dataset of 3 near-duplicates of a training image: re-encoded, flipped and resized."""
    image = Image.open(Path("data", split_paths["train"][0]))
    for index, duplicate in enumerate([image, ImageOps.mirror(image), image.resize((50, 40))]):
        save_image(duplicate, Path(f"new/b/{index}.jpg"), comment="another file")
    return Path("new")


def test_evaluation_rejects_fully_leaked_dataset(leaked_dataset):
    stderr = run_cli_expecting_error("test", "run/epoch_1.pth", "--data", leaked_dataset)
    assert "trained on all 3" in stderr


def test_evaluation_excludes_near_duplicates(leaked_dataset):
    save_image(make_photo(99), leaked_dataset / "a/new.png")
    run_cli("test", "run/epoch_1.pth", "--data", leaked_dataset)
    assert read_metrics(Path("run/test"))["num_images"] == 1
    assert "Left out 3" in Path("run/test/report.html").read_text()


def test_evaluation_avoids_locked_output_directory(split_paths):
    with FileLock("run/test/.lock"):  # Simulates a concurrent `mscvit test`.
        run_cli("test", "run/epoch_1.pth")
    assert read_metrics(Path("run/test_2"))["num_images"] == len(split_paths["val"])
    assert Path("run/test_2/report.html").is_file()


def test_evaluation_excludes_leaked_validation_image(split_paths):
    training_image = Image.open(Path("data", split_paths["train"][0]))
    save_image(training_image, Path("data", split_paths["val"][0]), compress_level=1)
    run_cli("test", "run/epoch_1.pth")
    assert read_metrics(Path("run/test"))["num_images"] == len(split_paths["val"]) - 1


@pytest.fixture
def relabeled_path(split_paths):
    """The former path of a validation image that has been moved to `b/relabelled.png`."""
    Path("data", split_paths["val"][0]).rename("data/b/relabelled.png")
    return split_paths["val"][0]


def test_resume_rejects_missing_image(relabeled_path):
    assert f"{relabeled_path} is gone" in run_cli_expecting_error("train", "data", *RESUME_FLAGS)


@pytest.mark.usefixtures("relabeled_path")
def test_evaluation_uses_current_labels(split_paths):
    assert "relabelled" in run_cli("test", "run/epoch_1.pth").stdout
    labels = {row["path"]: row["label"] for row in read_csv_rows("run/test/predictions.csv")}
    assert labels["b/relabelled.png"] == "b"
    assert len(labels) == len(split_paths["val"])


def test_resume_rejects_modified_image(relabeled_path):
    save_image(make_photo(99), Path("data", relabeled_path))
    assert "other content" in run_cli_expecting_error("train", "data", *RESUME_FLAGS)


@pytest.mark.usefixtures("split_paths")
def test_evaluation_rejects_renamed_class():
    Path("data/a").rename("data/c")
    assert "lacks: c" in run_cli_expecting_error("test", "run/epoch_1.pth")


@pytest.mark.usefixtures("split_paths")
def test_resume_accepts_unmodified_dataset_copy():
    shutil.copytree("data", "original")
    Path("data/a").rename("data/c")
    run_cli("train", "original", *RESUME_FLAGS)


def test_load_from_excludes_training_images_from_validation(split_paths):
    flags = ("--image-size", 32, "--epochs", 1, "--seed", 1)
    overrides = (*NARROW_FLAGS, "load_from=run/epoch_1.pth")
    run_cli("train", "data", "--work-dir", "data/second_run", *flags, *overrides)
    validated_paths = {row["path"] for row in read_csv_rows("data/second_run/predictions.csv")}
    assert validated_paths <= set(split_paths["val"])


@pytest.mark.usefixtures("split_paths")
def test_evaluation_does_not_write_into_test_split():
    save_image(make_photo(99), Path("data/test/a/new.png"))
    shutil.copy("run/epoch_1.pth", "data/model.pth")
    run_cli("test", "data/model.pth", "--data", "data/test")
    assert [path.name for path in Path("data/test").iterdir()] == ["a"]
