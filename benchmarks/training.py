"""Compare training speed and memory with a baseline that follows DeiT's training script."""

import argparse
import copy
import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from .subjects import (
    CLASS_COUNT,
    ModelBuilder,
    add_model_arguments,
    build_mscvit,
    get_baseline_builders,
    write_cifar100,
)
from .timing import (
    LoaderSteps,
    Workload,
    WorkloadFactory,
    describe_machine,
    measure_medians,
    print_speeds,
)

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def create_initialized_runner(
    config: str, data_root: Path, batch_size: int | None, image_size: int | None, **overrides: Any
) -> Any:
    """Build a runner in the state that `mscvit train` has before its first step.

    Args:
        config: Config name.
        data_root: Dataset directory, which also receives the work directory.
        batch_size: Batch size, or None for the config's.
        image_size: Input size in pixels, or None for the config's.
        **overrides: Config overrides, as for `--cfg-options`.

    Returns:
        The runner.
    """
    from mscvit_mm.apis.setup import build_runner
    from mscvit_mm.apis.train import create_plan
    from mscvit_mm.engine import MonitorHook
    from mscvit_mm.planning.options import RunOptions
    from mscvit_mm.utils.process import configure_process
    from mscvit_mm.zoo import load_config

    configure_process()
    work_dir = Path(tempfile.mkdtemp(dir=data_root))
    run_options = RunOptions(
        data_root, work_dir, batch_size=batch_size, image_size=image_size, cfg_options=overrides
    )
    cfg = load_config(config)
    cfg.work_dir = str(work_dir)
    runner = build_runner(create_plan(cfg, run_options).stages[0].cfg)
    runner.check_classes([runner.train_dataloader.dataset])
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.param_schedulers = runner.build_param_scheduler(
        {**runner.param_schedulers, "end": 10**6}
    )
    runner._maybe_compile("train_step")
    runner.call_hook("before_train")
    runner.get_hook(MonitorHook).before_train_epoch(runner)
    runner.get_hook(MonitorHook).close()
    runner.model.train()
    return runner


def _cycle_batches(loader: Any) -> Iterator[Any]:
    """Iterate over `loader` indefinitely, without caching batches as `itertools.cycle` does."""
    return itertools.chain.from_iterable(itertools.repeat(loader))


def create_training_steps(
    config: str,
    data_root: Path,
    batch_size: int | None,
    image_size: int | None,
    step_count: int,
    **overrides: Any,
) -> Workload:
    """Create a workload of training loop steps, including data loading and all hooks.

    Args:
        config: Config name.
        data_root: Dataset directory, which also receives the work directory.
        batch_size: Batch size, or None for the config's.
        image_size: Input size in pixels, or None for the config's.
        step_count: Number of steps per call.
        **overrides: Config overrides, as for `--cfg-options`.

    Returns:
        The workload.
    """
    runner = create_initialized_runner(config, data_root, batch_size, image_size, **overrides)
    prefetch_count = 2 * runner.cfg.train_dataloader.get("num_workers", 0)
    step = partial(runner.train_loop.run_iter, 0)
    return LoaderSteps(step, _cycle_batches(runner.train_dataloader), step_count, prefetch_count)


class _NoiseDataset(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Random 32 x 32 images with timm's training transform."""

    def __init__(self, image_size: int, count: int) -> None:
        from timm.data import create_transform

        self.count = count
        self.transform = create_transform(
            image_size,
            is_training=True,
            auto_augment="rand-m9-mstd0.5-inc1",
            interpolation="bicubic",
            re_prob=0.25,
            re_mode="pixel",
        )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels = np.random.default_rng(index).integers(256, size=(32, 32, 3), dtype=np.uint8)
        return self.transform(Image.fromarray(pixels)), index % CLASS_COUNT


def create_baseline_steps(
    build: ModelBuilder, batch_size: int, image_size: int, step_count: int
) -> Workload:
    """Create a workload of baseline training steps with timm's pipeline and AdamW.

    It uses float16 autocast on a GPU and float32 on a CPU.

    Args:
        build: Model builder.
        batch_size: Batch size.
        image_size: Input size in pixels.
        step_count: Number of steps per call.

    Returns:
        The workload.
    """
    from timm.data import Mixup

    on_gpu, model = DEVICE.type == "cuda", build().to(DEVICE)
    torch.backends.cudnn.benchmark = True
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters(), 5e-4),
        torch.GradScaler(enabled=on_gpu),
    )
    loader = torch.utils.data.DataLoader(
        _NoiseDataset(image_size, 10**6),
        batch_size,
        num_workers=10 if on_gpu else 0,
        pin_memory=on_gpu,
    )
    mixup = Mixup(0.8, 1.0, num_classes=CLASS_COUNT)

    def run_step(batch: list[torch.Tensor]) -> None:
        images, targets = mixup(*(tensor.to(DEVICE, non_blocking=True) for tensor in batch))
        with torch.autocast("cuda", enabled=on_gpu):
            loss = F.cross_entropy(model(images), targets)
        loss.item()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return LoaderSteps(run_step, _cycle_batches(loader), step_count, 2 * loader.num_workers)


def create_bfloat16_step(build: ModelBuilder, batch_size: int, image_size: int) -> Workload:
    """Create a workload of one bfloat16 training step on a fixed random batch.

    Args:
        build: Model builder.
        batch_size: Batch size.
        image_size: Input size in pixels.

    Returns:
        The workload.
    """
    model = build().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, fused=True)
    images = torch.randn(batch_size, 3, image_size, image_size, device=DEVICE)
    labels = torch.arange(batch_size, device=DEVICE) % CLASS_COUNT

    def run_step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def measure_peak_bytes(workload: Workload) -> int:
    """Return the peak bytes of tensor memory that `workload` allocates, excluding the weights."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        workload()
        return torch.cuda.max_memory_allocated() - initial_bytes
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        workload()
    events = [
        event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    return int(
        np.cumsum(
            [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        ).max()
    )


def benchmark_defaults(args: argparse.Namespace, arch: str, data_root: Path) -> None:
    """Print the training throughput of `arch` and the baselines, each with its own defaults."""
    step_count = 80 if DEVICE.type == "cuda" else 1  # Workers finish their batches in bursts.
    mscvit_factory = partial(
        create_training_steps,
        f"mscvit-{arch}_cifar100",
        data_root,
        args.batch,
        args.size,
        step_count,
    )
    factories: dict[str, WorkloadFactory] = {"mscvit train": mscvit_factory}
    for mode in args.compile:
        factories[f"mscvit train, compile mode {mode}"] = partial(
            mscvit_factory, compile={"mode": mode}
        )
    for name, build in get_baseline_builders(args, arch).items():
        factories[name] = partial(create_baseline_steps, build, args.batch, args.size, step_count)
    title = f"{arch.upper()}: per-workload precision and allocator, including data loading"
    seconds = measure_medians(factories, args.rounds, separate_processes=True)
    print_speeds(title, seconds, args.batch * step_count)


def benchmark_bfloat16(args: argparse.Namespace, arch: str, _: Path) -> None:
    """Print the step time and peak memory of `arch` and the baselines in bfloat16."""
    from mscvit_mm.utils.process import configure_process

    configure_process()
    builders: dict[str, ModelBuilder] = {
        "MSCViT": partial(build_mscvit, arch),
        "MSCViT, with_cp": partial(build_mscvit, arch, with_cp=True),
        **get_baseline_builders(args, arch),
    }
    factories = {
        name: partial(create_bfloat16_step, build, args.batch, args.size)
        for name, build in builders.items()
    }
    title = f"{arch.upper()}: bfloat16, one process with mscvit's allocator settings"
    print_speeds(title, measure_medians(factories, args.rounds), args.batch)
    peaks = (
        f"{name} {measure_peak_bytes(factory()) / 2**20:.0f} MiB"
        for name, factory in factories.items()
    )
    print("\nPeak tensor memory:", ", ".join(peaks))


def benchmark_loop_overhead(args: argparse.Namespace, arch: str, data_root: Path) -> None:
    """Print the times of a loop iteration, its optimization step and its data loading."""
    for config in (f"mscvit-{arch}_cifar100", f"mscvit-{arch}_cifar100-fast"):
        is_fast = config.endswith("fast")
        batch_size, image_size = (4 * args.batch, None) if is_fast else (args.batch, args.size)
        # strength=1.0, which long runs use, maximizes the cost of augmentation.
        runner = create_initialized_runner(
            config, data_root, batch_size, image_size, **{"data_preprocessor.strength": 1.0}
        )
        seconds = measure_medians(
            _create_loop_workloads(runner), args.rounds * (4 if is_fast else 1)
        )
        print_speeds(f"{config}: the loop and its parts", seconds, batch_size)


def _create_loop_workloads(runner: Any) -> dict[str, WorkloadFactory]:
    model, optim_wrapper, batches = (
        runner.model,
        runner.optim_wrapper,
        _cycle_batches(runner.train_dataloader),
    )

    def load_batch() -> dict[str, Any]:
        return model.data_preprocessor(next(batches), training=True)

    def run_bare_step(batch: dict[str, Any]) -> None:
        with optim_wrapper.autocast():
            loss = model(**batch, mode="loss")["loss"]
        optim_wrapper.update_params(loss)

    return {
        "whole loop": lambda: lambda: runner.train_loop.run_iter(0, next(batches)),
        "bare step": lambda: partial(run_bare_step, load_batch()),
        "data alone": lambda: load_batch,
    }


def benchmark_utilization(args: argparse.Namespace, arch: str, data_root: Path) -> None:
    """Print the FLOP/s of a fast recipe step relative to the device's peak matmul FLOP/s."""
    from mscvit_mm.evaluation.complexity import measure_complexity

    runner = create_initialized_runner(
        f"mscvit-{arch}_cifar100-fast", data_root, 8 * args.batch, None
    )
    network, batches = copy.deepcopy(runner.network), _cycle_batches(runner.train_dataloader)
    network.mirror = False
    # A MAC is 2 FLOPs, and the backward pass costs twice as much as the forward pass.
    flop_count = 6 * measure_complexity(network, (3, 32, 32))["total"].macs * 8 * args.batch
    matrix_size = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(matrix_size, matrix_size, device=DEVICE, dtype=runner.optim_wrapper.dtype)
    factories: dict[str, WorkloadFactory] = {
        "step": lambda: lambda: runner.train_loop.run_iter(0, next(batches)),
        "matmul": lambda: lambda: matrix @ matrix,
    }
    seconds = measure_medians(factories, args.rounds)
    achieved_gflops = flop_count / seconds["step"] / 1e9
    peak_gflops = 2 * matrix_size**3 / seconds["matmul"] / 1e9
    print(
        f"\n{arch.upper()}: a fast step takes {1e3 * seconds['step']:.0f} ms, at "
        f"{achieved_gflops:.0f} of {peak_gflops:.0f} GFLOP/s ({achieved_gflops / peak_gflops:.0%})"
    )


def benchmark_muon(args: argparse.Namespace, arch: str, _: Path) -> None:
    """Print the step times of this package's Muon and timm's on the parameters of `arch`."""
    from timm.optim import Muon as TimmMuon

    from mscvit_mm.engine import Muon
    from mscvit_mm.engine.optimizers.wrapper import build_parameter_groups

    def create_optimizer_step(
        optimizer_class: type[torch.optim.Optimizer], **options: Any
    ) -> Workload:
        groups = build_parameter_groups(build_mscvit(arch).to(DEVICE))
        for group in groups:
            group["use_muon"] = group.get("matrices", False)  # timm's key for the same option.
            for param in group["params"]:
                param.grad = torch.randn_like(param)
        return optimizer_class(groups, **options).step

    factories = {
        "mscvit Muon": partial(create_optimizer_step, Muon),
        "timm Muon": partial(create_optimizer_step, TimmMuon, nesterov=True),
    }
    seconds = measure_medians(factories, args.rounds, warmup=1)
    print_speeds(f"{arch.upper()}: one optimizer step, 5 iterations", seconds, 1)


BENCHMARKS = {
    "defaults": benchmark_defaults,
    "bfloat16": benchmark_bfloat16,
    "loop": benchmark_loop_overhead,
    "peak": benchmark_utilization,
    "muon": benchmark_muon,
}


def main(arguments: list[str] | None = None) -> None:
    """Run the benchmark with `arguments` (default: the command line)."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--batch", type=int, default=128 if DEVICE.type == "cuda" else 32)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument(
        "--compile", nargs="+", default=[], metavar="MODE", help="torch.compile modes to add"
    )
    args = parser.parse_args(arguments)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temp_directory:
        data_root = write_cifar100(Path(temp_directory), 400 * args.batch)
        for name, arch in itertools.product(args.only, args.arch):
            BENCHMARKS[name](args, arch, data_root)


if __name__ == "__main__":
    main()
