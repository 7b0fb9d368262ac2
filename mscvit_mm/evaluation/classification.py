"""The result of an evaluation with one label for each image."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from mscvit_mm.utils.errors import format_truncated_list

from .metrics import CLASSIFICATION_METRICS, compute_loss
from .results import EvalResult

# From this ratio of the largest class to the smallest, mean recall is the headline metric.
_IMBALANCE_RATIO = 1.5


class ClassificationResult(EvalResult):
    """The result for single-label data. Importing scikit-learn takes a second, so it is lazy."""

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        return softmax(self.logits.astype(float) / (self.temperature or 1), 1)

    @functools.cached_property
    def predictions(self) -> np.ndarray:
        return self.logits.argmax(1)

    @functools.cached_property
    def is_true(self) -> np.ndarray:
        return self.labels[:, None] == np.arange(len(self.classes))

    @functools.cached_property
    def is_predicted(self) -> np.ndarray:
        return self.predictions[:, None] == np.arange(len(self.classes))

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        return {name: f(self.logits, self.labels) for name, f in CLASSIFICATION_METRICS.items()}

    @property
    def is_binary(self) -> bool:
        return len(self.classes) == len(np.unique(self.labels)) == 2

    def summarize(self) -> dict[str, Any]:
        from sklearn.metrics import f1_score

        summary, present = super().summarize(), [row for row in self.per_class if row.images]
        if self.temperature:
            summary["calibrated_loss"] = compute_loss(self.logits / self.temperature, self.labels)
        recalls = np.array([row.sensitivity for row in present], float)
        # The classes' intervals, combined as independent errors.
        errors = np.array([row.sensitivity_interval for row in present], float) - recalls[:, None]
        low, high = (np.linalg.norm(errors, axis=0) / len(present)).tolist()
        sizes = [row.images for row in present]
        f1 = f1_score(self.labels, self.predictions, labels=np.unique(self.labels), average="macro")
        return summary | {
            "top1_interval": self._compute_interval(summary["top1"], slice(None)),
            "majority_top1": 100 * max(sizes) / len(self.labels),
            "mean_recall_interval": [summary["mean_recall"] - low, summary["mean_recall"] + high],
            "leading": "mean_recall" if max(sizes) >= _IMBALANCE_RATIO * min(sizes) else "top1",
            "macro_f1": 100 * float(f1),
            "recall": {row.name: row.sensitivity for row in self.per_class},
        }

    def format_headline(self, summary: Mapping[str, Any]) -> str:
        texts = {}
        for key, name in (("top1", "top-1"), ("mean_recall", "mean per-class recall")):
            low, high = summary[f"{key}_interval"]
            texts[key] = f"{name} {summary[key]:.2f}% (95% interval {low:.1f} to {high:.1f})"
        first, (second,) = texts.pop(summary["leading"]), texts.values()
        return (
            f"{first[0].upper()}{first[1:]} on {self._describe_images(summary)};\n"
            f"{second}. The majority-class baseline is {summary['majority_top1']:.2f}%."
        )

    def list_warnings(self, summary: Mapping[str, Any]) -> list[str]:
        warnings, present = [], [row for row in self.per_class if row.images]
        is_at_chance = summary["mean_recall_interval"][0] <= 100 / len(present)
        if len(present) > 1 and summary["top1"] <= summary["majority_top1"] and is_at_chance:
            warnings.append(
                "The model is no better than always predicting the largest class. Check the "
                "labels, and try --pretrained or a larger --image-size."
            )
        if missed := [row.name for row in present if (row.sensitivity or 0) < 50]:
            remedy = (
                "--balanced"
                if summary["leading"] == "mean_recall"
                else "--pretrained or more --epochs"
            )
            warnings.append(
                f"The model misses most images of {format_truncated_list(missed, 5)}. Try {remedy}."
            )
        return warnings

    @property
    def _threshold_targets(self) -> Sequence[str]:
        # The specificity of a class 'good' is the sensitivity to any of several defects.
        return ("sensitivity", "specificity") if len(self.classes) > 2 else ("sensitivity",)

    def count_confusions(self) -> dict[tuple[int, int], int]:
        """Count the images by (true, predicted) class, with the largest count first."""
        pairs, counts = np.unique([self.labels, self.predictions], axis=1, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return dict(zip(map(tuple, pairs.T[order].tolist()), counts[order].tolist(), strict=True))

    def rank_suspect_labels(self) -> list[int]:
        indices = np.flatnonzero(self.labels != self.predictions)
        label_probabilities = self.probabilities[indices, self.labels[indices]]
        return indices[np.argsort(label_probabilities, kind="stable")].tolist()

    def build_tables(self) -> dict[str, list[list[Any]]]:
        header, probabilities = ["path", "label", "class", "score"], self.probabilities.round(6)
        rows = [
            [name, self.classes[label], self.classes[predicted], values[predicted]]
            for name, label, predicted, values in zip(
                self.names, self.labels, self.predictions, probabilities, strict=True
            )
        ]
        suspects = (
            [*rows[i], probabilities[i, self.labels[i]]] for i in self.rank_suspect_labels()
        )
        return {
            "predictions.csv": self._append_probabilities(header, rows),
            "suspects.csv": [[*header, "label_score"], *suspects],
        }
