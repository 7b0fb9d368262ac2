"""Tests for `mscvit predict` and `load_model`."""

import csv
import json
from pathlib import Path

import pytest
import torch
from mmpretrain import ImageClassificationInferencer

import mscvit_mm
from mscvit_mm.apis import predict
from tests.helpers import run_cli, run_cli_expecting_error


def run_predict(*arguments, **options):
    """Run `mscvit predict`, and return its JSON predictions and its `CommandResult`."""
    result = run_cli("predict", *arguments, "--out", "p.json", **options)
    return json.loads(Path("p.json").read_text()), result


@pytest.fixture(scope="module")
def evaluation_rows(trained_run, tmp_path_factory):
    """The per-image output of `mscvit test`."""
    root = tmp_path_factory.mktemp("evaluation")
    flags = ("--work-dir", root / "out", "--out", root / "test.json")
    run_cli("test", trained_run / "model.pth", *flags)
    return json.loads((root / "test.json").read_text())


@pytest.fixture(scope="module")
def special_names_checkpoint(trained_run, tmp_path_factory):
    """A checkpoint whose class names contain markup, an ANSI escape sequence and a formula."""
    checkpoint = torch.load(trained_run / "model.pth", weights_only=True)
    checkpoint["meta"]["dataset_meta"]["classes"] = ['猫, "[b]"', "\x1b[2J", "=1+1"]
    path = tmp_path_factory.mktemp("special_names") / "model.pth"
    torch.save(checkpoint, path)
    return path


@pytest.mark.parametrize("batch_size", [1, 16, 64])
def test_predict_matches_evaluation(trained_run, color_dataset, evaluation_rows, batch_size):
    rows, _ = run_predict(trained_run / "scored.pth", color_dataset, "--batch-size", batch_size)
    rows_by_path = {row["path"]: row for row in rows}
    assert len(rows_by_path) == 35
    for expected in evaluation_rows:
        actual = rows_by_path[expected["img_path"]]
        assert actual["class"] == Path(expected["img_path"]).parent.name
        assert actual["score"] == pytest.approx(max(expected["pred_score"]), abs=1e-4)


def test_unreadable_files_are_reported_without_aborting(trained_run, color_dataset):
    Path("broken.jpg").touch()
    rows, result = run_predict(
        trained_run / "model.pth",
        "broken.jpg",
        color_dataset / "red",
        "missing.png",
        expect_success=False,
    )
    assert len(rows) == 15
    assert "broken.jpg" in result.stderr
    assert "missing.png" in result.stderr


def test_csv_escapes_class_names(special_names_checkpoint, color_dataset):
    images = (color_dataset / "red/0.png", color_dataset / "blue/0.png")
    run_cli("predict", special_names_checkpoint, *images, "--out", "p.csv")
    with open("p.csv", encoding="utf-8") as file:
        assert [row["class"] for row in csv.DictReader(file)] == ["'=1+1", '猫, "[b]"']


def test_terminal_output_sanitizes_class_names(special_names_checkpoint, color_dataset):
    stdout = run_cli("predict", special_names_checkpoint, color_dataset / "red/0.png").stdout
    assert "0.png: =1+1" in stdout
    assert "[b]" in stdout
    assert "\x1b" not in stdout


def test_predict_matches_mmpretrain_inferencer(trained_run, color_dataset):
    inferencer = ImageClassificationInferencer(
        str(trained_run / "mscvit-t_folder.py"), str(trained_run / "model.pth")
    )
    rows, _ = run_predict(trained_run / "model.pth", *color_dataset.glob("*/0.png"))
    for row in rows:
        (result,) = inferencer(row["path"])
        assert result["pred_class"] == row["class"]
        assert result["pred_score"] == pytest.approx(row["score"], abs=1e-3)


def test_loaded_model_is_trainable(trained_run):
    model = mscvit_mm.load_model(trained_run / "model.pth").train()
    model(torch.randn(2, 3, 16, 16), torch.tensor([0, 1]), mode="loss")["loss"].backward()
    assert all(p.dtype == torch.float32 and p.grad is not None for p in model.parameters())


@pytest.mark.parametrize("filename", ["p.json", "p.csv"])
def test_interrupt_preserves_written_rows(trained_run, color_dataset, monkeypatch, filename):
    def read_until_interrupted(read_image, paths):
        yield from map(read_image, paths[:5])
        raise KeyboardInterrupt

    monkeypatch.setattr(predict, "read_in_parallel", read_until_interrupted)
    assert filename in run_cli_expecting_error(
        "predict", trained_run / "model.pth", color_dataset, "--batch-size", 2, "--out", filename
    )
    with open(filename) as file:
        assert len(json.load(file) if filename == "p.json" else list(csv.DictReader(file))) == 4


def test_output_path_is_checked_before_model_loading(color_dataset):
    Path("file").touch()
    assert "Cannot write" in run_cli_expecting_error(
        "predict", "no-model.pth", color_dataset, "--out", "file/p.csv"
    )
