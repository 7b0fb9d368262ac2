"""Tests for running `mscvit` with components from mmpretrain, mmengine and docs/extending.md."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import (
    COLORS,
    ENVIRONMENT,
    PROJECT_ROOT,
    TINY_FLAGS,
    has_same_weights,
    make_noisy_image,
    read_metrics,
    read_weights,
    run_cli,
    run_process,
    save_image,
    write_config,
)

SHORT_RUN_FLAGS = ("--limit", 32, "--batch-size", 16, "--epochs", 3)


def format_dataloader_configs(dataset, train_pipeline, test_pipeline):
    """Return config source that sets `dataset` on the train, val and test data loaders."""
    pipelines = dict(train=train_pipeline, val=test_pipeline, test=test_pipeline)
    return "".join(
        f"{split}_dataloader = dict(dataset={dict(_delete_=True, **dataset, pipeline=pipeline)})\n"
        for split, pipeline in pipelines.items()
    )


@pytest.fixture(scope="module")
def stock_hooks_root(color_dataset, tmp_path_factory):
    """Train with stock hooks, `val_begin` and `class_weight`, and return the parent of `run`."""
    root = tmp_path_factory.mktemp("stock_hooks")
    config = write_config(
        "mscvit-t_folder",
        "model = dict(head=dict(loss=dict(_delete_=True, type='CrossEntropyLoss',"
        " class_weight=[1, 2, 3])))\n"
        "train_cfg = dict(val_begin=2)\n"
        "custom_hooks = [dict(type='PreciseBNHook'), dict(type='ClassNumCheckHook')]\n"
        "default_hooks = dict(visualization=dict(type='VisualizationHook',"
        f" enable=True, out_dir={str(root)!r}))",
        name=root / "config.py",
    )
    flags = ("--data", color_dataset, "--work-dir", root / "run", *TINY_FLAGS, "--epochs", 3)
    run_cli("train", config, *flags)
    return root


def test_val_begin_delays_validation(stock_hooks_root):
    history = read_metrics(stock_hooks_root / "run")["history"]
    assert ["val_top1" in row for row in history] == [False, True, True]


def test_visualization_hook_writes_images(stock_hooks_root):
    assert len(list(stock_hooks_root.glob("*.png"))) == 2


def test_precise_bn_hook_updates_statistics(stock_hooks_root):
    state_dict = read_weights(stock_hooks_root / "run/scored.pth")
    # 9 training steps plus 9 forward passes of PreciseBNHook.
    assert state_dict["backbone.stem.norm.num_batches_tracked"] == 18


def test_class_weight_checkpoint_loads(stock_hooks_root, color_dataset):
    run_cli("test", stock_hooks_root / "run/model.pth")
    run_cli("predict", stock_hooks_root / "run/model.pth", color_dataset / "red/0.png")


@pytest.fixture(scope="module")
def stock_loop_runs(tmp_path_factory):
    """Return the work directories of an uninterrupted run and of a paused, moved, resumed run."""
    root = tmp_path_factory.mktemp("stock_loop")
    config = write_config(
        "mscvit-t_digits",
        "train_cfg = dict(_delete_=True, type='EpochBasedTrainLoop', max_epochs=1)\n"
        "model = dict(head=dict(type='ArcFaceClsHead'))\n"
        "optim_wrapper = dict(dtype='bfloat16')\n"
        "custom_hooks = [dict(type='EMAHook', momentum=0.2)]\n"
        "default_hooks = dict(logger=dict(type='LoggerHook'),\n"
        "    checkpoint=dict(type='CheckpointHook', interval=1, save_best='loss'))",
        name=root / "config.py",
    )
    flags = ("--limit", 4, "--epochs", 2)
    run_cli("train", config, "--work-dir", root / "reference", *flags)
    run_cli("train", config, "--work-dir", root / "paused", *flags, "--max-minutes", 1e-9)
    (root / "paused").rename(root / "moved")
    run_cli("train", config, "--work-dir", root / "moved", "--resume")
    return root / "reference", root / "moved"


def test_stock_loop_with_ema_resumes_exactly(stock_loop_runs):
    reference_dir, resumed_dir = stock_loop_runs
    assert has_same_weights(resumed_dir / "model.pth", reference_dir / "model.pth")


def test_resume_preserves_best_checkpoint(stock_loop_runs):
    expected_names, resumed_names = (
        [path.name for path in work_dir.glob("best_*")] for work_dir in stock_loop_runs
    )
    assert resumed_names == expected_names and len(resumed_names) == 1


def test_logger_hook_writes_log(stock_loop_runs):
    reference_dir, _ = stock_loop_runs
    assert "Epoch(train)" in next(reference_dir.glob("*/*.log")).read_text()


@pytest.fixture(scope="module", params=[True, False], ids=["batched", "unbatched"])
def multi_label_root(request, tmp_path_factory):
    """Train on a `MultiLabelDataset`, and return the parent of `config.py`, `data` and `run`."""
    root, batched = tmp_path_factory.mktemp("multi_label"), request.param
    annotations = []
    for index in range(48):
        labels = [[0], [2], [0, 2]][index % 3]
        color = [220 * (channel in labels) for channel in range(3)]
        save_image(make_noisy_image(color, index), root / f"data/{index}.png")
        annotations.append(dict(img_path=f"{index}.png", gt_label=labels))
    (root / "data/all.json").write_text(
        json.dumps(dict(metainfo=dict(classes=list(COLORS)), data_list=annotations))
    )
    pipeline = [dict(type="LoadTestImage", resize=16, crop=16), dict(type="PackInputs")]
    dataset = dict(type="MultiLabelDataset", data_root=str(root / "data"), ann_file="all.json")
    config = write_config(
        "mscvit-t_digits",
        format_dataloader_configs(dataset, [] if batched else pipeline, pipeline)
        + "model = dict(head=dict(_delete_=True, type='MultiLabelLinearClsHead',"
        " in_channels=256, num_classes=3))\n"
        "val_evaluator = test_evaluator = dict(_delete_=True, type='MultiLabelMetric')\n"
        f"train_dataloader.update(batched={batched}, batch_size=8)\n"
        "data_preprocessor = dict(augment=dict(color=False))\n"
        "train_cfg = dict(max_steps=30, milestones=1)",
        name=root / "config.py",
    )
    run_cli("train", config, "--work-dir", root / "run")
    return root


def test_multi_label_recall(multi_label_root):
    work_dir = multi_label_root / "run"
    run_cli("test", multi_label_root / "config.py", work_dir / "model.pth")
    recalls = [read_metrics(path)["multi-label/recall"] for path in (work_dir, work_dir / "test")]
    assert recalls == pytest.approx([200 / 3] * 2)  # No image has the label "green".


def test_multi_label_prediction(multi_label_root):
    image_path = multi_label_root / "data/2.png"
    run_cli("predict", multi_label_root / "run/model.pth", image_path, "--out", "predictions.json")
    (row,) = json.loads(Path("predictions.json").read_text())
    assert {entry["class"] for entry in row["top"] if entry["score"] > 0.5} == {"red", "blue"}


@pytest.fixture(scope="module")
def stock_pipeline_root(color_dataset, tmp_path_factory):
    """Train with only stock data components, and return the parent of `config.py` and `run`."""
    root = tmp_path_factory.mktemp("stock_pipeline")
    pipeline = [
        dict(type="LoadImageFromFile"),
        dict(type="ResizeEdge", scale=20, edge="short"),
        dict(type="CenterCrop", crop_size=(24, 16)),
        dict(type="PackInputs"),
    ]
    dataset = dict(type="CustomDataset", data_root=str(color_dataset))
    config = write_config(
        "mscvit-t_digits",
        format_dataloader_configs(dataset, pipeline, pipeline)
        + "train_dataloader.update(batched=False)\n"
        "model = dict(head=dict(type='LinearClsHead', num_classes=3))\n"
        "data_preprocessor = dict(_delete_=True, mean=[90, 110, 130], std=[50, 60, 70])",
        name=root / "config.py",
    )
    run_cli("train", config, "--work-dir", root / "run", *SHORT_RUN_FLAGS)
    return root


def test_stock_pipeline_prediction_matches_evaluation(stock_pipeline_root, color_dataset):
    checkpoint_path = stock_pipeline_root / "run/model.pth"
    run_cli("test", stock_pipeline_root / "config.py", checkpoint_path, "--out", "evaluation.json")
    run_cli("predict", checkpoint_path, color_dataset, "--out", "predictions.json")
    predictions = json.loads(Path("predictions.json").read_text())
    probabilities = {row["path"]: row["score"] for row in predictions}
    for row in json.loads(Path("evaluation.json").read_text()):
        assert probabilities[row["img_path"]] == pytest.approx(max(row["pred_score"]), abs=1e-4)


def test_stock_pipeline_export(stock_pipeline_root):
    run_cli("export", stock_pipeline_root / "run/model.pth", "--out", "model.onnx")


def test_stock_pipeline_cam(stock_pipeline_root, color_dataset):
    image_path = color_dataset / "red/0.png"
    run_cli("cam", stock_pipeline_root / "run/model.pth", image_path, "--out", "cam.png")


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="requires no GPU or at least 2 GPUs")
@pytest.mark.slow
def test_dist_cfg_configures_process_group(capfd):
    flags = ("--cfg-options", "env_cfg.dist_cfg.backend=no_such_backend")
    run_cli("train", "mscvit-t_digits", "--nproc", 2, *flags, expect_success=False)
    assert "no_such_backend" in capfd.readouterr().err.lower()


@pytest.fixture
def extending_page():
    """Write the Python examples of docs/extending.md to the working directory; return its text."""
    page = (PROJECT_ROOT / "docs/extending.md").read_text()
    for filename, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S):
        Path(filename).write_text(source)
    return page


@pytest.mark.slow
def test_documented_custom_components(extending_page):
    (commands,) = re.findall(r"```bash\n(PYTHONPATH.*?)```", extending_page, re.S)
    search_path = f"{Path(sys.executable).parent}:{ENVIRONMENT['PATH']}"
    run_process("bash", "-ec", commands, env={**ENVIRONMENT, "PATH": search_path})
    assert read_metrics(Path("work_dirs/mine"))["top1"] == 100 and Path("mine.onnx").exists()
    assert "head norm" in next(Path("work_dirs/mine").glob("*/*.log")).read_text()


@pytest.mark.usefixtures("extending_page")
def test_documented_wavelet_config():
    run_cli("train", "db2.py", *SHORT_RUN_FLAGS)
    checkpoint = torch.load("work_dirs/db2/model.pth", weights_only=True)
    assert checkpoint["architecture"]["backbone"]["wavelet"] == "db2"
