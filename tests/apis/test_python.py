"""Tests of the Python API: `mscvit_mm.train` and `mscvit_mm.Classifier`."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import mscvit_mm
from mscvit_mm import Classifier, UserError
from mscvit_mm.datasets.sources.in_memory import save_as_table
from tests.helpers import COLORS, find_samples, make_noisy_image, read_metrics, run_cli

TRAIN_OPTIONS = dict(image_size=16, epochs=2)
CUSTOM_PIXEL_LIMIT = 12345


class ArrayRun(NamedTuple):
    """A `mscvit_mm.train` call's directory and result, and `Image.MAX_IMAGE_PIXELS` after it."""

    work_dir: Path
    metrics: dict
    pixel_limit: int


@pytest.fixture(scope="module")
def classifier(trained_run):
    return Classifier(trained_run / "model.pth")


@pytest.fixture
def image_path(color_dataset):
    return color_dataset / "red/0.png"


@pytest.fixture
def pixels(image_path):
    return np.asarray(Image.open(image_path))


def test_predict_matches_cli(classifier, trained_run, color_dataset):
    run_cli("predict", trained_run / "model.pth", color_dataset / "red", "--out", "rows.json")
    assert classifier.predict(color_dataset / "red") == json.loads(Path("rows.json").read_text())


def test_in_memory_images_match_file(classifier, image_path, pixels):
    images = [
        Image.open(image_path),
        Image.fromarray(pixels),
        pixels,
        pixels.transpose(2, 0, 1),
        pixels / 255,
        257 * pixels.astype("u2"),
        np.stack([pixels] * 2),
    ]
    file_row, *rows = classifier.predict([image_path, *images], batch_size=3)
    assert file_row["class"] == "red"
    assert [row["path"] for row in rows] == [None] * 8
    assert [row["score"] for row in rows] == pytest.approx([file_row["score"]] * 8, abs=1e-5)


def test_predict_does_not_close_pillow_images(classifier, image_path, pixels):
    file_image, array_image = Image.open(image_path), Image.fromarray(pixels)
    classifier.predict([file_image, array_image])
    assert file_image.getpixel((0, 0)) == array_image.getpixel((0, 0))


def test_stream_continues_after_missing_file(classifier, pixels):
    results = classifier.stream([pixels, "missing.png", pixels])
    assert [type(result) is dict for result in results] == [True, False, True]


def test_stream_accepts_single_array(classifier, pixels):
    assert len(list(classifier.stream(pixels))) == 1


def test_stream_accepts_directory_string(classifier, color_dataset):
    assert len(list(classifier.stream(str(color_dataset / "red")))) == 15


@pytest.mark.parametrize(
    ("convert_array", "expected_message"),
    [
        pytest.param(lambda array: np.tile(array, 3), "9 band", id="bands"),
        pytest.param(lambda array: array.astype(int), "uint8", id="int64"),
        pytest.param(lambda array: array.astype(float), "black and white", id="unscaled_float"),
    ],
)
def test_predict_rejects_invalid_array(classifier, pixels, convert_array, expected_message):
    with pytest.raises(UserError, match=expected_message):
        classifier.predict([convert_array(pixels)])


@pytest.mark.parametrize(
    ("path", "expected_message"), [("missing.png", "missing.png"), (None, "a path"), ("", "a path")]
)
def test_predict_rejects_invalid_path(classifier, path, expected_message):
    with pytest.raises(UserError, match=expected_message):
        classifier.predict([path])


@pytest.fixture(scope="module")
def array_samples():
    """(array, label) pairs whose labels start with '=', as a spreadsheet formula does."""
    return [
        (np.asarray(make_noisy_image(color, seed)), f"={name}")
        for name, color in COLORS.items()
        for seed in range(5)
    ]


@pytest.fixture(scope="module")
def paused_run(array_samples, tmp_path_factory):
    """A paused run on `array_samples`, started with a custom `Image.MAX_IMAGE_PIXELS`."""
    work_dir = tmp_path_factory.mktemp("arrays") / "run"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", CUSTOM_PIXEL_LIMIT)
        metrics = mscvit_mm.train(
            array_samples, max_minutes=1e-9, work_dir=str(work_dir), **TRAIN_OPTIONS
        )
        return ArrayRun(work_dir, metrics, Image.MAX_IMAGE_PIXELS)


def test_paused_train_returns_empty_metrics(paused_run):
    assert paused_run.metrics == {}


def test_train_restores_pixel_limit(paused_run):
    assert paused_run.pixel_limit == CUSTOM_PIXEL_LIMIT


def test_existing_checkpoints_require_resume(paused_run, array_samples):
    shutil.copytree(paused_run.work_dir, "run")
    with pytest.raises(UserError, match="resume=True"):
        mscvit_mm.train(array_samples, work_dir="run", **TRAIN_OPTIONS)


def test_train_resumes_from_array_iterator(paused_run, array_samples):
    shutil.copytree(paused_run.work_dir, "run")
    metrics = mscvit_mm.train(iter(array_samples), resume=True, work_dir="run", **TRAIN_OPTIONS)
    assert metrics["top1"] == read_metrics(Path("run"))["top1"]
    assert Classifier("run/model.pth").classes == ["=blue", "=green", "=red"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (dict(epoch=3), "Did you mean epochs"),
        (dict(epochs=0), "must be from 1"),
        (dict(epochs=2.5), "epochs=2.5"),
        (dict(arch="m"), "one of t, xs, s"),
        (dict(balanced="no"), "bool"),
        (dict(cfg_options={"model.head.width": 3}), "config is wrong"),
    ],
)
def test_train_rejects_invalid_keyword(options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        mscvit_mm.train("mscvit-t_digits", **options)


def test_train_output_can_be_suppressed(color_dataset, capsys):
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(None):
        metrics = mscvit_mm.train(color_dataset, image_size=16, epochs=1, work_dir="run")
    assert metrics["top1"] == read_metrics(Path("run"))["top1"]
    assert not any(capsys.readouterr())


def test_iterator_may_reuse_buffer(classifier):
    def read_frames():
        buffer = np.zeros((20, 24, 3), np.uint8)
        for color in COLORS.values():
            buffer[:] = make_noisy_image(color, seed=0)
            yield buffer

    assert [row["class"] for row in classifier.predict(read_frames())] == list(COLORS)


def test_stream_yields_before_reading_next_frame(classifier, pixels):
    frames = iter([pixels] * 3)
    next(classifier.stream(frames))
    assert len(list(frames)) == 2


def test_four_band_array_is_rejected(classifier):
    with pytest.raises(UserError, match="band"):
        classifier.predict(np.random.default_rng(0).integers(256, size=(16, 16, 4), dtype=np.uint8))


@pytest.mark.parametrize(
    ("labels", "expected"), [(["NA", "EU"], ["NA", "EU"]), (np.eye(2), ["0", "1"])]
)
def test_in_memory_labels_are_kept(labels, expected, pixels):
    table = save_as_table(zip([pixels, pixels[::-1]], labels, strict=True), Path("run"), "pairs")
    assert [entry.label for entry in find_samples(table).entries] == expected
