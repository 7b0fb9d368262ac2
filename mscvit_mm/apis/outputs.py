"""The outputs of a run or a test: `metrics.json`, the CSV tables and `report.html`."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import is_main_process

from mscvit_mm.checkpoint.migration import adopt_unrecorded_outputs
from mscvit_mm.checkpoint.work_dir import MODEL_FILE, SCORED_FILE, contains_checkpoints
from mscvit_mm.datasets.splitting.manifest import SPLIT_FILE
from mscvit_mm.engine.stage import TrainResult
from mscvit_mm.evaluation.report import write_report
from mscvit_mm.evaluation.results import EvalResult
from mscvit_mm.planning.plan import Stage
from mscvit_mm.tasks import Task, get_task
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.errors import format_truncated_list
from mscvit_mm.utils.files import format_csv_row, format_json
from mscvit_mm.utils.overwrite import check_output_path, write_output

METRICS_FILE = "metrics.json"
RESULT_FILES = (METRICS_FILE, "report.html", "predictions.csv", "suspects.csv")
_REFIT_NOTE = (
    f"The metrics are those of {SCORED_FILE}, which was not trained on the validation images. "
    f"{MODEL_FILE} was then refitted on those too, and is the model to use"
)


@dataclass(frozen=True)
class Report:
    """The content of a directory's output files.

    Attributes:
        metrics: The entries of `metrics.json` that do not come from `evaluation`.
        evaluation: The result on held-out images, if there are any.
        previews: Some network inputs of each split, by the split's title.
    """

    metrics: Mapping[str, Any]
    evaluation: EvalResult | None
    previews: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class StageResult:
    """A finished stage, with its outcome and its report."""

    stage: Stage
    training: TrainResult
    report: Report


def check_work_dir(
    work_dir: Path, inputs: Sequence[str | Path] = (), is_resumed: bool = False
) -> None:
    """Check every output of a work directory and of its folds, before any work is done.

    Args:
        work_dir: The directory.
        inputs: Files that the command reads.
        is_resumed: Whether the directory's own run is resumed.

    Raises:
        UserError: If an output would replace an input, a user's file or an edit.
    """
    for directory in (work_dir, *work_dir.glob("fold_[0-9]*")):
        if is_resumed and is_main_process() and contains_checkpoints(directory):
            adopt_unrecorded_outputs(directory)
        for name in RESULT_FILES + (SPLIT_FILE,) * (not is_resumed) if is_main_process() else ():
            check_output_path(directory / name, inputs)


def write_outputs(directory: Path, report: Report) -> dict[str, Any]:
    """Print a report's headline, and write its files.

    Args:
        directory: The output directory.
        report: The content.

    Returns:
        The content of `metrics.json`.
    """
    evaluation = report.evaluation
    metrics = {**(evaluation.summarize() if evaluation else {}), **report.metrics}
    metrics["warnings"] = [
        *(evaluation.list_warnings(metrics) if evaluation else ()),
        *metrics.get("warnings", ()),
    ]
    if not is_main_process():
        return metrics
    for warning in metrics["warnings"]:
        print_message(f"Warning: {warning}")
    if evaluation:
        print_message(evaluation.format_headline(metrics))
        for name, rows in evaluation.build_tables().items():
            write_output(directory / name, "".join(map(format_csv_row, rows)))
    if teacher := metrics.get("teacher"):
        ratio = teacher["macs"] / teacher["student_macs"]
        print_message(f"The teacher gets {teacher['top1']:.2f}% top-1, with {ratio:.0f}x the MACs.")
    write_output(directory / METRICS_FILE, format_json(metrics))
    write_report(directory / "report.html", metrics, evaluation, report.previews)
    return metrics


def write_run_outputs(work_dir: Path, results: Sequence[StageResult]) -> dict[str, Any]:
    """Write the outputs of a whole run.

    Args:
        work_dir: The run's directory.
        results: The results of all its stages.

    Returns:
        The content of `metrics.json`.
    """
    first, last = results[0], results[-1]
    report = _create_cross_validation_report(results) if first.stage.is_fold else first.report
    totals: dict[str, Any] = {"train_seconds": sum(result.training.seconds for result in results)}
    if last.stage.initial_weights:
        notes = [*report.metrics["notes"], _REFIT_NOTE]
        totals |= {"later_steps": last.stage.step_count, "notes": notes}
    metrics = write_outputs(work_dir, replace(report, metrics={**report.metrics, **totals}))
    if last.stage.initial_weights:
        print_message(f"{_REFIT_NOTE}.")
    return metrics


def _get_task(result: StageResult) -> Task:
    labels = result.training.evaluation.labels if result.training.evaluation else np.zeros(0)
    return get_task(result.stage.cfg.model.get("type"), is_multi_label=labels.ndim > 1)


def pool_evaluations(results: Sequence[StageResult]) -> EvalResult:
    """Pool the validation results of stages, with the one calibration that fits them all."""
    evaluations = [result.training.evaluation for result in results if result.training.evaluation]
    if len(evaluations) == 1:
        return evaluations[0]
    pooled, task = type(evaluations[0]).concatenate(evaluations), _get_task(results[0])
    if all(evaluation.temperature for evaluation in evaluations):
        pooled = replace(pooled, temperature=task.fit_temperature(pooled.logits, pooled.labels))
    thresholds = task.fit_thresholds(pooled.logits, pooled.labels)
    return replace(pooled, thresholds=dict(zip(pooled.classes, thresholds, strict=False)))


def _create_cross_validation_report(results: Sequence[StageResult]) -> Report:
    *folds, final = results
    task, fold_metrics = _get_task(folds[0]), [fold.report.metrics for fold in folds]
    evaluations = [fold.training.evaluation for fold in folds if fold.training.evaluation]
    scores = [evaluation.metrics[task.primary_metric] for evaluation in evaluations]
    notes = [
        f"The metrics are those of {len(folds)} models, each on the fold that it did not train on. "
        f"{MODEL_FILE} was then trained on all folds, with the same recipe",
        *(note for note in final.report.metrics["notes"] if not note.startswith("No validation")),
    ]
    pooled = pool_evaluations(folds)
    if missing := [row.name for row in pooled.per_class if not row.images]:
        notes.append(f"No validation images in any fold for: {format_truncated_list(missing, 10)}")
    if given_validation := final.training.evaluation:
        notes.append(
            f"The given validation split was in no fold; {MODEL_FILE} gets "
            f"{given_validation.metrics[task.primary_metric]:.2f}% "
            f"{task.primary_metric_name} on it"
        )
        print_message(notes[-1])
    keys = ("config", "network", "dataset", "seed", "steps", "temperature", "seen_as", "warnings")
    metrics = {key: final.report.metrics[key] for key in keys} | {
        "split": f"{len(folds)}-fold cross-validation",
        "folds": scores,
        f"{task.primary_metric}_std": statistics.stdev(scores),
        "fold_histories": [fold["history"] for fold in fold_metrics if fold["history"]],
        "notes": notes,
    }
    if teachers := [fold["teacher"] for fold in fold_metrics if "teacher" in fold]:
        sizes = [len(evaluation.labels) for evaluation in evaluations]
        top1 = float(np.average([teacher["top1"] for teacher in teachers], weights=sizes))
        metrics["teacher"] = teachers[0] | {"top1": top1}
    return Report(metrics, pooled, folds[0].report.previews)
