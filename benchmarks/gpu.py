"""Everything that needs a GPU, in calls of under 9 minutes. Repeat it until it prints 'All done'.

The most informative jobs come first: the CUDA tests, the throughput with each GPU default on and
off, the paper's recipe on Flowers102, and then CIFAR-100. All state is in --out, so the next call
may be on another machine.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

PROJECT_ROOT = Path(__file__).resolve().parents[1]
PYTHON = (sys.executable, "-m")
_CUDA_TESTS = ("tests/test_cuda.py", "tests/datasets/test_deit_augment.py")
# For a training job to start, reach the end of an epoch, validate and save.
_RESERVE_SECONDS = 45


class Job(NamedTuple):
    """A command that starts only if `min_seconds` are left. With `work_dir`, it can pause."""

    name: str
    command: list[str]
    min_seconds: float
    work_dir: Path | None = None


def list_jobs(args: argparse.Namespace) -> list[Job]:
    """List the jobs that the arguments select, in order."""
    roots = {"cifar100": str(args.data.resolve()), "flowers102": str(args.flowers.resolve())}
    baseline = ["--baseline", *args.baseline] if args.baseline else []

    def create_timing_job(name: str, arch: str, dataset: str, seconds: float, *flags: str) -> Job:
        command = [*PYTHON, "benchmarks.epochs", "--arch", arch, "--dataset", dataset, *baseline]
        tiny = ["--size", "32", "--batch", "2", "--limit", "2", "--epochs", "2"] * args.tiny
        return Job(name, [*command, "--data", roots[dataset], *flags, *tiny], seconds)

    def create_training_job(config: str, dataset: str) -> Job:
        work_dir = args.out.resolve() / config
        command = [*PYTHON, "mscvit_mm", "train", config, "--data", roots[dataset]]
        tiny = ["--limit", "8", "--batch-size", "4", "--epochs", "2", "--image-size", "32"]
        command += ["--work-dir", str(work_dir), *tiny * args.tiny]
        return Job(config, command, 2 * _RESERVE_SECONDS, work_dir)

    # Each test spends most of its time on one core, starting up.
    test_flags = (
        ["--collect-only"] if args.tiny else ["--numprocesses", "auto", "--maxprocesses", "6"]
    )
    default_only = ("--variants", "default", "--epochs", "2")
    compile_flags = ["--only", "defaults", "--arch", "t", "--compile", "reduce-overhead"]
    jobs = [
        Job("tests", [*PYTHON, "pytest", "-q", "--tb=short", *_CUDA_TESTS, *test_flags], 60),
        create_timing_job("throughput", "t", "flowers102", 180),
        create_training_job("mscvit-t_flowers102", "flowers102"),
        create_timing_job(
            "throughput-2-cores", "t", "flowers102", 90, "--cores", "2", *default_only
        ),
        create_timing_job("throughput-s", "s", "cifar100", 180, *default_only),
        Job("operations", [*PYTHON, "benchmarks.operations"], 30),
        *(create_training_job(f"mscvit-{arch}_cifar100-fast-long", "cifar100") for arch in "ts"),
    ]
    if not args.tiny:
        jobs.append(Job("compiled", [*PYTHON, "benchmarks.training", *compile_flags], 450))
    if unknown := set(args.only or ()) - {job.name for job in jobs}:
        raise SystemExit(f"--only takes {', '.join(job.name for job in jobs)}, not {min(unknown)}.")
    return [job for job in jobs if not args.only or job.name in args.only]


def run_job(job: Job, log: Path, timeout: float, pause_minutes: float) -> str:
    """Run a job for at most `timeout` seconds, and return 'done', 'paused' or 'failed'."""
    command = job.command
    if job.work_dir:
        resume = ["--resume"] if any(job.work_dir.glob("epoch_*.pth")) else []
        command = [*command, *resume, "--max-minutes", str(pause_minutes)]
    with log.open("a") as file:
        child = subprocess.Popen(
            command, cwd=PROJECT_ROOT, stdout=file, stderr=file, start_new_session=True
        )
        try:
            child.wait(timeout)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            if isinstance(error, KeyboardInterrupt):
                raise
            print("Stopped at the time limit.", file=file)
            return "paused" if job.work_dir else "failed"
    if child.returncode:
        return "failed"
    return "paused" if job.work_dir and not (job.work_dir / "model.pth").exists() else "done"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=Path("data/cifar100"), help="the root of CIFAR-100")
    add("--flowers", type=Path, default=Path("data/Flowers102"), help="the root of Flowers102")
    add("--out", type=Path, default=Path("work_dirs/gpu"))
    add("--minutes", type=float, default=8.5, help="the time limit of one call")
    add("--baseline", nargs="+", metavar="MODULE:FUNCTION")
    add("--only", nargs="+", metavar="JOB", help="run only these jobs")
    add("--retry", action="store_true", help="run the failed jobs again")
    add("--tiny", action="store_true", help="a rehearsal that runs on a CPU and pauses each epoch")
    args = parser.parse_args(arguments)
    deadline, jobs = time.monotonic() + 60 * args.minutes, list_jobs(args)
    args.out.mkdir(parents=True, exist_ok=True)
    state_file = args.out / "state.json"
    statuses = json.loads(state_file.read_text()) if state_file.exists() else {}
    final_statuses = ("done",) if args.retry else ("done", "failed")
    for index, job in enumerate(
        job for job in jobs if statuses.get(job.name) not in final_statuses
    ):
        start_time = time.monotonic()
        seconds_left, log = deadline - start_time, args.out / f"{job.name}.log"
        if index and seconds_left < job.min_seconds:
            break
        pause = 1e-9 if args.tiny else max(seconds_left - _RESERVE_SECONDS, seconds_left / 2) / 60
        status = statuses[job.name] = run_job(job, log, seconds_left, pause)
        state_file.write_text(json.dumps(statuses, indent=1))
        print(f"== {job.name}: {status} after {time.monotonic() - start_time:.0f} s")
        print(log.read_text()[-2000:], flush=True)
        if status == "paused":
            break
    failed = [job.name for job in jobs if statuses.get(job.name) == "failed"]
    if any(statuses.get(job.name, "paused") == "paused" for job in jobs):
        print("More to do: run this again.")
    elif not failed:
        print("All done.")
    if failed:
        print(f"Failed: {', '.join(failed)}. Fix them, then add --retry.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
