"""Time command start-up, the Python API, and training start-up on large datasets."""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from .subjects import save_untrained_checkpoint, write_synthetic_images
from .timing import Workload, describe_machine, measure_medians

MSCVIT_COMMAND = (sys.executable, "-m", "mscvit_mm")


def _run_command(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True, stdout=subprocess.DEVNULL)


def benchmark_startup(directory: Path, rounds: int) -> None:
    """Print the wall time of each command on a minimal input.

    Args:
        directory: Directory for temporary files.
        rounds: Number of timed rounds.
    """
    checkpoint = directory / "model.pth"
    image_directory = write_synthetic_images(directory / "single", 1, (500, 375))
    save_untrained_checkpoint("t", 224, checkpoint)
    commands = {
        "import mmpretrain.models": (
            sys.executable,
            "-W",
            "ignore",
            "-c",
            "import mmpretrain.models",
        ),
        "--help": (*MSCVIT_COMMAND, "--help"),
        "configs": (*MSCVIT_COMMAND, "configs"),
        "predict, one image": (*MSCVIT_COMMAND, "predict", checkpoint, image_directory),
        "flops": (*MSCVIT_COMMAND, "flops", "mscvit-t_cifar100"),
        "cam, one image": (
            *MSCVIT_COMMAND,
            "cam",
            checkpoint,
            image_directory,
            "--out",
            directory / "cam.png",
        ),
        "export": (*MSCVIT_COMMAND, "export", checkpoint, "--out", directory / "model.onnx"),
    }
    factories = {
        name: partial(partial, _run_command, *command) for name, command in commands.items()
    }
    print("\n| command | seconds |\n| --- | --- |")
    for name, seconds in measure_medians(factories, rounds, warmup=0).items():
        print(f"| {name} | {seconds:.2f} |", flush=True)


def benchmark_python_api(directory: Path, rounds: int, image_count: int) -> None:
    """Print the times of Python API calls, excluding imports, and of the equivalent commands.

    Args:
        directory: Directory for temporary files.
        rounds: Number of timed rounds.
        image_count: Number of images to predict.
    """
    import mscvit_mm

    image_directory = write_synthetic_images(directory / "predict", image_count, (128, 96))
    train_directory = write_synthetic_images(directory / "train", 200, (128, 96))
    run_names = map(str, itertools.count())
    checkpoint = directory / "0/model.pth"
    onnx_path, output_path = directory / "model.onnx", directory / "out.csv"

    def train_with_api() -> None:
        with contextlib.redirect_stdout(None):
            mscvit_mm.train(train_directory, epochs=10, work_dir=directory / next(run_names))

    def train_with_cli() -> None:
        _run_command(
            *MSCVIT_COMMAND,
            "train",
            train_directory,
            "--epochs",
            10,
            "--work-dir",
            directory / next(run_names),
        )

    print("\n| job | Python (s) | command (s) |\n| --- | --- | --- |")

    def compare_workloads(
        job: str, api_workload: Workload, cli_workload: Workload, warmup: int = 0
    ) -> None:
        seconds = measure_medians(
            {"Python": lambda: api_workload, "command": lambda: cli_workload}, rounds, warmup
        )
        print(f"| {job} | {seconds['Python']:.3f} | {seconds['command']:.1f} |", flush=True)

    compare_workloads("train, 200 images for 10 epochs", train_with_api, train_with_cli)
    _run_command(*MSCVIT_COMMAND, "export", checkpoint, "--out", onnx_path)
    for model_path in (checkpoint, onnx_path):
        classifier = mscvit_mm.Classifier(model_path)
        for count, images in (
            (image_count, image_directory),
            (1, next(image_directory.glob("*/*"))),
        ):
            cli_workload = partial(
                _run_command, *MSCVIT_COMMAND, "predict", model_path, images, "--out", output_path
            )
            job = f"predict, {count:,} from {model_path.suffix}"
            compare_workloads(
                job, partial(classifier.predict, images), cli_workload, warmup=int(count == 1)
            )


# Image count, (width, height) and file suffix.
DATASET_SPECS = (
    (1000, (4000, 3000), "jpg"),
    (2000, (2048, 2048), "tif"),
    (100_000, (128, 96), "jpg"),
)


def measure_training_startup(image_directory: Path, checkout: Path) -> str:
    """Measure `mscvit train` until just before its first step.

    Args:
        image_directory: Dataset directory.
        checkout: Source checkout to run.

    Returns:
        A table cell with the wall time and the peak memory.
    """
    with tempfile.TemporaryDirectory() as work_dir:
        command = [
            *MSCVIT_COMMAND,
            "train",
            str(image_directory),
            "--work-dir",
            work_dir,
            "--image-size=64",
        ]
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=checkout) as process:
            assert process.stdout is not None
            if not any(line.startswith("Expected time") for line in process.stdout):
                raise SystemExit(f"mscvit train exited before its first step in {checkout}.")
            seconds = time.perf_counter() - start_time
            process.kill()
            usage = os.wait4(process.pid, 0)[2]
    return f"{seconds:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


def main(arguments: list[str] | None = None) -> None:
    """Run the benchmark with `arguments` (default: the command line)."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("start-up", "python", "folders"))
    parser.add_argument(
        "--many", type=int, default=10_000, help="number of images to predict with --only python"
    )
    parser.add_argument(
        "--against",
        nargs="+",
        type=Path,
        default=[],
        metavar="CHECKOUT",
        help="other checkouts to time with --only folders",
    )
    args = parser.parse_args(arguments)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory:
        if args.only in (None, "start-up"):
            benchmark_startup(Path(directory), args.rounds)
        if args.only in (None, "python"):
            benchmark_python_api(Path(directory), args.rounds, args.many)
        if args.only in (None, "folders"):
            checkouts = [Path(__file__).resolve().parents[1], *args.against]
            print(f"\n| images | {' | '.join(checkout.name for checkout in checkouts)} |")
            print("| --- " * (1 + len(checkouts)) + "|")
            for count, size, suffix in DATASET_SPECS:
                image_directory = write_synthetic_images(
                    Path(directory, f"images{count}"), count, size, suffix
                )
                cells = " | ".join(
                    measure_training_startup(image_directory, checkout) for checkout in checkouts
                )
                print(f"| {count:,} .{suffix} of {size[0]} x {size[1]} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
