"""Tests for parity with the official release's float64 results in `release_outputs.json`."""

import argparse
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import mscvit_mm
from mscvit_mm.deploy.fusion import fuse_for_inference
from tests.helpers import MaliciousPickle, run_cli, run_cli_expecting_error

from .release import make_noise, make_release_state_dict

EXPECTED = json.loads(Path(__file__).with_name("release_outputs.json").read_text())
IMAGES = 2 * make_noise("images", (2, 3, 224, 224))


def assert_logits_close(actual, expected):
    """Assert that the tensor `actual` equals the list `expected` to within 1e-4."""
    assert actual.flatten().tolist() == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module", params=EXPECTED)
def converted_checkpoint(request, tmp_path_factory):
    """The architecture name, the converted checkpoint's path, and the output of `convert`."""
    arch, directory = request.param, tmp_path_factory.mktemp("release")
    content = {"model": make_release_state_dict(arch), "args": argparse.Namespace(lr=1)}
    torch.save(content, directory / "release.pth")
    stdout = run_cli("convert", directory / "release.pth", directory / "model.pth").stdout
    return arch, directory / "model.pth", stdout


@pytest.fixture(scope="module")
def eval_model(converted_checkpoint):
    """The converted model in eval mode, and the release's outputs."""
    arch, path, _ = converted_checkpoint
    return mscvit_mm.load_model(path), EXPECTED[arch]


@pytest.fixture(scope="module")
def train_step(converted_checkpoint):
    """The logits and gradients of one step without stochastic depth, and the release's outputs."""
    arch, path, _ = converted_checkpoint
    model = mscvit_mm.load_model(path).train()
    for stage in model.backbone.stages:
        for block in stage.blocks:
            block.keep_prob = 1
    logits = model(IMAGES)
    F.cross_entropy(logits, torch.tensor([3, 7])).backward()
    grads = {name: param.grad.flatten().double() for name, param in model.named_parameters()}
    return logits, grads, EXPECTED[arch]


@pytest.fixture(scope="module")
def incomplete_checkpoint(tmp_path_factory):
    """The path of a release checkpoint with one tensor missing."""
    state_dict = make_release_state_dict("t")
    del state_dict["block_2.1.attn.q.bias"]
    path = tmp_path_factory.mktemp("incomplete") / "incomplete.pth"
    torch.save({"model": state_dict}, path)
    return path


def test_convert_reports_architecture(converted_checkpoint):
    arch, _, stdout = converted_checkpoint
    assert f"MSCViT-{arch.upper()} with 10 classes" in stdout


@torch.no_grad()
def test_eval_logits(eval_model):
    model, expected = eval_model
    assert_logits_close(model(IMAGES)[0], expected["eval"])


@torch.no_grad()
def test_eval_logits_for_odd_image_size(eval_model):
    model, expected = eval_model
    assert_logits_close(model(IMAGES[:1, :, :75, :109]), expected["odd"])


@torch.no_grad()
def test_fused_model_logits(eval_model):
    model, expected = eval_model
    assert_logits_close(fuse_for_inference(model, (3, 224, 224))(IMAGES)[0], expected["eval"])


def test_train_logits(train_step):
    logits, _, expected = train_step
    assert_logits_close(logits[1], expected["train"])


def test_gradient_norm(train_step):
    _, grads, expected = train_step
    assert torch.cat(list(grads.values())).norm() == pytest.approx(expected["gradient_norm"], 1e-4)


def test_gradient_projections(train_step):
    """Compare the gradient of each layer type along a fixed random direction."""
    _, grads, expected = train_step
    for substring, expected_projection in expected["gradients"].items():
        selected = {name: grad for name, grad in grads.items() if substring in name}
        projection = sum(
            (grad * make_noise(name, grad.shape)).sum() for name, grad in selected.items()
        )
        norm = torch.cat(list(selected.values())).norm()
        assert projection / norm == pytest.approx(expected_projection, abs=1e-4)


def test_convert_rejects_missing_key(incomplete_checkpoint, tmp_path):
    assert "missing" in run_cli_expecting_error("convert", incomplete_checkpoint, "out.pth")
    assert not (tmp_path / "out.pth").exists()


def test_convert_rejects_pickled_code(tmp_path):
    torch.save({"model": MaliciousPickle(tmp_path / "executed")}, "malicious.pth")
    assert "holds code" in run_cli_expecting_error("convert", "malicious.pth", "out.pth")
    assert not (tmp_path / "executed").exists()
    assert not (tmp_path / "out.pth").exists()


def test_convert_rejects_existing_output(incomplete_checkpoint):
    stderr = run_cli_expecting_error("convert", incomplete_checkpoint, incomplete_checkpoint)
    assert "exists already" in stderr
