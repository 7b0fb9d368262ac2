"""Compare variants of a recipe on the same datasets and seeds.

A custom dataset is evaluated on its `test` split if it has one, and otherwise on its validation
split. A built-in dataset is evaluated as its config and flags say, so tune with `--holdout`.
Finished runs in --out are reused, and interrupted ones resume.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import math
import multiprocessing
import os
import shlex
import statistics
import time
import tomllib
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mscvit_mm import cli
from mscvit_mm.checkpoint.work_dir import contains_checkpoints
from mscvit_mm.datasets.splitting.manifest import SplitManifest

from .timing import describe_machine

_RESULT_FILE = "result.json"
# The contents of `result.json` by dataset name and seed.
Results = Mapping[tuple[str, int], Mapping[str, Any]]


@dataclass(frozen=True)
class Run:
    """One training run of a variant, whose `arguments` are those of `mscvit train`."""

    variant: str
    arguments: tuple[str, ...]
    data_root: Path
    seed: int

    def get_work_dir(self, output_directory: Path) -> Path:
        """Return a directory that only runs with the same arguments share."""
        digest = hashlib.sha256(shlex.join(self.arguments).encode()).hexdigest()[:8]
        return output_directory / f"{self.data_root.name}-{digest}-{self.seed}"


def read_variants(path: Path) -> dict[str, tuple[str, ...]]:
    """Read each variant's arguments from a TOML file.

    It has a `config`, optional `flags` for all variants, and a table `variants` of further flags.
    A variant that does not begin with a flag names another config.
    """
    content, variants = tomllib.loads(path.read_text(encoding="utf-8")), {}
    for name, text in content["variants"].items():
        flags = shlex.split(text)
        config = flags.pop(0) if flags and not flags[0].startswith("-") else content["config"]
        variants[name] = (config, *shlex.split(content.get("flags", "")), *flags)
    return variants


def execute_run(run: Run, work_dir: Path, deadline: float) -> dict[str, Any] | None:
    """Return the result of a run, or None if it fails or would start after `deadline`."""
    if (result_path := work_dir / _RESULT_FILE).is_file():
        return json.loads(result_path.read_text())
    if time.time() > deadline:
        return None
    flags = ["--data", run.data_root, "--work-dir", work_dir, "--seed", run.seed]
    flags += ["--resume"] * contains_checkpoints(work_dir)
    log_path = work_dir.with_name(f"{work_dir.name}.log")
    with log_path.open("a") as log, contextlib.redirect_stdout(log):
        if cli.main(["train", *run.arguments, *map(str, flags)]):
            return None
        metrics = train_metrics = json.loads((work_dir / "metrics.json").read_text())
        if (manifest := SplitManifest.find(work_dir)) and manifest.splits["test"]:
            test_directory = work_dir / "test"
            test_flags = [str(work_dir / "model.pth"), "--work-dir", str(test_directory)]
            if cli.main(["test", *test_flags]):
                return None
            metrics = json.loads((test_directory / "metrics.json").read_text())
    result = {key: metrics[key] for key in ("top1", "split", "num_images")}
    result |= {"seconds": train_metrics["train_seconds"], "arguments": run.arguments}
    result_path.write_text(json.dumps(result))
    print(f"{run.data_root.name}, {run.variant}, seed {run.seed}: {result['top1']:.2f}", flush=True)
    return result


def format_difference(results: Results, reference: Results) -> str:
    """Format the mean difference in top-1 over the shared runs, and its standard error."""
    differences = [results[k]["top1"] - reference[k]["top1"] for k in results if k in reference]
    if len(differences) < 2:
        return "".join(f"{difference:+.1f}" for difference in differences)
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return f"{statistics.mean(differences):+.1f} ± {standard_error:.1f}"


def format_table(results: Mapping[str, Results]) -> str:
    """Format each variant's results as Markdown, with its difference from the first variant."""
    header = ["dataset", "variant", "evaluated on", "runs", "top-1 ± SD", "difference ± SE", "min"]
    rows, reference = [header, ["---"] * len(header)], next(iter(results.values()))
    names = list(dict.fromkeys(name for runs in results.values() for name, _ in runs))
    selections = {name: [name] for name in names} | ({"all": names} if len(names) > 1 else {})
    for (title, selection), (variant, runs) in itertools.product(
        selections.items(), results.items()
    ):
        selected = {key: result for key, result in runs.items() if key[0] in selection}
        if not selected:
            continue
        accuracies = [result["top1"] for result in selected.values()]
        first, is_pooled = next(iter(selected.values())), len(selection) > 1
        has_deviation = len(accuracies) > 1 and not is_pooled
        deviation = f" ± {statistics.stdev(accuracies):.1f}" if has_deviation else ""
        rows.append(
            [
                title,
                variant,
                "" if is_pooled else f"{first['num_images']:,} {first['split']}",
                str(len(accuracies)),
                f"{statistics.mean(accuracies):.1f}{deviation}",
                "" if runs is reference else format_difference(selected, reference),
                f"{statistics.mean(result['seconds'] for result in selected.values()) / 60:.1f}",
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the benchmark with `arguments` (default: the command line)."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("data_roots", nargs="+", type=Path, metavar="DIR")
    default_file = Path(__file__).with_name("variants") / "custom.toml"
    add_argument("--variants", type=Path, default=default_file, metavar="FILE.toml")
    add_argument("--only", nargs="+", metavar="NAME", help="variants; the first is the reference")
    add_argument("--seeds", type=int, default=3, help="number of seeds, starting at 0")
    add_argument("--jobs", type=int, default=1, help="number of parallel runs")
    add_argument("--threads", type=int, help="threads per run (default: the cores over --jobs)")
    add_argument("--minutes", type=float, default=math.inf, help="start no run after this time")
    add_argument("--out", type=Path, default=Path("work_dirs/accuracy"))
    args = parser.parse_args(arguments)
    roots, variants = [root.resolve() for root in args.data_roots], read_variants(args.variants)
    if len({root.name for root in roots}) < len(roots):
        parser.error("each DIR must have a different base name")
    if unknown := set(args.only or ()) - set(variants):
        parser.error(f"--only takes {', '.join(variants)}, not {min(unknown)}")
    results: dict[str, dict[tuple[str, int], Any]] = {name: {} for name in args.only or variants}
    runs = [
        Run(name, variants[name], root, seed)
        for seed, root, name in itertools.product(range(args.seeds), roots, results)
    ]
    threads = args.threads or max(1, len(os.sched_getaffinity(0)) // args.jobs)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    args.out.mkdir(parents=True, exist_ok=True)
    deadline = time.time() + 60 * args.minutes
    # A worker keeps its imports and its CUDA context, which take longer than a small run on a GPU.
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(execute_run, r, r.get_work_dir(args.out), deadline) for r in runs]
        for run, future in zip(runs, futures, strict=True):
            if error := future.exception():
                print(f"{run.data_root.name}, {run.variant}, seed {run.seed}: {error!r}")
            elif result := future.result():
                results[run.variant][run.data_root.name, run.seed] = result
    text = f"{describe_machine(threads)}\n\n{format_table(results)}\n"
    (args.out / f"{args.variants.stem}.md").write_text(text, encoding="utf-8")
    print(text)
    if missing_count := len(runs) - sum(map(len, results.values())):
        raise SystemExit(f"{missing_count} of {len(runs)} runs did not finish. Run this again.")


if __name__ == "__main__":
    main()
