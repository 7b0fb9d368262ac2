"""Smoke tests that run the benchmarks at a tiny size and assert nothing about timings."""

import json
import sys
from pathlib import Path

import pytest
import scipy.io

from benchmarks import accuracy, inference, timing, training, tuning_sets
from mscvit_mm.datasets.builtin.oxford import Flowers102Images
from tests.helpers import (
    PROJECT_ROOT,
    make_cifar100,
    make_class_directories,
    read_metrics,
    run_process,
)

pytestmark = pytest.mark.slow
TINY_BENCHMARK_FLAGS = ["--arch", "t", "--size", "32", "--rounds", "1"]


@pytest.fixture(autouse=True)
def _skip_warmup(monkeypatch):
    def measure_once(factories, rounds, **options):
        return timing.measure_medians(factories, 1, **options | {"warmup": 0})

    for module in (inference, training):
        monkeypatch.setattr(module, "measure_medians", measure_once)


def test_gpu_benchmark_resumes_across_invocations(tmp_path):
    output_directory = tmp_path / "out"
    command = (
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "--tiny",
        "--out",
        output_directory,
        "--data",
        make_cifar100(tmp_path),
        "--only",
        "tests",
        "throughput-s",
        "mscvit-t_cifar100-fast-long",
    )
    first_stdout = run_process(*command, cwd=PROJECT_ROOT).stdout
    assert (
        "tests collected" in first_stdout
        and "| pvt_v2 |" in first_stdout
        and "run this again" in first_stdout
    )
    second_stdout = run_process(*command, cwd=PROJECT_ROOT).stdout
    assert (
        "Resuming" in second_stdout
        and "All done" in second_stdout
        and "throughput" not in second_stdout
    )
    assert set(json.loads((output_directory / "state.json").read_text()).values()) == {"done"}
    assert read_metrics(output_directory / "mscvit-t_cifar100-fast-long")["steps"] == 4


def test_training_tables(capsys):
    training.main(
        [*TINY_BENCHMARK_FLAGS, "--batch", "2", "--only", "bfloat16", "loop", "peak", "muon"]
    )
    stdout = capsys.readouterr().out
    assert "Peak tensor memory: MSCViT" in stdout and stdout.count("| data alone |") == 2
    assert "GFLOP/s" in stdout


def test_inference_tables(capsys):
    inference.main([*TINY_BENCHMARK_FLAGS, "--count", "4"])
    stdout = capsys.readouterr().out
    assert "| mscvit predict |" in stdout and "| pvt_v2, PyTorch |" in stdout


def test_accuracy_table_reuses_finished_runs(color_dataset, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Restored afterwards, since `main` overwrites it.
    Path("variants.toml").write_text(
        'config = "mscvit-t_folder"\nflags = "--epochs 1 --image-size 16"\n'
        '[variants]\ndefault = ""\nplain = "plain_folder"'
    )
    arguments = [str(color_dataset), "--variants", "variants.toml", "--seeds", "1", "--out", "out"]
    accuracy.main([*arguments, "--only", "plain"])
    (work_dir,) = Path("out").glob("*-0")
    modified_time = (work_dir / "model.pth").stat().st_mtime_ns
    accuracy.main(arguments)
    assert (work_dir / "model.pth").stat().st_mtime_ns == modified_time
    top1 = read_metrics(work_dir)["top1"]
    assert f"| plain | 7 val | 1 | {top1:.1f} |" in Path("out/variants.md").read_text()


def test_difference_is_paired_by_seed():
    reference = {("data", seed): {"top1": 10.0 * seed} for seed in range(4)}
    results = {("data", seed): {"top1": 11.0 * seed + 1} for seed in range(3)}
    assert accuracy.format_difference(results, reference) == "+2.0 ± 0.6"


def test_tuning_sets_partition_training_split():
    source = make_class_directories(Path("source/train"), {"red": 5, "blue": 4})
    make_class_directories(Path("source/test"), {"green": 2})
    tuning_sets.main(["source", "--out", "out"])

    def list_images(directory):
        return {path.relative_to(directory) for path in Path(directory).glob("*/*.png")}

    first, second = (list_images(f"out/source-{suffix}/train") for suffix in "ab")
    assert first.isdisjoint(second) and first | second == list_images(source)
    assert [list_images(f"out/source-{suffix}/val") for suffix in "ab"] == [second, first]


def test_flowers_tuning_set_excludes_test_split():
    Path("source/jpg").mkdir(parents=True)
    for index in range(1, 11):
        Path(f"source/jpg/image_{index:05d}.jpg").touch()
    scipy.io.savemat("source/imagelabels.mat", {"labels": [[1] * 10]})
    ids = {"trnid": [[1, 2, 3, 4]], "valid": [[5, 6, 7]], "tstid": [[8, 9, 10]]}
    scipy.io.savemat("source/setid.mat", ids)
    tuning_sets.main(["--flowers102", "source", "--out", "out"])
    for split, expected_ids in (("train", [1, 2, 3, 4]), ("test", [5, 6, 7])):
        paths = Flowers102Images("out/flowers102-half", split).listing.images
        assert sorted(int(Path(path).stem[-5:]) for path in paths) == expected_ids
