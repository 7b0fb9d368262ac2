"""End-to-end tests for the baseline configs."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mscvit_mm.analysis.cam import compute_grad_cam
from mscvit_mm.deploy.saved_model import SavedModel
from mscvit_mm.zoo import CONFIG_DIRECTORY, list_shipped_configs

from .helpers import make_cifar100, make_noisy_image, read_metrics, run_cli, save_image

BASELINES = [
    name
    for name, path in list_shipped_configs().items()
    if path.parent.name == "baselines" and "cifar100" in name
]
# Swin-T is the largest network. Each of the others is a larger variant of another baseline's.
SLOW_BASELINES = [
    f"{name}_cifar100" for name in ("resnet18", "swin-t", "van-b1", "vit-s", "vit-ti")
]


@pytest.fixture(
    scope="module",
    params=[pytest.param(b, marks=[pytest.mark.slow] * (b in SLOW_BASELINES)) for b in BASELINES],
)
def work_dir(request, tmp_path_factory):
    """The work directory of a baseline trained for one epoch on two images."""
    root = tmp_path_factory.mktemp("baseline")
    data_root, work_dir = make_cifar100(root / "data", train_count=2, test_count=2), root / "run"
    flags = ("--data", data_root, "--work-dir", work_dir, "--epochs", 1, "--no-amp")
    torch.manual_seed(0)
    run_cli("train", request.param, *flags)
    yield work_dir
    shutil.rmtree(work_dir)


def test_evaluation_reproduces_loss(work_dir):
    run_cli("test", work_dir / "model.pth")
    assert read_metrics(work_dir / "test")["loss"] == read_metrics(work_dir)["loss"]


def test_predict_non_square_image(work_dir, tmp_path):
    image_path = save_image(make_noisy_image((200, 99, 0), 0, (90, 40)), tmp_path / "wide.png")
    assert "wide.png: c" in run_cli("predict", work_dir / "model.pth", image_path).stdout


def test_cam_varies_with_input(work_dir):
    """An untrained model localizes nothing, but its heatmap must depend on class and image."""
    model = SavedModel.load(work_dir / "model.pth")
    noise = Image.fromarray(np.random.RandomState(0).randint(256, size=(5, 9, 3), dtype=np.uint8))
    images = (noise.resize((90, 40)), noise.rotate(180).resize((90, 40)))
    heatmaps = (
        compute_grad_cam(model, image, f"c{label}").heatmaps[""]
        for label in range(30)
        for image in images
    )
    nonuniform = itertools.islice((heatmap for heatmap in heatmaps if heatmap.std() > 0.02), 3)
    assert len({heatmap.round(2).tobytes() for heatmap in nonuniform}) == 3


@pytest.mark.parametrize("name", BASELINES)
def test_flops_counts_attention(name):
    counts = json.loads(run_cli("flops", name, "--json").stdout)
    assert (counts["attention_macs"] > 0) == (not name.startswith(("resnet", "van", "plain")))


def test_dataset_base_config_sets_head_size():
    config_text = list_shipped_configs()["vit-ti_cifar100"].read_text()
    config_text = config_text.replace("../", f"{CONFIG_DIRECTORY}/")
    Path("vit_pets.py").write_text(config_text.replace("datasets/cifar100", "datasets/pets"))
    counts = json.loads(run_cli("flops", "vit_pets.py", "--json").stdout)
    assert counts["parts"]["head"]["params"] == 193 * 37
