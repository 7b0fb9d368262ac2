"""`mscvit train`: from a config or a custom dataset to a finished work directory."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config

from mscvit_mm.checkpoint.work_dir import MODEL_FILE, contains_checkpoints, find_latest_checkpoint
from mscvit_mm.datasets.sources.discovery import is_custom_dataset
from mscvit_mm.engine.hooks.stopping import PauseHook, TrainingPaused
from mscvit_mm.planning.options import RunOptions
from mscvit_mm.planning.overrides import apply_overrides
from mscvit_mm.planning.plan import RunPlan, resolve_plan
from mscvit_mm.tasks import DistillationTask, LinearProbeTask, MultiLabelTask
from mscvit_mm.tasks.pretrained import find_pretrained
from mscvit_mm.utils.config import uses_custom_dataset
from mscvit_mm.utils.console import format_duration, print_message
from mscvit_mm.utils.device import HardwareInfo
from mscvit_mm.utils.errors import UserError
from mscvit_mm.zoo import CUSTOM_DATA_CONFIG, list_shipped_configs, load_config

from .data import CustomData, open_custom_data, read_stage_data
from .initial_checkpoint import load_initial_checkpoint
from .outputs import StageResult, check_work_dir, write_outputs, write_run_outputs
from .setup import init_distributed, lock_directory
from .stages import run_stage

_LOW_PROBE_SCORE = 90
_SCRATCH_ADVICE = (
    "Pretrained features suit everyday photos. On other images, such as radar, training from "
    "scratch can be far more accurate: try it without --pretrained."
)


def run_training(source: str, options: RunOptions) -> dict[str, Any]:
    """Train, evaluate, and write the model and its report.

    Args:
        source: A config's path or shipped name, a directory of images, or a label table.
        options: The run options.

    Returns:
        The content of `metrics.json`, or {} if the run was paused.

    Raises:
        UserError: For an error in the files, the options or the machine.
    """
    start_time = time.monotonic()
    cfg, options, data_path = _load_run_config(source, options.download_checkpoints())
    init_distributed(cfg, options)
    work_dir = Path(cfg.work_dir)
    custom_data = open_custom_data(cfg, options, data_path) if uses_custom_dataset(cfg) else None
    check_work_dir(work_dir, [custom_data.source.path] if custom_data else [], bool(options.resume))
    hooks = [PauseHook(60 * options.max_minutes)] if options.max_minutes else []

    with lock_directory(work_dir):
        try:
            plan = create_plan(cfg, options, custom_data)
            results: list[StageResult] = []
            for stage in plan.stages:
                results.append(run_stage(plan, stage, results, hooks, start_time))
                if stage.is_fold:
                    write_outputs(stage.directory, results[-1].report)
                start_time = time.monotonic()
            metrics = write_run_outputs(work_dir, results)
        except TrainingPaused as pause:
            print_message(str(pause))
            return {}
        except KeyboardInterrupt as interrupt:
            can_resume = contains_checkpoints(work_dir)
            advice = "Add --resume to continue." if can_resume else "It had no checkpoint yet."
            raise KeyboardInterrupt(advice) from interrupt

    duration = format_duration(metrics["train_seconds"])
    print_message(f"Done in {duration}. Model and report: {work_dir}")
    if (manifest := plan.stages[-1].manifest) and manifest.splits["test"]:
        print_message(f"The test split is unused. To evaluate: mscvit test {work_dir / MODEL_FILE}")
    score = metrics.get(metrics.get("leading", MultiLabelTask.primary_metric), 100)
    if plan.options.pretrained and score < _LOW_PROBE_SCORE:
        print_message(_SCRATCH_ADVICE)
    return metrics


def create_plan(cfg: Config, options: RunOptions, custom_data: CustomData | None = None) -> RunPlan:
    """Read everything that a run depends on, and resolve it into stages.

    Args:
        cfg: The config, with its `work_dir`.
        options: The run options.
        custom_data: The custom dataset, if the config has one.

    Returns:
        The plan.
    """
    hardware = HardwareInfo.detect()
    # A network that only a checkpoint names must not start a download.
    downloadable = (options.pretrained, options.teacher)
    initial, options = load_initial_checkpoint(cfg, options)
    options.check_compatible()
    if custom_data and options.pretrained:
        network = find_pretrained(options.pretrained, options.pretrained in downloadable)
        cfg = LinearProbeTask().configure(cfg, network, options.image_size)
        options = replace(options, pretrained=network.reference, image_size=cfg.image_size)
    elif custom_data and options.teacher:
        network = find_pretrained(options.teacher, options.teacher in downloadable)
        cfg = DistillationTask().configure(cfg, network)
        options = replace(options, teacher=network.reference)
    is_new = not (initial and initial.is_resumed)
    median_shape = custom_data.estimate_median_shape() if custom_data and is_new else None
    cfg, options = apply_overrides(cfg, options, initial, hardware, median_shape)
    data = read_stage_data(cfg, options, initial, custom_data)
    return resolve_plan(cfg, options, hardware, data)


def _load_run_config(source: str, options: RunOptions) -> tuple[Config, RunOptions, Path | None]:
    """Return the config with its `work_dir`, the options that it implies, and the data's path."""
    path = Path(source).expanduser()
    is_data = source not in list_shipped_configs() and is_custom_dataset(path)
    cfg = load_config(CUSTOM_DATA_CONFIG if is_data else source)
    if not cfg.get("train_dataloader"):
        raise UserError(f"{source} has no train_dataloader.")

    config_directory = Path(cfg.filename).parent
    name = path.resolve().name if is_data and path.is_dir() else Path(source).stem
    configured = (options.cfg_options or {}).get("work_dir") or cfg.get("work_dir")
    if options.resume and find_latest_checkpoint(config_directory):
        configured = config_directory  # A run's saved config, wherever the run has been moved.
    cfg.work_dir = str(options.work_dir or Path(configured or f"work_dirs/{name}"))

    # A run's saved config stands for the flags that created it.
    options = replace(options, work_dir=Path(cfg.work_dir), folds=options.folds or cfg.get("folds"))
    hook = (cfg.get("default_hooks") or {}).get("pretrained")
    if hook and not (options.pretrained or options.teacher):
        flag = "teacher" if cfg.model.get("type") == DistillationTask.model_type else "pretrained"
        options = replace(options, **{flag: hook.weights})
    return cfg, options, path if is_data else options.data
