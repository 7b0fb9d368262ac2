"""Accessors for the parts of a config that several packages need."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from mmengine import Config, ConfigDict

ROLES = ("train", "val", "test")


def iter_loader_configs(cfg: Config, *roles: str) -> Iterator[ConfigDict]:
    """Yield the configs of the loaders that exist for `roles`, by default for all three."""
    return filter(None, (cfg.get(f"{role}_dataloader") for role in roles or ROLES))


def remove_loops(cfg: Config, *roles: str) -> None:
    """Remove training, validation or testing from `cfg`."""
    for role in roles:
        extra = ("optim_wrapper", "param_scheduler") if role == "train" else (f"{role}_evaluator",)
        for key in (f"{role}_dataloader", f"{role}_cfg", *extra):
            cfg[key] = None


def uses_custom_dataset(cfg: Config) -> bool:
    """Return whether a loader reads a user's directory or table through a `split.json`."""
    return any(loader.dataset.type == "OwnImages" for loader in iter_loader_configs(cfg))


def unwrap_dataset_config(dataset_cfg: Any) -> Any:
    """Return the innermost config of a dataset that may be inside wrappers."""
    inner = dataset_cfg.get("source") or dataset_cfg.get("dataset")
    return unwrap_dataset_config(inner) if inner else dataset_cfg


def get_pipeline(dataset_cfg: Any) -> list[Any]:
    """Return the transform configs of a dataset's config."""
    return dataset_cfg.get("pipeline") or unwrap_dataset_config(dataset_cfg).get("pipeline", [])


def get_test_pipeline(cfg: Config) -> list[Any]:
    """Return the pipeline of the test loader, or else of the validation loader."""
    loaders = iter_loader_configs(cfg, "test", "val")
    return next((get_pipeline(loader.dataset) for loader in loaders), [])


def get_classifier_config(cfg: Config) -> ConfigDict:
    """Return the classifier's config, without a wrapper for test-time augmentation."""
    return cfg.model.get("module", cfg.model)


def get_preprocessor_config(cfg: Config) -> ConfigDict:
    """Return the data preprocessor's config, from the model or from the top level."""
    return get_classifier_config(cfg).get("data_preprocessor") or cfg.get("data_preprocessor") or {}


def list_initial_checkpoints(cfg: Config) -> list[str]:
    """List the checkpoints that a new run takes weights from."""
    init_cfgs = []
    for module_cfg in (cfg.model, cfg.model.get("backbone") or {}):
        init_cfg = module_cfg.get("init_cfg") or []
        init_cfgs += init_cfg if isinstance(init_cfg, list) else [init_cfg]
    paths = [cfg.get("finetune_from"), cfg.get("load_from")]
    return list(filter(None, [*paths, *(init_cfg.get("checkpoint") for init_cfg in init_cfgs)]))


def to_plain_data(value: Any) -> Any:
    """Convert `value` to tensors and built-in types, which are all that a safe load accepts."""
    if isinstance(value, Mapping):
        return {key: to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_data(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor | str | int | float | None):
        return value
    return getattr(value, "__name__", None) or str(value)
