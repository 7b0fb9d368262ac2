"""Tests for parameter groups, Muon, the learning-rate schedule and mixed precision."""

import copy

import pytest
import torch
from mmengine.optim import OptimWrapper
from timm.optim import Muon as TimmMuon

from mscvit_mm.engine import GroupedOptimConstructor, MixedPrecisionWrapper, Muon, WarmupDecayLR
from mscvit_mm.engine.optimizers import muon
from mscvit_mm.engine.optimizers.wrapper import build_parameter_groups
from mscvit_mm.models.builder import build_classifier
from mscvit_mm.utils import device
from mscvit_mm.zoo import load_config


def test_build_parameter_groups():
    model = build_classifier(load_config("mscvit-t_cifar100").model)
    names = {id(param): name for name, param in model.named_parameters()}
    matrices, decayed, not_decayed = (
        {names[id(param)] for param in group["params"]} for group in build_parameter_groups(model)
    )
    prefix = "backbone.stages.0.blocks.0."
    assert {
        prefix + "ffn.0.weight",
        prefix + "mixer.lmssa.q.weight",
        "backbone.stem.3.weight",
    } <= matrices
    assert {
        "backbone.stem.0.weight",
        "head.fc.weight",
        prefix + "mixer.cff.wtconv.base.scale",
        prefix + "ffn.3.weight",
    } <= decayed
    assert not_decayed == {name for name, param in model.named_parameters() if param.ndim == 1}
    assert len(matrices) + len(decayed) + len(not_decayed) == len(names)


def test_paramwise_cfg_sets_lr_mult():
    model = build_classifier(load_config("mscvit-t_cifar100").model)
    paramwise_cfg = dict(custom_keys={"head": dict(lr_mult=10)})
    wrapper = GroupedOptimConstructor(
        dict(optimizer=dict(type="Muon", lr=1, weight_decay=0.1)), paramwise_cfg
    )(model)
    assert wrapper.get_lr()["lr"][-1] == 10


@pytest.fixture(scope="module", params=[None, dict(bias_lr_mult=1)], ids=["grouped", "paramwise"])
def scaled_groups(request):
    """The groups of a hidden matrix, the head's weight and the head's bias, with `lr_mults`."""
    model = build_classifier(load_config("mscvit-t_cifar100-fast").model)
    cfg = dict(optimizer=dict(type="Muon", lr=1, weight_decay=0.1), lr_mults=(1, 0.25, 3))
    groups = GroupedOptimConstructor(cfg, request.param)(model).optimizer.param_groups
    group_by_param_id = {id(param): group for group in groups for param in group["params"]}
    params = (model.backbone.stages[0].embed[0].weight, model.head.fc.weight, model.head.fc.bias)
    return [group_by_param_id[id(param)] for param in params]


def test_lr_mults_scale_learning_rates(scaled_groups):
    assert [group["lr"] for group in scaled_groups] == [1, 0.25, 3]


def test_lr_mults_preserve_effective_weight_decay(scaled_groups):
    matrix, head, _ = scaled_groups
    assert head["lr"] * head["weight_decay"] == pytest.approx(matrix["weight_decay"])


@pytest.mark.parametrize("iterations", [1, 2, 3, 5, 12])
@pytest.mark.parametrize("rank", [2, 32])
def test_orthogonalize_maps_singular_values(monkeypatch, rank, iterations):
    monkeypatch.setattr(muon, "get_fastest_dtype", lambda _: torch.float32)
    matrices = torch.randn(3, 32, rank) @ torch.randn(3, rank, 288) + 0.01 * torch.randn(3, 32, 288)
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(iterations):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = left * values[:, None] @ right
    assert (muon.orthogonalize(matrices, iterations) - expected).norm() < 1e-3 * expected.norm()


def test_muon_matches_reference_optimizers():
    initial_values = [
        torch.randn(shape) for shape in ((8, 24), (24, 8), (6, 4, 3, 3), (8, 24), (5,))
    ]
    params, reference_params = (
        [torch.nn.Parameter(value.clone()) for value in initial_values] for _ in range(2)
    )
    common_options = dict(lr=0.01, weight_decay=0.1)
    optimizers = (
        Muon(
            [dict(params=params[:4], matrices=True), dict(params=params[4:])],
            iterations=5,
            **common_options,
        ),
        TimmMuon(
            reference_params[:4],
            nesterov=True,
            ns_coefficients="original",
            adjust_lr_fn="match_rms_adamw",
            **common_options,
        ),
        torch.optim.AdamW(reference_params[4:], betas=(0.9, 0.95), **common_options),
    )
    for _ in range(4):
        for param, reference in zip(params, reference_params, strict=True):
            param.grad = torch.randn_like(param)
            reference.grad = param.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for param, reference, initial in zip(params, reference_params, initial_values, strict=True):
        assert (param - reference).norm() < 0.03 * (reference - initial).norm()


def iter_learning_rates(step_count, **options):
    """Yield the learning rate of each step of a `WarmupDecayLR` schedule that peaks at 5e-4."""
    wrapper = OptimWrapper(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=5e-4))
    scheduler = WarmupDecayLR(wrapper, end=step_count, **options)
    for _ in range(step_count):
        yield wrapper.get_lr()["lr"][0]
        wrapper.step()
        scheduler.step()


@pytest.fixture(scope="module")
def paper_schedule_options():
    """The `WarmupDecayLR` arguments of the paper's recipe."""
    options = dict(load_config("mscvit-t_cifar100").param_scheduler)
    del options["type"]
    return options


def test_paper_schedule_values(paper_schedule_options):
    learning_rates = list(iter_learning_rates(30_000, **paper_schedule_options))
    actual = [learning_rates[step] for step in (0, 500, 15_250, -1)]
    assert actual == pytest.approx([1e-6, 5e-4, 2.55e-4, 1e-5], abs=6e-7)


@pytest.mark.parametrize("step_count", [1, 2, 7])
def test_short_schedule_stays_in_range(paper_schedule_options, step_count):
    assert all(0 < lr <= 5e-4 for lr in iter_learning_rates(step_count, **paper_schedule_options))


@pytest.fixture
def overflow_step():
    """The wrapper, output, initial weight and final weight of a float16 step that overflows."""
    layer = torch.nn.Linear(2, 1)
    wrapper = MixedPrecisionWrapper(torch.optim.SGD(layer.parameters(), lr=1), dtype="float16")
    initial_weight = copy.deepcopy(layer.weight)
    with wrapper.optim_context(layer):
        output = layer(torch.full((1, 2), 100.0))
    wrapper.update_params(output.float().sum())
    return wrapper, output, initial_weight, layer.weight


def test_float16_autocast(overflow_step):
    _, output, _, _ = overflow_step
    assert output.dtype == torch.float16


def test_float16_overflow_skips_update(overflow_step):
    _, _, initial_weight, final_weight = overflow_step
    assert torch.equal(final_weight, initial_weight)


def test_float16_overflow_halves_loss_scale(overflow_step):
    wrapper, _, _, _ = overflow_step
    assert wrapper.state_dict()["loss_scaler"]["scale"] == 2**15


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float16), ((9, 0), torch.bfloat16)]
)
def test_fastest_gpu_dtype(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert device.get_fastest_dtype(torch.device("cuda")) == dtype
