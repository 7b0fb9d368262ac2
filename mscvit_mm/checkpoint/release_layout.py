"""Conversion of state-dict keys from the official MSCViT release."""

import re
from collections.abc import Callable, Mapping

from torch import Tensor

# Maps the release's FFN layer names to indices in `FFN`.
_FFN_INDICES = {"conv1.0": 0, "conv1.2": 2, "proj": 3, "proj_bn": 5, "conv2.0": 6, "conv2.1": 7}
_WTCONV_PREFIX = "mixer.cff.wtconv."
_HEAD_GROUP_PREFIX = "mixer.lmssa.shares."


def _get_level_prefix(level: str) -> str:
    return f"{_WTCONV_PREFIX}pyramid.{'deeper.' * int(level)}conv."


# Applied in order. Patterns anchored with ^ rename top-level modules, the rest layers in a block.
_RENAME_RULES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"^module\.", ""),
    (r"^conv_stem\.", "backbone.stem."),
    (r"^patch_embed_(\d)\.proj\.", lambda m: f"backbone.stages.{int(m[1]) - 1}.embed."),
    (r"^patch_embed_(\d)\.", lambda m: f"backbone.stages.{int(m[1]) - 1}."),
    (r"^block_(\d)\.", lambda m: f"backbone.stages.{int(m[1]) - 1}.blocks."),
    (r"^_fc\.", "neck.layers.0."),
    (r"^_bn\.", "neck.layers.1."),
    (r"^head\.", "head.fc."),
    (r"(?<=\d\.)proj\.", "lfe.conv."),
    (r"(?<=\d\.)proj2\.", "lfe.scale."),
    (r"mlp\.(conv[12]\.\d|proj_bn|proj)\.", lambda m: f"ffn.{_FFN_INDICES.get(m[1])}."),
    (r"attn\.wtconv\.base_conv\.", f"{_WTCONV_PREFIX}base."),
    (r"attn\.wtconv\.base_scale\.weight", f"{_WTCONV_PREFIX}base.scale"),
    (r"attn\.wtconv\.wavelet_convs\.(\d)\.", lambda m: _get_level_prefix(m[1])),
    (r"attn\.wtconv\.wavelet_scale\.(\d)\.weight", lambda m: f"{_get_level_prefix(m[1])}scale"),
    (r"attn\.conv_part_2d\.", "mixer.cff.fuse.0."),
    (r"attn\.convNorm\.", "mixer.cff.fuse.1."),
    (r"attn\.proj\.", "mixer.proj."),
    (r"attn\.q\.", "mixer.lmssa.q."),
    (r"attn\.sr(\d)\.", lambda m: f"{_HEAD_GROUP_PREFIX}{int(m[1]) - 1}.reduce.0."),
    (r"attn\.norm(\d)\.", lambda m: f"{_HEAD_GROUP_PREFIX}{int(m[1]) - 1}.reduce.1."),
    (r"attn\.kv(\d?)\.", lambda m: f"{_HEAD_GROUP_PREFIX}{int(m[1] or 1) - 1}.kv."),
)


def convert_release_state_dict(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert a state dict of the official release to the `ImageClassifier` layout.

    Args:
        state_dict: State dict with the release's keys and shapes.

    Returns:
        The converted state dict, without the constant wavelet filters.
    """
    converted = {}
    for name, tensor in state_dict.items():
        if name.endswith("wt_filter"):  # Constant filters, rebuilt from PyWavelets.
            continue
        for pattern, replacement in _RENAME_RULES:
            name = re.sub(pattern, replacement, name)
        converted[name] = tensor.transpose(0, 1) if name.endswith(".scale") else tensor
    return converted
