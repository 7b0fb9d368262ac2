"""Tests of plan resolution and of the fast recipe's heuristics, without training."""

import copy
from pathlib import Path

import pytest
import torch

from mscvit_mm.datasets.inspection import MedianImageShape
from mscvit_mm.datasets.transforms.loading import get_eval_transform
from mscvit_mm.models.builder import build_classifier, uses_flip_averaging
from mscvit_mm.planning import heuristics
from mscvit_mm.planning.options import RunOptions
from mscvit_mm.planning.overrides import apply_overrides
from mscvit_mm.planning.plan import StageData, resolve_plan
from mscvit_mm.utils.device import HardwareInfo
from mscvit_mm.zoo import list_shipped_configs, load_config
from tests.helpers import write_config

CPU = HardwareInfo()
BFLOAT16_CPU = HardwareInfo(supports_bfloat16=True)
GPU = HardwareInfo(has_gpu=True, supports_bfloat16=True, core_count=16)
TRAINING_IMAGE_COUNTS = {
    "Cifar10Images": 50_000,
    "Cifar100Images": 50_000,
    "Flowers102Images": 2040,
    "PetImages": 3680,
    "ChaoyangImages": 4021,
    "TinyImageNetImages": 100_000,
    "DigitImages": 1437,
}
ARCFACE_OVERRIDES = {"model.head.type": "ArcFaceClsHead"}


def resolve_stage(
    config, image_count=400, class_count=10, hardware=CPU, median_size=None, aspect_ratio=1, **flags
):
    """Resolve a single-stage plan, and assert that this modifies no input and writes no file.

    Args:
        config: A config's path or shipped name.
        image_count: The size of the training split.
        class_count: The number of classes.
        hardware: The `HardwareInfo` to plan for.
        median_size: The median image size in pixels, or None if it is unknown.
        aspect_ratio: The median width over height.
        flags: Fields of `RunOptions`.

    Returns:
        The plan's only stage.
    """
    options, base_cfg = RunOptions(work_dir=Path("run"), **flags), load_config(config)
    base_snapshot = copy.deepcopy(base_cfg.to_dict())
    median_shape = median_size and MedianImageShape(median_size, aspect_ratio)
    overridden_cfg, options = apply_overrides(base_cfg, options, None, hardware, median_shape)
    overridden_snapshot = copy.deepcopy(overridden_cfg.to_dict())
    stage_data = StageData(Path("run"), class_count, image_count)
    (stage,) = resolve_plan(overridden_cfg, options, hardware, [stage_data]).stages
    assert base_cfg.to_dict() == base_snapshot
    assert overridden_cfg.to_dict() == overridden_snapshot
    assert not Path("run").exists()
    return stage


@pytest.mark.parametrize("name", [name for name in list_shipped_configs() if "folder" not in name])
def test_shipped_config_is_fully_resolved(name):
    cfg = load_config(name)
    image_count = TRAINING_IMAGE_COUNTS[cfg.train_dataloader.dataset.type]
    stage = resolve_stage(name, image_count, cfg.num_classes, GPU)
    assert not stage.automatic_values
    assert stage.cfg.to_dict() == cfg.to_dict() | {"work_dir": "run", "launcher": "none"}


def test_automatic_values_depend_on_epochs():
    stage = resolve_stage("mscvit-t_cifar100-fast", 50_000, epochs=200)
    assert stage.cfg.data_preprocessor.strength == 0.55
    assert stage.cfg.optim_wrapper.optimizer.weight_decay == 0.128
    assert len(stage.automatic_values) == 2


def test_explicit_values_override_heuristics():
    config_path = write_config(
        "mscvit-t_cifar100-fast", "optim_wrapper = dict(optimizer=dict(weight_decay=0.3))"
    )
    overrides = {"data_preprocessor.strength": load_config(config_path).data_preprocessor.strength}
    stage = resolve_stage(config_path, 50_000, epochs=200, cfg_options=overrides)
    assert stage.cfg.optim_wrapper.optimizer.weight_decay == 0.3
    assert stage.cfg.data_preprocessor.strength < 0.5
    assert not stage.automatic_values


@pytest.mark.parametrize(
    ("median_size", "hardware", "expected_size", "expected_stride"),
    [
        (8, CPU, 32, 1),
        (47, CPU, 32, 1),
        (48, CPU, 64, 2),
        (96, GPU, 96, 2),
        (3000, CPU, 96, 2),
        (128, GPU, 128, 2),
    ],
)
def test_custom_dataset_image_size(median_size, hardware, expected_size, expected_stride):
    cfg = resolve_stage("mscvit-t_folder", hardware=hardware, median_size=median_size).cfg
    assert (cfg.image_size, cfg.model.backbone.stem_stride) == (expected_size, expected_stride)


@pytest.mark.parametrize(
    ("image_count", "hardware", "expected_steps"),
    [
        (400, CPU, 1250),
        (4000, CPU, 1333),
        (4000, BFLOAT16_CPU, 3952),
        (250_000, GPU, 16_000),
        (20, CPU, 800),
        (640_000, CPU, 10_000),
    ],
)
def test_custom_dataset_step_count(image_count, hardware, expected_steps):
    cfg = resolve_stage("mscvit-t_folder", image_count, hardware=hardware).cfg
    assert cfg.train_cfg.max_steps == expected_steps


@pytest.mark.parametrize(
    ("epoch_count", "image_size", "expected"),
    [(1, 96, 0), (5, 96, 0), (10, 96, 0.15), (200, 96, 0.8), (999, 96, 0.8), (200, 32, 0.55)],
)
def test_choose_augment_strength(epoch_count, image_size, expected):
    assert heuristics.choose_augment_strength(epoch_count, image_size) == expected


@pytest.mark.parametrize(
    ("epoch_count", "steps_per_epoch", "expected"),
    [(4, 5, 3), (9, 195, 0.285), (100, 195, 0.107), (99, 9999, 0.05)],
)
def test_choose_weight_decay(epoch_count, steps_per_epoch, expected):
    assert heuristics.choose_weight_decay(epoch_count, steps_per_epoch, 0.012) == expected


def test_finetuning_step_count():
    assert heuristics.choose_step_count(400, 32, 64, CPU, finetuning=True) == 156


def test_augmentation_flags_apply_to_paper_recipe():
    cfg = resolve_stage("mscvit-t_pets", no_flip=True, no_color=True).cfg
    transforms = {transform.type: transform for transform in cfg.train_dataloader.dataset.pipeline}
    assert "RandomFlip" not in transforms
    policy_types = {policy["type"] for policy in transforms["RandAugment"].policies}
    assert policy_types == {"Rotate", "Shear", "Translate"}


def test_augmentation_flags_apply_to_fast_recipe():
    cfg = resolve_stage("mscvit-t_pets-fast", no_flip=True, no_color=True).cfg
    assert not cfg.data_preprocessor.augment.flip
    assert not cfg.data_preprocessor.augment.color


def test_early_stopping_disables_progressive_resizing():
    assert resolve_stage("mscvit-t_folder").cfg.data_preprocessor.progressive
    assert "progressive" not in resolve_stage("mscvit-t_folder", patience=2).cfg.data_preprocessor


@pytest.mark.parametrize(
    "name", ["mscvit-t_cifar100-fast", "mscvit-t_flowers102-fast", "mscvit-t_digits"]
)
def test_fast_config_stem_stride_matches_heuristic(name):
    cfg = load_config(name)
    assert heuristics.choose_stem_stride(cfg.image_size) == cfg.model.backbone.stem_stride


@pytest.mark.parametrize(
    ("aspect_ratio", "expected_shape"),
    [(1.1, (96, 96)), (4 / 3, (80, 112)), (1 / 4, (192, 48)), (99, (32, 576))],
)
def test_input_shape_matches_median_aspect_ratio(aspect_ratio, expected_shape):
    cfg = resolve_stage("mscvit-t_folder", median_size=500, aspect_ratio=aspect_ratio).cfg
    assert get_eval_transform(cfg).size == cfg.data_preprocessor.augment.size == expected_shape


@pytest.mark.parametrize("aspect_ratio", [1.1, 4 / 3, 1 / 4, 99])
def test_paper_recipe_ignores_aspect_ratio(aspect_ratio):
    cfg = resolve_stage("mscvit-t_folder-paper", median_size=500, aspect_ratio=aspect_ratio).cfg
    assert get_eval_transform(cfg).crop == 224


def test_unsupported_head_restricts_augmentation():
    """`ArcFaceClsHead` cannot distinguish augmented images from original ones."""
    stage = resolve_stage("mscvit-t_folder", cfg_options=ARCFACE_OVERRIDES)
    augment = stage.cfg.data_preprocessor.augment
    assert (augment.keep_whole, augment.flip) == (1, False)
    assert "not flipped" in stage.automatic_values[-1]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({}, True), (dict(no_flip=True), False), (dict(cfg_options=ARCFACE_OVERRIDES), False)],
    ids=["default", "no_flip", "arcface_head"],
)
def test_flip_averaging_requires_flip_augmentation(flags, expected):
    assert uses_flip_averaging(resolve_stage("mscvit-t_folder", **flags).cfg.model) == expected


@pytest.mark.parametrize(
    ("name", "expected_arch"), [("mscvit-t_pets", "xs"), ("mscvit-t_pets-fast", "lean-xs")]
)
def test_arch_flag_preserves_model_family(name, expected_arch):
    model_cfg = resolve_stage(name, arch="xs").cfg.model
    assert model_cfg.backbone.arch == expected_arch
    assert build_classifier(model_cfg)(torch.zeros(2, 3, 32, 32)).shape == (2, 37)
