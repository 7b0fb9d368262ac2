"""Tests for `mscvit compare`."""

import json
import shutil

import pytest
import torch

from tests.helpers import TINY_FLAGS, make_class_directories, run_cli, run_cli_expecting_error


@pytest.fixture(scope="module")
def output_directory(trained_run, tmp_path_factory):
    """The output of `compare --paper` for two runs that differ in their seed, and a longer run."""
    root = tmp_path_factory.mktemp("compare")
    for name, seed, top1, steps in (("a", 0, 70, 9), ("b", 1, 80, 9), ("longer", 0, 90, 99)):
        shutil.copytree(trained_run, root / name, ignore=shutil.ignore_patterns("epoch_*"))
        checkpoint = torch.load(root / name / "scored.pth", weights_only=True)
        checkpoint["settings"] |= {"seed": seed, "steps": steps}
        torch.save(checkpoint, root / name / "scored.pth")
        metrics_path = root / name / "metrics.json"
        metrics = json.loads(metrics_path.read_text()) | {"top1": top1, "dataset": "Cifar100"}
        metrics_path.write_text(json.dumps(metrics))
    run_cli("compare", root / "a", root / "b", root / "longer", "--out", root / "out", "--paper")
    return root / "out"


@pytest.fixture(scope="module")
def table_rows(tmp_path_factory):
    """The rows for two seeds, a run with an EMA hook, and a run on other data of the same name."""
    root = tmp_path_factory.mktemp("variants")
    for parent, seed in (("x", 0), ("y", 1)):
        make_class_directories(root / parent / "photos", {"a": 5, "b": 5}, seed)
    ema_flags = ("--cfg-options", "default_hooks.ema.type=EMAHook")
    runs = (("a", "x"), ("b", "x", "--seed", 1), ("c", "x", *ema_flags), ("d", "y"))
    for name, parent, *extra_flags in runs:
        flags = ("--work-dir", root / name, *TINY_FLAGS, "--epochs", 1, *extra_flags)
        run_cli("train", root / parent / "photos", *flags)
    stdout = run_cli("compare", *(root / name for name in "abcd"), "--out", root / "out").stdout
    return stdout.splitlines()[2:5]


def test_runs_are_aggregated_over_seeds(output_directory):
    table = (output_directory / "table.md").read_text()
    assert "| 75.00 ± 7.07 | 2 |" in table
    assert "| 90.00 | 1 |" in table


def test_paper_results_are_marked(output_directory):
    table = (output_directory / "table.md").read_text()
    assert "| MSCViT-S (paper's figure) | Cifar100 | test | 84.68 |" in table


def test_plots_are_written(output_directory):
    assert len(list(output_directory.glob("*.png"))) == 3


def test_unfinished_run_is_rejected(output_directory):
    stderr = run_cli_expecting_error("compare", output_directory, "--out", output_directory)
    assert "not a finished run" in stderr


def test_different_settings_get_separate_rows(table_rows):
    run_counts = [row.split(" | ")[4] for row in table_rows]
    assert run_counts == ["2", "1", "1"]


def test_different_hook_is_listed(table_rows):
    assert "EMAHook" in table_rows[1]
    assert "EMAHook" not in table_rows[0]


def test_different_data_with_same_name_is_listed(table_rows):
    assert "data=" in table_rows[2]
