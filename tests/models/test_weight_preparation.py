"""Batched casts and kernel fusion must change no result."""

import contextlib
import copy

import pytest
import torch

from benchmarks.operations import count_operations
from mscvit_mm import MSCViT
from mscvit_mm.models import backbone


def disable_preparation(monkeypatch):
    monkeypatch.setattr(backbone, "prepare_weights", lambda *_: contextlib.nullcontext())


def run_step(model, images, use_autocast):
    with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
        (features,) = model(images)
    features.float().sin().sum().backward()
    return features, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("use_autocast", [False, True])
@pytest.mark.parametrize("options", [dict(arch="t", frozen_stages=1), dict(arch="lean-t")])
def test_gradients_are_unchanged(options, use_autocast, monkeypatch):
    model = MSCViT(**options, widths=(16, 16, 32, 64), heads=4, depths=1)
    reference, images = copy.deepcopy(model), torch.randn(2, 3, 32, 32)
    actual = run_step(model, images, use_autocast)
    disable_preparation(monkeypatch)
    torch.testing.assert_close(actual, run_step(reference, images, use_autocast), atol=0, rtol=0)


def test_parameters_are_restored_after_error():
    model = MSCViT("lean-t")
    parameters = dict(model.named_parameters())
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(RuntimeError):
        model(torch.randn(2, 5, 32, 32))
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    assert not model.stages[0].blocks[0].lfe.prepared_kernel


def test_operation_count_falls(monkeypatch):
    prepared_count = count_operations("mscvit-t_cifar100-fast").total()
    disable_preparation(monkeypatch)
    assert prepared_count < 0.85 * count_operations("mscvit-t_cifar100-fast").total()
