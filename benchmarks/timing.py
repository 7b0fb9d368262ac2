"""Interleaved timing of workloads, so that machine noise affects all of them equally."""

import contextlib
import functools
import multiprocessing
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

Workload = Callable[[], object]
# Must be picklable, because it may be sent to a separate process.
WorkloadFactory = Callable[[], Workload]


def describe_machine(threads: int | None = None) -> str:
    """Describe the hardware and the torch version.

    Args:
        threads: Thread count to report (default: torch's).

    Returns:
        A line with the CPU model, the thread count, the GPU if any, and the torch version.
    """
    cpuinfo = Path("/proc/cpuinfo")
    model_match = (
        re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    )
    cpu_name = model_match[1] if model_match else platform.machine()
    gpu_suffix = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    thread_count = threads or torch.get_num_threads()
    return f"{cpu_name}, {thread_count} thread(s){gpu_suffix}, torch {torch.__version__}"


@dataclass
class LoaderSteps:
    """A workload of training steps on batches from a data loader.

    Args:
        step: Function that processes a batch.
        batches: Iterator over the loader's batches.
        step_count: Number of steps per call.
        prefetch_count: Number of batches that the workers prefetch while other workloads are timed.
    """

    step: Callable[[Any], object]
    batches: Iterator[Any]
    step_count: int
    prefetch_count: int

    def __call__(self) -> list[object]:
        return [self.step(next(self.batches)) for _ in range(self.step_count)]

    def consume_batches(self) -> None:
        """Discard twice the prefetched batches, so that the workers are busy, as in a run."""
        for _ in range(2 * self.prefetch_count):
            next(self.batches)


def measure_seconds(workload: Workload) -> float:
    """Time one call of a workload.

    Args:
        workload: Function to call. A `LoaderSteps` first consumes its prefetched batches.

    Returns:
        The wall time in seconds, including pending CUDA work.
    """
    if isinstance(workload, LoaderSteps):
        workload.consume_batches()
    start_time = time.perf_counter()
    workload()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def _serve_measurements(factory: WorkloadFactory, pipe: Connection) -> None:
    workload = factory()
    while pipe.recv():
        pipe.send(measure_seconds(workload))


@contextlib.contextmanager
def _spawn_timer(factory: WorkloadFactory) -> Iterator[Callable[[], float]]:
    """Yield a timer for a workload in its own process, as allocator settings are process-wide."""
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(target=_serve_measurements, args=(factory, child_pipe))
    process.start()
    child_pipe.close()

    def request_measurement() -> float:
        parent_pipe.send(True)
        return parent_pipe.recv()

    try:
        yield request_measurement
    finally:
        with contextlib.suppress(OSError):
            parent_pipe.send(False)
        process.join()


def measure_medians(
    factories: Mapping[str, WorkloadFactory],
    rounds: int,
    warmup: int = 2,
    separate_processes: bool = False,
) -> dict[str, float]:
    """Time workloads in interleaved rounds.

    Args:
        factories: Workload factories by name.
        rounds: Number of timed rounds.
        warmup: Number of initial rounds to discard.
        separate_processes: Whether each workload runs in its own process.

    Returns:
        The median seconds of each workload, by name.
    """
    with contextlib.ExitStack() as stack:
        timers: dict[str, Callable[[], float]] = {}
        for name, factory in factories.items():
            if separate_processes:
                timers[name] = stack.enter_context(_spawn_timer(factory))
            else:
                timers[name] = functools.partial(measure_seconds, factory())
        timings = [
            {name: timer() for name, timer in timers.items()} for _ in range(warmup + rounds)
        ]
    return {
        name: statistics.median(timing[name] for timing in timings[warmup:]) for name in factories
    }


def print_speeds(title: str, seconds: Mapping[str, float], image_count: int) -> None:
    """Print a Markdown table of times and throughputs.

    Args:
        title: Line above the table.
        seconds: Seconds per call by workload name. Relative times refer to the first entry.
        image_count: Number of images per call.
    """
    reference = next(iter(seconds.values()))
    print(f"\n{title}\n\n| workload | ms | images/s | relative time |\n| --- | --- | --- | --- |")
    for name, elapsed in seconds.items():
        cells = f"{elapsed * 1e3:.1f} | {image_count / elapsed:.1f} | {elapsed / reference:.2f}x"
        print(f"| {name} | {cells} |", flush=True)
