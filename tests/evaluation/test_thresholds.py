"""Tests of decision thresholds: their selection, their flags, and the decisions that they make."""

import html
import re
import shlex

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score, precision_recall_curve

from mscvit_mm import Classifier, UserError
from mscvit_mm.cli import _build_parser
from mscvit_mm.cli.arguments import expand_thresholds
from mscvit_mm.evaluation.thresholds import find_threshold, fit_f1_thresholds, format_threshold_flag
from mscvit_mm.tasks import ClassificationTask
from tests.helpers import read_metrics


def sample_logits(seed, scale=1):
    rng = np.random.default_rng(seed)
    is_true = rng.random(200) < 0.3
    return scale * (rng.normal(size=200) + is_true - 1), is_true


@pytest.mark.parametrize("scale", [1, 5])
@pytest.mark.parametrize("target", ["sensitivity", "specificity"])
def test_threshold_just_reaches_target(scale, target):
    for seed in range(10):
        logits, is_true = sample_logits(seed, scale)
        scores, mask = expit(logits), is_true == (target == "sensitivity")
        threshold = find_threshold(scores, is_true, target, 90)
        assert 0.9 <= ((scores >= threshold) == is_true)[mask].mean() < 0.9 + 2 / mask.sum()


@pytest.mark.parametrize("seed", range(5))
def test_multi_label_threshold_maximizes_f1(seed):
    logits, is_true = sample_logits(seed)
    (threshold,) = fit_f1_thresholds(logits[:, None], is_true[:, None])
    precision, recall, _ = precision_recall_curve(is_true, logits)
    expected = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
    assert f1_score(is_true, expit(logits) >= threshold) == pytest.approx(expected)


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.9])
def test_class_is_decided_exactly_from_its_threshold(threshold):
    probabilities = np.random.default_rng(0).dirichlet([0.5] * 3, 300)
    best = (
        ClassificationTask()
        .decide_classes(probabilities, np.array([threshold, np.nan, np.nan]))
        .best
    )
    expected = np.where(probabilities[:, 0] >= threshold, 0, 1 + probabilities[:, 1:].argmax(1))
    np.testing.assert_array_equal(best, expected)


@pytest.mark.parametrize("name", ["a b", "x=1", "-1", "$(reboot)", "it's"])
def test_flag_survives_shell(name):
    arguments = ["export", "model.pth", *shlex.split(format_threshold_flag(name, 1e-5))]
    assert _build_parser().parse_args(arguments).threshold == [(name, 1e-5)]


def test_flag_takes_several_values_before_images():
    arguments = expand_thresholds(["predict", "m.pth", "--threshold", "a=0.1", "b=0.2", "x=1.png"])
    args = _build_parser().parse_args(arguments)
    assert (args.threshold, list(map(str, args.images))) == ([("a", 0.1), ("b", 0.2)], ["x=1.png"])


def test_report_flags_reproduce_rates(trained_run, color_dataset):
    rows = (trained_run / "predictions.csv").read_text().splitlines()[1:]
    paths = [color_dataset / row.partition(",")[0] for row in rows]
    flags = re.findall("<code>(--threshold .*?)</code>", (trained_run / "report.html").read_text())
    points, classifier = (
        read_metrics(trained_run)["thresholds"],
        Classifier(trained_run / "scored.pth"),
    )
    assert list(map(html.unescape, flags)) == [point["flag"] for point in points]
    assert len(points) == 18
    for point in points:
        classifier.thresholds = {point["class"]: point["threshold"]}
        is_true = np.array([path.parent.name == point["class"] for path in paths])
        is_decided = np.array([p["class"] == point["class"] for p in classifier.predict(paths)])
        assert 100 * is_decided[is_true].mean() == pytest.approx(point["sensitivity"])
        assert 100 * (~is_decided[~is_true]).mean() == pytest.approx(point["specificity"])


@pytest.mark.parametrize(
    ("thresholds", "message"), [({"pink": 0.5}, "no class 'pink'"), ({"red": 90}, "from 0 to 1")]
)
def test_invalid_threshold_is_refused(trained_run, thresholds, message):
    with pytest.raises(UserError, match=message):
        Classifier(trained_run / "model.pth", thresholds=thresholds)
