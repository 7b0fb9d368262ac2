"""The result of an evaluation with any number of labels for each image."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit, log_expit

from mscvit_mm.utils.errors import format_truncated_list

from .metrics import compute_wilson_interval
from .results import EvalResult
from .thresholds import DEFAULT_THRESHOLD

_BOOTSTRAP_COUNT = 200
_CHANCE_AUC = 60


class MultiLabelResult(EvalResult):
    """The result for multi-label data. Importing scikit-learn takes a second, so it is lazy."""

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        return expit(self.logits.astype(float) / (self.temperature or 1))

    @functools.cached_property
    def is_true(self) -> np.ndarray:
        return self.labels.astype(bool)

    @functools.cached_property
    def class_thresholds(self) -> list[float]:
        """The threshold of each class."""
        return [self.thresholds.get(name, DEFAULT_THRESHOLD) for name in self.classes]

    @functools.cached_property
    def is_predicted(self) -> np.ndarray:
        return self.probabilities >= self.class_thresholds

    @functools.cached_property
    def average_precisions(self) -> list[float | None]:
        """Each class's AP in percent, or None if it has no image."""
        from sklearn.metrics import average_precision_score

        return [
            100 * float(average_precision_score(is_true, logits)) if is_true.any() else None
            for is_true, logits in zip(self.is_true.T, self.logits.T, strict=True)
        ]

    @functools.cached_property
    def _label_losses(self) -> np.ndarray:
        return -log_expit(np.where(self.is_true, self.logits, -self.logits))

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        values = [value for value in self.average_precisions if value is not None]
        return {"mAP": float(np.mean(values or [0])), "loss": float(self._label_losses.mean())}

    def _compute_map_interval(self) -> list[float]:
        """Compute a 95% interval from a Bayesian bootstrap over groups, which drops no class."""
        _, groups = np.unique(self.groups, return_inverse=True)
        rng = np.random.default_rng(0)
        weights = rng.standard_exponential((groups.max() + 1, _BOOTSTRAP_COUNT), np.float32)
        samples = []
        for is_true, logits in zip(self.is_true.T, self.logits.T, strict=True):
            order = np.argsort(-logits, kind="stable")
            if len(ranks := np.flatnonzero(is_true[order])):
                # mypy's time is exponential in the depth of nested array indexing.
                top_indices = order[: ranks[-1] + 1]
                ranked = weights[groups[top_indices]]
                # The weight of the images after one positive image, up to the next.
                totals = np.add.reduceat(ranked, np.r_[0, ranks[:-1] + 1]).cumsum(0)
                precisions = ranked[ranks].cumsum(0) / totals
                samples.append(np.average(precisions, 0, ranked[ranks]))
        error = 196 * float(np.mean(samples, 0).std()) if samples else 0
        # The bootstrap finds no variance in a perfect result, which a proportion's interval covers.
        value = self.metrics["mAP"]
        low, high = compute_wilson_interval(value, max(1, int(self.is_true.sum())))
        return [max(0, min(low, value - error)), min(100, max(high, value + error))]

    def summarize(self) -> dict[str, Any]:
        from sklearn.metrics import f1_score

        summary, is_present = super().summarize(), self.is_true.any(0)
        columns = (summary["classes"], self.average_precisions, self.class_thresholds)
        for row, average_precision, threshold in zip(*columns, strict=True):
            row |= {"ap": average_precision, "threshold": threshold}
        f1 = f1_score(self.is_true, self.is_predicted, average=None, zero_division=0)
        return summary | {
            "mAP_interval": self._compute_map_interval(),
            "chance_mAP": 100 * float(np.mean(self.is_true.mean(0)[is_present].tolist() or [0])),
            "macro_f1": 100 * float(np.mean(f1[is_present].tolist() or [0])),
            "exact_match": 100 * float((self.is_true == self.is_predicted).all(1).mean()),
        }

    def format_headline(self, summary: Mapping[str, Any]) -> str:
        low, high = summary["mAP_interval"]
        return (
            f"mAP {summary['mAP']:.2f}% (95% interval {low:.1f} to {high:.1f}) on "
            f"{self._describe_images(summary)};\nmacro F1 {summary['macro_f1']:.2f}%. "
            f"A constant prediction has an mAP of {summary['chance_mAP']:.2f}%."
        )

    def list_warnings(self, summary: Mapping[str, Any]) -> list[str]:
        names = [
            row.name for row in self.per_class if row.auc is not None and row.auc < _CHANCE_AUC
        ]
        warning = (
            f"The model is hardly better than chance on {format_truncated_list(names, 5)}. Check "
            "the labels, and try --pretrained or a larger --image-size."
        )
        return [warning] if names else []

    def rank_suspect_labels(self) -> list[int]:
        losses = np.where(self.is_true != self.is_predicted, self._label_losses, 0).max(1)
        indices = np.flatnonzero((self.is_true != self.is_predicted).any(1))
        return indices[np.argsort(-losses[indices], kind="stable")].tolist()

    def build_tables(self) -> dict[str, list[list[Any]]]:
        header, suspects = ["path", "label", "classes"], []
        rows = [
            [name, self.join_classes(is_true), self.join_classes(is_predicted)]
            for name, is_true, is_predicted in zip(
                self.names, self.is_true, self.is_predicted, strict=True
            )
        ]
        for index in self.rank_suspect_labels():
            is_wrong = self.is_true[index] != self.is_predicted[index]
            label = int((self._label_losses[index] * is_wrong).argmax())
            score = round(self.probabilities[index, label], 6)
            suspects.append([*rows[index], self.classes[label], score])
        return {
            "predictions.csv": self._append_probabilities(header, rows),
            "suspects.csv": [[*header, "class", "score"], *suspects],
        }
