"""Completion of one stage's config: the values that depend on its data and on the machine."""

from collections.abc import Mapping
from typing import Any

from mmengine import Config, ConfigDict
from mmpretrain.registry import MODELS

from mscvit_mm.datasets.loaders import compute_batch_layout
from mscvit_mm.engine.settings import make_resume_error
from mscvit_mm.models import BatchLinearHead
from mscvit_mm.models.archs import resolve_arch
from mscvit_mm.models.builder import uses_flip_averaging
from mscvit_mm.utils.config import get_preprocessor_config, iter_loader_configs, uses_custom_dataset
from mscvit_mm.utils.device import HardwareInfo
from mscvit_mm.utils.errors import UserError

from . import heuristics
from .options import RunOptions


def fit_to_data_and_hardware(
    cfg: Config, options: RunOptions, hardware: HardwareInfo, class_count: int
) -> list[str]:
    """Set the class count, the top-k ranks and the worker counts, for training or testing.

    Args:
        cfg: The config, which is modified.
        options: The run options.
        hardware: The machine.
        class_count: The number of classes.

    Returns:
        A message for each value that was replaced.
    """
    messages = []
    if cfg.model.head.get("num_classes", 0) is None:
        cfg.model.head.num_classes = cfg.num_classes = class_count
    for evaluator in filter(None, (cfg.get("val_evaluator"), cfg.get("test_evaluator"))):
        for metric in [evaluator] if isinstance(evaluator, dict) else evaluator:
            if isinstance(ranks := metric.get("topk"), list | tuple) and max(ranks) > class_count:
                metric["topk"] = tuple(k for k in ranks if k <= class_count) or (1,)
                if not uses_custom_dataset(cfg):  # A template cannot know the class count.
                    messages.append(f"Skipping top-{max(ranks)}: there are {class_count} classes.")
    # On the CPU the network needs every core, and loading is a small part of a step.
    limit = hardware.core_count if hardware.has_gpu else 0
    reason = (
        f"each process has {limit} cores" if hardware.has_gpu else "CPU training uses all cores"
    )
    for loader in () if options.overrides_key("num_workers") else iter_loader_configs(cfg):
        if loader.get("num_workers", 0) > limit and not loader.get("batched"):
            messages.append(
                f"Setting num_workers={limit} (config: {loader.num_workers}): {reason}."
            )
            loader.update(num_workers=limit, persistent_workers=limit > 0)
    return list(dict.fromkeys(messages))


def complete_schedule(
    cfg: Config,
    options: RunOptions,
    hardware: HardwareInfo,
    image_count: int,
    saved: Mapping[str, Any],
) -> tuple[int, list[str]]:
    """Set the run's length, and the weight decay and augmentation strength that follow from it.

    Args:
        cfg: The config, which is modified.
        options: The run options.
        hardware: The machine.
        image_count: The size of the training split.
        saved: The settings of the resumed checkpoint, or {}.

    Returns:
        The number of steps, and a message for each value that was replaced.
    """
    train_cfg, size = cfg.train_cfg, cfg.get("image_size", 224)
    batch_size, steps_per_epoch = compute_batch_layout(
        image_count, cfg.train_dataloader.batch_size, hardware.world_size
    )
    if not train_cfg.get("max_epochs") and train_cfg.get("max_steps") is None:
        # The heuristic may give another length on the machine that a run is resumed on.
        train_cfg.max_steps = saved.get("steps") or heuristics.choose_step_count(
            image_count, size, batch_size * hardware.world_size, hardware, bool(options.finetune)
        )
    step_count = (train_cfg.get("max_epochs") or 0) * steps_per_epoch or train_cfg.max_steps
    if step_count < 1:
        raise UserError("train_cfg needs a positive max_epochs or max_steps.")
    sets_length = options.epochs or options.overrides_key("train_cfg.max")
    if saved and step_count != saved["steps"] and not sets_length:
        raise make_resume_error("steps", saved["steps"], step_count)

    epoch_count, optimizer = step_count / steps_per_epoch, cfg.optim_wrapper.optimizer
    strength = heuristics.choose_augment_strength(epoch_count, size)
    decay = heuristics.choose_weight_decay(epoch_count, steps_per_epoch, optimizer.get("lr") or 1)
    messages = []
    for setting, section, value in (
        ("data_preprocessor.strength", get_preprocessor_config(cfg), strength),
        ("optim_wrapper.optimizer.weight_decay", optimizer, decay),
    ):
        name = setting.rpartition(".")[2]
        if saved.get("steps") == step_count and name in saved["by_rule"]:
            value = saved.get(setting, value)  # The heuristics may have changed since.
        # `by_rule` holds the heuristic's last value, so any other value is the user's.
        configured, by_rule = section.get(name, "absent"), cfg.get("by_rule") or {}
        is_automatic = configured == by_rule.get(name) and not options.overrides_key(name)
        if configured is None or is_automatic:
            section[name], cfg.by_rule = value, {**by_rule, name: value}
            if configured not in (None, value):
                messages.append(f"Setting {name}={value} (config: {configured}) for this length.")
        else:
            by_rule.pop(name, None)
    return step_count, messages


def complete_model(cfg: Config) -> list[str]:
    """Fit the head and the flip averaging of `cfg` to its augmentation.

    Returns:
        A message if augmentation had to be restricted.
    """
    _check_head_width(cfg.model)
    augment, head, messages = get_preprocessor_config(cfg).get("augment") or {}, cfg.model.head, []
    # With `keep_whole`, augmented images get head weights of their own, or there are none.
    if augment.get("keep_whole") and issubclass(MODELS.get(head.type) or object, BatchLinearHead):
        head.setdefault("for_alterations", True)
        if augment.get("dihedral") and augment.get("flip", True):
            head.setdefault("for_dihedral", True)
        if uses_flip_averaging(cfg.model):
            head.setdefault("for_mirrors", True)
    elif augment.get("keep_whole"):
        augment.update(keep_whole=1.0, flip=False)
        head.pop("for_mirrors", None)
        messages.append(
            "Images are not flipped, cropped or color-jittered: that needs BatchLinearHead."
        )
    if uses_flip_averaging(cfg.model) and not (augment and augment.get("flip", True)):
        cfg.model.mirror = False
    return messages


def _check_head_width(model: ConfigDict) -> None:
    backbone, in_channels = model.backbone, model.head.get("in_channels")
    if (model.get("neck") or {}).get("type") == "GlobalMaxPooling" and backbone.type == "MSCViT":
        overrides = {"widths": backbone.widths} if "widths" in backbone else {}
        width = resolve_arch(backbone.get("arch", "t"), overrides).widths[-1]
        if in_channels != width:
            raise UserError(
                f"Set model.head.in_channels to {width}, the last stage's, not {in_channels}."
            )
