"""The decisions behind the GPU defaults, tested on the CPU."""

import contextlib
import functools
import itertools
from pathlib import Path

import pytest
import torch

from benchmarks.subjects import write_cifar100
from benchmarks.training import create_initialized_runner
from mscvit_mm.datasets.eval_loader import DeviceEvalLoader
from mscvit_mm.datasets.loaders import DeviceAugmentLoader, PipelineLoader
from mscvit_mm.engine.hooks import autotune
from mscvit_mm.engine.hooks.cuda_graphs import CudaGraphHook
from tests.helpers import NARROW_OVERRIDES, has_same_weights, make_cifar100, read_metrics, run_cli

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py covers a GPU")
ON_DEVICE = {f"{role}_dataloader.on_device": True for role in ("train", "val", "test")}


class EagerRecorder:
    """Stands in for `GraphRecorder`. Its replay runs the function again, into the same tensors."""

    use_stream = contextlib.nullcontext

    def __init__(self, fault=None):
        self.fault, self.pass_names = fault, iter(("forward", "backward"))

    def record(self, function):
        if self.fault == "capture":
            raise RuntimeError("operation not permitted when stream is capturing\nmore details")
        pass_name, outputs = next(self.pass_names), function()

        def replay():
            with torch.enable_grad():
                results = function()
            if self.fault == "stale" and pass_name == "forward":
                return
            for output, result in zip(outputs, results, strict=True):
                output.data.copy_(result)
            if self.fault in ("gradient", "nan") and pass_name == "backward":
                max(outputs, key=torch.norm).mul_(0.5 if self.fault == "gradient" else torch.nan)

        return outputs, replay


def train_steps(hook=None, **overrides):
    """Return the state after four steps."""
    data = write_cifar100(Path("data"), 16)
    overrides |= NARROW_OVERRIDES
    runner = create_initialized_runner("mscvit-t_cifar100-fast", data, 4, None, **overrides)
    if hook:
        runner.register_hook(hook)
        hook.before_train(runner)
    runner.call_hook("before_train_epoch")
    for batch in itertools.islice(runner.train_dataloader, 4):
        runner.train_loop.run_iter(0, batch)
    return runner.network.state_dict()


@pytest.mark.parametrize("accumulation", [1, 2])
def test_verified_replay_changes_no_weight(accumulation, capsys):
    overrides = {
        "optim_wrapper.accumulative_counts": accumulation,
        "optim_wrapper.dtype": "float32",
    }
    hook = CudaGraphHook(EagerRecorder)
    torch.testing.assert_close(
        train_steps(hook, **overrides), train_steps(**overrides), atol=0, rtol=0
    )
    assert hook.graphed
    assert "CUDA graphs" not in capsys.readouterr().out


def test_replaced_buffer_discards_graphs():
    hook = CudaGraphHook(EagerRecorder)
    train_steps(hook)
    images = hook.graphed.images
    norm = next(m for m in hook._backbone.modules() if isinstance(m, torch.nn.BatchNorm2d))
    norm.running_mean = norm.running_mean.clone()  # As `PreciseBNHook` does.
    hook.before_train_iter()
    hook._backbone(images)
    assert hook.graphed is None


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("capture", "not permitted"),
        ("stale", "features"),
        ("gradient", "gradients"),
        ("nan", "gradients"),
    ],
)
def test_faulty_replay_falls_back_to_eager(fault, reason, capsys):
    hook = CudaGraphHook(functools.partial(EagerRecorder, fault))
    torch.testing.assert_close(train_steps(hook), train_steps(), atol=0, rtol=0)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Training without CUDA graphs")
    assert reason in line
    assert hook.graphed is None


@pytest.mark.parametrize(
    ("overrides", "loader_class"),
    [
        ({}, DeviceAugmentLoader),
        ({"train_dataloader.on_device": False}, PipelineLoader),
        ({"train_dataloader.dataset.pipeline.2.direction": "vertical"}, PipelineLoader),
    ],
)
def test_only_deit_pipeline_runs_on_device(overrides, loader_class):
    data = write_cifar100(Path("data"), 12)
    runner = create_initialized_runner("mscvit-t_cifar100", data, 12, 32, **ON_DEVICE | overrides)
    assert type(runner.train_dataloader) is loader_class
    labels = next(iter(runner.train_dataloader))["labels"]
    assert labels.unique(return_counts=True)[1].tolist() == [3] * 4  # Repeated augmentation.


def test_oversized_dataset_falls_back_to_pipeline(monkeypatch, capsys):
    monkeypatch.setattr("mscvit_mm.datasets.loaders._CPU_IMAGE_BYTES", 1000)
    runner = create_initialized_runner(
        "mscvit-t_cifar100", write_cifar100(Path("data"), 4), 4, 32, **ON_DEVICE
    )
    assert type(runner.train_dataloader) is PipelineLoader
    assert "Augmenting on the CPU" in capsys.readouterr().out


@pytest.fixture(scope="module")
def device_run(tmp_path_factory):
    """The arguments and the directory of a run with both device loaders, and 9 test images."""
    root = tmp_path_factory.mktemp("device_run")
    arguments = (
        "train",
        "mscvit-t_cifar100",
        "--data",
        make_cifar100(root, train_count=8, test_count=9),
    )
    arguments += ("--epochs", 2, "--image-size", 32, "--batch-size", 4, "--cfg-options")
    arguments += ("val_dataloader.batch_size=4", *(f"{key}=True" for key in ON_DEVICE))
    run_cli(*arguments, "--work-dir", root / "run")
    return arguments, root / "run"


def test_device_loaders_resume_exactly(device_run):
    arguments, work_dir = device_run
    run_cli(*arguments, "--work-dir", "run", "--max-minutes", 1e-9)
    run_cli(*arguments, "--work-dir", "run", "--resume")
    assert has_same_weights("run/model.pth", work_dir / "model.pth")


def test_padded_validation_matches_unpadded_test(device_run):
    _, work_dir = device_run
    run_cli("test", work_dir / "model.pth", "--work-dir", "test")
    validated, tested = read_metrics(work_dir), read_metrics(Path("test"))
    for key in ("num_images", "top1", "top5", "loss"):
        assert validated[key] == pytest.approx(tested[key], abs=1e-5)


@pytest.mark.parametrize(("max_bytes", "read_count"), [(0, 10), (2**20, 5)])
def test_eval_loader_keeps_batches_within_memory_limit(max_bytes, read_count):
    reads = []

    def collate(indices):
        reads.extend(indices)
        return dict(
            inputs=torch.zeros(len(indices), 3, 2, 2), data_samples=[*torch.tensor(indices)]
        )

    source = torch.utils.data.DataLoader(range(5), 2, collate_fn=collate)
    loader = DeviceEvalLoader(source, torch.device("cpu"), max_bytes)
    assert [len(batch["inputs"]) for _ in range(2) for batch in loader] == [2] * 6
    assert len(reads) == read_count


def test_paper_recipe_validates_30_times():
    runner = create_initialized_runner("mscvit-s_cifar100", write_cifar100(Path("data"), 4), 4, 32)
    assert runner.max_epochs / runner.train_loop.val_interval == 30


@pytest.mark.parametrize(
    ("config", "step_count", "expected"),
    [
        ("mscvit-t_cifar100-fast", 9_000, False),
        ("mscvit-t_cifar100-fast", 30_000, True),
        ("mscvit-t_flowers102-fast", 30_000, False),  # Its steps are spread over four sizes.
    ],
)
def test_cudnn_search_needs_long_run(config, step_count, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    overrides = {"train_cfg.max_steps": step_count, "train_cfg.val_interval": 1}
    overrides |= {"train_dataloader.dataset.type": "Cifar100Images", "model.head.num_classes": 100}
    runner = create_initialized_runner(
        config, write_cifar100(Path("data"), 4), 4, None, **overrides
    )
    hook = autotune.CudnnAutotuneHook()
    hook.before_train(runner)
    hook.before_train_iter(runner, 0)
    assert torch.backends.cudnn.benchmark == expected
    hook.after_train_epoch(runner)
    assert not torch.backends.cudnn.benchmark
