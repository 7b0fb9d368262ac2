"""Tests for the shipped configs and the model index."""

import json
import sys

import mmpretrain
import pytest

from mscvit_mm.models.builder import build_classifier
from mscvit_mm.zoo import list_shipped_configs, load_config

from .helpers import PROJECT_ROOT, run_cli, run_cli_expecting_error, run_process


def test_model_index_lists_every_config():
    assert set(list_shipped_configs()) <= set(mmpretrain.list_models())


def test_model_index_has_no_extra_mscvit_entries():
    expected = {name for name in list_shipped_configs() if name.startswith("mscvit")}
    assert set(mmpretrain.list_models("mscvit*")) == expected


def test_configs_command_lists_every_config():
    assert run_cli("configs").stdout.split() == list(list_shipped_configs())


def test_get_model_builds_shipped_config():
    assert mmpretrain.get_model("mscvit-s_cifar100").head.fc.out_features == 100


def test_every_config_builds():
    built_backbones = set()
    for name in list_shipped_configs():
        cfg = load_config(name)
        assert cfg.model.head.num_classes == cfg.num_classes
        if cfg.num_classes and str(cfg.model.backbone) not in built_backbones:
            assert build_classifier(cfg.model).head.fc.out_features == cfg.num_classes
            built_backbones.add(str(cfg.model.backbone))


@pytest.mark.parametrize(
    ("name", "params", "gmacs", "attention_gmacs", "paper_params", "paper_gmacs"),
    [
        ("mscvit-t_cifar100", 2_705_412, 0.617, 0.067, 3_858_312, 0.55),
        ("mscvit-xs_cifar100", 6_665_394, 1.092, 0.070, 7_818_294, 1.02),
        ("mscvit-s_cifar100", 12_852_788, 2.667, 0.173, 14_005_688, 2.49),
        *(
            pytest.param(name, None, None, None, params, gmacs, marks=pytest.mark.slow)
            for name, params, gmacs in (
                ("mscvit-s-table5-lfe-lmssa_cifar100", 14_145_640, 2.57),
                ("mscvit-s-table7-dense_cifar100", 15_483_128, 2.62),
            )
        ),
    ],
)
def test_complexity_matches_paper(name, params, gmacs, attention_gmacs, paper_params, paper_gmacs):
    counts = json.loads(run_cli("flops", name, "--json").stdout)
    assert counts["paper"]["params"] == paper_params
    assert counts["paper"]["macs"] / 1e9 == pytest.approx(paper_gmacs, abs=0.01)
    assert sum(part["macs"] for part in counts["parts"].values()) == counts["macs"]
    assert name != "mscvit-t_cifar100" or counts["macs"] == 617_290_904
    if params:
        assert counts["params"] == params
        assert counts["macs"] / 1e9 == pytest.approx(gmacs, abs=0.004)
        assert counts["attention_macs"] / 1e9 == pytest.approx(attention_gmacs, abs=0.0006)


def test_complexity_details_add_up():
    counts = json.loads(run_cli("flops", "mscvit-t_cifar100-fast", "--detail", "--json").stdout)
    assert sum(counts["by_operator"].values()) == counts["macs"]
    assert "stages.0.blocks.0.ffn" in counts["table"]
    assert counts["activations"] > 32**2


def test_checkpoint_complexity_counts_one_pass(trained_run):
    counts = json.loads(run_cli("flops", trained_run / "model.pth", "--json").stdout)
    options = ("--cfg-options", "model.mirror=False", "model.head.num_classes=3")
    expected = json.loads(run_cli("flops", "mscvit-t_digits", *options, "--json").stdout)
    assert (counts["macs"], counts["passes"]) == (expected["macs"], 2)


def test_get_flops_tool():
    result = run_process(
        sys.executable, PROJECT_ROOT / "tools/get_flops.py", "mscvit-t_pets", "--shape", 64, 96
    )
    assert (
        "64 x 96" in result.stdout
        and "stage 4" in result.stdout
        and "as the paper counts" in result.stdout
    )
    assert not result.stderr


def test_unknown_config_suggests_closest_name():
    assert "Did you mean mscvit-t_cifar100?" in run_cli_expecting_error(
        "train", "mscvit-t-cifar100"
    )


def test_paper_recipe_hyperparameters():
    cfg = load_config("mscvit-s_cifar100")
    assert (cfg.train_cfg.max_epochs, cfg.train_dataloader.batch_size) == (300, 128)
    assert cfg.optim_wrapper.optimizer == dict(type="AdamW", lr=5e-4, weight_decay=0.05, fused=True)
    assert cfg.train_dataloader.sampler.type == "RepeatAugSampler"
