"""A table and plots that compare runs, optionally with the results reported in the paper."""

import csv
import json
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mscvit_mm.checkpoint.io import get_state_dict, read_checkpoint, read_metadata
from mscvit_mm.checkpoint.migration import add_dataset_identity
from mscvit_mm.checkpoint.work_dir import SCORED_FILE
from mscvit_mm.deploy.saved_model import SavedModel
from mscvit_mm.engine.settings import LENGTH_SETTINGS, find_changed_settings
from mscvit_mm.evaluation.complexity import measure_complexity
from mscvit_mm.models import get_network_name
from mscvit_mm.tasks import MultiLabelTask, get_task
from mscvit_mm.utils.errors import UserError, format_truncated_list
from mscvit_mm.utils.files import create_output_directory
from mscvit_mm.utils.fonts import select_font
from mscvit_mm.utils.overwrite import check_output_path, open_output, write_output

# The paper's top-1 tables (Zhang and Zhang, 2025), in millions of parameters and GMACs.
_PAPER_RESULTS_PATH = Path(__file__).with_name("paper_results.csv")
# The size of a custom dataset's training split varies slightly with the seed or the fold, and
# these settings depend on that size.
_SPLIT_DEPENDENT_SETTINGS = ("images", "batch", "train_cfg.max_steps", *LENGTH_SETTINGS)
_SECONDARY_METRIC_COLUMNS = {
    "mean_recall": "mean recall",
    "macro_f1": "macro F1",
    "auc": "AUC",
    "majority_top1": "largest class",
}
_BUFFER_PATTERN = re.compile(r"\.(running_mean|running_var|num_batches_tracked)$")
_X_AXIS_LABELS = {"params": "parameters (M)", "macs": "GMACs", "minutes": "training time (min)"}


@dataclass
class ComparisonRow:
    """A group of runs that differ only in their seed or fold, or a result from the paper.

    Attributes:
        name: The display name.
        dataset: The dataset's name.
        split: The evaluation split, with its image count for runs.
        accuracies: The top-1 accuracy or the mAP of each run, in percent.
        params: The parameter count, in millions.
        macs: The GMACs of one pass, or None if they are unknown.
        minutes: The mean training time, or None for a result from the paper.
        validation_curve: The first run's (minutes, top-1 accuracy) at each validation.
        differences: The settings that differ from those of other rows on the same dataset.
        secondary_metrics: The mean of each of `_SECONDARY_METRIC_COLUMNS`, if every run has it.
    """

    name: str
    dataset: str
    split: str
    accuracies: list[float]
    params: float
    macs: float | None
    minutes: float | None = None
    validation_curve: Sequence[tuple[float, float]] = ()
    differences: str = ""
    secondary_metrics: Sequence[float | None] = (None,) * len(_SECONDARY_METRIC_COLUMNS)

    @property
    def is_from_paper(self) -> bool:
        return self.minutes is None

    @property
    def accuracy_std(self) -> float | None:
        """The standard deviation of `accuracies`, or None for a single run."""
        return statistics.stdev(self.accuracies) if len(self.accuracies) > 1 else None


def _read_run(work_dir: Path) -> dict[str, Any]:
    """Read a run's metrics, and add its evaluated checkpoint, its settings and its directory."""
    model_path = work_dir / "model.pth"
    if not (model_path.is_file() and (work_dir / "metrics.json").is_file()):
        raise UserError(f"{work_dir} is not a finished run: it lacks model.pth or metrics.json.")
    try:
        metrics = json.loads((work_dir / "metrics.json").read_bytes())
        if "split" not in metrics:  # Trained with --no-validate.
            latest = max(work_dir.glob("test*/metrics.json"), key=lambda p: p.stat().st_mtime_ns)
            metrics = json.loads(latest.read_bytes()) | metrics
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read the evaluation metrics of {work_dir}. Run: mscvit test {model_path}"
        ) from error
    if "later_steps" in metrics:  # The metrics are those of the model before the refit.
        model_path = work_dir / SCORED_FILE
    metadata = read_metadata(model_path)
    options, settings = metadata.options, add_dataset_identity(metadata.settings, metadata.dataset)
    settings |= {name: options.get(name) for name in ("limit", "patience", "folds")}
    return {**metrics, "model_path": model_path, "settings": settings, "directory": work_dir}


def _find_differing_settings(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """List the keys that differ, except the seed and those that depend on the seed or fold."""
    keys = [
        key
        for key in find_changed_settings(first, second)
        if key not in ("seed", "labels", "by_rule")
    ]
    if "images" not in keys or "data" in keys:
        return keys
    epoch_counts = (
        settings.get("steps", 0) * settings.get("batch", 0) / settings["images"]
        for settings in (first, second)
    )
    has_same_epochs = first.get("train_cfg.max_epochs") and "train_cfg.max_epochs" not in keys
    if not (has_same_epochs or "steps" not in keys or math.isclose(*epoch_counts, rel_tol=0.02)):
        return keys
    explicit_keys = {
        key for key in LENGTH_SETTINGS[1:] if key.rpartition(".")[2] not in first["by_rule"]
    }
    return [key for key in keys if key in explicit_keys or key not in _SPLIT_DEPENDENT_SETTINGS]


def _format_differences(settings: dict[str, Any], other_settings: Sequence[dict[str, Any]]) -> str:
    """Format the entries of `settings` that differ from any of `other_settings`."""
    keys = dict.fromkeys(
        key for other in other_settings for key in _find_differing_settings(settings, other)
    )
    # If a module's type differs, its arguments are redundant.
    prefixes = tuple(key.removesuffix("type") for key in keys if key.endswith(".type"))
    listed_keys = [key for key in keys if key.endswith(".type") or not key.startswith(prefixes)]
    return format_truncated_list((f"{key}={settings.get(key)!s:.70}" for key in listed_keys), 6)


def _compute_mean(values: Sequence[Any]) -> float | None:
    """Return the mean of `values`, or None if any value is None."""
    return None if None in values else statistics.mean(values)


def _measure_model(run: dict[str, Any]) -> tuple[str, int, int | None]:
    """Return a run's network name, its parameter count and its MACs."""
    try:
        model = SavedModel.load(run["model_path"])
    except UserError:  # A checkpoint cannot import custom modules, so the run recorded its MACs.
        state = get_state_dict(read_checkpoint(run["model_path"]))
        counts = (t.numel() for name, t in state.items() if not _BUFFER_PATTERN.search(name))
        return run.get("network", "custom model"), sum(counts), run.get("macs")
    cost = measure_complexity(model.network, model.input_spec.shape)["total"]
    return get_network_name(model.network), cost.params, cost.macs


def build_run_rows(work_dirs: Sequence[Path]) -> list[ComparisonRow]:
    """Summarize finished runs.

    Args:
        work_dirs: The work directories. A cross-validation is one run, with its pooled metrics.

    Returns:
        One row for each group of runs that differ only in their seed or fold.

    Raises:
        UserError: If a run is unfinished or has no evaluation metrics.
    """
    groups: list[list[dict[str, Any]]] = []
    for run in map(_read_run, dict.fromkeys(path.resolve() for path in work_dirs)):
        for group in groups:
            if group[0]["split"] == run["split"] and not _find_differing_settings(
                group[0]["settings"], run["settings"]
            ):
                group.append(run)
                break
        else:
            groups.append([run])
    rows = []
    for runs in groups:
        first = runs[0]
        task = get_task(is_multi_label=MultiLabelTask.primary_metric in first)
        validation_key = f"val_{task.primary_metric}"
        other_runs = [
            group[0]
            for group in groups
            if group is not runs and group[0]["dataset"] == first["dataset"]
        ]
        network_name, params, macs = _measure_model(first)
        is_name_ambiguous = any(run["config"] == first["config"] for run in other_runs)
        name = first["config"] + (f" ({first['directory'].name})" if is_name_ambiguous else "")
        rows.append(
            ComparisonRow(
                name=f"{name}: {network_name}",
                dataset=first["dataset"],
                split=f"{first['split']} ({first['num_images']:,})" + ", mAP" * task.is_multi_label,
                accuracies=[run[task.primary_metric] for run in runs],
                params=params / 1e6,
                macs=macs and macs / 1e9,
                minutes=statistics.mean(run["train_seconds"] for run in runs) / 60,
                validation_curve=[
                    (entry["seconds"] / 60, entry[validation_key])
                    for entry in first.get("history", ())
                    if validation_key in entry
                ],
                secondary_metrics=[
                    _compute_mean([run.get(key) for run in runs])
                    for key in _SECONDARY_METRIC_COLUMNS
                ],
                differences=_format_differences(
                    first["settings"], [run["settings"] for run in other_runs]
                ),
            )
        )
    return rows


def read_paper_rows(datasets: set[str]) -> list[ComparisonRow]:
    """Return one row for each result that the paper reports on one of `datasets`."""
    with _PAPER_RESULTS_PATH.open() as file:
        records = list(csv.DictReader(file))
    return [
        ComparisonRow(
            record["model"],
            dataset,
            "test",
            [float(record[dataset])],
            float(record["params"]),
            float(record["macs"]),
        )
        for dataset in sorted(datasets)
        for record in records
        if dataset in list(record)[3:] and record[dataset]
    ]


def _escape_markdown(text: str) -> str:
    """Escape the Markdown and HTML syntax in `text`, and collapse its whitespace."""
    return re.sub(r"([\\`*\[\]<>|&]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def format_markdown_table(rows: Sequence[ComparisonRow]) -> str:
    """Format `rows` as a Markdown table with footnotes."""
    lines = [
        "| model | data | split | top-1 (%) | runs | parameters (M) | GMACs | minutes "
        f"| {' | '.join(_SECONDARY_METRIC_COLUMNS.values())} | differs in |",
        "| --- " * (9 + len(_SECONDARY_METRIC_COLUMNS)) + "|",
    ]
    for row in rows:
        std_suffix = "" if row.accuracy_std is None else f" ± {row.accuracy_std:.2f}"
        cells = [
            _escape_markdown(row.name) + (" (paper's figure)" if row.is_from_paper else ""),
            _escape_markdown(row.dataset),
            row.split,
            f"{statistics.mean(row.accuracies):.2f}{std_suffix}",
            "" if row.is_from_paper else str(len(row.accuracies)),
            f"{row.params:.{1 if row.is_from_paper else 2}f}",
            "" if row.macs is None else f"{row.macs:.{1 if row.is_from_paper else 3}f}",
            "" if row.minutes is None else f"{row.minutes:.1f}",
            *("" if value is None else f"{value:.2f}" for value in row.secondary_metrics),
            _escape_markdown(row.differences),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    if any(row.accuracy_std is not None for row in rows):
        lines.append("\n± is the standard deviation over runs.")
    if any(row.is_from_paper for row in rows):
        lines.append("\nThe paper counts 1000 classes and excludes attention products.")
    return "\n".join(lines) + "\n"


def _plot_accuracy(rows: Sequence[ComparisonRow], x_attribute: str, path: Path) -> None:
    """Write a PNG of accuracy against the rows' `x_attribute`, with one subplot per dataset."""
    from matplotlib.figure import Figure

    datasets = list(dict.fromkeys(row.dataset for row in rows))
    figure = Figure(figsize=(8, 5 * len(datasets)), layout="constrained")
    for axes, dataset in zip(
        figure.subplots(len(datasets), squeeze=False)[:, 0], datasets, strict=True
    ):
        handles = {}
        for row in rows:
            if row.dataset != dataset or (x := getattr(row, x_attribute)) is None:
                continue
            y = statistics.mean(row.accuracies)
            if row.is_from_paper:
                handles["reported in the paper"] = axes.plot(x, y, "o", mfc="none", color="gray")[0]
                axes.annotate(
                    row.name, (x, y), (4, 3), textcoords="offset points", size=7, color="gray"
                )
            else:
                point = axes.errorbar(x, y, row.accuracy_std, fmt="o", capsize=3)
                handles[row.name] = point
                if x_attribute == "minutes" and row.validation_curve:
                    curve = zip(*row.validation_curve, strict=True)
                    axes.plot(*curve, ".-", c=point[0].get_color(), alpha=0.4)
        axes.set(xlabel=_X_AXIS_LABELS[x_attribute], ylabel="top-1 (%)")
        text, font = select_font(dataset)
        axes.set_title(text, **font)
        axes.set_xlim(0, axes.get_xlim()[1] * 1.1)
        axes.grid(alpha=0.25)
        legend = axes.legend(handles.values(), ["-"] * len(handles), fontsize=8)
        for label, (text, font) in zip(legend.get_texts(), map(select_font, handles), strict=True):
            label.set(text=text, **font)
    with open_output(path, "compare") as file:
        figure.savefig(file, format="png", dpi=110)


def compare_runs(
    work_dirs: Sequence[Path], output_directory: Path, include_paper: bool = False
) -> str:
    """Write `table.md`, and plots of accuracy against parameters, GMACs and training time.

    Args:
        work_dirs: The work directories of finished runs.
        output_directory: The directory to write to.
        include_paper: Whether to add the paper's results on the same datasets.

    Returns:
        The table, in Markdown.

    Raises:
        UserError: If a run is unfinished or has no metrics, or the output cannot be written.
    """
    rows = build_run_rows(work_dirs)
    if include_paper:
        rows += read_paper_rows({row.dataset for row in rows})
    table = format_markdown_table(rows)
    check_output_path(output_directory / "table.md", kind="compare")
    create_output_directory(output_directory)
    write_output(output_directory / "table.md", table, "compare")
    for x_attribute in _X_AXIS_LABELS:
        _plot_accuracy(rows, x_attribute, output_directory / f"accuracy_by_{x_attribute}.png")
    return table
