"""Throughput of the paper's recipe over whole epochs, beside a baseline in DeiT's training loop.

Each variant runs in a new process, and loading, validation and checkpointing are included. A run
validates after every timed epoch; that time is then divided by the variant's validation interval.
"""

import argparse
import contextlib
import io
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS
from PIL import Image

import mscvit_mm
from mscvit_mm.datasets.adapter import build_dataset
from mscvit_mm.utils.device import get_default_device
from mscvit_mm.zoo import load_config

from .subjects import ModelBuilder, add_model_arguments, get_baseline_builders
from .timing import describe_machine

# The config overrides that turn off each of the GPU defaults.
_SWITCHES: dict[str, dict[str, Any]] = {
    "no-graphs": {"cuda_graphs": False},
    "cpu-augment": {"train_dataloader.on_device": False},
    "validate-always": {"val_dataloader.on_device": False, "train_cfg.val_interval": 1},
    "cudnn-search": {"env_cfg.cudnn_benchmark": True},
}
VARIANTS = {
    "default": {},
    **_SWITCHES,
    "all-off": {key: value for switch in _SWITCHES.values() for key, value in switch.items()},
}


class _TimingFinished(Exception):
    pass


class EpochTimer:
    """Records the time at its creation, and after each training and each validation phase."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def mark(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def summarize(self, image_count: int, val_interval: int) -> dict[str, float]:
        """Return the medians without the first epoch, whose excess is the start-up time."""
        phases = np.diff(self.times)
        train, validate = (statistics.median(phases[start::2]) for start in (2, 3))
        return {
            "start-up": phases[0] + phases[1] - train - validate,
            "train": train,
            "validate": validate,
            "interval": val_interval,
            "images/s": image_count / (train + validate / val_interval),
        }


def time_variant(args: argparse.Namespace, config: str, variant: str) -> dict[str, float]:
    """Time the first epochs of `mscvit train` at its full length."""
    timer, overrides, image_counts = EpochTimer(), VARIANTS[variant], []

    @HOOKS.register_module()
    class TimerHook(Hook):
        priority = "LOWEST"

        def after_train_epoch(self, runner: Any) -> None:
            timer.mark()

        def after_whole_epoch(self, runner: Any) -> None:
            timer.mark()
            image_counts.append(len(runner.train_dataloader) * runner.train_dataloader.batch_size)
            if runner.epoch == args.epochs:
                raise _TimingFinished

    train_cfg = load_config(config).train_cfg
    default_interval = math.ceil(train_cfg.max_epochs / train_cfg.milestones)
    timing = {"train_cfg.val_interval": 1, "default_hooks.timer.type": "TimerHook"}
    with (
        tempfile.TemporaryDirectory() as work_dir,
        contextlib.suppress(_TimingFinished),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        flags = {"image_size": args.size, "batch_size": args.batch, "limit": args.limit}
        mscvit_mm.train(
            config, data=args.data, work_dir=work_dir, cfg_options=overrides | timing, **flags
        )
    for line in output.getvalue().splitlines():  # A fallback changes what was measured.
        if line.startswith(("Training without", "Augmenting on")):
            print(line)
    return timer.summarize(
        image_counts[0], overrides.get("train_cfg.val_interval", default_interval)
    )


class _TimmDataset(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """One split of a config's dataset, under DeiT's transforms from timm."""

    def __init__(self, args: argparse.Namespace, config: str, role: str) -> None:
        from timm.data import create_transform

        dataset_cfg = load_config(config)[f"{role}_dataloader"].dataset
        dataset_cfg.update(data_root=str(args.data), limit=args.limit)
        self.listing = build_dataset(dataset_cfg, role).listing
        self.transform = create_transform(
            args.size,
            is_training=role == "train",
            auto_augment="rand-m9-mstd0.5-inc1",
            interpolation="bicubic",
            re_prob=0.25,
            re_mode="pixel",
        )

    def __len__(self) -> int:
        return len(self.listing.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        source = self.listing.images[index]
        image = Image.fromarray(source) if isinstance(source, np.ndarray) else Image.open(source)
        return self.transform(image.convert("RGB")), int(self.listing.labels[index])


def time_baseline(args: argparse.Namespace, config: str, build: ModelBuilder) -> dict[str, float]:
    """Time DeiT's loop: 10 workers, float16 on a GPU, and a validation and a save in each epoch."""
    from timm.data import Mixup
    from timm.data.distributed_sampler import RepeatAugSampler

    timer, device = EpochTimer(), get_default_device()
    on_gpu, torch.backends.cudnn.benchmark = device.type == "cuda", True
    training, validation = (_TimmDataset(args, config, role) for role in ("train", "val"))
    options: dict[str, Any] = {"num_workers": 10, "pin_memory": True} if on_gpu else {}
    sampler = RepeatAugSampler(training, num_replicas=1, rank=0, selected_round=0)
    loader = torch.utils.data.DataLoader(
        training, args.batch, sampler=sampler, drop_last=True, **options
    )
    val_loader = torch.utils.data.DataLoader(validation, args.batch * 3 // 2, **options)
    class_count = len(training.listing.classes)
    model, mixup = build(class_count).to(device), Mixup(0.8, 1.0, num_classes=class_count)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
    scaler, autocast = torch.GradScaler(enabled=on_gpu), torch.autocast("cuda", enabled=on_gpu)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for batch in loader:
            images, targets = mixup(*(tensor.to(device, non_blocking=True) for tensor in batch))
            with autocast:
                loss = F.cross_entropy(model(images), targets)
            loss.item()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        timer.mark()
        model.eval()
        for images, labels in val_loader:
            with torch.no_grad(), autocast:
                predictions = model(images.to(device, non_blocking=True)).argmax(1)
            (predictions.cpu() == labels).sum().item()
        with tempfile.TemporaryFile() as file:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
        timer.mark()
    return timer.summarize(len(loader) * args.batch, 1)


def _run_on_cores(core_count: int | None, function: Callable[[], Any]) -> Any:
    multiprocessing.set_start_method("fork", force=True)  # Of loader workers, as on Python 3.12.
    if core_count:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
        torch.set_num_threads(core_count)
    return function()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    add = parser.add_argument
    add("--dataset", default="cifar100", help="as in a config's name")
    add("--data", type=Path, required=True)
    add("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    add("--epochs", type=int, default=3, help="of each run, of which the first is not counted")
    add("--batch", type=int, default=128)
    add("--limit", type=int, help="use this many images of each split")
    add("--cores", type=int, help="restrict each run to this many CPU cores")
    args = parser.parse_args(arguments)
    # Importing mmengine initializes the CUDA driver, which a forked process cannot use.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    multiprocessing.set_forkserver_preload(["mscvit_mm", "timm"])
    print(describe_machine(args.cores))
    for arch in args.arch:
        config = f"mscvit-{arch}_{args.dataset}"
        first, *others = (
            (name, partial(time_variant, args, config, name)) for name in args.variants
        )
        rivals = [
            (n, partial(time_baseline, args, config, b))
            for n, b in get_baseline_builders(args, arch).items()
        ]
        print(f"\n{config}, in seconds\n")
        print("| variant | start-up | train | validate | every | images/s | the first is |")
        print("| --- " * 7 + "|")
        speeds = []
        for name, function in (first, *rivals, *others):
            with ProcessPoolExecutor(1, context) as pool:
                result = pool.submit(_run_on_cores, args.cores, function).result()
            speeds.append(result["images/s"])
            cells = "{start-up:.1f} | {train:.2f} | {validate:.2f} | {interval}".format_map(result)
            print(
                f"| {name} | {cells} | {speeds[-1]:.0f} | {speeds[0] / speeds[-1]:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
