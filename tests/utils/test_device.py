"""Tests for device handling, with absent or mocked GPUs."""

import os
import sys
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS

from benchmarks.timing import LoaderSteps, measure_seconds
from mscvit_mm import UserError
from mscvit_mm.apis.predict import choose_batch_size
from mscvit_mm.engine import distributed
from mscvit_mm.models import attention
from mscvit_mm.utils import device
from tests.helpers import ENVIRONMENT, PROJECT_ROOT, run_cli, run_cli_expecting_error, run_process


@pytest.fixture
def outdated_driver(monkeypatch):
    """Simulate a machine that has a GPU device file, but on which CUDA is unavailable."""
    Path("nvidia0").touch()
    monkeypatch.setattr(device, "_GPU_DEVICE_GLOB", "nvidia[0-9]*")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def mock_gpu(monkeypatch, capability):
    """Simulate a GPU of compute `capability`, with a torch build for sm_75 or newer."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)


@pytest.mark.parametrize("flags", [(), ("--nproc", 2)])
def test_outdated_driver_is_rejected(outdated_driver, flags):
    assert "CUDA_VISIBLE_DEVICES=" in run_cli_expecting_error("train", "mscvit-t_digits", *flags)


def test_hidden_gpu_is_ignored(outdated_driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    device.check_gpu_usable()


def test_unsupported_compute_capability_raises(monkeypatch):
    mock_gpu(monkeypatch, (7, 0))
    with pytest.raises(UserError, match=r"sm_70 card.*\n.*CUDA 12\.6"):
        device.check_gpu_usable()


def test_supported_compute_capability_is_accepted(monkeypatch):
    mock_gpu(monkeypatch, (8, 6))
    device.check_gpu_usable()


def test_nccl_receives_device_id(monkeypatch):
    init_kwargs = {}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(distributed, "_check_gpu_count", lambda _: None)
    monkeypatch.setattr(distributed, "init_dist", lambda _, **kwargs: init_kwargs.update(kwargs))
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("LOCAL_RANK", "1")
    distributed.init_process_group("pytorch")
    assert init_kwargs == {"device_id": torch.device("cuda", 1)}


def test_tf32_enabled_only_in_training():
    precisions_by_mode = {}

    @HOOKS.register_module()
    class PrecisionRecorderHook(Hook):
        def _before_iter(self, runner, batch_idx, data_batch=None, mode="train"):
            precisions_by_mode.setdefault(mode, set()).add(torch.backends.cudnn.conv.fp32_precision)

    hook_flags = ("--cfg-options", "default_hooks.precision.type=PrecisionRecorderHook")
    run_cli("train", "mscvit-t_digits", "--limit", 4, "--epochs", 2, *hook_flags)
    assert precisions_by_mode == {"train": {"tf32"}, "val": {"ieee"}}


def test_gpu_attention_pads_head_dim_to_multiple_of_8(monkeypatch):
    q, k, v = torch.randn(3, 2, 2, 5, 12)
    expected = attention.compute_attention(q, k, v)
    head_dims = []
    fused_attention = attention.F.scaled_dot_product_attention

    class FakeCudaTensor(torch.Tensor):
        is_cuda = True

    def record_head_dim(q, *args, **kwargs):
        head_dims.append(q.shape[3])
        return fused_attention(q, *args, **kwargs)

    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", record_head_dim)
    actual = attention.compute_attention(q.as_subclass(FakeCudaTensor), k, v).as_subclass(
        torch.Tensor
    )
    torch.testing.assert_close(actual, expected)
    assert head_dims == [16]


@pytest.mark.parametrize(("image_size", "expected"), [(32, 256), (224, 16), (4096, 1)])
def test_cpu_prediction_batch_size(image_size, expected):
    assert choose_batch_size((image_size, image_size), torch.device("cpu")) == expected


def test_gpu_prediction_batch_size_fits_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**31))
    assert choose_batch_size((224, 224), torch.device("cuda")) == 5


def test_prefetched_batches_are_not_timed():
    timed_batches = []
    measure_seconds(
        LoaderSteps(timed_batches.append, iter(range(99)), step_count=3, prefetch_count=4)
    )
    assert len(timed_batches) == 3 and min(timed_batches) >= 4


@pytest.mark.slow
def test_import_with_incompatible_transformers():
    for name, version in (("transformers", "5.1.0"), ("pycocotools", "2.0.10")):
        Path(f"{name}-{version}.dist-info").mkdir()
        Path(f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}")
        Path(f"{name}.py").touch()
    env = {**ENVIRONMENT, "PYTHONPATH": f"{PROJECT_ROOT}:{os.getcwd()}"}
    script = "import mscvit_mm, mmpretrain; assert mmpretrain.get_model('mscvit-t_digits')"
    run_process(sys.executable, "-c", script, env=env)
