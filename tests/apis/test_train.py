"""Tests of `mscvit train`."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from mmengine import Config
from PIL import ImageOps

from mscvit_mm.engine.config_keys import check_config_keys
from mscvit_mm.zoo import CONFIG_DIRECTORY, load_config
from tests.helpers import (
    TINY_FLAGS,
    make_cifar100,
    make_class_directories,
    make_photo,
    read_metrics,
    read_weights,
    run_cli,
    run_cli_expecting_error,
    save_image,
    write_config,
)


class CapturedRun(NamedTuple):
    """The work directory and the stdout of a run."""

    work_dir: Path
    stdout: str


def test_validation_metrics(trained_run):
    metrics = read_metrics(trained_run)
    assert (metrics["top1"], metrics["split"], metrics["num_images"]) == (100, "val", 7)
    assert metrics["recall"] == dict(blue=100, green=100, red=100)


def test_metrics_include_duration(trained_run):
    assert read_metrics(trained_run)["train_seconds"] > 0


def test_history_lists_milestones(trained_run):
    assert [row["epoch"] for row in read_metrics(trained_run)["history"]] == [6, 12]


def test_checkpoint_files(trained_run):
    names = sorted(path.name for path in trained_run.glob("*.pth"))
    assert names == ["epoch_12.pth", "epoch_6.pth", "model.pth", "scored.pth"]


def test_report_names_split(trained_run):
    assert "<b>val</b> split" in (trained_run / "report.html").read_text()


@pytest.fixture(scope="module")
def small_dataset_run(tmp_path_factory):
    """A 3-step run on fewer images than a batch, in two classes of which one has a single image."""
    root = tmp_path_factory.mktemp("small_dataset")
    make_class_directories(root / "small", {"a": 6, "b": 1})
    overrides = ("train_cfg.max_steps=3", "visualizer.vis_backends.0.type=TensorboardVisBackend")
    with contextlib.chdir(root):  # The default work directory is relative.
        result = run_cli("train", "small", "--cfg-options", *overrides)
    return CapturedRun(root / "work_dirs/small", result.stdout)


@pytest.mark.parametrize(
    "expected_text",
    ["2 classes", "Duplicates: no", "No validation images for: b", "32 px", "Expected time"],
)
def test_summary_precedes_training(small_dataset_run, expected_text):
    stdout = small_dataset_run.stdout
    assert expected_text in stdout[: stdout.index("epoch 1/")]


def test_max_steps_sets_step_count(small_dataset_run):
    assert read_metrics(small_dataset_run.work_dir)["steps"] == 3


def test_tensorboard_backend_writes_events(small_dataset_run):
    assert list(small_dataset_run.work_dir.rglob("events.out.tfevents*"))


@pytest.fixture(scope="module")
def unvalidated_metrics(color_dataset, tmp_path_factory):
    """The metrics of a `--no-validate` run of 4 steps, with 3 steps per epoch."""
    work_dir = tmp_path_factory.mktemp("unvalidated")
    flags = ("--no-validate", "--no-amp", "--cfg-options", "train_cfg.max_steps=4")
    run_cli("train", color_dataset, "--work-dir", work_dir, *TINY_FLAGS, *flags)
    return read_metrics(work_dir)


def test_max_steps_stops_mid_epoch(unvalidated_metrics):
    assert [row["step"] for row in unvalidated_metrics["history"]] == [3, 4]


def test_no_validate_omits_accuracy(unvalidated_metrics):
    assert "top1" not in unvalidated_metrics


def test_num_classes_mismatch_is_rejected(color_dataset):
    stderr = run_cli_expecting_error(
        "train", color_dataset, "--cfg-options", "model.head.num_classes=5"
    )
    assert "num_classes=5" in stderr
    assert "3 classes" in stderr


@pytest.mark.slow
def test_near_duplicates_do_not_inflate_accuracy():
    """The labels are independent of the content, so only leakage could exceed chance."""
    for seed in range(60):
        for suffix, image in (
            ("a", make_photo(seed)),
            ("b", ImageOps.mirror(make_photo(seed))),
            ("c", make_photo(seed)),
        ):
            path = Path(f"noise/{seed % 2}/{seed}{suffix}.jpg")
            save_image(image, path, quality=70 + ord(suffix) % 9)
    flags = ("--image-size", 16, "--epochs", 15, "--cfg-options", "train_cfg.milestones=1")
    run_cli("train", "noise", "--work-dir", "run", *flags)
    metrics = read_metrics(Path("run"))
    assert (metrics["num_images"], metrics["num_groups"]) == (36, 12)
    assert metrics["top1"] < 80
    assert metrics["top1_interval"][0] < 50 < metrics["top1_interval"][1]


@pytest.mark.parametrize(
    "ema_overrides",
    [[], ["default_hooks.ema.type=EMAHook", "default_hooks.ema.momentum=0.3"]],
    ids=["no_ema", "ema"],
)
def test_early_stopping_selects_best_epoch(tmp_path, ema_overrides):
    """The validation split has swapped colors, so training lowers its accuracy."""
    make_class_directories(tmp_path / "data/train", {"a": 8, "b": 8})
    make_class_directories(tmp_path / "data/val", {"b": 4, "a": 4}, seed=1)
    flags = (*TINY_FLAGS, "--epochs", 40, "--patience", 2)
    overrides = ("--cfg-options", "train_cfg.val_interval=1", *ema_overrides)
    run_cli("train", "data", "--work-dir", "run", *flags, *overrides)
    metrics = read_metrics(Path("run"))
    best_row = max(metrics["history"], key=lambda row: (row["val_top1"], -row["val_loss"]))
    assert len(metrics["history"]) == best_row["epoch"] + 2 == metrics["picked_epoch"] + 2
    run_cli("test", "run/model.pth")
    assert read_metrics(Path("run/test"))["loss"] == pytest.approx(best_row["val_loss"])


def test_early_stopping_on_builtin_dataset_requires_holdout():
    assert "--holdout" in run_cli_expecting_error("train", "mscvit-t_digits", "--patience", 2)


@pytest.fixture(scope="module")
def finetuned_run(trained_run, tmp_path_factory):
    """The work directory of `trained_run` fine-tuned on two new classes, with a negligible lr."""
    root = tmp_path_factory.mktemp("finetuned")
    make_class_directories(root / "data", {"x": 5, "y": 5}, seed=2)
    flags = ("--from", trained_run / "model.pth", "--work-dir", root / "run", "--epochs", 1)
    run_cli("train", root / "data", *flags, "--cfg-options", "optim_wrapper.optimizer.lr=1e-9")
    return root / "run"


def test_finetuning_replaces_head(finetuned_run):
    assert read_weights(finetuned_run / "model.pth")["head.fc.weight"].shape[0] == 2


@pytest.mark.parametrize(
    "name", ["backbone.stages.0.embed.0.weight", "backbone.stages.3.blocks.0.ffn.0.weight"]
)
def test_finetuning_loads_backbone(trained_run, finetuned_run, name):
    expected = read_weights(trained_run / "model.pth")[name]
    torch.testing.assert_close(read_weights(finetuned_run / "model.pth")[name], expected)


def test_finetuning_inherits_image_size(finetuned_run):
    assert Config.fromfile(finetuned_run / "mscvit-t_folder.py").image_size == 16


@pytest.fixture(scope="module")
def resumed_finetuned_run(trained_run, color_dataset, tmp_path_factory):
    """The work directory of `trained_run` fine-tuned on its data plus a class, with a resume."""
    root = tmp_path_factory.mktemp("resumed_finetuned")
    shutil.copytree(color_dataset, root / "data")
    make_class_directories(root / "data", {"pink": 10}, seed=5)
    command = ("train", root / "data", "--work-dir", root / "run")
    flags = ("--from", trained_run / "model.pth", "--seed", 9, "--epochs", 2)
    run_cli(*command, *flags, "--max-minutes", 1e-9)
    run_cli(*command, "--resume")
    return root / "run"


def test_finetuning_excludes_pretraining_images_from_validation(trained_run, resumed_finetuned_run):
    initial_splits, splits = (
        json.loads((work_dir / "split.json").read_text())
        for work_dir in (trained_run, resumed_finetuned_run)
    )
    pretraining_paths = {row[0] for row in initial_splits["train"] + initial_splits["val"]}
    assert splits["val"]
    assert not {row[0] for row in splits["val"]} & pretraining_paths


def test_finetuning_report_names_initial_checkpoint(resumed_finetuned_run):
    assert "started from model.pth" in (resumed_finetuned_run / "report.html").read_text()


def test_train_on_mmpretrain_dataset(color_dataset):
    loader_template = (
        f"dict(dataset=dict(_delete_=True, type='CustomDataset', data_root='{color_dataset}', "
        "pipeline=_base_.ROLE_dataloader.dataset.pipeline))"
    )
    Path("stock.py").write_text(
        f"_base_ = '{CONFIG_DIRECTORY}/mscvit/mscvit-t_cifar10.py'\n"
        "model = dict(head=dict(num_classes=3))\n"
        + "".join(
            f"ROLE_dataloader = {loader_template}\n".replace("ROLE", role)
            for role in ("train", "val", "test")
        )
    )
    run_cli("train", "stock.py", "--epochs", 1, "--image-size", 32, "--limit", 8)
    assert list(read_metrics(Path("work_dirs/stock"))["recall"]) == ["blue", "green", "red"]


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("model.backbone.drop_path=0.2", "'drop_path'"),
        ("train_dataloader.batchsize=3", "'batchsize'"),
        ("optim_wrapper.optimizer.type=Adamm", "Adamm"),
        ("train_cfg.type=IterBasedTrainLoop", "train_cfg.type"),
        ("runner_type=Runner", "runner_type"),
        ("train_dataloader.num_workers=2", "num_workers"),
    ],
)
def test_invalid_override_prints_single_line_error(override, expected_message):
    stderr = run_cli_expecting_error(
        "train", "mscvit-t_digits", "--limit", 4, "--cfg-options", override
    )
    assert expected_message in stderr
    assert stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("override", "expected_key"),
    [("all_image=0", "all_images"), ("model.backbone.drop_path=0.2", "drop_path_rate")],
)
def test_misspelled_override_suggests_key(color_dataset, override, expected_key):
    stderr = run_cli_expecting_error("train", color_dataset, "--cfg-options", override)
    assert f"Did you mean {expected_key}?" in stderr


def test_misspelled_config_key_suggests_key():
    config_path = write_config("mscvit-t_digits", "cuda_graph = True")
    stderr = run_cli_expecting_error("train", config_path, "--limit", 4)
    assert "Did you mean cuda_graphs?" in stderr


def test_user_defined_config_variable_is_allowed():
    """`val_images` is similar to the key `all_images`, and has the same value type."""
    cfg = load_config(write_config("mscvit-t_folder", "val_images = 500"))
    check_config_keys(cfg)
    assert cfg.val_images == 500


def test_incompatible_init_checkpoint_is_rejected(trained_run):
    overrides = (
        "model.init_cfg.type=Pretrained",
        f"model.init_cfg.checkpoint={trained_run}/model.pth",
    )
    assert "does not fit" in run_cli_expecting_error(
        "train", "mscvit-t_digits", "--cfg-options", *overrides
    )


@pytest.mark.slow
def test_digits_config_accuracy():
    run_cli("train", "mscvit-t_digits", "--epochs", 4, "--work-dir", "run")
    assert read_metrics(Path("run"))["top1"] > 90


def test_batched_loader_rejects_pipeline():
    config_path = write_config(
        "mscvit-t_digits",
        "train_dataloader = dict(dataset=dict(pipeline=[dict(type='PackInputs')]))",
    )
    assert "batched=False" in run_cli_expecting_error("train", config_path)


@pytest.fixture(scope="module")
def paper_recipe_run(color_dataset, tmp_path_factory):
    """The work directory of a run of the paper's recipe on a custom dataset."""
    work_dir = tmp_path_factory.mktemp("paper_recipe")
    flags = ("--data", color_dataset, "--work-dir", work_dir, "--epochs", 1, "--image-size", 32)
    run_cli("train", "mscvit-t_folder-paper", *flags)
    return work_dir


def test_paper_recipe_checkpoint_reproduces_validation_loss(paper_recipe_run):
    run_cli("test", paper_recipe_run / "model.pth")
    assert read_metrics(paper_recipe_run / "test")["loss"] == read_metrics(paper_recipe_run)["loss"]


def test_paper_recipe_uses_adamw(paper_recipe_run):
    cfg = Config.fromfile(paper_recipe_run / "mscvit-t_folder-paper.py")
    assert cfg.optim_wrapper.optimizer.type == "AdamW"


@pytest.fixture(scope="module")
def large_split_run(tmp_path_factory):
    """The work directory of a 4-epoch run whose validation split counts as large."""
    root = tmp_path_factory.mktemp("large_split")
    data_root = make_cifar100(root / "data", train_count=24, test_count=2)
    flags = ("--data", data_root, "--epochs", 4, "--work-dir", root / "run")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("mscvit_mm.engine.loop._LARGE_SPLIT_SIZE", 2)
        run_cli("train", "mscvit-t_cifar100-fast", *flags)
    return root / "run"


def test_large_split_is_validated_less_often(large_split_run):
    history = read_metrics(large_split_run)["history"]
    assert ["val_top1" in row for row in history] == [False, True, False, True]


def test_checkpoint_is_saved_when_validation_is_skipped(large_split_run):
    assert (large_split_run / "epoch_3.pth").is_file()
