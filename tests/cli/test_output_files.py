"""Tests that commands overwrite only their own unmodified output files."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mscvit_mm import Classifier
from mscvit_mm.apis.prediction_files import open_prediction_writer
from tests.helpers import (
    ENVIRONMENT,
    TINY_FLAGS,
    make_class_directories,
    run_cli,
    run_cli_expecting_error,
)

parametrize_outputs = pytest.mark.parametrize(
    ("subcommand", "filename"),
    [("predict", "labels.csv"), ("predict", "p.json"), ("test", "t.json"), ("cam", "c.jpg")],
)


@pytest.fixture
def output_command(subcommand, filename, trained_run, color_dataset):
    """Return the arguments with which `subcommand` writes `filename`."""
    arguments = ("--work-dir", "out") if subcommand == "test" else (color_dataset / "red/0.png",)
    return (subcommand, trained_run / "model.pth", *arguments, "--out", filename)


@parametrize_outputs
def test_out_preserves_user_file(output_command, filename):
    Path(filename).write_text("path,label\n")
    assert "did not write" in run_cli_expecting_error(*output_command)
    assert Path(filename).read_text() == "path,label\n"


@parametrize_outputs
def test_out_overwrites_previous_output(output_command):
    run_cli(*output_command)
    run_cli(*output_command)


def test_out_preserves_edited_predictions(trained_run, color_dataset):
    output_path = Path("p.csv")
    command = ("predict", trained_run / "model.pth", color_dataset / "red", "--out", output_path)
    run_cli(*command)
    run_cli(*command)
    edited_content = output_path.read_bytes().replace(b".png,red", b".png,blue", 1)
    modification_time = output_path.stat().st_mtime_ns
    output_path.write_bytes(edited_content)
    os.utime(output_path, ns=(modification_time,) * 2)  # As on a file system with whole seconds.
    assert "edited" in run_cli_expecting_error(*command)
    assert output_path.read_bytes() == edited_content


@pytest.mark.parametrize("subcommand", ["train", "test"])
@pytest.mark.parametrize(
    "filename", ["predictions.csv", "report.html", "metrics.json", "split.json"]
)
def test_work_dir_preserves_user_file(subcommand, filename, trained_run, color_dataset):
    arguments = {"train": (color_dataset, *TINY_FLAGS), "test": (trained_run / "model.pth",)}
    Path(filename).write_text("user content")
    stderr = run_cli_expecting_error(subcommand, *arguments[subcommand], "--work-dir", ".")
    assert filename in stderr
    assert Path(filename).read_text() == "user content"


def test_train_rejects_work_dir_with_checkpoints(trained_run, color_dataset):
    stderr = run_cli_expecting_error("train", color_dataset, "--work-dir", trained_run)
    assert "already holds checkpoints" in stderr


@pytest.fixture
def run_copy(trained_run):
    """A copy of a finished run, without the results of any test."""
    return Path(shutil.copytree(trained_run, "run", ignore=shutil.ignore_patterns("test*")))


def list_test_directories(work_dir):
    return sorted(path.name for path in work_dir.glob("test*"))


def test_repeated_test_reuses_directory(run_copy):
    for _ in range(2):
        run_cli("test", run_copy / "model.pth")
    assert list_test_directories(run_copy) == ["test"]


def test_test_on_other_data_keeps_earlier_results(run_copy):
    other = make_class_directories(Path("other"), {"red": 2, "blue": 2}, seed=5)
    run_cli("test", run_copy / "model.pth", "--data", other)
    expected = (run_copy / "test/metrics.json").read_bytes()
    run_cli("test", run_copy / "model.pth")
    assert (run_copy / "test/metrics.json").read_bytes() == expected


def test_test_preserves_edited_suspects(run_copy):
    run_cli("test", run_copy / "model.pth")
    (run_copy / "test/suspects.csv").write_text("checked")
    run_cli("test", run_copy / "model.pth")
    assert (run_copy / "test/suspects.csv").read_text() == "checked"


def test_resume_preserves_edited_suspects(run_copy):
    (run_copy / "suspects.csv").write_text("checked")
    stderr = run_cli_expecting_error("train", run_copy / "mscvit-t_folder.py", "--resume")
    assert "suspects.csv" in stderr
    assert (run_copy / "suspects.csv").read_text() == "checked"


def test_interrupted_prediction_keeps_complete_file(trained_run, color_dataset):
    first, *others = Classifier(trained_run / "model.pth").predict(color_dataset / "red")
    with open_prediction_writer(path := Path("p.csv")) as write_prediction:
        for prediction in others:
            write_prediction(prediction)
    expected = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), open_prediction_writer(path) as write_prediction:
        write_prediction(first)
        raise KeyboardInterrupt
    assert path.read_bytes() == expected


def test_sigterm_leaves_no_temporary_file(trained_run, color_dataset):
    arguments = ["predict", trained_run / "model.pth", *[color_dataset] * 1000, "--out", "p.csv"]
    command = [sys.executable, "-m", "mscvit_mm", *arguments]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(Path().glob(".*partial*")):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    assert process.returncode
    assert not list(Path().glob(".*partial*"))


@pytest.mark.parametrize("filename", ["split.json", "predictions.csv", "metrics.json"])
def test_out_preserves_run_files(run_copy, color_dataset, filename):
    arguments = (run_copy / "model.pth", color_dataset / "red/0.png", "--out", run_copy / filename)
    assert "did not write" in run_cli_expecting_error("predict", *arguments)
