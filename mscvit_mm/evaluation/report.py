"""Rendering of `report.html`, a self-contained page about a training run or an evaluation."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mscvit_mm.utils.console import format_duration, sanitize_text
from mscvit_mm.utils.overwrite import write_output

from .classification import ClassificationResult
from .results import EvalResult

_MAX_MATRIX_CLASS_COUNT = 250
_MAX_SUSPECT_COUNT = 30
_MAX_THRESHOLD_ROW_COUNT = 720
_THUMBNAIL_SIZE = 128
# The legends are HTML in these colors, because a browser has fonts for class names in any script.
_COLORS = ("#2563eb", "#d97706", "#64748b")


def _encode_data_url(image: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.info.clear()  # Reports are shared, so strip metadata such as a JPEG comment.
    image.save(buffer, image_format, quality=90)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _render_plot(draw: Callable[[Any], None], **axes_properties: Any) -> str:
    """Call `draw` on new axes, and return the figure as an SVG data URL."""
    from matplotlib.figure import Figure

    figure, buffer = Figure(figsize=(4, 3.1)), io.BytesIO()
    # Fixed margins: a layout engine would draw the figure twice.
    axes = figure.add_axes((0.23, 0.15, 0.73, 0.81))
    draw(axes)
    axes.set(**axes_properties)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(buffer, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _render_training_plots(histories: Sequence[list[dict[str, float]]]) -> dict[str, str]:
    """Render the loss curves and, if there was validation, the accuracy curves."""

    def render_curves(ylabel: str, **colors: str) -> str:
        def draw_curves(axes: Any) -> None:
            for history in histories:
                for key, color in colors.items():
                    rows = [row for row in history if key in row]
                    epochs, values = [row["epoch"] for row in rows], [row[key] for row in rows]
                    axes.plot(epochs, values, ".-", color=color)

        return _render_plot(draw_curves, xlabel="epoch", ylabel=ylabel)

    plots = {"loss": render_curves("loss", train_loss=_COLORS[2], val_loss=_COLORS[0])}
    for key, name in (("top1", "top-1"), ("mAP", "mAP")):
        if any(f"val_{key}" in row for history in histories for row in history):
            plots[key] = render_curves(f"{name} (%)", **{f"val_{key}": _COLORS[0]})
    return plots


def _render_probability_plots(result: ClassificationResult) -> dict[str, str]:
    """Render the reliability diagram and, for two classes, the ROC and precision-recall curves."""
    from sklearn.metrics import precision_recall_curve, roc_curve

    limits = {"xlim": (-2, 102), "ylim": (-2, 102)}
    curve_inputs = [(result.labels == label, result.probabilities[:, label]) for label in range(2)]

    def draw_reliability(axes: Any) -> None:
        confidences, is_correct = result.probabilities.max(1), result.labels == result.predictions
        bins = np.array_split(np.argsort(confidences), int(np.clip(len(confidences) // 15, 1, 10)))
        axes.plot([0, 100], [0, 100], ":", color=_COLORS[2])
        axes.plot(
            [100 * confidences[indices].mean() for indices in bins],
            [100 * is_correct[indices].mean() for indices in bins],
            "o-",
            color=_COLORS[0],
        )

    def draw_roc(axes: Any) -> None:
        for inputs, color in zip(curve_inputs, _COLORS, strict=False):
            axes.plot(*(100 * rate for rate in roc_curve(*inputs)[:2]), color=color)
        for row in result.operating_points:
            color = _COLORS[list(result.classes).index(row["class"])]
            axes.plot(100 - row["specificity"], row["sensitivity"], "o", color=color, ms=4)

    def draw_precision_recall(axes: Any) -> None:
        for inputs, color in zip(curve_inputs, _COLORS, strict=False):
            precision, recall, _ = precision_recall_curve(*inputs)
            axes.step(100 * recall, 100 * precision, where="post", color=color)

    plots = {
        "reliability": _render_plot(
            draw_reliability, xlabel="predicted probability (%)", ylabel="accuracy (%)", **limits
        )
    }
    if result.is_binary:
        plots["roc"] = _render_plot(
            draw_roc, xlabel="100 − specificity (%)", ylabel="sensitivity (%)", **limits
        )
        plots["precision"] = _render_plot(
            draw_precision_recall, xlabel="recall (%)", ylabel="precision (%)", **limits
        )
    return plots


def _collect_suspects(result: EvalResult) -> list[dict[str, Any]]:
    """Describe the misclassified images whose labels are least probable, with thumbnails."""
    suspects = []
    for index in result.rank_suspect_labels()[:_MAX_SUSPECT_COUNT]:
        image = result.load_image(index, _THUMBNAIL_SIZE)
        image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        predicted_labels = np.flatnonzero(result.is_predicted[index]).tolist()
        suspects.append(
            {
                "image_url": _encode_data_url(image, "jpeg"),
                "name": result.names[index],
                "label": result.join_classes(result.is_true[index]),
                "predictions": {
                    result.classes[label]: 100 * result.probabilities[index, label]
                    for label in predicted_labels
                },
            }
        )
    return suspects


def _select_matrix_classes(result: ClassificationResult) -> list[int]:
    """Select the confusion matrix's classes: all, or those with the most errors if too many."""
    misclassified_labels = result.labels[result.labels != result.predictions]
    error_counts = np.bincount(misclassified_labels, minlength=len(result.classes))
    return sorted(np.argsort(-error_counts, kind="stable")[:_MAX_MATRIX_CLASS_COUNT].tolist())


def write_report(
    path: Path,
    metrics: dict[str, Any],
    evaluation: EvalResult | None,
    previews: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Write the HTML report.

    Args:
        path: The file to write.
        metrics: The content of `metrics.json`.
        evaluation: The result on held-out images, if there are any.
        previews: Sample network inputs as (B, H, W, 3) uint8 arrays, by the split's title.
    """
    import jinja2

    single_label = evaluation if isinstance(evaluation, ClassificationResult) else None
    histories = metrics.get("fold_histories") or list(filter(None, [metrics.get("history")]))
    plots = (_render_training_plots(histories) if histories else {}) | (
        _render_probability_plots(single_label) if single_label else {}
    )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template("report.html.jinja").render(
        metrics=metrics,
        result=evaluation,
        is_single_label=bool(single_label),
        plots=plots,
        colors=_COLORS,
        max_threshold_rows=_MAX_THRESHOLD_ROW_COUNT,
        suspects=evaluation and _collect_suspects(evaluation),
        matrix_classes=single_label and _select_matrix_classes(single_label),
        previews={
            name: [_encode_data_url(Image.fromarray(pixels), "png") for pixels in batch]
            for name, batch in (previews or {}).items()
        },
        format_duration=format_duration,
    )
    write_output(path, sanitize_text(html))
