"""Reading and writing checkpoints, and loading their weights. No code from a file is ever run."""

import hashlib
import io
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mscvit_mm.utils.errors import UserError, format_truncated_list
from mscvit_mm.utils.files import atomic_write

from .metadata import CheckpointMetadata
from .migration import migrate_checkpoint
from .remote import resolve_checkpoint

FORMAT_VERSION = 3
_SHARED_BACKBONE_KEY = "shared_backbone"


def read_checkpoint(path: str | Path, with_shared_weights: bool = True) -> dict[str, Any]:
    """Load a checkpoint safely, and migrate it to the current format.

    Args:
        path: A `.pth` file, or its address.
        with_shared_weights: Add the weights that `remove_shared_backbone` has removed.

    Returns:
        Its tensors, on the CPU, and its plain data.

    Raises:
        UserError: If the file is missing or damaged, holds code, or has a newer format.
    """
    path = resolve_checkpoint(path)
    if not path.is_file():
        model_file = Path(path, "model.pth")
        hint = f" Did you mean {model_file}?" if model_file.is_file() else ""
        raise UserError(f"There is no checkpoint file at {path}.{hint}")
    try:
        if zipfile.is_zipfile(path):  # torch does not verify the archive's checksums.
            with zipfile.ZipFile(path) as archive:
                if damaged_member := archive.testzip():
                    raise zipfile.BadZipFile(damaged_member)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # A damaged archive can fail in any layer of the reader.
        unsafe_global = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and unsafe_global:
            hint = " If it is from the authors' release, run `mscvit convert` on it."
            raise UserError(
                f"{path} holds code or Python objects ({unsafe_global[1]}), so it was not opened."
                + (hint if unsafe_global[1] == "argparse.Namespace" else "")
            ) from error
        raise UserError(f"{path} is not a .pth checkpoint, or is cut off or damaged.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a checkpoint: it holds a {type(content).__name__}.")
    version = content.get("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade mscvit_mm."
        )
    migrate_checkpoint(content)
    if _SHARED_BACKBONE_KEY in content and with_shared_weights:
        _restore_shared_backbone(content, path)
    return content


def remove_shared_backbone(path: Path, source: Path) -> None:
    """Remove the backbone from a fold's checkpoint, if the run's model `source` has the same."""
    content = read_checkpoint(path, with_shared_weights=False)
    digest = hash_weights(get_state_dict(content, "backbone"))
    if digest == hash_weights(get_state_dict(read_checkpoint(source), "backbone")):
        head = {k: v for k, v in content["state_dict"].items() if not k.startswith("backbone.")}
        write_checkpoint(content | {"state_dict": head, _SHARED_BACKBONE_KEY: digest}, path)


def _restore_shared_backbone(content: dict[str, Any], path: Path) -> None:
    source = path.resolve().parent.with_name("model.pth")
    state = get_state_dict(read_checkpoint(source, False), "backbone") if source.is_file() else {}
    if hash_weights(state) != content.pop(_SHARED_BACKBONE_KEY):
        raise UserError(f"{path} holds only a head. Its frozen network must be in {source}.")
    backbone = {f"backbone.{name}": tensor for name, tensor in state.items()}
    content["state_dict"] = backbone | content["state_dict"]


def read_metadata(path: str | Path) -> CheckpointMetadata:
    """Return the metadata of the checkpoint at `path`."""
    return CheckpointMetadata.from_checkpoint(read_checkpoint(path, with_shared_weights=False))


def write_checkpoint(content: Mapping[str, Any], path: Path) -> None:
    """Write a checkpoint atomically, with the current format version.

    Args:
        content: Tensors and plain data.
        path: The output file.
    """
    # Serialized in memory, because torch reports a full disk as an assertion on stream positions.
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **content}, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def get_state_dict(checkpoint: Mapping[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Select weights from a checkpoint.

    Args:
        checkpoint: A checkpoint or a bare state dict.
        prefix: The name of a submodule, or '' for the whole model.

    Returns:
        The tensors under `prefix`, with the prefix removed from their names.
    """
    state = checkpoint.get("state_dict", checkpoint)
    prefix = prefix.removesuffix(".") + "." if prefix else ""
    return {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}


def hash_weights(checkpoint: Mapping[str, Any]) -> str:
    """Return the first 16 hex digits of the SHA-256 of the checkpoint's `state_dict`."""
    digest = hashlib.sha256()
    for tensor in get_state_dict(checkpoint).values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]


def load_pretrained(module: nn.Module) -> bool:
    """Strictly load the checkpoint that the module's `init_cfg` names.

    Args:
        module: A classifier or one of its submodules.

    Returns:
        Whether `init_cfg` named a checkpoint.
    """
    init_cfg = getattr(module, "init_cfg", None) or {}
    for cfg in init_cfg if isinstance(init_cfg, list) else [init_cfg]:
        if cfg.get("type") == "Pretrained":
            # mmengine reads this entry too, and would unpickle a download unsafely.
            cfg["checkpoint"] = str(resolve_checkpoint(cfg["checkpoint"]))
            checkpoint = read_checkpoint(cfg["checkpoint"])
            # A backbone needs no explicit prefix to find its weights in a classifier's checkpoint.
            prefix = cfg.get("prefix") or ("" if hasattr(module, "backbone") else "backbone")
            state = get_state_dict(checkpoint, prefix) or get_state_dict(checkpoint)
            load_weights(module, state, cfg["checkpoint"])
            return True
    return False


def is_training_only(name: str) -> bool:
    """Return whether the tensor with this state-dict name is omitted from a finished model."""
    return "training_only" in name.split(".")


def count_parameters(module: nn.Module) -> int:
    """Return the parameter count of `module`, excluding `training_only` parameters."""
    return sum(p.numel() for name, p in module.named_parameters() if not is_training_only(name))


def load_weights(module: nn.Module, state: Mapping[str, Tensor], source: str | Path) -> None:
    """Load every tensor or none.

    Args:
        module: The module to load into.
        state: The weights. `training_only` tensors are optional, here and in `module`.
        source: The file that the error message names.

    Raises:
        UserError: If a tensor is missing, unexpected or of another shape.
    """
    expected_state = module.state_dict()
    optional = {n: state.get(n, t) for n, t in expected_state.items() if is_training_only(n)}
    state = {name: t for name, t in state.items() if not is_training_only(name)} | optional
    mismatches = {
        "missing": [name for name in expected_state if name not in state],
        "unexpected": [name for name in state if name not in expected_state],
        "of another shape": [
            f"{name} ({list(getattr(state[name], 'shape', ()))} for {list(tensor.shape)})"
            for name, tensor in expected_state.items()
            if name in state and getattr(state[name], "shape", None) != tensor.shape
        ],
    }
    details = [
        f"{kind}: {format_truncated_list(names, 2)}" for kind, names in mismatches.items() if names
    ]
    if details:
        raise UserError(f"{source} does not fit the model. Weights {'; '.join(details)}.")
    module.load_state_dict(state)
