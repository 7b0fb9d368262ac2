"""Tests of images with any number of bands, from decoding to an exported file."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile

import mscvit_mm
from mscvit_mm import Classifier, UserError
from mscvit_mm.checkpoint.io import read_metadata
from mscvit_mm.datasets.io.decode import read_band_count, read_bands
from tests.helpers import (
    SMALL_BATCH_FLAGS,
    read_metrics,
    read_weights,
    run_cli,
    run_cli_expecting_error,
)

GRAY = {"photometric": "minisblack"}
WRITERS = {
    "interleaved": lambda path, x: tifffile.imwrite(path, x, **GRAY, planarconfig="contig"),
    "planar": lambda path, x: tifffile.imwrite(
        path, x.transpose(2, 0, 1), **GRAY, planarconfig="separate"
    ),
    "pages": lambda path, x: tifffile.imwrite(path, x.transpose(2, 0, 1), **GRAY),
    "rows as pages": lambda path, x: tifffile.imwrite(path, x, **GRAY),
}


@pytest.mark.parametrize("layout", [*WRITERS, "array", "planar array"])
@pytest.mark.parametrize(("band_count", "dtype"), [(2, "u2"), (4, "u1"), (13, "i2"), (32, "f4")])
def test_every_layout_decodes_equally(layout, band_count, dtype):
    levels = np.random.default_rng(0).integers(256, size=(60, 40, band_count))
    scales = np.ones(band_count) if dtype == "u1" else np.arange(1, band_count + 1)
    pixels = (levels * scales).astype(dtype)
    source = {"array": pixels, "planar array": pixels.transpose(2, 0, 1)}.get(layout, "image.tif")
    if layout in WRITERS:
        WRITERS[layout](source, pixels)
    assert read_band_count(source) == band_count
    decoded = read_bands(source, tuple((0, 255 * scale) for scale in scales))
    np.testing.assert_array_equal(np.asarray(decoded), levels)


def test_sparse_fourth_channel_is_not_alpha():
    pixels = np.zeros((20, 20, 4), np.uint8)
    pixels[:5] = 255
    assert read_band_count(pixels) is None
    pixels[10, 10, 0] = 90
    assert read_band_count(pixels) == 4


@pytest.mark.parametrize(("scales", "expected"), [((200, 100, 150), None), ((200, 1, 150), 3)])
def test_rgb_tiff_has_bands_if_its_ranges_differ(scales, expected):
    pixels = np.random.default_rng(0).integers(256, size=(20, 20, 3)) * scales
    tifffile.imwrite("image.tif", pixels.astype(np.uint16))
    assert read_band_count("image.tif") == expected


def test_no_data_value_is_black():
    pixels, tag = np.full((8, 8, 5), 0.2, np.float32), (42113, "s", 0, "9999", True)
    pixels[0] = 9999
    tifffile.imwrite("image.tif", pixels, **GRAY, planarconfig="contig", extratags=[tag])
    assert np.asarray(read_bands("image.tif", ((0, 1),) * 5))[:2, 0, 0].tolist() == [0, 51]


def test_too_many_bands_are_refused():
    WRITERS["pages"]("deep.tif", np.zeros((64, 64, 60), np.uint8))
    with pytest.raises(UserError, match=r"deep\.tif: 60 bands or pages"):
        read_band_count("deep.tif")


def make_bands(index):
    """Return 6 bands of unequal scale, of which only the fifth shows the parity of `index`."""
    pixels = np.random.default_rng(index).integers(100, size=(20, 24, 6))
    pixels[..., 4] += 150 * (index % 2)
    return (pixels * [200, 1, 30, 1, 2, 9]).astype(np.uint16)


@pytest.fixture(scope="module")
def band_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("bands")
    for index in range(40):
        (directory := root / ("even", "odd")[index % 2]).mkdir(exist_ok=True)
        WRITERS[list(WRITERS)[index // 2 % 4]](directory / f"{index}.tif", make_bands(index))
    return root


@pytest.fixture(scope="module")
def work_dir(band_directory, tmp_path_factory):
    """The work directory of a run that was paused and resumed."""
    work_dir = tmp_path_factory.mktemp("band_run")
    flags = ("--work-dir", work_dir, *SMALL_BATCH_FLAGS, "--epochs", 6)
    run_cli("train", band_directory, *flags, "--max-minutes", 1e-9)
    run_cli("train", work_dir / "mscvit-t_folder.py", "--resume")
    return work_dir


def test_one_band_decides_class(work_dir):
    run_cli("test", work_dir / "model.pth")
    assert read_metrics(work_dir / "test")["top1"] == read_metrics(work_dir)["top1"] == 100


def test_gate_favors_informative_band(work_dir):
    assert read_weights(work_dir / "model.pth")["backbone.stem.gate"].argmax() == 4


def test_each_band_has_its_own_range(work_dir):
    highs = [high for _, high in read_metadata(work_dir / "model.pth").preprocessing["values"]]
    np.testing.assert_allclose(highs, [19800, 99, 2970, 99, 498, 891], rtol=0.7)


def test_report_names_displayed_bands(work_dir):
    assert "bands 2, 4 and 6 of 6" in (work_dir / "report.html").read_text()


def test_export_keeps_ranges_and_predictions(work_dir):
    mscvit_mm.export(work_dir / "model.pth", "model.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    assert len(json.loads(metadata["preprocessing"])["values"]) == 6
    images = [make_bands(100), make_bands(101).transpose(2, 0, 1)]
    for path in ("model.onnx", work_dir / "model.pth"):
        assert [row["class"] for row in Classifier(path).predict(images)] == ["even", "odd"]


def test_dead_band_is_out_of_distribution(work_dir):
    usual, dead = make_bands(100), make_bands(100) * np.uint16([0, 1, 1, 1, 1, 1])
    reasons = [row["reason"] for row in Classifier(work_dir / "model.pth").predict([usual, dead])]
    assert [reason == "unlike the training images" for reason in reasons] == [False, True]


def test_cam_draws_bands(work_dir, band_directory):
    run_cli("cam", work_dir / "model.pth", band_directory / "odd/1.tif", "--out", "cam.png")
    assert Path("cam.png").stat().st_size > 10_000


def test_wrong_band_count_is_refused_by_name(work_dir, trained_run, band_directory, color_dataset):
    stderr = run_cli_expecting_error("predict", work_dir / "model.pth", color_dataset / "red/0.png")
    assert "0.png: 3 band(s), but the training images have 6" in stderr
    rgb_classifier = Classifier(trained_run / "model.pth")
    for image in (band_directory / "odd/1.tif", make_bands(0)):
        with pytest.raises(UserError, match=r"6 band\(s\), but the training images are"):
            rgb_classifier.predict(image)


def test_rgb_networks_refuse_bands(band_directory, weights_path, trained_run):
    for flags in (("--pretrained", weights_path), ("--from", trained_run / "model.pth")):
        stderr = run_cli_expecting_error("train", band_directory, *flags)
        assert "takes RGB images, but these have 6 bands" in stderr


def test_arrays_train_on_all_bands():
    pairs = [(make_bands(index)[..., 1:5], index % 2) for index in range(8)]
    mscvit_mm.train(pairs, work_dir="run", image_size=16, epochs=1, cfg_options={"all_images": 0})
    assert len(read_metadata("run/model.pth").preprocessing["mean"]) == 4
