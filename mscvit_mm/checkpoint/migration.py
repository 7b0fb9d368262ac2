"""Migration of the checkpoints, configs and splits of earlier releases, applied as they are read.

No other module knows an earlier format.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine import Config

from mscvit_mm.utils.overwrite import has_run_records, record_output


def migrate_config(cfg: Config) -> None:
    """Update a run's saved config in place."""
    train_cfg = cfg.get("train_cfg") or {}
    if "pause_after" in train_cfg:
        _remove_command_state(cfg)
    if cfg.get("own_data"):
        _migrate_source(cfg.own_data)
    if train_cfg.get("max_steps") and cfg.model.get("type") == "ProbeClassifier":
        # Release 0.4.0 ran a linear probe as one training step at a learning rate of 0.
        cfg.update(train_cfg={"type": "LinearProbeLoop"}, optim_wrapper={}, param_scheduler=None)


def _remove_command_state(cfg: Config) -> None:
    """Remove what releases 0.1.0 and 0.2.0 saved of the command that wrote the config."""
    del cfg.train_cfg["pause_after"]
    if cfg.train_cfg.get("max_epochs"):
        cfg.train_cfg.max_steps = None
    if cfg.get("own_data"):
        cfg.own_data = {"path": cfg.own_data}
    if cfg.get("resume"):
        cfg.resume, cfg.load_from = False, None
    for key in ("val_evaluator", "test_evaluator"):
        cfg[key] = cfg.get(key) and [metric for metric in cfg[key] if metric.type != "Outcomes"]
    if cfg.train_dataloader.get("batched"):  # Those releases ignored a batched loader's pipeline.
        cfg.train_dataloader.dataset.pop("pipeline", None)


def _migrate_source(source: dict[str, Any]) -> None:
    source.setdefault("multi_label", False)  # Up to release 0.5.0, 'a|b' was a class name.
    if "encoding" in source:
        return
    # Up to release 0.4.0, a table that was not Unicode was read as Windows-1252.
    path, source["encoding"] = Path(source["path"]), None
    tables = [*path.glob("*.[ct]sv"), *path.glob("train*/*.[ct]sv")] if path.is_dir() else [path]
    for table in tables:
        if table.is_file() and table.suffix.lower() != ".xlsx":
            try:
                (content := table.read_bytes()).decode(json.detect_encoding(content))
            except UnicodeError:
                source["encoding"] = "cp1252"


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Update a loaded checkpoint in place."""
    settings = checkpoint.get("settings")
    if not (isinstance(settings, dict) and settings):
        return
    # Before `by_rule` existed, the heuristics always chose both values.
    settings.setdefault("by_rule", ["strength", "weight_decay"])
    if checkpoint.get("format_version") == 1:
        checkpoint["recipe"]["folds"] = settings.pop("folds", None)
        for key in [key for key in settings if key.endswith(".num_classes")]:
            del settings[key]
        settings["pipeline"] = settings.get("pipeline") or []
        if "best" in checkpoint.get("progress", {}):
            best = checkpoint["progress"]["best"]
            best["state_dict"] = best.pop("weights", None)
    if settings.get("model.type") == "ProbeClassifier":  # See `migrate_config`.
        prefixes = ("steps", "batch", "optim", "precision", "param_scheduler", "train_cfg")
        settings.pop("temperature", None)  # A final model inherited that of its folds.
        for key in [key for key in settings if key.startswith(prefixes)]:
            del settings[key]


def migrate_split(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `split.json` with every key of today's schema.

    The splits of releases 0.1.0 and 0.2.0 have no groups, file digests or source.
    """
    if isinstance(content.get("trained_on"), list):
        content["trained_on"] = " ".join(content["trained_on"])
        for split in ("train", "val", "test"):
            content[split] = [[*row, group, ""] for group, row in enumerate(content.get(split, []))]
    if content.get("source"):
        _migrate_source(content["source"])
    defaults: dict[str, Any] = {"val_is_made": False, "notes": [], "duplicates": []}
    return defaults | {"digest": None, "source": None, "pictures": "", "cleared": ""} | content


def find_root_without_source(path: Path, root: str | None, dataset: Mapping[str, Any]) -> Path:
    """Locate the images of a split that does not record its source.

    Args:
        path: The directory or label table that the user named.
        root: The value of `--data` beside a label table.
        dataset: `CheckpointMetadata.dataset` of the run.

    Returns:
        The directory that the split's paths are relative to.
    """
    return path if path.is_dir() else Path(root or dataset["root"])


def add_dataset_identity(settings: Mapping[str, Any], dataset: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with a `data` entry: the dataset's root where format 1 has no digest."""
    return {"data": dataset["root"], **settings}


def adopt_unrecorded_outputs(directory: Path) -> None:
    """Make the outputs of a run up to release 0.4.0, which kept no ledger, replaceable.

    Its tables may have been edited, so they are kept under another name.
    """
    if has_run_records(directory):
        return
    for path in (directory / "predictions.csv", directory / "suspects.csv"):
        if path.is_file() and not path.with_suffix(".old.csv").exists():
            path.rename(path.with_suffix(".old.csv"))
    for path in (directory / "metrics.json", directory / "report.html"):
        if path.is_file():
            record_output(path)
