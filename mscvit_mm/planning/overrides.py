"""The changes that run options and an initial checkpoint make to a config."""

import copy
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine import Config
from mmpretrain.datasets.transforms.auto_augment import RANDAUG_POLICIES

from mscvit_mm.checkpoint.metadata import CheckpointMetadata
from mscvit_mm.datasets.adapter import wrap_dataset_config
from mscvit_mm.datasets.inspection import MedianImageShape
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.transforms.input_spec import InputSpec, apply_input_spec, set_eval_transform
from mscvit_mm.datasets.transforms.loading import get_eval_transform
from mscvit_mm.engine.config_keys import check_override_keys
from mscvit_mm.models.archs import ARCHS
from mscvit_mm.models.builder import get_model_config
from mscvit_mm.utils.config import (
    ROLES,
    get_pipeline,
    get_preprocessor_config,
    iter_loader_configs,
    remove_loops,
    unwrap_dataset_config,
    uses_custom_dataset,
)
from mscvit_mm.utils.device import HardwareInfo
from mscvit_mm.utils.errors import UserError

from . import heuristics
from .options import RunOptions

_GEOMETRIC_POLICIES = ("Rotate", "Shear", "Translate")


@dataclass(frozen=True)
class InitialCheckpoint:
    """The checkpoint that a run resumes, or else fine-tunes."""

    path: Path
    metadata: CheckpointMetadata
    is_resumed: bool

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec.from_dict(self.metadata.preprocessing, self.path)


def apply_overrides(
    base: Config,
    options: RunOptions,
    initial: InitialCheckpoint | None,
    hardware: HardwareInfo,
    median_shape: MedianImageShape | None = None,
) -> tuple[Config, RunOptions]:
    """Apply everything that determines how a training run reads its data.

    Args:
        base: The config, which is not modified.
        options: The run options.
        initial: The checkpoint that the run starts from.
        hardware: The machine.
        median_shape: The median shape of a custom dataset's images, for a new run.

    Returns:
        The new config, and the options with the image size that it has.
    """
    cfg = copy.deepcopy(base)
    # A saved config names its data, and has the size that was chosen for it.
    chooses_size = cfg.get("auto_image_size") and not cfg.get("own_data")
    if options.finetune and initial:
        options = _apply_finetuning(cfg, options, initial)
    elif chooses_size and median_shape and not options.image_size:
        size = heuristics.choose_image_size(median_shape.size, hardware)
        options = replace(options, image_size=size)
    apply_flags(cfg, options, median_shape.aspect_ratio if median_shape else None)
    if initial and initial.is_resumed and uses_custom_dataset(cfg):
        # The input shape and the value range were measured when the run began.
        saved, configured = initial.input_spec.transform, get_eval_transform(cfg)
        has_same_size = options.image_size == initial.metadata.options.get("image_size")
        is_uncropped = bool(configured and configured.size)
        if has_same_size and isinstance(saved, EvalTransform) and bool(saved.size) == is_uncropped:
            set_eval_transform(cfg, saved)
    return cfg, options


def _apply_finetuning(cfg: Config, options: RunOptions, initial: InitialCheckpoint) -> RunOptions:
    """Take a checkpoint's backbone, neck, normalization and image size, under a new head."""
    if options.arch:
        raise UserError("--from takes the network from the checkpoint, so leave out --arch.")
    saved_model = copy.deepcopy(get_model_config(initial.metadata, initial.path))
    if saved_model["backbone"]["type"] == "FrozenTimmBackbone":
        raise UserError(f"{initial.path} is a linear probe. Use --pretrained, not --from.")
    cfg.model.backbone, cfg.model.neck = saved_model["backbone"], saved_model["neck"]
    cfg.model.head.in_channels = saved_model["head"]["in_channels"]
    is_from_scratch_recipe = "finetune_from" not in cfg
    if is_from_scratch_recipe:
        cfg.optim_wrapper.optimizer.lr /= heuristics.FINETUNING_LR_DIVISOR
    cfg.finetune_from = options.finetune

    spec, configured = initial.input_spec, get_eval_transform(cfg)
    saved = spec.transform
    if configured is None or (isinstance(saved, EvalTransform) and saved.crop and configured.crop):
        if configured and isinstance(saved, EvalTransform):  # The value range is the new data's.
            spec = replace(spec, transform=replace(saved, values=configured.values))
        apply_input_spec(cfg, spec)
        return options
    apply_input_spec(cfg, replace(spec, transform=configured))
    size = initial.metadata.options.get("image_size") or round(math.prod(saved.shape) ** 0.5)
    return replace(options, image_size=options.image_size or int(size))


def apply_flags(cfg: Config, options: RunOptions, aspect_ratio: float | None = None) -> None:
    """Apply the flags to `cfg` in place. `--cfg-options` takes precedence over the others.

    Args:
        cfg: The config.
        options: The flags.
        aspect_ratio: The median width over height of the images, if it is known.

    Raises:
        UserError: For a flag that does not apply to this config.
    """
    is_custom = uses_custom_dataset(cfg)
    if (flags := options.list_custom_data_flags()) and not is_custom:
        raise UserError(f"{flags[0]} is for your own images, not for a config's dataset.")
    cfg.launcher = options.launcher or "none"
    for loader in iter_loader_configs(cfg) if options.data and not is_custom else ():
        data_root = os.path.abspath(os.path.expanduser(str(options.data)))
        unwrap_dataset_config(loader.dataset).data_root = data_root
    if options.arch:
        _set_arch(cfg, options.arch)
    if options.image_size:
        _set_image_size(cfg, options.image_size, aspect_ratio, has_weights=bool(options.finetune))
    if options.seed is not None or "randomness" not in cfg:
        cfg.merge_from_dict({"randomness.seed": options.seed or 0})
    if cfg.get("train_dataloader"):
        _apply_training_flags(cfg, options)
        _apply_augmentation_flags(cfg, options)
    check_override_keys(cfg, options.cfg_options or {})
    try:
        cfg.merge_from_dict(options.cfg_options or {})
    except (TypeError, KeyError, IndexError) as error:
        raise UserError(f"--cfg-options does not fit the config: {error}") from error
    if options.limit or options.holdout:
        _select_subsets(cfg, options)
    if options.patience and (
        not cfg.val_dataloader
        or wrap_dataset_config(cfg.val_dataloader.dataset, "val")["split"] != "val"
    ):
        raise UserError(
            "--patience selects a checkpoint, so it needs a validation split that is not the "
            "test split. Add --holdout, and leave out --no-validate."
        )


def _set_arch(cfg: Config, size: str) -> None:
    model = cfg.model
    if model.backbone.type != "MSCViT":
        raise UserError("--arch chooses among MSCViT's sizes, and this is another network.")
    is_lean = model.backbone.get("arch", "").startswith("lean-")
    model.backbone.arch = f"lean-{size}" if is_lean else size
    consumer = model.neck if "in_channels" in model.neck else model.head
    consumer.in_channels = ARCHS[model.backbone.arch].widths[-1]


def _set_image_size(cfg: Config, size: int, aspect_ratio: float | None, has_weights: bool) -> None:
    transform, backbone = get_eval_transform(cfg), cfg.model.backbone
    if transform is None:
        raise UserError("--image-size needs a config whose test pipeline is LoadTestImage.")
    if transform.size:
        aspect_ratio = aspect_ratio or transform.shape[1] / transform.shape[0]
        # Position embeddings and attention windows are built for a square.
        shape = heuristics.choose_input_shape(size, 1 if "img_size" in backbone else aspect_ratio)
        set_eval_transform(cfg, replace(transform, size=shape))
    if size == (transform.crop or cfg.get("image_size")):
        return
    if transform.crop:
        set_eval_transform(cfg, heuristics.resize_eval_transform(size, transform))
    cfg.image_size = size
    if "stem_stride" in backbone and not has_weights:
        backbone.stem_stride = heuristics.choose_stem_stride(size)
    backbone.update({key: size for key in ("img_size", "pos_embed_size") if backbone.get(key)})


def _apply_training_flags(cfg: Config, options: RunOptions) -> None:
    early_stopping = {"type": "BestModelHook", "patience": options.patience}
    overrides: dict[str, Any] = {
        "train_dataloader.batch_size": options.batch_size,
        "train_dataloader.balanced": options.balanced,
        "auto_scale_lr.enable": options.auto_scale_lr,
        "train_cfg.max_epochs": options.epochs,
        "default_hooks.best": options.patience and early_stopping,
    }
    cfg.merge_from_dict({key: value for key, value in overrides.items() if value})
    sets_epochs = options.epochs or options.overrides_key("train_cfg.max_epochs")
    if options.overrides_key("train_cfg.max_steps") and not options.epochs:
        cfg.train_cfg.max_epochs = None
    elif "max_steps" in cfg.train_cfg and sets_epochs:
        del cfg.train_cfg["max_steps"]
    if options.amp is not None:
        dtype = "auto" if options.amp else "float32"
        cfg.optim_wrapper.update(type="MixedPrecisionWrapper", dtype=dtype)
    if options.no_validate:
        remove_loops(cfg, "val")


def _apply_augmentation_flags(cfg: Config, options: RunOptions) -> None:
    preprocessor, pipeline = (
        get_preprocessor_config(cfg),
        get_pipeline(cfg.train_dataloader.dataset),
    )
    if options.patience or options.finetune:
        # Early stopping compares early metrics with late ones; fine-tuning starts at full size.
        preprocessor.pop("progressive", None)
    augment = preprocessor.get("augment") or {}
    if options.no_flip:
        augment["flip"] = False
        pipeline[:] = [step for step in pipeline if step["type"] != "RandomFlip"]
    if options.no_color:
        augment["color"] = False
        pipeline[:] = [step for step in pipeline if step["type"] != "ColorJitter"]
        for step in filter(lambda step: step["type"] == "RandAugment", pipeline):
            is_preset = isinstance(step["policies"], str)
            policies = RANDAUG_POLICIES[step["policies"]] if is_preset else step["policies"]
            geometric = [policy for policy in policies if policy["type"] in _GEOMETRIC_POLICIES]
            step["policies"] = copy.deepcopy(geometric)


def _select_subsets(cfg: Config, options: RunOptions) -> None:
    for role in ROLES:
        for loader in iter_loader_configs(cfg, role):
            loader.dataset = wrap_dataset_config(loader.dataset, role)
            if options.limit:
                loader.dataset.limit = options.limit
    if options.holdout:
        if uses_custom_dataset(cfg):
            raise UserError("--holdout is for built-in datasets; a custom one always gets a split.")
        training = cfg.train_dataloader.dataset
        training.holdout = True
        for loader in iter_loader_configs(cfg, "val"):
            loader.dataset.update(holdout=True, split="val", pipeline=get_pipeline(loader.dataset))
            if "source" in training:
                loader.dataset["source"] = copy.deepcopy(training.source)
