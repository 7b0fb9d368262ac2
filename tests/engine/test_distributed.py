"""Tests for training, evaluation and error reporting with multiple processes."""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from filelock import FileLock

from tests.helpers import (
    ENVIRONMENT,
    PROJECT_ROOT,
    has_same_weights,
    make_cifar100,
    read_metrics,
    run_cli,
    run_cli_expecting_error,
    run_process,
    write_config,
)

pytestmark = pytest.mark.skipif(
    torch.cuda.device_count() == 1, reason="requires no GPU or at least 2 GPUs"
)
requires_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="exact only on the CPU")

PAPER_CONFIG = PROJECT_ROOT / "configs/mscvit/mscvit-t_cifar100.py"
FAST_FLAGS = ("--nproc", 2, "--image-size", 16, "--batch-size", 4, "--epochs", 2)
FAULT_HOOK_SOURCE = """
import os, signal, time
from pathlib import Path
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS

@HOOKS.register_module()
class FaultHook(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.rank == 1:
            Path("started").touch()
            {statement}
"""


class DistributedRun(NamedTuple):
    """The directories and the terminal output of a `dist_train.sh` run."""

    work_dir: Path
    data_root: Path
    stdout: str
    stderr: str


def read_summary_metrics(work_dir):
    """Return the metrics of `work_dir` that must not depend on the process count."""
    return {key: read_metrics(Path(work_dir))[key] for key in ("top1", "loss", "num_images")}


def launch_faulty_run(statement):
    """Start a 2-process run whose rank 1 executes `statement` before each training step."""
    Path("fault_hook.py").write_text(FAULT_HOOK_SOURCE.format(statement=statement))
    config = write_config(
        "mscvit-t_digits",
        "custom_imports = dict(imports=['fault_hook'])\ncustom_hooks = [dict(type='FaultHook')]",
        name="faulty.py",
    )
    return subprocess.Popen(
        [sys.executable, "-m", "mscvit_mm", "train", config, "--nproc", "2"],
        env=ENVIRONMENT,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.fixture(scope="module")
def paper_run(tmp_path_factory):
    """Return a 2-process run of the paper's recipe with an odd number of test images."""
    root = tmp_path_factory.mktemp("paper")
    work_dir, data_root = root / "run", make_cifar100(root / "data", test_count=9)
    command = ("bash", PROJECT_ROOT / "tools/dist_train.sh", PAPER_CONFIG, 2, "--data", data_root)
    flags = ("--work-dir", work_dir, "--epochs", 2, "--batch-size", 4, "--image-size", 32)
    result = run_process(*command, *flags, cwd=root)
    return DistributedRun(work_dir, data_root, result.stdout, result.stderr)


def test_progress_is_printed_once(paper_run):
    assert paper_run.stdout.count("val top-1") == 2 and "on 2 x" in paper_run.stdout


def test_config_appears_only_in_log_file(paper_run):
    assert "optim_wrapper" not in paper_run.stdout
    assert "optim_wrapper" in next(paper_run.work_dir.glob("*/*.log")).read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL warns in many environments")
def test_training_prints_no_warning(paper_run):
    assert "Warning" not in paper_run.stderr


def test_validation_counts_each_image_once(paper_run):
    assert read_metrics(paper_run.work_dir)["num_images"] == 9


@pytest.mark.slow
def test_two_process_evaluation_matches_validation(paper_run):
    command = (
        "bash",
        PROJECT_ROOT / "tools/dist_test.sh",
        PAPER_CONFIG,
        paper_run.work_dir / "model.pth",
    )
    run_process(*command, 2, "--data", paper_run.data_root, "--work-dir", "out")
    expected = read_summary_metrics(paper_run.work_dir)
    assert read_summary_metrics("out") == pytest.approx(expected, abs=1e-4)


def test_single_process_evaluation_matches_validation(paper_run):
    command = ("test", PAPER_CONFIG, paper_run.work_dir / "epoch_2.pth")
    run_cli(*command, "--data", paper_run.data_root, "--work-dir", "out")
    expected = read_summary_metrics(paper_run.work_dir)
    assert read_summary_metrics("out") == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def resumed_fast_run(color_dataset, tmp_path_factory):
    """Return the work directory of a paused and resumed 2-process run of the fast recipe."""
    work_dir = tmp_path_factory.mktemp("fast")
    command = ("train", color_dataset, *FAST_FLAGS, "--work-dir", work_dir)
    run_cli(*command, "--max-minutes", 1e-9)
    run_cli(*command, "--resume")
    return work_dir


@requires_cpu
@pytest.mark.slow
def test_fast_recipe_resumes_exactly(color_dataset, resumed_fast_run):
    run_cli("train", color_dataset, *FAST_FLAGS, "--work-dir", "reference")
    assert has_same_weights(resumed_fast_run / "model.pth", "reference/model.pth")


@requires_cpu
@pytest.mark.slow
def test_fast_recipe_evaluation_matches_validation(resumed_fast_run):
    run_cli("test", resumed_fast_run / "model.pth")
    expected = read_summary_metrics(resumed_fast_run)
    assert read_summary_metrics(resumed_fast_run / "test") == pytest.approx(expected, abs=1e-4)


def test_nproc_above_gpu_count_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "this machine has 1" in run_cli_expecting_error("train", "mscvit-t_digits", "--nproc", 2)


@pytest.mark.slow
def test_only_failing_rank_reports_error():
    with launch_faulty_run("raise ZeroDivisionError('only on rank 1')") as launcher:
        stderr = launcher.stderr.read()
    assert launcher.returncode == 1 and stderr.count("Traceback") == 1
    assert stderr.endswith("only on rank 1\n")


@pytest.mark.slow
def test_killed_worker_error_suggests_lower_batch_size():
    with launch_faulty_run("os.kill(os.getpid(), signal.SIGKILL)") as launcher:
        stderr = launcher.stderr.read()
    assert launcher.returncode == 1 and "Traceback" not in stderr
    assert "SIGKILL" in stderr and "memory" in stderr and "--batch-size" in stderr


@pytest.mark.slow
def test_workers_exit_with_killed_launcher():
    with launch_faulty_run("time.sleep(60); raise TimeoutError") as launcher:
        while launcher.poll() is None and not Path("started").exists():
            time.sleep(0.05)
        launcher.kill()
    with FileLock("work_dirs/faulty/.lock", timeout=20):
        assert Path("started").exists()
