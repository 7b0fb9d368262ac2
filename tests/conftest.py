"""Fixtures that all tests share."""

import gc

import pytest
import timm
import torch
from safetensors.torch import save_file

from .helpers import MODEL_NAME, SMALL_BATCH_FLAGS, make_class_directories, run_cli


@pytest.fixture(scope="session", autouse=True)
def _freeze_gc():
    """Exclude the imported libraries' objects from garbage collection, to save time."""
    gc.freeze()
    yield
    gc.unfreeze()  # Otherwise Triton reports leaks at exit.


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """Run each test in its own working directory, with a fixed torch seed."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def color_dataset(tmp_path_factory):
    """A read-only dataset directory with 15 red, 10 green and 10 blue images."""
    return make_class_directories(
        tmp_path_factory.mktemp("colors"), {"red": 15, "green": 10, "blue": 10}
    )


@pytest.fixture(scope="session")
def trained_run(color_dataset, tmp_path_factory):
    """The read-only work directory of a finished run of the default network on `color_dataset`."""
    work_dir = tmp_path_factory.mktemp("trained")
    flags = ("--epochs", 12, "--no-color", "--cfg-options", "train_cfg.milestones=2")
    run_cli("train", color_dataset, "--work-dir", work_dir, *SMALL_BATCH_FLAGS, *flags)
    return work_dir


@pytest.fixture(scope="session")
def weights_path(tmp_path_factory):
    """A safetensors file with random weights for `MODEL_NAME`."""
    torch.manual_seed(99)
    path = tmp_path_factory.mktemp("weights") / f"{MODEL_NAME}.safetensors"
    save_file(timm.create_model(MODEL_NAME).state_dict(), path)
    return path


@pytest.fixture(scope="session")
def probe_work_dir(weights_path, color_dataset, tmp_path_factory):
    """The work directory of a finished linear probe without folds."""
    work_dir = tmp_path_factory.mktemp("probe")
    flags = ("--pretrained", weights_path, "--image-size", 32)
    run_cli("train", color_dataset, *flags, "--work-dir", work_dir)
    return work_dir
