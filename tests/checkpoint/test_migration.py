"""Tests for loading the checkpoints and configs that earlier releases write."""

import json
import subprocess
from pathlib import Path

import pytest

from mscvit_mm.engine.optimizers import muon
from tests.forkserver import run_script
from tests.helpers import PROJECT_ROOT, has_same_weights, make_cifar100, read_metrics, run_cli

RELEASES = {
    "0.1.0": "f5a8ab2",
    "0.2.0": "7366731",
    "0.3.0": "c6769bd",
    "0.4.0": "a9f08e1",
    "0.5.0": "220614c",
}
# Each of these has the checkpoint format of another release, which `make test` covers.
SLOW_RELEASES = ("0.1.0", "0.5.0")
CONFIG_NAMES = ("mscvit-t_folder", "mscvit-t_cifar100")
CUSTOM_DATA_MODEL = "mscvit-t_folder-completed/model.pth"


def run_release_commands(release, root, commands):
    """Extract the source of `release` under `root` and run `commands` with it in one process."""
    archive = subprocess.run(
        ["git", "-C", PROJECT_ROOT, "archive", RELEASES[release]], capture_output=True
    )
    if archive.returncode:
        pytest.skip("requires the project's git history")
    source_directory, script = root / "source", root / "commands.py"
    source_directory.mkdir()
    subprocess.run(["tar", "-xC", source_directory], input=archive.stdout, check=True)
    script.write_text(
        f"import mscvit_mm.cli\nassert mscvit_mm.__version__ == {release!r}\n"
        # The working tree can have the same version as the latest release.
        f"assert mscvit_mm.__file__.startswith({str(source_directory)!r})\n"
        f"for command in {[list(map(str, command)) for command in commands]}:\n"
        "    assert mscvit_mm.cli.main(command) == 0"
    )
    run_script(script, sys_path_prefix=[str(source_directory)], find_loader=True)


@pytest.fixture(
    scope="module",
    params=[pytest.param(r, marks=[pytest.mark.slow] * (r in SLOW_RELEASES)) for r in RELEASES],
)
def release_outputs(request, color_dataset, tmp_path_factory):
    """Return a directory with a release's predictions and its completed and paused runs."""
    root = tmp_path_factory.mktemp("release")
    data_root = make_cifar100(root / "cifar", train_count=8, test_count=3)
    custom_arguments = (color_dataset, "--image-size", 48, "--batch-size", 8, "--patience", 5)
    paper_flags = ("--data", data_root, "--image-size", 32, "--batch-size", 4)
    arguments_by_config = {
        "mscvit-t_folder": custom_arguments,
        "mscvit-t_cifar100": ("mscvit-t_cifar100", *paper_flags),
    }
    commands = [
        ("train", *arguments, "--epochs", 2, "--work-dir", root / f"{config_name}-{state}", *flags)
        for config_name, arguments in arguments_by_config.items()
        for state, flags in (("completed", ()), ("paused", ("--max-minutes", 1e-9)))
    ]
    commands.append(
        ("predict", root / CUSTOM_DATA_MODEL, color_dataset, "--out", root / "predictions.json")
    )
    run_release_commands(request.param, root, commands)
    return root


@pytest.fixture(scope="module")
def evaluated_runs(release_outputs):
    """Return the work directories of the completed runs, after `mscvit test` on each."""
    work_dirs = [release_outputs / f"{config_name}-completed" for config_name in CONFIG_NAMES]
    for work_dir in work_dirs:
        run_cli("test", work_dir / "model.pth")
    return work_dirs


def test_predictions_match_release(release_outputs, color_dataset):
    run_cli("predict", release_outputs / CUSTOM_DATA_MODEL, color_dataset, "--out", "actual.json")
    expected = json.loads((release_outputs / "predictions.json").read_text())
    actual = json.loads(Path("actual.json").read_text())
    assert [row["top"] for row in actual] == [row["top"] for row in expected]


def test_loss_matches_release(evaluated_runs):
    for work_dir in evaluated_runs:
        expected_loss = read_metrics(work_dir)["loss"]
        assert read_metrics(work_dir / "test")["loss"] == pytest.approx(expected_loss)


def test_release_run_resumes_exactly(release_outputs, monkeypatch):
    # These releases do not iterate on the Gram matrix, which rounds differently.
    monkeypatch.setattr(muon, "_GRAM_ITERATION_COUNTS", ())
    for config_name in CONFIG_NAMES:
        paused_dir = release_outputs / f"{config_name}-paused"
        completed_dir = release_outputs / f"{config_name}-completed"
        run_cli("train", paused_dir / f"{config_name}.py", "--resume")
        assert has_same_weights(paused_dir / "epoch_2.pth", completed_dir / "epoch_2.pth")


@pytest.mark.slow
def test_compare_lists_release_runs(evaluated_runs):
    assert run_cli("compare", *evaluated_runs, "--out", "table").stdout.count("| mscvit-t_") == 2
