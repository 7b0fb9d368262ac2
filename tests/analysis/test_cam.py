"""Tests for Grad-CAM and `mscvit cam`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mscvit_mm.analysis.cam import compute_grad_cam
from mscvit_mm.deploy.saved_model import SavedModel
from tests.helpers import (
    COLORS,
    NARROW_FLAGS,
    make_noisy_image,
    run_cli,
    run_cli_expecting_error,
    save_image,
)


def make_image_with_squares(seed, size, **positions):
    """Create a gray image with a 12 px square of each named color at its (left, top) position."""
    image = make_noisy_image((128, 128, 128), seed, size)
    for color, (left, top) in positions.items():
        image.paste(COLORS[color], (left, top, left + 12, top + 12))
    return image


@pytest.fixture(scope="module")
def square_checkpoint(tmp_path_factory):
    """The checkpoint of a model that classifies the color of a square at a random position."""
    root = tmp_path_factory.mktemp("squares")
    for seed in range(120):
        color, position = list(COLORS)[seed % 3], np.random.RandomState(seed).randint(21, size=2)
        image = make_image_with_squares(seed, (32, 32), **{color: position})
        save_image(image, root / "data" / color / f"{seed}.png")
    flags = (*NARROW_FLAGS, "--epochs", 8, "--batch-size", 16, "--no-color", "--no-validate")
    run_cli("train", root / "data", "--work-dir", root / "run", *flags)
    return root / "run/model.pth"


@pytest.fixture(scope="module")
def square_model(square_checkpoint):
    return SavedModel.load(square_checkpoint)


@pytest.mark.parametrize(("class_name", "index"), [("red", 0), ("blue", 1)])
def test_heatmap_localizes_class_in_wide_image(square_model, class_name, index):
    image = make_image_with_squares(0, (64, 32), red=(6, 10), blue=(46, 10))
    (heatmap,) = compute_grad_cam(square_model, image, class_name).heatmaps.values()
    assert heatmap.shape == (32, 64)
    square_means = [heatmap[10:22, 6:18].mean(), heatmap[10:22, 46:58].mean()]
    assert square_means[index] > 2 * square_means[1 - index]
    assert square_means[index] > 1.5 * heatmap.mean()


def test_parts_have_distinct_heatmaps(square_model):
    image = make_image_with_squares(0, (32, 32), red=(2, 2))
    heatmaps = compute_grad_cam(square_model, image, stage=2, parts=True).heatmaps
    assert list(heatmaps) == ["LFE", "LMSSA", "CFF"]
    assert len({heatmap.tobytes() for heatmap in heatmaps.values()}) == 3


def test_figure_grid_scales_with_inputs(square_checkpoint, trained_run, color_dataset):
    """The figure has one row per image, and one column per checkpoint after the image's."""
    images = (color_dataset / "red/0.png", color_dataset / "blue/0.png")
    run_cli("cam", square_checkpoint, images[0], "--out", "small.png")
    run_cli("cam", square_checkpoint, trained_run / "model.pth", *images, "--out", "large.png")
    small_size, large_size = (np.array(Image.open(f).size) for f in ("small.png", "large.png"))
    assert large_size / small_size == pytest.approx([1.5, 2], abs=0.02)


def test_unknown_class_is_rejected(square_checkpoint, color_dataset):
    stderr = run_cli_expecting_error(
        "cam", square_checkpoint, color_dataset / "red/0.png", "--out", "x.png", "--class", "cat"
    )
    assert "no class 'cat'" in stderr
    assert not Path("x.png").exists()
