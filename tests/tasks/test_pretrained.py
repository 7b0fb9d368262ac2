"""Tests of `--pretrained` and `--teacher`, with a small, randomly initialized timm network."""

import contextlib
import http.server
import json
import shutil
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from PIL import ImageOps
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression

from mscvit_mm import UserError
from mscvit_mm.checkpoint.io import read_metadata
from mscvit_mm.datasets.transforms import BatchAugment
from mscvit_mm.datasets.transforms.geometry import warp_affine
from mscvit_mm.deploy.saved_model import SavedModel
from mscvit_mm.models import FrozenTimmBackbone
from mscvit_mm.tasks.logistic_regression import _solve
from mscvit_mm.tasks.pretrained import find_pretrained, load_backbone
from tests.helpers import (
    MODEL_NAME,
    NARROW_FLAGS,
    TINY_FLAGS,
    has_same_weights,
    make_class_directories,
    make_photo,
    read_metrics,
    read_weights,
    run_cli,
    run_cli_expecting_error,
    run_process,
    save_image,
)

VALIDATE_ONCE_FLAGS = ("--cfg-options", "train_cfg.milestones=1")


class ProbeRun(NamedTuple):
    """The paths of a linear probe's run, and the batch size of each call of its backbone."""

    data_directory: Path
    work_dir: Path
    batch_sizes: list[int]


class DistillationRun(NamedTuple):
    """The paths of a `--teacher` run, its flags other than `--work-dir`, and its stdout."""

    data_directory: Path
    work_dir: Path
    flags: tuple
    stdout: str


@pytest.fixture(scope="module")
def probe_folds_run(weights_path, tmp_path_factory):
    """A 2-fold linear probe on 24 images, one of them mislabeled.

    Its weights file is deleted afterward, so each test also checks that the model does not need it.
    """
    root = tmp_path_factory.mktemp("probe_folds")
    data_directory = make_class_directories(root / "data", {"red": 8, "green": 8, "blue": 8})
    (data_directory / "red/0.png").rename(data_directory / "blue/wrong.png")
    temporary_weights_path = Path(shutil.copy(weights_path, root))
    batch_sizes, extract_features = [], FrozenTimmBackbone.extract_features

    def record_batch_size(backbone, images):
        batch_sizes.append(len(images))
        return extract_features(backbone, images)

    flags = ("--pretrained", temporary_weights_path, "--image-size", 64, "--folds", 2)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(FrozenTimmBackbone, "extract_features", record_batch_size)
        run_cli("train", data_directory, *flags, "--work-dir", root / "run")
    temporary_weights_path.unlink()
    return ProbeRun(data_directory, root / "run", batch_sizes)


def test_probe_folds_share_features(probe_folds_run):
    # A batch of one image only measures the feature shape.
    assert sum(size for size in probe_folds_run.batch_sizes if size > 1) == 24


def test_probe_detects_mislabeled_image(probe_folds_run):
    lines = (probe_folds_run.work_dir / "suspects.csv").read_text().splitlines()
    assert "blue/wrong.png" in lines[1]


def test_probe_accuracy(probe_folds_run):
    assert read_metrics(probe_folds_run.work_dir)["top1"] > 85


def test_probe_report_names_network(probe_folds_run):
    assert MODEL_NAME in (probe_folds_run.work_dir / "report.html").read_text()


def test_probe_checkpoint_reproduces_validation_loss(probe_folds_run):
    fold_directory = probe_folds_run.work_dir / "fold_1"
    run_cli("test", fold_directory / "model.pth")
    test_loss = read_metrics(fold_directory / "test")["loss"]
    assert read_metrics(fold_directory)["loss"] == pytest.approx(test_loss, abs=1e-4)


def test_probe_supports_cam(probe_folds_run):
    image_path = probe_folds_run.data_directory / "red/1.png"
    run_cli("cam", probe_folds_run.work_dir / "model.pth", image_path, "--out", "cam.png")


def test_probe_supports_onnx_export(probe_folds_run):
    run_cli("export", probe_folds_run.work_dir / "model.pth", "--out", "model.onnx")
    result = run_cli("predict", "model.onnx", probe_folds_run.data_directory / "green")
    assert result.stdout.count(": green") == 8


@pytest.mark.parametrize("has_signal", [True, False])
def test_weak_probe_advises_training_from_scratch(weights_path, has_signal):
    # Classes that are not named after a color take the colors in turn, so "d" repeats "a".
    names = "ab" if has_signal else "abcd"
    data = make_class_directories(Path("data"), dict.fromkeys(names, 15))
    stdout = run_cli("train", data, "--pretrained", weights_path, "--image-size", 32).stdout
    assert ("without --pretrained" in stdout.splitlines()[-1]) != has_signal


def test_probe_writes_no_epoch_checkpoint(probe_work_dir):
    assert (probe_work_dir / "model.pth").is_file()
    assert not list(probe_work_dir.rglob("epoch_*.pth"))


def test_probe_resume_reproduces_weights(probe_work_dir, color_dataset):
    shutil.copytree(probe_work_dir, "run")
    run_cli("train", color_dataset, "--work-dir", "run", "--resume")
    assert has_same_weights("run/model.pth", probe_work_dir / "model.pth")


def test_logistic_regression_matches_sklearn():
    features, labels = torch.randn(60, 7), torch.arange(60) % 3
    features[:, 0] += labels
    chunks = list(zip(features.split(25), labels.split(25), strict=True))
    parameters = _solve(chunks.__iter__, torch.ones(3), 4.0, torch.zeros(3, 8))
    reference = LogisticRegression(C=1 / 4, tol=1e-8).fit(features, labels)
    np.testing.assert_allclose(parameters[:, :-1], reference.coef_, atol=0.01)


def test_affine_matrices_reproduce_augmentation():
    """Distillation uses the matrices to align the teacher's feature maps with the images."""
    pixels = np.stack([make_photo(seed, (32, 32)) for seed in range(40)])
    images = torch.tensor(pixels).permute(0, 3, 1, 2)
    augment = BatchAugment(32, 0.3, rotate=30, shift=0.1, color=False, keep_whole=0.3)
    augmented, _, matrices = augment.apply_with_metadata(images, torch.ones(40))
    torch.testing.assert_close(
        warp_affine(images.float(), matrices, 32), augmented, atol=0.01, rtol=0
    )


@pytest.fixture(scope="module")
def distillation_run(weights_path, tmp_path_factory):
    """A finished run with 24 unlabeled images, plus one that is a flipped test image."""
    root = tmp_path_factory.mktemp("distillation")
    data_directory = root / "data"
    unlabeled_directory = data_directory / "extra"
    make_class_directories(data_directory / "train", {"red": 3, "blue": 3})
    save_image(make_photo(1), data_directory / "test/red/held_out.png")
    make_class_directories(unlabeled_directory, {"red": 12, "blue": 12}, seed=1)
    save_image(ImageOps.mirror(make_photo(1)), unlabeled_directory / "duplicate.jpg")
    flags = ("--teacher", weights_path, "--unlabelled", unlabeled_directory)
    flags += (*TINY_FLAGS, "--epochs", 8, *VALIDATE_ONCE_FLAGS)
    result = run_cli("train", data_directory, *flags, "--work-dir", root / "run")
    return DistillationRun(data_directory, root / "run", flags, result.stdout)


def test_unlabeled_directory_is_not_class(distillation_run):
    assert "2 classes" in distillation_run.stdout


def test_unlabeled_duplicate_of_test_image_is_excluded(distillation_run):
    assert "duplicate.jpg" in distillation_run.stdout
    splits = json.loads((distillation_run.work_dir / "split.json").read_text())
    assert len(splits["unlabelled"]) == 24


def test_distillation_with_unlabeled_images_prints_no_warning(distillation_run):
    assert "gained little" not in distillation_run.stdout


def test_metrics_include_teacher_accuracy(distillation_run):
    assert read_metrics(distillation_run.work_dir)["teacher"]["top1"] == 100


def test_report_compares_with_teacher(distillation_run):
    assert "Knowledge distillation" in (distillation_run.work_dir / "report.html").read_text()


def test_student_classifies_unlabeled_images(distillation_run):
    model_path = distillation_run.work_dir / "model.pth"
    result = run_cli("predict", model_path, distillation_run.data_directory / "extra/blue")
    assert result.stdout.count(": blue") == 12


def test_student_is_saved_as_plain_classifier(distillation_run):
    network = SavedModel.load(distillation_run.work_dir / "model.pth").network
    assert type(network).__name__ == "MirrorClassifier"


def test_distillation_resume_reproduces_weights(distillation_run):
    command = ("train", distillation_run.data_directory, "--work-dir", "run")
    run_cli(*command, *distillation_run.flags, "--max-minutes", 1e-9)
    run_cli(*command, "--resume", *NARROW_FLAGS, *VALIDATE_ONCE_FLAGS)
    assert has_same_weights("run/model.pth", distillation_run.work_dir / "model.pth")


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="requires no GPU or at least two")
@pytest.mark.slow
def test_distributed_distillation_with_unlabeled_rows(weights_path, color_dataset):
    rows = [
        (path, path.parent.name * (path.stem < "5")) for path in sorted(color_dataset.glob("*/*"))
    ]
    lines = [f"{path},{label}\n" for path, label in rows]
    Path("labels.csv").write_text("path,label\n" + "".join(lines))
    flags = ("--teacher", weights_path, *TINY_FLAGS, "--epochs", 1, "--nproc", 2)
    result = run_process(sys.executable, "-m", "mscvit_mm", "train", "labels.csv", *flags)
    assert "teacher labels: 15" in result.stdout
    assert read_metrics(Path("work_dirs/labels"))["teacher"]["top1"] == 100


@contextlib.contextmanager
def mock_hub(cache_directory):
    """Redirect `huggingface_hub` to a local server that responds with 404.

    Args:
        cache_directory: The directory to use as `HF_HUB_CACHE`.

    Yields:
        The list to which the server appends each request's path.
    """
    request_paths = []

    class NotFoundHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            request_paths.append(self.path)
            self.send_error(404)

        def log_message(self, *_):
            pass

    with (
        http.server.HTTPServer(("127.0.0.1", 0), NotFoundHandler) as server,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_ETAG_TIMEOUT": 10,  # The environment's value may overflow a socket timeout.
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield request_paths
        finally:
            server.shutdown()


@pytest.fixture
def hub_requests(tmp_path):
    """The paths that the test requests from `mock_hub`."""
    with mock_hub(tmp_path / "cache") as request_paths:
        yield request_paths


def test_failed_download_suggests_local_file(color_dataset, hub_requests):
    stderr = run_cli_expecting_error("train", color_dataset, "--pretrained", MODEL_NAME)
    assert stderr.count("\n") == 1
    assert "pass that file" in stderr
    assert MODEL_NAME in hub_requests[0]


@pytest.fixture(scope="module")
def paused_run(weights_path, color_dataset, tmp_path_factory):
    """A paused run without unlabeled images, whose checkpoint is edited to name a hub teacher."""
    root = tmp_path_factory.mktemp("paused")
    work_dir = root / "run"
    flags = (*TINY_FLAGS, "--epochs", 2, "--teacher", weights_path, "--max-minutes", 1e-9)
    with mock_hub(root / "cache"):
        result = run_cli("train", color_dataset, "--work-dir", work_dir, *flags)
    checkpoint = torch.load(work_dir / "epoch_1.pth", weights_only=True)
    checkpoint["recipe"]["teacher"] = MODEL_NAME
    torch.save(checkpoint, work_dir / "epoch_1.pth")
    return DistillationRun(color_dataset, work_dir, flags, result.stdout)


def test_distillation_without_unlabeled_images_prints_warning(paused_run):
    assert "gained little" in paused_run.stdout


def test_resume_does_not_download_checkpoint_teacher(paused_run, hub_requests):
    shutil.copytree(paused_run.work_dir, "run")
    flags = ("--work-dir", "run", *TINY_FLAGS, "--epochs", 2, "--resume")
    assert "repeat its flag" in run_cli_expecting_error("train", paused_run.data_directory, *flags)
    assert not hub_requests


def test_resume_from_saved_config_uses_local_teacher(paused_run, hub_requests):
    shutil.copytree(paused_run.work_dir, "run")
    run_cli("train", "run/mscvit-t_folder.py", "--resume", "--max-minutes", 1e-9)
    assert not hub_requests


def test_unlabeled_images_require_teacher(color_dataset):
    stderr = run_cli_expecting_error("train", color_dataset, "--unlabelled", color_dataset)
    assert "Add --teacher" in stderr


def test_pretrained_rejects_epochs(color_dataset, weights_path):
    flags = ("--pretrained", weights_path, "--epochs", 2)
    assert "leave out --epochs" in run_cli_expecting_error("train", color_dataset, *flags)


def test_pretrained_rejects_unknown_network(color_dataset):
    stderr = run_cli_expecting_error("train", color_dataset, "--pretrained", "dino")
    assert "neither a network" in stderr


def test_teacher_rejects_builtin_dataset(weights_path):
    stderr = run_cli_expecting_error("train", "mscvit-t_digits", "--teacher", weights_path)
    assert "your own images" in stderr


def test_pretrained_rejects_mismatched_weights(color_dataset, weights_path):
    misnamed_path = shutil.copy(weights_path, "test_resnet.r160_in1k.safetensors")
    stderr = run_cli_expecting_error("train", color_dataset, "--pretrained", misnamed_path)
    assert "does not hold test_resnet" in stderr


def test_probe_folds_store_backbone_once(probe_folds_run):
    paths = probe_folds_run.work_dir.rglob("*.pth")
    owners = [path for path in paths if any("backbone" in key for key in read_weights(path))]
    assert owners == [probe_folds_run.work_dir / "model.pth"]


def test_final_probe_fits_own_temperature(probe_folds_run):
    metadata = read_metadata(probe_folds_run.work_dir / "model.pth")
    assert metadata.temperature
    assert not metadata.settings.get("temperature")


def test_hub_directory_config_is_honored(weights_path):
    Path("hub").mkdir()
    shutil.copy(weights_path, "hub/model.safetensors")
    config = {"architecture": "test_vit", "pretrained_cfg": {"mean": [0.2] * 3, "license": "own"}}
    Path("hub/config.json").write_text(json.dumps(config))
    source = find_pretrained("hub")
    assert (source.mean, source.license) == ((51, 51, 51), "own")


def test_surplus_weights_are_rejected():
    path = Path("test_resnet.r160_in1k.safetensors")
    save_file(timm.create_model("test_resnet", layers=(1, 2, 1, 1)).state_dict(), path)
    with pytest.raises(UserError, match="does not hold"):
        load_backbone(find_pretrained(str(path)), 64)
