"""Measure the CPU latency of the exported model and the throughput of `mscvit predict`."""

import argparse
import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path

import torch

from .subjects import (
    ModelBuilder,
    add_model_arguments,
    get_baseline_builders,
    save_untrained_checkpoint,
    write_synthetic_images,
)
from .timing import Workload, WorkloadFactory, describe_machine, measure_medians, print_speeds


def create_cli_workload(*arguments: object) -> Workload:
    """Return a workload that runs `mscvit` with `arguments` in this process."""
    from mscvit_mm.cli import main as cli_main

    def run_workload() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            if cli_main([str(argument) for argument in arguments]):
                raise SystemExit(1)

    return run_workload


def create_onnx_workload(path: Path, image_size: int, repeats: int) -> Workload:
    """Create a single-image, single-thread ONNX Runtime workload.

    Args:
        path: ONNX file.
        image_size: Input size in pixels.
        repeats: Number of forward passes per call.

    Returns:
        The workload.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {"images": torch.randn(1, 3, image_size, image_size).numpy()}
    return lambda: [session.run(None, inputs) for _ in range(repeats)]


def create_torch_workload(build: ModelBuilder, image_size: int, repeats: int) -> Workload:
    """Create a single-image, single-thread PyTorch workload.

    Args:
        build: Model builder.
        image_size: Input size in pixels.
        repeats: Number of forward passes per call.

    Returns:
        The workload.
    """
    torch.set_num_threads(1)
    model, image = torch.no_grad()(build().eval()), torch.randn(1, 3, image_size, image_size)
    return lambda: [model(image) for _ in range(repeats)]


def create_baseline_prediction(
    build: ModelBuilder, image_size: int, image_directory: Path
) -> Workload:
    """Create a workload that builds a model and predicts a dataset in float32.

    It uses timm's transform, 2 loader workers and a batch size of 32.

    Args:
        build: Model builder.
        image_size: Input size in pixels.
        image_directory: Directory with one subdirectory per class.

    Returns:
        The workload.
    """
    from timm.data import create_transform
    from torchvision.datasets import ImageFolder

    @torch.no_grad()
    def run_workload() -> None:
        model = build().eval()
        dataset = ImageFolder(
            image_directory, create_transform(image_size, interpolation="bicubic")
        )
        for batch, _ in torch.utils.data.DataLoader(
            dataset, 32, num_workers=2, multiprocessing_context="fork"
        ):
            model(batch).softmax(1).topk(3)

    return run_workload


def main(arguments: list[str] | None = None) -> None:
    """Run the benchmark with `arguments` (default: the command line)."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument(
        "--photos", type=Path, help="directory of class subdirectories (default: synthetic images)"
    )
    parser.add_argument("--count", type=int, default=256, help="number of synthetic images")
    parser.add_argument("--only", choices=("latency", "folder"))
    args, repeats = parser.parse_args(arguments), 10
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temp_directory:
        checkpoint = Path(temp_directory, "model.pth")
        onnx_path = Path(temp_directory, "model.onnx")
        image_directory = args.photos or write_synthetic_images(
            Path(temp_directory, "images"), args.count, (500, 375)
        )
        for arch in args.arch:
            save_untrained_checkpoint(arch, args.size, checkpoint)
            baselines = get_baseline_builders(args, arch)
            factories: dict[str, WorkloadFactory]
            if args.only != "folder":
                create_cli_workload("export", checkpoint, "--out", onnx_path)()
                factories = {
                    "mscvit export, ONNX Runtime": partial(
                        create_onnx_workload, onnx_path, args.size, repeats
                    )
                }
                factories |= {
                    f"{name}, PyTorch": partial(create_torch_workload, build, args.size, repeats)
                    for name, build in baselines.items()
                }
                seconds = measure_medians(factories, args.rounds, separate_processes=True)
                title = f"{arch.upper()}: one image, one thread, float32, default allocators"
                print_speeds(
                    title, {name: elapsed / repeats for name, elapsed in seconds.items()}, 1
                )
            if args.only != "latency":
                factories = {
                    "mscvit predict": partial(
                        create_cli_workload, "predict", checkpoint, image_directory
                    )
                }
                factories |= {
                    name: partial(create_baseline_prediction, build, args.size, image_directory)
                    for name, build in baselines.items()
                }
                seconds = measure_medians(factories, args.rounds, warmup=1, separate_processes=True)
                title = f"{arch.upper()}: image directory, float32, per-workload allocators"
                print_speeds(title, seconds, len(list(image_directory.glob("*/*"))))


if __name__ == "__main__":
    main()
