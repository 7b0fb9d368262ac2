"""The flattened settings that determine a run's result, which resuming and `compare` match."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from mscvit_mm.utils.config import (
    get_pipeline,
    get_test_pipeline,
    list_initial_checkpoints,
    to_plain_data,
)
from mscvit_mm.utils.errors import UserError

if TYPE_CHECKING:
    from .runner import MSCViTRunner

# Keys and hooks that cannot change the result.
_IGNORED_KEYS = ("init_cfg", "with_cp", "num_classes")
_IGNORED_HOOKS = ("logger", "checkpoint", "visualization", "param_scheduler", "epochs")
# Settings that follow a run's length, which a resume may change.
LENGTH_SETTINGS = ("steps", "data_preprocessor.strength", "optim_wrapper.optimizer.weight_decay")
_CHANGEABLE_ON_RESUME = {
    "precision",
    "train_cfg",
    "validation",
    "start",
    "by_rule",
    "temperature",
    "batch_size",
}


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping) or not value:
        yield name, value
        return
    for key, item in value.items():
        if key not in _IGNORED_KEYS:
            yield from _flatten(item, f"{name}.{key}")


def _collect_optimization_settings(runner: MSCViTRunner) -> dict[str, Any]:
    cfg, wrapper = runner.cfg, dict(runner.cfg.optim_wrapper)
    return {
        "batch": runner.train_dataloader.batch_size * runner.world_size,
        "batch_size": cfg.train_dataloader.batch_size,
        "steps": runner.max_iters,
        "optim_wrapper.optimizer": wrapper.pop("optimizer"),
        "optim_wrapper.lr_mults": wrapper.pop("lr_mults", None),
        "precision": [wrapper.pop("type", None), wrapper.pop("dtype", "auto")],
        "optimisation": wrapper,
        "param_scheduler": cfg.get("param_scheduler"),
        "train_cfg": cfg.get("train_cfg"),
    }


def collect_settings(runner: MSCViTRunner) -> dict[str, Any]:
    """Return `CheckpointMetadata.settings` of a run, with nested keys joined by dots."""
    cfg, (dataset, *validation) = runner.cfg, runner.datasets
    hooks = {k: v for k, v in (cfg.get("default_hooks") or {}).items() if k not in _IGNORED_HOOKS}
    settings = {
        "images": len(dataset),
        "classes": dataset.CLASSES,
        "labels": zlib.crc32(dataset.listing.labels.astype("<i8").tobytes()),
        "data": dataset.compute_digest(),
        "dataset": type(dataset).__name__,
        "seed": runner.seed,
        **(_collect_optimization_settings(runner) if runner.task.is_iterative else {}),
        "auto_scale_lr": (cfg.get("auto_scale_lr") or {}).get("enable"),
        "pipeline": get_pipeline(cfg.train_dataloader.dataset),
        "test_pipeline": get_test_pipeline(cfg),
        "sampler": cfg.train_dataloader.get("sampler"),
        "balanced": cfg.train_dataloader.get("balanced"),
        "validation": [split.compute_digest() for split in validation],
        "start": list_initial_checkpoints(cfg),
        "by_rule": sorted(cfg.get("by_rule") or {}),
        "temperature": cfg.get("temperature"),
        "hooks": [*hooks.values(), *(cfg.get("custom_hooks") or [])],
        "model": cfg.get("model"),
        "data_preprocessor": cfg.get("data_preprocessor"),
    }
    return dict(item for k, v in settings.items() for item in _flatten(to_plain_data(v), k))


def find_changed_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """List the keys whose values differ. A missing key counts as None."""
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def check_same_settings(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Check that a resumed run equals the saved one, in every section that was saved.

    Raises:
        UserError: For the first setting that differs.
    """
    sections = {key.partition(".")[0] for key in saved} - _CHANGEABLE_ON_RESUME
    changed = find_changed_settings(saved, current)
    for key in changed:
        follows_length = "steps" in changed and key in LENGTH_SETTINGS
        if key.partition(".")[0] in sections and not follows_length:
            raise make_resume_error(key, saved.get(key), current.get(key))


def make_resume_error(key: str, saved_value: Any, current_value: Any) -> UserError:
    """Create the error for a setting that differs from the checkpoint's."""
    return UserError(
        f"Cannot resume: {key} was {saved_value!s:.60} and is now {current_value!s:.60}.\n"
        "Resume from the config in its work directory, with the same data and number of processes."
    )
