"""Tests for rejecting damaged, unsafe and incompatible checkpoints."""

from pathlib import Path

import pytest
import torch

from mscvit_mm.checkpoint.io import read_checkpoint
from tests.helpers import MaliciousPickle, run_cli_expecting_error

# Building this config would create the directory "executed" in the test's working directory.
UNSAFE_CONFIG = {"type": "os.mkdir", "path": "executed"}


@pytest.fixture
def checkpoint(trained_run):
    """Return the contents of a valid checkpoint, which the test may modify."""
    return read_checkpoint(trained_run / "model.pth")


def predict_expecting_error(checkpoint):
    """Save `checkpoint` and return the error that `mscvit predict` prints for it."""
    torch.save(checkpoint, "invalid.pth")
    return run_cli_expecting_error("predict", "invalid.pth", "any.png")


def assert_rejected_as_unsafe(checkpoint):
    """Assert that `checkpoint` is rejected before `UNSAFE_CONFIG` is built."""
    assert "could run code" in predict_expecting_error(checkpoint)
    assert not Path(UNSAFE_CONFIG["path"]).exists()


def test_current_format_version(checkpoint):
    assert checkpoint["format_version"] == 3


def test_newer_format_version_requires_upgrade(checkpoint):
    assert "Upgrade" in predict_expecting_error({**checkpoint, "format_version": 4})


def test_truncated_file_is_rejected(trained_run):
    Path("truncated.pth").write_bytes((trained_run / "model.pth").read_bytes()[:99_999])
    assert "cut off" in run_cli_expecting_error("test", "truncated.pth")


def test_corrupted_file_is_rejected(trained_run):
    content = bytearray((trained_run / "model.pth").read_bytes())
    content[len(content) // 2] ^= 0xFF
    Path("corrupted.pth").write_bytes(content)
    stderr = run_cli_expecting_error("predict", "corrupted.pth", "any.png")
    assert "damaged" in stderr.partition(".pth")[2]


def test_pickled_code_is_rejected(checkpoint, tmp_path):
    checkpoint["state_dict"] = MaliciousPickle(tmp_path / "executed")
    assert "holds code" in predict_expecting_error(checkpoint)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("component", "config"),
    [
        pytest.param("backbone", UNSAFE_CONFIG, id="function_type"),
        pytest.param("neck", {"patch_cfg": {"conv_type": "os.abort"}}, id="nested_function_name"),
        pytest.param("neck", {"conv_type": "this"}, id="module_name"),
    ],
)
def test_unsafe_component_is_rejected(checkpoint, component, config):
    checkpoint["architecture"][component] = config
    assert_rejected_as_unsafe(checkpoint)


def test_unsafe_loss_is_rejected(checkpoint):
    checkpoint["architecture"]["head"]["loss"] = UNSAFE_CONFIG
    assert_rejected_as_unsafe(checkpoint)


def test_unsafe_pipeline_is_rejected(checkpoint):
    checkpoint["preprocessing"] = {"pipeline": [UNSAFE_CONFIG], "shape": [8, 8]}
    assert_rejected_as_unsafe(checkpoint)


def test_pretrained_backbone_is_rejected(checkpoint, monkeypatch):
    # The mock prevents a download if the validation regresses.
    monkeypatch.setattr("timm.create_model", lambda *_, **__: pytest.fail("backbone was built"))
    backbone = {"type": "TIMMBackbone", "model_name": "resnet18", "pretrained": True}
    checkpoint["architecture"]["backbone"] = backbone
    assert_rejected_as_unsafe(checkpoint)


@pytest.mark.parametrize(
    ("component", "key", "value"),
    [
        ("head", "in_channels", 10**12),
        ("backbone", "widths", [32, 2**19, 2**19, 128]),
        ("backbone", "pos_embed_size", 10**5),
    ],
)
def test_oversized_architecture_is_rejected(checkpoint, component, key, value):
    checkpoint["architecture"][component][key] = value
    assert "damaged" in predict_expecting_error(checkpoint)


def test_missing_weight_is_reported(checkpoint):
    checkpoint["state_dict"] = dict(list(checkpoint["state_dict"].items())[1:])
    assert "missing: backbone.stem" in predict_expecting_error(checkpoint)


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("model.backbone.cff=False", "does not fit"),
        ("model.backbone.stem_stride=2", "stem_stride=1"),
    ],
)
def test_mismatched_config_is_rejected(trained_run, override, expected_message):
    command = ("test", "mscvit-t_folder", trained_run / "model.pth", "--work-dir", "out")
    assert expected_message in run_cli_expecting_error(*command, "--cfg-options", override)
