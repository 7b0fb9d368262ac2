"""Tests for the MSCViT backbone."""

import copy
import random

import pytest
import torch
from mmpretrain.registry import MODELS
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode

from mscvit_mm import MSCViT, UserError
from mscvit_mm.models import CFF, LFE, LMSSA
from mscvit_mm.models.attention import compute_attention
from mscvit_mm.models.builder import build_classifier


def compute_loss(feature_maps):
    """Return a scalar that depends on every element of `feature_maps`."""
    return sum(feature_map.float().sin().sum() for feature_map in feature_maps)


def sample_image_sizes(count):
    """Return `count` reproducible (height, width) pairs from 32 to 99 px."""
    rng = random.Random(0)
    return [(rng.randint(32, 99), rng.randint(32, 99)) for _ in range(count)]


def build_grayscale_backbone():
    """Build a single-channel backbone that returns the feature maps of all four stages."""
    return MODELS.build(dict(type="MSCViT", in_channels=1, out_indices=(0, 1, 2, -1)))


@pytest.fixture(scope="module", params=[(32, 32), *sample_image_sizes(6)], ids=str)
def backward_result(request):
    """The model, image size and output shapes after one forward and backward pass."""
    torch.manual_seed(0)
    model = build_grayscale_backbone()
    feature_maps = model(torch.randn(2, 1, *request.param))
    compute_loss(feature_maps).backward()
    return model, request.param, [feature_map.shape for feature_map in feature_maps]


@pytest.fixture(scope="module")
def float32_reference():
    """A model in eval mode, a batch of images, and its float32 output."""
    torch.manual_seed(0)
    model, images = MSCViT(init="identity").eval(), torch.randn(2, 3, 64, 64)
    (output,) = model(images)
    return model, images, output


@pytest.fixture(scope="module")
def pretrained_source(tmp_path_factory):
    """A backbone, and an `init_cfg` that loads its weights."""
    torch.manual_seed(1)  # Not the tests' seed, which would reproduce these weights.
    source = MSCViT()
    path = tmp_path_factory.mktemp("pretrained") / "source.pth"
    torch.save({"state_dict": source.state_dict(prefix="backbone.")}, path)
    return source, dict(type="Pretrained", checkpoint=str(path), prefix="backbone")


def test_feature_map_shapes(backward_result):
    _, (height, width), shapes = backward_result
    stem_height, stem_width = (height + 1) // 2, (width + 1) // 2
    assert shapes == [(2, 16 << n, stem_height >> n, stem_width >> n) for n in (1, 2, 3, 4)]


def test_gradients_are_finite(backward_result):
    model, _, _ = backward_result
    assert all(param.grad.isfinite().all() for param in model.parameters())


def test_undersized_input_raises():
    model = build_grayscale_backbone()
    with pytest.raises(UserError, match="32 px or more"):
        model(torch.randn(2, 1, 20, 64))


@pytest.mark.parametrize(
    "options",
    [
        dict(out_indices=1),
        dict(frozen_stages=2),
        dict(lfe="paper", stem_order="paper", wavelet="db2", pos_embed_size=32),
        dict(lfe=None, lmssa=False, cff=False, dense_reduction=True),
        dict(stem_stride=1, wavelet_levels=(2, 1, 1, 0), shares=((4, 2), (2, "conv"), (1,), (1,))),
        dict(arch="lean-t", in_channels=3, stem_stride=1),
        dict(wide_stem=True, embed_kernel=3, fused_stages=2, norm="batch", init="identity"),
    ],
)
def test_trainable_parameters_receive_gradients(options):
    model = MSCViT(**options)
    compute_loss(model(torch.randn(2, 3, 40, 48))).backward()
    assert all((param.grad is not None) == param.requires_grad for param in model.parameters())


@pytest.mark.parametrize(
    ("options", "frozen_prefixes"),
    [(dict(frozen_stages=1), ("stem", "stages.0")), (dict(norm_eval=True), ("stem", "stages"))],
)
def test_frozen_batch_norm_statistics(options, frozen_prefixes):
    model = MSCViT(**options).train()
    model(torch.randn(2, 3, 32, 32))
    for name, batch_count in model.state_dict().items():
        if name.endswith("num_batches_tracked"):
            assert batch_count == (not name.startswith(frozen_prefixes))


def test_frozen_stages_disables_gradients():
    frozen_prefixes = {
        name.split(".blocks")[0][:8]
        for name, param in MSCViT(frozen_stages=1).named_parameters()
        if not param.requires_grad
    }
    assert {name for name in frozen_prefixes if not name.startswith("stem")} == {"stages.0"}


def test_activation_checkpointing_equivalence():
    results = []
    for with_cp in (False, True):
        torch.manual_seed(0)
        model = MSCViT(with_cp=with_cp, drop_path_rate=0.5, init="identity")
        compute_loss(model(torch.randn(4, 3, 32, 32))).backward()
        results.append([*(param.grad for param in model.parameters()), *model.buffers()])
    torch.testing.assert_close(*results)


def test_float64_copy_matches_float32(float32_reference):
    model, images, expected = float32_reference
    (actual,) = copy.deepcopy(model).double()(images.double())
    torch.testing.assert_close(actual.float(), expected, atol=1e-3, rtol=1e-3)


def test_autocast_matches_float32(float32_reference):
    model, images, expected = float32_reference
    with torch.autocast("cpu", torch.bfloat16):
        (actual,) = model(images)
    assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(("query_count", "key_count"), [(30, 4), (30, 49), (1100, 500)])
def test_cpu_bfloat16_attention_matches_float32(query_count, key_count):
    q, k, v = (
        torch.randn(4, 2, n, 12, requires_grad=True) for n in (query_count, key_count, key_count)
    )
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        out = compute_attention(q.to(dtype), k.to(dtype), v.to(dtype)).float()
        results.append([out, *torch.autograd.grad(out.sin().sum(), (q, k, v))])
    torch.testing.assert_close(*results, atol=0.06, rtol=0.05)


def test_lfe_gain_depends_on_init():
    inputs = torch.randn(2, 128, 8, 8)
    gain = {
        init_mode: MSCViT(init=init_mode).stages[2].blocks[0].lfe(inputs).std()
        for init_mode in ("published", "identity")
    }
    assert gain["published"] < 0.2 and 0.95 < gain["identity"] < 1.05


def test_init_cfg_loads_pretrained_weights(pretrained_source):
    source, init_cfg = pretrained_source
    model = build_classifier(
        dict(
            backbone=dict(type="MSCViT", init_cfg=init_cfg),
            neck=dict(type="GlobalAveragePooling"),
            head=dict(type="LinearClsHead", in_channels=256, num_classes=3),
        )
    )
    model.init_weights()
    torch.testing.assert_close(model.backbone.state_dict(), source.state_dict())
    assert model(torch.randn(2, 3, 64, 64)).shape == (2, 3)


def test_init_cfg_rejects_mismatched_weights(pretrained_source):
    _, init_cfg = pretrained_source
    with pytest.raises(UserError, match="does not fit"):
        MSCViT(arch="xs", init_cfg=init_cfg).init_weights()


@pytest.mark.parametrize(
    "options",
    [
        dict(arch="m"),
        dict(out_indices=4),
        dict(wavelet="x"),
        dict(cff_kernels=(3, 3)),
        dict(norm="group"),
        dict(embed_kernel=4),
    ],
)
def test_invalid_option_error_names_option(options):
    with pytest.raises(UserError, match=next(iter(options))):
        MSCViT(**options)


@pytest.mark.parametrize("arch", ["t", "lean-t"])
@pytest.mark.slow
def test_compile_fullgraph(arch):
    model, counter = MSCViT(arch, drop_path_rate=0.1), CompileCounter()
    torch.compile(model, fullgraph=True, backend=counter)(torch.randn(2, 3, 56, 56))
    assert counter.frame_count == 1


@pytest.mark.parametrize("arch", ["t", "lean-t"])
def test_forward_with_fake_cuda_tensors(arch):
    """Fake tensors raise on a CPU operand, and on reading a value, which CUDA graphs forbid."""
    model = MSCViT(arch, drop_path_rate=0.1, out_indices=(0, 3))
    with FakeTensorMode(), torch.no_grad():
        tensors = [*model.named_parameters(), *model.named_buffers()]
        fake_tensors = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
            for name, tensor in tensors
        }
        images = torch.empty(2, 3, 224, 224, device="cuda")
        feature_maps = torch.func.functional_call(model, fake_tensors, images)
    assert all(feature_map.is_cuda for feature_map in feature_maps)


@pytest.mark.parametrize("arch", ["lean-t", "lean-xs", "lean-s"])
def test_lean_blocks_contain_all_components(arch):
    blocks = [stage.blocks for stage in MSCViT(arch).stages]
    assert len(blocks) == 4 and all(blocks)
    for block in (block for stage in blocks for block in stage):
        assert {LFE, LMSSA, CFF} <= set(map(type, block.modules()))
