"""Deterministic weights with the state-dict keys and shapes of the official MSCViT release."""

import hashlib
import math

import numpy as np
import torch

# Stem width, first-stage width and stage depths.
ARCH_SETTINGS = {
    "t": (16, 32, (1, 2, 4, 1)),
    "xs": (24, 48, (1, 1, 3, 2)),
    "s": (32, 64, (2, 2, 4, 2)),
}
REDUCTION_RATIOS = ((8, 4), (4, 2, 1, 0), (2, 1, 0, 0), ())  # 0 denotes a conv head group.


def _get_layer_shapes(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _get_batch_norm_shapes(name, width):
    statistics = {f"{name}.running_{statistic}": (width,) for statistic in ("mean", "var")}
    return {**_get_layer_shapes(name, width), **statistics, f"{name}.num_batches_tracked": ()}


def _get_block_shapes(stage, dim):
    cff_dim, attn_dim = dim // 4, 3 * dim // 4
    hidden_dim, kernel_size = dim * (8, 8, 4, 4)[stage], (3, 3, 5, 5)[stage]
    shapes = _get_layer_shapes("proj", dim, 1, 3, 3) | _get_layer_shapes("proj2", dim, 1, 1, 1)
    shapes |= _get_layer_shapes("norm1", dim) | _get_layer_shapes("norm2", dim)
    shapes |= (
        _get_layer_shapes("attn.q", attn_dim, attn_dim)
        | _get_layer_shapes("attn.proj", dim, dim)
        | _get_layer_shapes("attn.convNorm", cff_dim)
    )
    shapes |= _get_layer_shapes("attn.conv_part_2d", cff_dim, cff_dim, kernel_size, kernel_size)
    shapes |= _get_layer_shapes("attn.wtconv.base_conv", cff_dim, 1, 3, 3)
    shapes["attn.wtconv.base_scale.weight"] = (1, cff_dim, 1, 1)
    shapes["attn.wtconv.wt_filter"] = shapes["attn.wtconv.iwt_filter"] = (dim, 1, 2, 2)
    for level in range(5):
        shapes[f"attn.wtconv.wavelet_convs.{level}.weight"] = (dim, 1, 3, 3)
        shapes[f"attn.wtconv.wavelet_scale.{level}.weight"] = (1, dim, 1, 1)
    for index, ratio in enumerate(REDUCTION_RATIOS[stage], 1):
        group_dim = attn_dim // len(REDUCTION_RATIOS[stage])
        reduce_shape = (attn_dim, 1, ratio, ratio) if ratio else (group_dim, attn_dim, 3, 3)
        shapes |= _get_layer_shapes(f"attn.sr{index}", *reduce_shape)
        shapes |= _get_layer_shapes(f"attn.norm{index}", attn_dim if ratio else group_dim)
        shapes |= _get_layer_shapes(f"attn.kv{index}", 2 * group_dim, attn_dim) if ratio else {}
    shapes |= _get_layer_shapes("attn.kv", 2 * attn_dim, attn_dim) if stage == 3 else {}
    shapes |= _get_layer_shapes("mlp.conv1.0", hidden_dim, dim, 1, 1) | _get_batch_norm_shapes(
        "mlp.conv1.2", hidden_dim
    )
    shapes |= _get_layer_shapes("mlp.proj", hidden_dim, 1, 3, 3) | _get_batch_norm_shapes(
        "mlp.proj_bn", hidden_dim
    )
    return (
        shapes
        | _get_layer_shapes("mlp.conv2.0", dim, hidden_dim, 1, 1)
        | _get_batch_norm_shapes("mlp.conv2.1", dim)
    )


def get_release_shapes(arch, num_classes):
    """Return the shape of each tensor in the release's state dict for `arch`."""
    stem_width, width, depths = ARCH_SETTINGS[arch]
    shapes = {}
    for index in (0, 3, 6):
        shapes |= _get_layer_shapes(
            f"conv_stem.{index}", stem_width, stem_width if index else 3, 3, 3
        )
        shapes |= _get_batch_norm_shapes(f"conv_stem.{index + 2}", stem_width)
    for stage, depth in enumerate(depths):
        dim = width << stage
        shapes |= _get_layer_shapes(f"patch_embed_{stage + 1}.proj", dim, dim // 2, 2, 2)
        shapes |= _get_layer_shapes(f"patch_embed_{stage + 1}.norm", dim)
        for index in range(depth):
            for name, shape in _get_block_shapes(stage, dim).items():
                shapes[f"block_{stage + 1}.{index}.{name}"] = shape
    shapes |= _get_layer_shapes("_fc", 1280, 8 * width, 1, 1) | _get_batch_norm_shapes("_bn", 1280)
    return shapes | _get_layer_shapes("head", num_classes, 1280)


def make_noise(key, shape):
    """Return uniform noise in [-1, 1) that is seeded by `key` and identical on every machine."""
    integers = np.frombuffer(hashlib.shake_128(key.encode()).digest(2 * math.prod(shape)), "<i2")
    return torch.tensor(integers / 2**15, dtype=torch.float32).reshape(shape)


def make_release_state_dict(arch, num_classes=10):
    """Return a deterministic state dict for `arch` in the release's layout."""
    state_dict = {}
    for name, shape in get_release_shapes(arch, num_classes).items():
        if not shape:
            state_dict[name] = torch.tensor(0)
        elif name.endswith(("bias", "mean")):
            state_dict[name] = make_noise(name, shape) / 5
        elif len(shape) == 1 or "scale" in name:
            state_dict[name] = 1 + make_noise(name, shape) / 3
        else:
            state_dict[name] = make_noise(name, shape) * 1.2 / math.prod(shape[1:]) ** 0.5
    return state_dict
