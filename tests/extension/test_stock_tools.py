"""Tests for running mmpretrain's scripts on this package's configs and runs."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from mmengine import Config
from mmengine.runner import Runner

from mscvit_mm import UserError, config_path
from tests.datasets.test_builtin import make_chaoyang_dataset
from tests.forkserver import run_script
from tests.helpers import (
    NARROW_FLAGS,
    PROJECT_ROOT,
    has_same_weights,
    make_cifar100,
    read_metrics,
    run_cli,
    run_mmpretrain_tool,
)

SPLITS = ("train", "val", "test")
ANALYZE_LOGS = "analysis_tools/analyze_logs.py"
VIS_SCHEDULER = "visualization/vis_scheduler.py"


class ArcFaceRun(NamedTuple):
    """The paths of a `train.py` run of the ArcFace config in docs/extending.md."""

    config: Path
    work_dir: Path
    best_checkpoint: Path
    scalars_log: Path


def parse_top1(output):
    """Return the first top-1 accuracy in the `output` of an mmpretrain script."""
    return float(re.search(r"accuracy/top1: ([\d.]+)", output)[1])


@pytest.fixture(scope="module")
def arcface_run(tmp_path_factory):
    """Return a shortened run of the documented ArcFace config."""
    root = tmp_path_factory.mktemp("arcface")
    config, work_dir = root / "arcface.py", root / "run"
    page = (PROJECT_ROOT / "docs/extending.md").read_text()
    config.write_text(re.search(r"# arcface.py\n(.*?)```", page, re.S)[1])
    flags = (*NARROW_FLAGS, "train_cfg.max_steps=66", "train_cfg.milestones=2")
    run_mmpretrain_tool("train.py", config, "--work-dir", work_dir, *flags)
    (best_checkpoint,) = work_dir.glob("best_*.pth")
    (scalars_log,) = work_dir.glob("*/vis_data/scalars.json")
    return ArcFaceRun(config, work_dir, best_checkpoint, scalars_log)


def test_arcface_evaluation_with_show_dir(arcface_run):
    saved_config = arcface_run.work_dir / "arcface.py"
    flags = ("--show-dir", "visualizations", "--interval", 100)
    output = run_mmpretrain_tool("test.py", saved_config, arcface_run.best_checkpoint, *flags)
    assert parse_top1(output) > 90
    assert len(list(Path("visualizations").glob("*.png"))) == 4


def test_analyze_logs_plots_curves(arcface_run):
    flags = ("--keys", "loss", "accuracy/top1", "--out", "curves.png")
    run_mmpretrain_tool(ANALYZE_LOGS, "plot_curve", arcface_run.scalars_log, *flags)
    assert Path("curves.png").exists()


def test_analyze_logs_reports_iteration_time(arcface_run):
    output = run_mmpretrain_tool(ANALYZE_LOGS, "cal_train_time", arcface_run.scalars_log)
    assert re.search(r"average iter time: \d", output)


def test_vis_scheduler_plots_arcface_config(arcface_run):
    run_mmpretrain_tool(VIS_SCHEDULER, arcface_run.config, "--not-show", "--save-path", "lr.png")
    assert Path("lr.png").exists()


@pytest.mark.slow
def test_arcface_best_checkpoint_export(arcface_run):
    run_cli("export", arcface_run.best_checkpoint, "--out", "best.onnx")


def test_arcface_prediction(arcface_run, color_dataset):
    image_path = color_dataset / "red/0.png"
    assert ": " in run_cli("predict", arcface_run.work_dir / "model.pth", image_path).stdout


@pytest.fixture(scope="module")
def reproduced_run(trained_run, tmp_path_factory):
    """Return the work directory of a `train.py` run of the config that `trained_run` saved."""
    work_dir = tmp_path_factory.mktemp("reproduced")
    run_mmpretrain_tool("train.py", trained_run / "mscvit-t_folder.py", "--work-dir", work_dir)
    return work_dir


def test_saved_config_reproduces_weights(trained_run, reproduced_run):
    assert has_same_weights(reproduced_run / "epoch_12.pth", trained_run / "epoch_12.pth")


def test_saved_config_reproduces_accuracy_with_tta(trained_run, reproduced_run):
    command = ("test.py", trained_run / "mscvit-t_folder.py", reproduced_run / "model.pth")
    flags = ("--work-dir", reproduced_run, "--tta", "--out", "tta.json", "--out-item", "metrics")
    run_mmpretrain_tool(*command, *flags)
    metrics = json.loads(Path("tta.json").read_text())
    assert metrics["accuracy/top1"] == read_metrics(trained_run)["top1"]


def test_paper_config_with_four_classes(tmp_path):
    make_chaoyang_dataset(tmp_path)
    overrides = [f"{split}_dataloader.dataset.data_root={tmp_path}" for split in SPLITS]
    flags = ("--work-dir", "run", "--cfg-options", *overrides, "train_cfg.max_epochs=1")
    run_mmpretrain_tool("train.py", config_path("mscvit-t_chaoyang"), *flags)
    run_cli("test", "run/model.pth")
    assert read_metrics(Path("run/test"))["num_images"] == 3


def test_vis_scheduler_plots_paper_config():
    config = config_path("mscvit-t_chaoyang")
    run_mmpretrain_tool(VIS_SCHEDULER, config, "--not-show", "--save-path", "lr.png")


def test_stock_runner_trains_paper_config(tmp_path):
    data_root = make_cifar100(tmp_path, train_count=4, test_count=2)
    overrides = {f"{split}_dataloader.dataset.data_root": str(data_root) for split in SPLITS}
    overrides |= {"train_cfg.max_epochs": 1, "work_dir": "run"}
    Path("stock_runner.py").write_text(
        "import mmengine.runner\n"
        f"cfg = mmengine.Config.fromfile({config_path('mscvit-t_cifar100')!r})\n"
        f"cfg.merge_from_dict({overrides})\n"
        "mmengine.runner.Runner.from_cfg(cfg).train()"
    )
    assert "accuracy/top1" in run_script("stock_runner.py")
    assert Path("run/epoch_1.pth").exists()


def test_stock_runner_rejects_fast_config():
    cfg = Config.fromfile(config_path("mscvit-t_digits"))
    cfg.work_dir = "run"
    with pytest.raises(UserError, match=r"RUNNERS\.build"):
        Runner.from_cfg(cfg).train()
