"""Validation of configs stored in checkpoints, since mmengine calls whatever `type` names."""

import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from mscvit_mm.utils.errors import UserError

_ALLOWED_PACKAGES = (
    *(f"mmpretrain.models.{name}." for name in ("backbones", "necks", "heads", "losses", "utils")),
    *("mscvit_mm.models.", "torch.nn.", "mmcv.cnn."),
)
_ALLOWED_TRANSFORMS = {
    "LoadImage", "LoadTestImage", "LoadImageFromFile", "Resize", "ResizeEdge", "CenterCrop",
    "EfficientNetCenterCrop", "Pad", "PackInputs",
}  # fmt: skip
# Unlike a number, a string can name code or a file, so only these keys may have string values.
_STRING_KEYS = {
    "arch", "lfe", "stem_order", "wavelet", "shares", "init", "norm", "mode", "reduction", "style",
    "model_name", "out_type", "edge", "backend", "interpolation", "padding_mode", "meta_keys",
    "global_pool",
}  # fmt: skip
_WEIGHT_LOADING_KEYS = ("pretrained", "init_cfg")
# Larger values could exhaust memory before `limit_parameter_count` sees any parameter.
_MAX_SPATIAL_SIZE, _MAX_NUMERIC_VALUE = 8192, 2**20
_SPATIAL_KEY_PATTERN = re.compile(r"(.*_)?size|shape|scale|kernels?|.*_kernels")


def _is_allowed_type(name: Any) -> bool:
    """Return whether `name` is an allowed transform or a model type from an allowed package.

    It reads `module_dict` directly, because `Registry.get` would import an unregistered name.
    """
    model_class = {**MODELS.root.module_dict, **MODELS.module_dict}.get(name)
    return name in _ALLOWED_TRANSFORMS or (
        model_class is not None and model_class.__module__.startswith(_ALLOWED_PACKAGES)
    )


def validate_checkpoint_config(value: Any, path: str | Path, key: Any = "") -> None:
    """Check recursively that a config from a checkpoint is safe to build.

    Args:
        value: Config, or a value nested in it.
        path: Checkpoint path for error messages.
        key: Config key of `value`.

    Raises:
        UserError: If the config could run untrusted code, read a file or start a download, or if
            a number exceeds its limit.
    """
    if isinstance(value, str):
        # Strings are also written to the saved config of a run initialized from this checkpoint.
        is_allowed = _is_allowed_type(value) if key == "type" else key in _STRING_KEYS
        is_allowed = is_allowed and bool(re.fullmatch(r"[\w.-]*", value))
    else:
        is_allowed = key != "type" and isinstance(value, dict | list | tuple | int | float | None)
    if (
        not is_allowed
        or not re.fullmatch(r"\w*", str(key))
        or (key in _WEIGHT_LOADING_KEYS and value)
    ):
        raise UserError(
            f"{path} specifies {key}={value!r:.60}, which could run code and is not allowed in a "
            "checkpoint. If you trust the checkpoint, pass its config file."
        )
    limit = _MAX_SPATIAL_SIZE if _SPATIAL_KEY_PATTERN.fullmatch(str(key)) else _MAX_NUMERIC_VALUE
    if isinstance(value, int | float) and key != "values" and not abs(value) <= limit:
        raise UserError(
            f"{path} is damaged: {key}={value!r:.30} is outside the range -{limit} to {limit}."
        )
    if isinstance(value, dict):
        for name, item in value.items():
            validate_checkpoint_config(item, path, name)
    elif isinstance(value, list | tuple):
        for item in value:
            validate_checkpoint_config(item, path, key)


@contextlib.contextmanager
def limit_parameter_count(state_dict: Mapping[str, Any], path: str | Path) -> Iterator[None]:
    """Abort model construction once it has far more parameters than the checkpoint.

    A layer registers a parameter before initializing it, so the check precedes any memory use.

    Args:
        state_dict: State dict of the checkpoint.
        path: Checkpoint path for the error message.

    Raises:
        UserError: If the current thread registers too many parameter elements or tensors.
    """
    stored_elements = sum(
        tensor.numel() for tensor in state_dict.values() if isinstance(tensor, Tensor)
    )
    remaining_elements, remaining_tensors = 4 * stored_elements + 2**25, 4 * len(state_dict) + 1000
    thread_id = threading.get_ident()

    def count_parameter(module: nn.Module, name: str, param: Tensor | None) -> None:
        nonlocal remaining_elements, remaining_tensors
        if param is not None and threading.get_ident() == thread_id:
            remaining_elements -= param.numel()
            remaining_tensors -= 1
            if min(remaining_elements, remaining_tensors) < 0:
                raise UserError(
                    f"{path} is damaged: its architecture has far more parameters than its "
                    "state dict."
                )

    with nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        yield
