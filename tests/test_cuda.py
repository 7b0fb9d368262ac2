"""Tests for CUDA training; those without `requires_gpu` run on the CPU if there is no GPU."""

import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.subjects import write_cifar100
from benchmarks.training import create_initialized_runner, create_training_steps
from mscvit_mm import MSCViT
from mscvit_mm.datasets.eval_loader import DeviceEvalLoader
from mscvit_mm.datasets.loaders import DeviceAugmentLoader
from mscvit_mm.engine.hooks.cuda_graphs import CudaGraphHook
from mscvit_mm.utils.device import disable_tf32, get_default_device, get_fastest_dtype

from .helpers import TINY_FLAGS, make_cifar100, read_metrics, run_cli, run_process

DEVICE = get_default_device()
requires_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="requires a GPU")


@requires_gpu
@disable_tf32()
def test_gpu_results_match_cpu():
    model, images, results = MSCViT(init="identity"), torch.randn(4, 3, 96, 80), []
    for device in ("cpu", DEVICE):
        device_model = copy.deepcopy(model).to(device)
        (output,) = device_model(images.to(device))
        output.sin().mean().backward()
        results.append([output.cpu(), device_model.stem[0].weight.grad.cpu()])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@requires_gpu
@pytest.mark.parametrize(
    ("config", "image_size", "overrides"),
    [
        ("mscvit-t_cifar100-fast", 32, {}),
        ("mscvit-t_cifar100-fast", 32, {"optim_wrapper.accumulative_counts": 2}),
        ("mscvit-t_cifar100", 64, {"train_dataloader.num_workers": 1}),
        ("plain_cifar100-fast", 32, {}),
    ],
)
@disable_tf32()
def test_cuda_graphs_match_eager(tmp_path, config, image_size, overrides):
    data_root, state_deltas = write_cifar100(tmp_path, 256), []
    # Use SGD, because the recipes' optimizers amplify rounding errors in zero gradients.
    sgd_cfg = {"_delete_": True, "type": "SGD", "lr": 1e-3, "weight_decay": 0.0}
    overrides = {**overrides, "optim_wrapper.dtype": "float32", "optim_wrapper.optimizer": sgd_cfg}
    for cuda_graphs in (False, True):
        runner = create_initialized_runner(
            config, data_root, 16, image_size, cuda_graphs=cuda_graphs, **overrides
        )
        for group in runner.optim_wrapper.optimizer.param_groups:
            group["lr"] = 1e-3
        runner.param_schedulers = []
        runner.call_hook("before_train_epoch")
        initial_state = copy.deepcopy(runner.network.state_dict())
        for batch in itertools.islice(runner.train_dataloader, 6):
            runner.train_loop.run_iter(0, batch)
        assert any(getattr(hook, "graphed", None) for hook in runner.hooks) == cuda_graphs
        state_deltas.append(
            {key: value - initial_state[key] for key, value in runner.network.state_dict().items()}
        )
    for suffix in ("weight", "running_var", "num_batches_tracked"):
        eager_delta, graphed_delta = (
            torch.cat(
                [value.flatten().float() for key, value in state.items() if key.endswith(suffix)]
            )
            for state in state_deltas
        )
        assert (graphed_delta - eager_delta).norm() < 0.02 * eager_delta.norm()


@requires_gpu
@pytest.mark.skipif(
    get_fastest_dtype(DEVICE) == torch.half, reason="loss scaling synchronizes with the GPU"
)
def test_fast_step_does_not_synchronize(tmp_path):
    workload = create_training_steps(
        "mscvit-t_cifar100-fast-long", write_cifar100(tmp_path, 512), 32, None, 3
    )
    workload()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(workload()) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(scope="module", params=["auto", pytest.param("float16", marks=requires_gpu)])
def resumed_run(request, color_dataset, tmp_path_factory):
    """Return the work directory of a paused and resumed run on the default device."""
    work_dir = tmp_path_factory.mktemp("resumed")
    options = ("--cfg-options", f"optim_wrapper.dtype={request.param}", "train_cfg.milestones=1")
    flags = ("--work-dir", work_dir, *TINY_FLAGS, "--epochs", 12, "--no-color", *options)
    assert (
        f"x {DEVICE.type}" in run_cli("train", color_dataset, *flags, "--max-minutes", 1e-9).stdout
    )
    run_cli("train", color_dataset, *flags, "--resume")
    return work_dir


@pytest.mark.slow
def test_resumed_run_accuracy(resumed_run):
    run_cli("test", resumed_run / "model.pth")
    assert read_metrics(resumed_run / "test")["top1"] == read_metrics(resumed_run)["top1"] > 80


def test_resumed_run_predictions(resumed_run, color_dataset):
    stdout = run_cli("predict", resumed_run / "model.pth", color_dataset / "red").stdout
    assert stdout.count(": red") > 12


@requires_gpu
def test_nccl_training(color_dataset):
    process_count = f"--nproc-per-node={min(2, torch.cuda.device_count())}"
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", process_count)
    torchrun += ("-m", "--")
    flags = (
        "--work-dir",
        "run",
        *TINY_FLAGS,
        "--epochs",
        12,
        "--no-color",
        "--launcher",
        "pytorch",
    )
    run_process(*torchrun, "mscvit_mm", "train", color_dataset, *flags)
    assert read_metrics(Path("run"))["top1"] > 80


def run_steps(runner, step_count):
    """Start an epoch and run `step_count` training steps."""
    runner.call_hook("before_train_epoch")
    for batch in itertools.islice(runner.train_dataloader, step_count):
        runner.train_loop.run_iter(0, batch)


@requires_gpu
@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_paper_recipe_uses_gpu_defaults(tmp_path, dtype, capsys):
    data_root = write_cifar100(tmp_path, 64)
    runner = create_initialized_runner(
        "mscvit-t_cifar100", data_root, 16, 64, **{"optim_wrapper.dtype": dtype}
    )
    run_steps(runner, 3)
    assert runner.get_hook(CudaGraphHook).graphed, capsys.readouterr().out
    assert isinstance(runner.train_dataloader, DeviceAugmentLoader)
    assert isinstance(runner.val_dataloader, DeviceEvalLoader)
    assert not torch.backends.cudnn.benchmark


@requires_gpu
def test_failed_capture_falls_back_to_eager(tmp_path, capsys):
    class HostSyncLayer(torch.nn.Module):
        def forward(self, x):
            return x + 0 * x.mean().item()

    runner = create_initialized_runner(
        "mscvit-t_cifar100-fast", write_cifar100(tmp_path, 64), 16, None
    )
    runner.network.backbone.stages[1].norm = HostSyncLayer()
    run_steps(runner, 4)
    assert capsys.readouterr().out.count("Training without CUDA graphs") == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert all(parameter.isfinite().all() for parameter in runner.network.parameters())


@requires_gpu
def test_last_validation_equals_test(tmp_path):
    flags = ("--data", make_cifar100(tmp_path, train_count=32, test_count=150), "--work-dir", "run")
    run_cli(
        "train", "mscvit-t_cifar100", *flags, "--epochs", 2, "--image-size", 64, "--batch-size", 16
    )
    run_cli("test", "mscvit-t_cifar100", "run/model.pth", *flags)
    validation_metrics, test_metrics = read_metrics(Path("run")), read_metrics(Path("run/test"))
    assert (validation_metrics["top1"], validation_metrics["loss"]) == (
        test_metrics["top1"],
        test_metrics["loss"],
    )
