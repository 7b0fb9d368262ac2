"""Tests for the evaluation metrics and `report.html`."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import f1_score, precision_recall_fscore_support, roc_auc_score

from mscvit_mm.apis.outputs import Report, write_outputs
from mscvit_mm.evaluation.calibration import fit_temperature
from mscvit_mm.evaluation.classification import ClassificationResult
from mscvit_mm.evaluation.metrics import compute_wilson_interval
from mscvit_mm.utils.fonts import select_font


def make_result(classes, image_count, group_size=1):
    """Create a result that is calibrated, because its labels are sampled from its probabilities."""
    rng = np.random.RandomState(0)
    probabilities = rng.dirichlet(np.linspace(0.3, 1, len(classes)), image_count)
    labels = (probabilities.cumsum(1) < rng.rand(image_count, 1)).sum(1)
    return ClassificationResult(
        split="val",
        classes=classes,
        names=[f"={index}" for index in range(image_count)],
        labels=labels,
        logits=np.log(probabilities),
        groups=np.arange(image_count) // group_size,
        load_image=lambda *_: Image.new("RGB", (4, 4)),
        temperature=None,
        evaluator_metrics={},
    )


def render_report(result, directory=Path()):
    """Write the outputs of `result` to `directory`, and return the report's HTML."""
    write_outputs(directory, Report(dict(config="x"), result))
    return (directory / "report.html").read_text()


@pytest.fixture(scope="module")
def grouped_result():
    """A result on four imbalanced classes, with 200 images in 40 groups."""
    return make_result(list("abcd"), 200, group_size=5)


@pytest.fixture(scope="module")
def binary_result():
    return make_result(["ok", "defect"], 500)


@pytest.fixture(scope="module")
def markup_output_directory(tmp_path_factory):
    """The outputs for class names with HTML or Jinja syntax, and image names that are formulas."""
    directory = tmp_path_factory.mktemp("markup")
    render_report(make_result(["<b>x", '"><script>', "{{ 1 + 1 }}"], 30), directory)
    return directory


@pytest.mark.parametrize(("correct_count", "count"), [(0, 5), (39, 60), (7, 7), (8011, 10_000)])
def test_wilson_interval_matches_scipy(correct_count, count):
    expected = binomtest(correct_count, count).proportion_ci(method="wilson")
    actual = compute_wilson_interval(100 * correct_count / count, count)
    assert actual == pytest.approx(100 * np.array(expected), abs=1e-3)


def test_per_class_metrics_match_sklearn(grouped_result):
    precision, recall, *_ = precision_recall_fscore_support(
        grouped_result.labels, grouped_result.predictions
    )
    actual = [(row.precision, row.sensitivity) for row in grouped_result.per_class]
    np.testing.assert_allclose(actual, 100 * np.c_[precision, recall])


def test_macro_f1_matches_sklearn(grouped_result):
    expected = f1_score(grouped_result.labels, grouped_result.predictions, average="macro")
    assert grouped_result.summarize()["macro_f1"] == pytest.approx(100 * expected)


def test_auc_matches_sklearn(grouped_result):
    expected = roc_auc_score(grouped_result.labels, grouped_result.probabilities, multi_class="ovr")
    assert grouped_result.summarize()["auc"] == pytest.approx(100 * expected)


def test_specificity_is_true_negative_rate(grouped_result):
    expected = np.mean(grouped_result.predictions[grouped_result.labels != 0] != 0)
    assert grouped_result.per_class[0].specificity == pytest.approx(100 * expected)


def test_imbalanced_classes_select_mean_recall(grouped_result):
    assert grouped_result.summarize()["leading"] == "mean_recall"


def test_interval_counts_groups(grouped_result):
    summary = grouped_result.summarize()
    assert summary["top1_interval"] == compute_wilson_interval(summary["top1"], 40)


def test_binary_report_has_roc_curve(binary_result):
    assert "ROC curve" in render_report(binary_result)


def test_thresholds_reach_target_sensitivity(binary_result):
    assert len(binary_result.operating_points) == 6
    for row in binary_result.operating_points:
        label = binary_result.classes.index(row["class"])
        probabilities = binary_result.probabilities[binary_result.labels == label, label]
        sensitivity = 100 * (probabilities >= row["threshold"]).mean()
        assert row["wanted"] <= sensitivity < row["wanted"] + 1


def test_temperature_corrects_overconfidence():
    result = make_result(list("abc"), 5000)
    assert fit_temperature(3 * result.logits, result.labels) == pytest.approx(3, abs=0.2)


@pytest.mark.filterwarnings("error")
def test_select_font_renders_arbitrary_text():
    """Dollar signs are not parsed as mathtext, and a missing glyph is escaped."""
    from matplotlib.figure import Figure

    figure = Figure()
    text, font = select_font("$5_$10 猫 \U000f0000")
    figure.text(0, 0, text, **font)
    figure.savefig("names.png")
    assert text.startswith("$5_$10 ")
    assert text.endswith("\\uf0000")


def test_report_escapes_class_names(markup_output_directory):
    html = (markup_output_directory / "report.html").read_text()
    assert "&lt;b&gt;x" in html
    assert "<b>x" not in html
    assert "<script" not in html
    assert "{{ 1 + 1 }}" in html


def test_suspects_csv_escapes_formulas(markup_output_directory):
    first_row = (markup_output_directory / "suspects.csv").read_text().split("\n")[1]
    assert first_row.startswith("'=")


def test_report_is_self_contained(markup_output_directory):
    html = (markup_output_directory / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(\w+):', html)) == {"data"}


def test_report_size_is_bounded_with_many_classes():
    result = make_result([f"class {index}" for index in range(600)], 1800)
    assert len(render_report(result)) < 2**20


def test_report_warns_of_majority_prediction():
    result = make_result(["a", "b"], 200)
    constant = replace(result, logits=np.tile([0.0, 1.0], (200, 1)))
    html = render_report(constant)
    assert "no better than always predicting the largest class" in html
    assert "misses most images of a" in html


def test_report_of_good_model_has_no_warning():
    result = make_result(["a", "b"], 200)
    perfect = replace(result, logits=np.eye(2)[result.labels])
    assert write_outputs(Path(), Report(dict(config="x"), perfect))["warnings"] == []


def test_temperature_needs_evidence():
    """Equal proportions in 100 times the images move the temperature further from 1."""
    logits, labels = np.tile([1.0, 0.0], (10, 1)), np.array([0] * 6 + [1] * 4)
    repeated = fit_temperature(np.tile(logits, (100, 1)), np.tile(labels, 100))
    assert repeated == pytest.approx(1 / np.log(1.5), rel=0.05)
    assert 1 < fit_temperature(logits, labels) < 1.5
