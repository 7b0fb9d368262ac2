"""Tests for resuming training after a pause, an interruption or a failure."""

import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS

import mscvit_mm
from mscvit_mm.checkpoint.io import read_checkpoint
from mscvit_mm.checkpoint.work_dir import list_epoch_checkpoints
from tests.helpers import (
    ENVIRONMENT,
    NARROW_FLAGS,
    TINY_FLAGS,
    has_same_weights,
    make_cifar100,
    read_metrics,
    run_cli,
    run_cli_expecting_error,
    run_process,
)

AUGMENTATION_FLAGS = (
    *NARROW_FLAGS,
    *(f"data_preprocessor.{key}=0.9" for key in ("strength", "mix_prob", "erase_prob")),
)
REFERENCE_FLAGS = (*TINY_FLAGS, "--epochs", 5, "--seed", 3, *AUGMENTATION_FLAGS)
PROGRESSIVE_FLAGS = (
    *(*NARROW_FLAGS, "--image-size", 48, "--epochs", 4),
    *("--cfg-options", "train_cfg.milestones=1", "all_images=0"),
)
REFIT_FLAGS = (*TINY_FLAGS, "--epochs", 1, "--cfg-options", "all_images=3")
PAUSE_FLAGS = ("--max-minutes", 1e-9)


class InterruptedRun(NamedTuple):
    """The work directory, the signal and the result of a run that a signal terminated."""

    work_dir: Path
    signal_number: int
    returncode: int
    stderr: bytes


def run_with_file_size_limit(max_bytes, *arguments):
    """Run `mscvit` with RLIMIT_FSIZE=`max_bytes`, expect a failure and return its stderr."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    command = (sys.executable, "-m", "mscvit_mm", *arguments)
    return run_process(*command, expect_success=False, preexec_fn=limit_file_size).stderr


@pytest.fixture(scope="module")
def reference_run(color_dataset, tmp_path_factory):
    """Return the work directory of an uninterrupted run with `REFERENCE_FLAGS`."""
    work_dir = tmp_path_factory.mktemp("reference")
    run_cli("train", color_dataset, "--work-dir", work_dir, *REFERENCE_FLAGS)
    return work_dir


@pytest.fixture(scope="module", params=[signal.SIGKILL, signal.SIGINT], ids=["SIGKILL", "SIGINT"])
def interrupted_run(request, color_dataset, tmp_path_factory):
    """Return a run that received a signal while it wrote the checkpoint of epoch 2."""
    work_dir = tmp_path_factory.mktemp("interrupted")
    command = ("train", color_dataset, "--work-dir", work_dir, *REFERENCE_FLAGS)
    with subprocess.Popen(
        [sys.executable, "-m", "mscvit_mm", *map(str, command)],
        env=ENVIRONMENT,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not any(work_dir.glob("*epoch_2.pth*")):
            time.sleep(0.001)
        process.send_signal(request.param)
        stderr = process.stderr.read()
    return InterruptedRun(work_dir, request.param, process.returncode, stderr)


def test_interrupted_run_error_output(interrupted_run):
    assert interrupted_run.returncode != 0
    assert b"Traceback" not in interrupted_run.stderr
    suggests_resume = b"--resume" in interrupted_run.stderr
    assert suggests_resume == (interrupted_run.signal_number == signal.SIGINT)


def test_interrupted_run_resumes_exactly_after_move(interrupted_run, color_dataset, reference_run):
    assert not (interrupted_run.work_dir / "model.pth").exists()
    interrupted_run.work_dir.rename("moved")
    run_cli("train", color_dataset, "--work-dir", "moved", "--resume", *AUGMENTATION_FLAGS)
    assert has_same_weights("moved/model.pth", reference_run / "model.pth")
    assert [row["epoch"] for row in read_metrics(Path("moved"))["history"]] == [1, 2, 3, 4, 5]


def test_interrupt_before_first_checkpoint_omits_resume_hint():
    @HOOKS.register_module()
    class InterruptHook(Hook):
        def before_train_epoch(self, runner):
            raise KeyboardInterrupt

    hook_flags = ("--cfg-options", "default_hooks.interrupt.type=InterruptHook")
    stderr = run_cli_expecting_error("train", "mscvit-t_digits", *hook_flags)
    assert "Interrupted" in stderr and "--resume" not in stderr


@pytest.fixture(scope="module")
def paper_runs(tmp_path_factory):
    """Return the work directories of an uninterrupted run and of a paused, moved, resumed run."""
    root = tmp_path_factory.mktemp("paper")
    data_root = make_cifar100(root / "data")
    flags = ("--data", data_root, "--epochs", 2, "--image-size", 32, "--batch-size", 12)
    command = ("train", "mscvit-t_cifar100", *flags)
    run_cli(*command, "--work-dir", root / "reference")
    assert "Paused" in run_cli(*command, "--work-dir", root / "paused", *PAUSE_FLAGS).stdout
    (root / "paused").rename(root / "moved")
    run_cli("train", root / "moved/mscvit-t_cifar100.py", "--resume")
    return root / "reference", root / "moved"


def test_paper_recipe_resumes_exactly_from_saved_config(paper_runs):
    reference_dir, resumed_dir = paper_runs
    assert has_same_weights(resumed_dir / "model.pth", reference_dir / "model.pth")


def test_saved_config_of_resumed_run_trains_from_scratch(paper_runs):
    reference_dir, resumed_dir = paper_runs
    run_cli("train", resumed_dir / "mscvit-t_cifar100.py", "--work-dir", "run")
    assert has_same_weights("run/model.pth", reference_dir / "model.pth")


@pytest.fixture(scope="module")
def progressive_run(color_dataset, tmp_path_factory):
    """Return the work directory of an uninterrupted run with progressive resizing."""
    work_dir = tmp_path_factory.mktemp("progressive")
    run_cli("train", color_dataset, "--work-dir", work_dir, *PROGRESSIVE_FLAGS)
    return work_dir


@pytest.mark.slow
def test_progressive_resizing_resumes_exactly(color_dataset, progressive_run):
    run_cli("train", color_dataset, "--work-dir", "run", *PAUSE_FLAGS, *PROGRESSIVE_FLAGS)
    run_cli("train", color_dataset, "--work-dir", "run", "--resume", *PROGRESSIVE_FLAGS)
    assert has_same_weights("run/model.pth", progressive_run / "model.pth")


def test_progressive_resizing_changes_weights(color_dataset, progressive_run):
    flags = (*PROGRESSIVE_FLAGS, "data_preprocessor.progressive=False")
    run_cli("train", color_dataset, "--work-dir", "run", *flags)
    assert not has_same_weights("run/model.pth", progressive_run / "model.pth")


@pytest.fixture(scope="module")
def refit_runs(color_dataset, tmp_path_factory):
    """Return the work directories of an uninterrupted run and of a run resumed during the refit."""
    root = tmp_path_factory.mktemp("refit")
    command = ("train", color_dataset, *REFIT_FLAGS)
    run_cli(*command, "--work-dir", root / "reference")
    stdout = run_cli(*command, "--work-dir", root / "resumed", *PAUSE_FLAGS).stdout
    assert "Refitting" in stdout and "Paused after epoch 1" in stdout
    run_cli(*command, "--work-dir", root / "resumed", "--resume")
    return root / "reference", root / "resumed"


def test_refit_resumes_exactly(refit_runs):
    reference_dir, resumed_dir = refit_runs
    assert has_same_weights(resumed_dir / "model.pth", reference_dir / "model.pth")
    assert not has_same_weights(resumed_dir / "model.pth", resumed_dir / "scored.pth")


def test_resume_skips_completed_refit(color_dataset, refit_runs):
    reference_dir, resumed_dir = refit_runs
    command = ("train", color_dataset, *REFIT_FLAGS, "--work-dir", resumed_dir)
    assert "Refitting" not in run_cli(*command, "--resume", *PAUSE_FLAGS).stdout
    assert has_same_weights(resumed_dir / "model.pth", reference_dir / "model.pth")


def test_extended_run_recomputes_weight_decay(color_dataset):
    def read_weight_decay(epoch):
        optimizer = read_checkpoint(f"run/epoch_{epoch}.pth")["progress"]["optimizer"]
        return optimizer["param_groups"][0]["weight_decay"]

    command = ("train", color_dataset, "--work-dir", "run", *TINY_FLAGS, "--no-validate")
    # This learning rate keeps the weight decay below its upper bound.
    lr_flags = ("--cfg-options", "optim_wrapper.optimizer.lr=0.3")
    run_cli(*command, "--epochs", 1, *lr_flags)
    initial_decay = read_weight_decay(1)
    run_cli(*command, "--epochs", 4, "--resume", *PAUSE_FLAGS, *lr_flags)
    assert read_weight_decay(2) == pytest.approx(initial_decay / 2, abs=1e-3)


def test_full_disk_preserves_last_checkpoint(color_dataset, reference_run):
    shutil.copytree(reference_run, "run")
    flags = ("--work-dir", "run", "--resume", "--epochs", 6, *AUGMENTATION_FLAGS)
    stderr = run_with_file_size_limit(2**20, "train", color_dataset, *flags)
    assert "Cannot write" in stderr and "Traceback" not in stderr
    checkpoint_names = [path.name for path in list_epoch_checkpoints(Path("run"))]
    assert checkpoint_names == ["epoch_4.pth", "epoch_5.pth"]
    assert has_same_weights("run/epoch_5.pth", reference_run / "epoch_5.pth")
    assert not list(Path("run").glob("*.partial"))


def test_full_temp_directory_error_suggests_tmpdir():
    stderr = run_with_file_size_limit(0, "configs")
    assert stderr.endswith("or set TMPDIR.\n") and "site-packages" not in stderr


def test_non_finite_loss_stops_run_before_checkpoint(color_dataset):
    @HOOKS.register_module()
    class NanBiasHook(Hook):
        def before_train_epoch(self, runner):
            if runner.epoch == 1:
                runner.network.head.fc.bias.data.fill_(float("nan"))

    hook_flags = ("--cfg-options", "default_hooks.nan_bias.type=NanBiasHook")
    assert "not finite" in run_cli_expecting_error(
        "train", color_dataset, "--work-dir", "run", *TINY_FLAGS, "--epochs", 3, *hook_flags
    )
    assert [path.name for path in Path("run").glob("*.pth")] == ["epoch_1.pth"]
    assert mscvit_mm.load_model("run/epoch_1.pth").head.fc.bias.isfinite().all()


@pytest.mark.parametrize(
    ("checkpoint_name", "expected_message"),
    [
        pytest.param("epoch_4.pth", "would overwrite", id="earlier_epoch"),
        pytest.param("model.pth", "no training state", id="weights_only"),
    ],
)
def test_resume_rejects_checkpoint(color_dataset, reference_run, checkpoint_name, expected_message):
    flags = ("--work-dir", reference_run, "--resume", reference_run / checkpoint_name)
    assert expected_message in run_cli_expecting_error("train", color_dataset, *flags)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        pytest.param(NARROW_FLAGS, "data_preprocessor", id="augmentation"),
        pytest.param(("--seed", 4, *AUGMENTATION_FLAGS), "seed was 3", id="seed"),
        pytest.param(("--epochs", 2, *AUGMENTATION_FLAGS), "for longer", id="fewer_epochs"),
    ],
)
def test_resume_rejects_changed_option(color_dataset, reference_run, flags, expected_message):
    command = ("train", color_dataset, "--work-dir", reference_run, "--resume")
    assert expected_message in run_cli_expecting_error(*command, *flags)


def test_resume_requires_checkpoint(color_dataset):
    assert "no checkpoint to resume" in run_cli_expecting_error("train", color_dataset, "--resume")
