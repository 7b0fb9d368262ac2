"""Tests of the backbone and its checkpoints in timm, mmsegmentation and mmpretrain's Python API."""

import json
import re
from pathlib import Path

import mmpretrain
import mmseg
import numpy as np
import pytest
import timm
import torch
from mmpretrain.registry import MODELS
from PIL import Image
from torch import nn

import mscvit_mm
from mscvit_mm import Classifier, MSCViT
from mscvit_mm.utils.compatibility import allow_mmpretrain_import
from tests.forkserver import run_script
from tests.helpers import (
    PROJECT_ROOT,
    TINY_FLAGS,
    read_weights,
    run_cli,
    save_image,
    write_config,
)


@pytest.fixture(scope="module")
def published_run(color_dataset, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("published")
    flags = ("--data", color_dataset, "--image-size", 32, "--batch-size", 8, "--epochs", 1)
    run_cli("train", "mscvit-t_folder-paper", *flags, "--work-dir", work_dir)
    return work_dir


@pytest.mark.parametrize(
    ("name", "expected"), [("t", 3_858_312), ("xs", 7_818_294), ("s", 14_005_688)]
)
def test_timm_model_is_published_network(name, expected):
    assert sum(p.numel() for p in timm.create_model(f"mscvit_{name}").parameters()) == expected


def test_timm_model_loads_checkpoint(published_run):
    path, images = str(published_run / "model.pth"), torch.randn(2, 3, 32, 32)
    expected = mscvit_mm.load_model(path)
    model = timm.create_model("mscvit_t", num_classes=3, checkpoint_path=path).eval()
    features = timm.create_model("mscvit_t", features_only=True, checkpoint_path=path).eval()
    torch.testing.assert_close(model(images), expected(images))
    for feature_map in (model.forward_features(images), features(images)[-1]):
        torch.testing.assert_close(feature_map, expected.backbone(images)[0])


def test_timm_feature_info_matches_feature_maps():
    model = timm.create_model("mscvit_t", features_only=True, in_chans=5, out_indices=(1, 3))
    shapes = [x.shape[1:3] for x in model(torch.zeros(2, 5, 64, 64))]
    assert shapes == [(64, 8), (256, 2)]
    assert (model.feature_info.channels(), model.feature_info.reduction()) == ([64, 256], [8, 32])


def test_timm_model_without_head_returns_pooled_features():
    assert timm.create_model("mscvit_t", num_classes=0)(torch.zeros(2, 3, 32, 32)).shape == (
        2,
        1280,
    )


@pytest.mark.parametrize("arch", ["t", "lean-t"])
def test_backbone_describes_its_feature_maps(arch):
    backbone = MSCViT(arch, out_indices=(0, 2, 3), norm_cfg={"type": "GN", "num_groups": 2})
    shapes = [(x.shape[1], 64 // x.shape[2]) for x in backbone(torch.zeros(2, 3, 64, 64))]
    assert shapes == list(zip(backbone.channels, backbone.strides, strict=True))
    assert not any(isinstance(m, nn.BatchNorm2d) and m.affine for m in backbone.modules())


@pytest.mark.slow
def test_segmentation_example_trains_from_checkpoint(published_run):
    # The classes are balanced, so that 20 steps are not spent on learning their prior.
    half_plane = np.zeros((32, 32), np.uint8)
    half_plane[:16] = 1
    for split, index in [("val", 0), *(("train", index) for index in range(4))]:
        mask = np.rot90(half_plane, index)
        for kind, pixels in (("images", 200 * mask), ("masks", mask)):
            save_image(
                Image.fromarray(pixels), Path(f"data/segmentation/{kind}/{split}/{index}.png")
            )
    options = {
        "model.backbone.init_cfg.type": "Pretrained",
        "model.backbone.init_cfg.checkpoint": published_run / "model.pth",
        "model.backbone.frozen_stages": 0,
        "model.data_preprocessor.size": "(32,32)",
        "train_dataloader.batch_size": 4,
        "train_cfg.max_iters": 20,
    }
    output = run_script(
        Path(mmseg.__path__[0], ".mim/tools/train.py"),
        PROJECT_ROOT / "examples/mscvit-t_segformer.py",
        *("--work-dir", "run", "--cfg-options", *(f"{k}={v}" for k, v in options.items())),
        sys_path_prefix=[str(PROJECT_ROOT)],
    )
    assert float(re.findall(r"mIoU: ([\d.]+)", output)[-1]) > 60
    key, trained = "backbone.stem.0.weight", torch.load("run/iter_20.pth", weights_only=False)
    assert torch.equal(trained["state_dict"][key], read_weights(published_run / "model.pth")[key])


@pytest.fixture(params=["published_run", "trained_run", "probe_work_dir"])
def template_arguments(request):
    """The name of a template config, and the checkpoint of a run on it."""
    name = "mscvit-t_folder" + "-paper" * (request.param == "published_run")
    return name, str(request.getfixturevalue(request.param) / "model.pth")


def test_inference_model_matches_classifier(template_arguments, color_dataset):
    (name, path), image = template_arguments, str(color_dataset / "red/0.png")
    (expected,) = Classifier(path).predict(image)
    result = mmpretrain.inference_model(mmpretrain.get_model(name, pretrained=path), image)
    assert result["pred_class"] == expected["class"]
    assert result["pred_score"] == pytest.approx(expected["score"], abs=1e-4)


def test_feature_extractor_matches_embed(template_arguments, color_dataset):
    (name, path), images = template_arguments, sorted(map(str, color_dataset.glob("*/0.png")))
    features = [x for (x,) in mmpretrain.FeatureExtractor(name, path, "cpu")(images, batch_size=2)]
    embedded = Classifier(path).embed(images)
    assert embedded.dtype == np.float32
    np.testing.assert_allclose(embedded, torch.stack(features), atol=1e-4)


@MODELS.register_module()
class ScaledConv(nn.Conv2d):
    """A replacement for any part of the block, with an initialization of its own."""

    def __init__(self, channels, scale=0.01):
        super().__init__(channels, channels, 1)
        nn.init.constant_(self.weight, scale)


@pytest.mark.parametrize(
    ("option", "path"),
    [("lfe", "lfe"), ("attention", "mixer.lmssa"), ("cff", "mixer.cff"), ("ffn", "ffn")],
)
def test_replacement_changes_only_its_own_weights(option, path):
    backbone = MSCViT("lean-t", **{f"{option}_cfg": {"type": "ScaledConv", "scale": 0.5}})
    changed_keys = backbone.state_dict().keys() ^ MSCViT("lean-t").state_dict().keys()
    assert all(f"blocks.0.{path}." in key for key in changed_keys)
    assert (backbone.get_submodule(f"stages.2.blocks.0.{path}").weight == 0.5).all()
    assert backbone(torch.zeros(2, 3, 32, 32))[0].shape == (2, 256, 2, 2)


def test_replacement_trains_counts_compares_and_exports(color_dataset):
    names = ("attention", "cff", "ffn")
    options = {f"{name}_cfg": {"type": "ScaledConv"} for name in names}
    config = write_config("mscvit-t_folder", f"model = dict(backbone={options})\nall_images = 0")
    run_cli(
        "train", config, "--data", color_dataset, *TINY_FLAGS, "--epochs", 1, "--work-dir", "run"
    )
    model_arguments = ("run/model.pth", "--config", "run/mine.py")
    macs = json.loads(run_cli("flops", *model_arguments, "--json").stdout)["macs"]
    assert f"| {macs / 1e9:.3f} |" in run_cli("compare", "run", "--out", "comparison").stdout
    run_cli("export", *model_arguments)


def test_import_survives_incompatible_mmdet(monkeypatch):
    Path("mmdet.py").write_text("assert False, 'MMCV==2.2.0 is used but incompatible.'")
    monkeypatch.syspath_prepend(Path.cwd())
    source = Path(mmpretrain.__path__[0], "models/utils/res_layer_extra_norm.py")
    arguments = (source.read_text(), {"__package__": "mmpretrain.models.utils"})
    with allow_mmpretrain_import():
        exec(*arguments)
    with pytest.raises(AssertionError, match="incompatible"):
        exec(*arguments)
