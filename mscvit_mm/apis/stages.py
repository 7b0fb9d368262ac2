"""Running one stage of a plan."""

import contextlib
import copy
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmengine.dist import barrier, is_main_process
from mmengine.hooks import Hook

from mscvit_mm.checkpoint.io import (
    hash_weights,
    read_checkpoint,
    read_metadata,
    remove_shared_backbone,
)
from mscvit_mm.checkpoint.work_dir import find_latest_checkpoint
from mscvit_mm.datasets.transforms.input_spec import InputSpec
from mscvit_mm.engine import MSCViTRunner
from mscvit_mm.engine.stage import StageContext, TrainResult
from mscvit_mm.evaluation.complexity import measure_complexity
from mscvit_mm.models import get_network_name
from mscvit_mm.models.builder import get_model_config
from mscvit_mm.planning.plan import RunPlan, Stage
from mscvit_mm.tasks import get_task
from mscvit_mm.utils.config import unwrap_dataset_config
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.errors import UserError

from .outputs import Report, StageResult, pool_evaluations
from .setup import build_runner
from .summary import SummaryHook, create_previews, describe_preprocessing, warn_of_downscaling


def run_stage(
    plan: RunPlan,
    stage: Stage,
    previous: Sequence[StageResult],
    hooks: Sequence[Hook],
    start_time: float,
) -> StageResult:
    """Train the model of one stage, and write its `output_file`.

    Args:
        plan: The plan.
        stage: One of its stages.
        previous: The results of the stages before it.
        hooks: Further hooks for its runner.
        start_time: The `time.monotonic` from which its duration counts.

    Returns:
        The result.

    Raises:
        TrainingPaused: If the time limit is reached first.
    """
    cfg = copy.deepcopy(stage.cfg)
    context = StageContext(plan.options.get_saved_options(), stage.output_file.name, start_time)
    # A probe chooses its penalty anew, so it is calibrated on its own cross-validated logits.
    if stage.inherits_calibration and get_task(cfg.model.get("type")).is_iterative:
        pooled = pool_evaluations(previous)
        cfg.update(temperature=pooled.temperature, thresholds=list(pooled.thresholds.values()))
    if stage.initial_weights:
        barrier()
        digest = hash_weights(read_checkpoint(stage.initial_weights))
        saved = read_metadata(stage.output_file) if stage.output_file.is_file() else None
        if saved and saved.scored_digest == digest:
            training = replace(previous[-1].training, seconds=saved.refit_seconds or 0)
            return StageResult(stage, training, previous[-1].report)
        cfg.resume = _discard_outdated_refit(stage.directory, digest)
        context = replace(context, parent=previous[-1].training, parent_digest=digest)
    if stage.title:
        print_message(stage.title)

    runner = build_runner(cfg, stage.manifest)
    for hook in hooks:
        runner.register_hook(hook)
    if not stage.initial_weights:
        refit_steps = sum(other.step_count for other in plan.stages if other.initial_weights)
        runner.register_hook(SummaryHook(stage, refit_steps))
    training = runner.run_stage(context)
    runner.visualizer.close()
    result = StageResult(stage, training, _create_report(runner, stage, training))

    barrier()
    if stage is plan.stages[-1] and not runner.task.is_iterative and is_main_process():
        for fold in (other for other in plan.stages if other.is_fold):
            remove_shared_backbone(fold.output_file, stage.output_file)
    if stage.initial_weights and is_main_process():  # Its directory is temporary.
        (stage.directory / stage.output_file.name).replace(stage.output_file)
        shutil.rmtree(stage.directory)
    return result


def _discard_outdated_refit(directory: Path, parent_digest: str) -> bool:
    """Delete a refit whose parent has been trained further since. Return whether one remains."""
    if is_main_process():
        latest = find_latest_checkpoint(directory)
        if not latest or read_metadata(latest).scored_digest != parent_digest:
            shutil.rmtree(directory, ignore_errors=True)
    barrier()
    return find_latest_checkpoint(directory) is not None


def _create_report(runner: MSCViTRunner, stage: Stage, training: TrainResult) -> Report:
    cfg = runner.cfg
    dataset_name = unwrap_dataset_config(cfg.train_dataloader.dataset).type.removesuffix("Images")
    metrics = {
        "config": Path(cfg.filename).stem,
        "network": get_network_name(runner.network),
        "dataset": Path(cfg.own_data.path).name if stage.manifest else dataset_name,
        "seed": runner.seed,
        "steps": training.step_count,
        "picked_epoch": training.picked_epoch,
        "temperature": training.temperature,
        "train_seconds": training.seconds,
        "history": training.history,
        "seen_as": describe_preprocessing(runner),
        "warnings": warn_of_downscaling(runner) if stage.manifest else [],
        "notes": [*runner.datasets[0].notes, *training.notes],
        **training.reference_metrics,
    }
    try:
        get_model_config(runner.metadata, stage.output_file)
    except UserError:  # `mscvit compare` cannot build a model with custom modules.
        shape = InputSpec.from_config(cfg, runner.metadata.preprocessing.get("shape")).shape
        with contextlib.suppress(RuntimeError):  # A module may not be traceable.
            metrics["macs"] = measure_complexity(runner.network, shape)["total"].macs
    has_previews = stage.manifest and not stage.initial_weights
    return Report(metrics, training.evaluation, create_previews(runner) if has_previews else {})
