"""Tests for layer fusion and `mscvit export`."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from mscvit_mm.deploy import export
from mscvit_mm.deploy.fusion import fuse_for_inference
from mscvit_mm.deploy.saved_model import SavedModel, build_classifier
from mscvit_mm.zoo import load_config
from tests.helpers import (
    PROJECT_ROOT,
    make_noisy_image,
    make_photo,
    run_cli,
    run_cli_expecting_error,
    save_image,
)

EXIF_ORIENTATION_TAG = 0x0112


def list_batch_norms(network):
    return [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]


def make_two_color_image():
    halves = [
        make_noisy_image((200, 0, 0), 0, (99, 150)),
        make_noisy_image((0, 0, 200), 0, (130, 150)),
    ]
    return Image.fromarray(np.hstack(halves))


def make_rotation_exif():
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    return exif


def read_documented_snippet():
    """Return the ONNX Runtime example of docs/deployment.md."""
    markdown = (PROJECT_ROOT / "docs/deployment.md").read_text()
    (snippet,) = re.findall(r"```python\n(import json.*?)```", markdown, re.S)
    return snippet


def run_documented_snippet(onnx_path):
    """Run the example on photo.jpg in the current directory, and return its variables."""
    Path("model.onnx").symlink_to(onnx_path)
    namespace = {}
    exec(read_documented_snippet(), namespace)
    return namespace


@pytest.fixture(scope="module", params=["mscvit-t_cifar100", "mscvit-t_cifar100-fast"])
def fusion_case(request):
    """The config name, a model with nontrivial batch norms, its fused version, and a batch."""
    torch.manual_seed(0)
    model = build_classifier(load_config(request.param).model).double()
    images = torch.randn(8, 3, 40, 40).double()
    for norm in list_batch_norms(model):
        norm.momentum = 1.0
        if norm.affine:
            torch.nn.init.normal_(norm.bias)
    model(images)  # Sets the running statistics.
    return request.param, model, fuse_for_inference(model.eval(), (3, 40, 40)), images


@pytest.fixture(scope="module")
def onnx_path(trained_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    run_cli("export", trained_run / "model.pth", "--out", path)
    return path


def test_fusion_preserves_logits(fusion_case):
    _, model, fused, images = fusion_case
    torch.testing.assert_close(fused(images), model(images), atol=1e-9, rtol=1e-9)


def test_fusion_removes_batch_norms(fusion_case):
    config_name, model, fused, _ = fusion_case
    assert len(list_batch_norms(fused)) < len(list_batch_norms(model))
    if config_name == "mscvit-t_cifar100":  # Only those before a padded convolution remain.
        assert len(list_batch_norms(fused)) == 2 + 8


def test_export_uses_standard_operators(onnx_path):
    assert {node.domain for node in onnx.load(onnx_path).graph.node} == {""}


def test_export_omits_slow_operators(onnx_path):
    assert not {"Erf", "Shape"} & {node.op_type for node in onnx.load(onnx_path).graph.node}


def test_export_omits_local_paths(onnx_path):
    assert str(PROJECT_ROOT).encode() not in onnx_path.read_bytes()


def test_onnx_predictions_match_checkpoint(trained_run, color_dataset, onnx_path):
    sources = (color_dataset, save_image(make_photo(0), Path("outlier.png")))
    run_cli("predict", trained_run / "model.pth", *sources, "--out", "expected.json")
    run_cli("predict", onnx_path, *sources, "--out", "actual.json")
    expected_rows = json.loads(Path("expected.json").read_text())
    actual_rows = json.loads(Path("actual.json").read_text())
    assert expected_rows[-1]["unsure"]
    for expected, actual in zip(expected_rows, actual_rows, strict=True):
        probability = pytest.approx(expected["score"], abs=1e-4)
        assert actual == {**expected, "score": probability, "top": actual["top"]}


@pytest.mark.parametrize("package", ["torch", "mscvit"])
def test_documented_snippet_is_standalone(package):
    assert package not in read_documented_snippet()


@pytest.mark.parametrize(
    ("image", "image_format", "options"),
    [
        pytest.param(make_two_color_image(), "JPEG", dict(exif=make_rotation_exif()), id="exif"),
        pytest.param(make_two_color_image().convert("CMYK"), "JPEG", {}, id="cmyk"),
        pytest.param(Image.new("RGBA", (20, 31), (0, 200, 0, 99)), "PNG", {}, id="rgba"),
        pytest.param(Image.fromarray(np.full((20, 20), 20_000, np.uint16)), "PNG", {}, id="uint16"),
    ],
)
def test_documented_snippet_matches_pytorch(trained_run, onnx_path, image, image_format, options):
    save_image(image, Path("photo.jpg"), image_format, **options)
    namespace = run_documented_snippet(onnx_path)
    model = SavedModel.load(trained_run / "model.pth")
    inputs = model.preprocess(model.input_spec.transform.read("photo.jpg")[None])
    np.testing.assert_allclose(namespace["logits"], model.network(inputs).detach(), atol=1e-3)
    assert namespace["classes"] == model.classes


def test_metadata_omits_center_crop_keys(onnx_path):
    """Code that assumes a center crop must fail on a model that resizes the entire image."""
    metadata = {entry.key: entry.value for entry in onnx.load(onnx_path).metadata_props}
    assert not {"resize", "crop"} & json.loads(metadata["preprocessing"]).keys()


def test_mismatched_export_is_not_written(trained_run, monkeypatch):
    def fuse_incorrectly(network, size):
        layers = (torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))
        return torch.nn.Sequential(*layers).eval()

    monkeypatch.setattr(export, "fuse_for_inference", fuse_incorrectly)
    stderr = run_cli_expecting_error("export", trained_run / "model.pth", "--out", "model.onnx")
    assert "logits differ from PyTorch's" in stderr
    assert not Path("model.onnx").exists()
