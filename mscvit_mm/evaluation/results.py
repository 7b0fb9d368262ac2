"""The result of an evaluation, and the statistics that the report derives from it."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from .metrics import Interval, compute_wilson_interval
from .thresholds import find_threshold, format_threshold_flag

_TARGET_PERCENTS = (90, 95, 99)


class ClassMetrics(NamedTuple):
    """One class against the rest, in percent. A metric with an empty denominator is None."""

    name: str
    images: int
    precision: float | None
    sensitivity: float | None
    sensitivity_interval: Interval | None
    specificity: float | None
    specificity_interval: Interval | None
    auc: float | None


@dataclass(frozen=True)
class EvalResult(ABC):
    """A model's outputs on held-out images. A task's subclass derives its metrics from them.

    Attributes:
        split: The name of the split.
        classes: The class names.
        names: The image names.
        labels: The labels, as in `Listing`.
        logits: The logits before calibration, (images, classes).
        groups: Each image's group index. The images of a group are not independent.
        load_image: Returns an image for display, given its index and a minimum side.
        temperature: The divisor that calibrates `logits`, if the model is calibrated.
        evaluator_metrics: The results of the config's evaluator.
        thresholds: A multi-label model's decision thresholds, by class name.
    """

    split: str
    classes: Sequence[str]
    names: Sequence[str]
    labels: np.ndarray
    logits: np.ndarray
    groups: np.ndarray
    load_image: Callable[[int, int], Image.Image]
    temperature: float | None
    evaluator_metrics: Mapping[str, float]
    thresholds: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def concatenate(cls, results: Sequence[Self]) -> Self:
        """Pool the results of several models on disjoint images. The pool is uncalibrated."""
        sources = [(result, index) for result in results for index in range(len(result.labels))]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(result, name) for result in results])
            for name in ("labels", "logits", "groups")
        }
        return replace(
            results[0],
            names=[result.names[index] for result, index in sources],
            load_image=lambda index, side: sources[index][0].load_image(sources[index][1], side),
            temperature=None,
            evaluator_metrics={},
            thresholds={},
            **arrays,
        )

    @property
    @abstractmethod
    def probabilities(self) -> np.ndarray:
        """The calibrated class probabilities, (images, classes)."""

    @property
    @abstractmethod
    def is_true(self) -> np.ndarray:
        """Whether each image is labeled with each class, (images, classes)."""

    @property
    @abstractmethod
    def is_predicted(self) -> np.ndarray:
        """Whether each class is predicted for each image, (images, classes)."""

    @property
    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """The scalar metrics, `loss` among them, which are computed at every validation."""

    @abstractmethod
    def format_headline(self, summary: Mapping[str, Any]) -> str:
        """Format the main entries of `summary`, the result of `summarize`, for the terminal."""

    @abstractmethod
    def list_warnings(self, summary: Mapping[str, Any]) -> list[str]:
        """List the failures that a reader must know of before any metric, each with a remedy."""

    @abstractmethod
    def rank_suspect_labels(self) -> list[int]:
        """List the misclassified images' indices, from the least probable label upwards."""

    @abstractmethod
    def build_tables(self) -> dict[str, list[list[Any]]]:
        """Return the rows of each CSV file to write, by file name."""

    def summarize(self) -> dict[str, Any]:
        """Return the entries of `metrics.json`. Means are over the classes that have images."""
        aucs = [row.auc for row in self.per_class if row.auc is not None]
        return {
            **self.evaluator_metrics,
            **self.metrics,
            "split": self.split,
            "num_images": len(self.labels),
            "num_groups": len(np.unique(self.groups)),
            "auc": float(np.mean(aucs)) if aucs else None,
            "classes": [row._asdict() for row in self.per_class],
            "thresholds": self.operating_points,
        }

    def join_classes(self, mask: np.ndarray) -> str:
        """Join the names of the classes in one row of `is_true` or `is_predicted`."""
        return "|".join(self.classes[label] for label in np.flatnonzero(mask).tolist())

    def _describe_images(self, summary: Mapping[str, Any]) -> str:
        is_grouped = summary["num_groups"] < summary["num_images"]
        groups = f" in {summary['num_groups']:,} groups" if is_grouped else ""
        return f"the {summary['num_images']:,} images{groups} of the {summary['split']} split"

    def _append_probabilities(self, header: list[str], rows: list[list[Any]]) -> list[list[Any]]:
        """Return a table with a further column for each class."""
        columns = [f"p({name})" if name in header else name for name in self.classes]
        pairs = zip(rows, self.probabilities.round(6).tolist(), strict=True)
        return [header + columns, *(row + values for row, values in pairs)]

    def _compute_interval(self, percent: float, mask: np.ndarray | slice) -> Interval:
        """Compute a rate's interval, with Kish's effective sample size for the groups."""
        sizes = np.bincount(self.groups[mask])
        return compute_wilson_interval(percent, float(sizes.sum() ** 2 / (sizes**2).sum()))

    def _compute_rate(self, hits: np.ndarray, mask: np.ndarray) -> tuple[Any, Any]:
        """Compute the percentage of `hits` within `mask`, and its interval."""
        if not mask.any():
            return None, None
        percent = 100 * float(hits[mask].mean())
        return percent, self._compute_interval(percent, mask)

    @functools.cached_property
    def per_class(self) -> list[ClassMetrics]:
        from sklearn.metrics import roc_auc_score

        rows = []
        for label, name in enumerate(self.classes):
            is_true, is_predicted = self.is_true[:, label], self.is_predicted[:, label]
            auc = None
            if is_true.any() and not is_true.all():
                auc = 100 * float(roc_auc_score(is_true, self.probabilities[:, label]))
            precision, _ = self._compute_rate(is_true, is_predicted)
            sensitivity = self._compute_rate(is_predicted, is_true)
            specificity = self._compute_rate(~is_predicted, ~is_true)
            count = int(is_true.sum())
            rows.append(ClassMetrics(name, count, precision, *sensitivity, *specificity, auc))
        return rows

    @property
    def _threshold_targets(self) -> Sequence[str]:
        return ("sensitivity",)

    @functools.cached_property
    def operating_points(self) -> list[dict[str, Any]]:
        """For each class against the rest, the thresholds that reach each target rate."""
        rows = []
        for label, name in enumerate(self.classes):
            is_true, scores = self.is_true[:, label], self.probabilities[:, label]
            targets = self._threshold_targets if 0 < is_true.sum() < len(is_true) else ()
            for target, percent in itertools.product(targets, _TARGET_PERCENTS):
                threshold = find_threshold(scores, is_true, target, percent)
                row = {"class": name, "target": target, "wanted": percent, "threshold": threshold}
                for key, mask in (("sensitivity", is_true), ("specificity", ~is_true)):
                    rate = self._compute_rate((scores >= threshold) == is_true, mask)
                    row[key], row[f"{key}_interval"] = rate
                rows.append(row | {"flag": format_threshold_flag(name, threshold)})
        return rows
