"""Conversion between a classifier's config and the architecture that its checkpoint stores."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine import DefaultScope
from mmpretrain.models import ImageClassifier, MultiLabelClsHead
from mmpretrain.registry import MODELS

from mscvit_mm.checkpoint.io import get_state_dict, load_weights
from mscvit_mm.checkpoint.metadata import CheckpointMetadata
from mscvit_mm.checkpoint.validation import validate_checkpoint_config
from mscvit_mm.utils.config import to_plain_data
from mscvit_mm.utils.errors import UserError

from .archs import resolve_arch
from .backbone import MSCViT
from .classifier import MirrorClassifier
from .head import BatchMultiLabelHead

MULTI_LABEL_HEADS = (BatchMultiLabelHead, MultiLabelClsHead)
_COMPONENTS = ("backbone", "neck", "head")
# These affect initialization or training, not the function that given weights compute.
_TRAINING_OPTIONS = {"init_cfg", "init", "drop_path_rate", "frozen_stages", "norm_eval", "with_cp"}


def build_classifier(model_cfg: Mapping[str, Any]) -> ImageClassifier:
    """Build a classifier from its config, in mmpretrain's scope."""
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        return MODELS.build({"type": "ImageClassifier", **model_cfg})


def uses_flip_averaging(model_cfg: Mapping[str, Any]) -> bool:
    """Return whether the classifier averages over each image and its horizontal flip."""
    model_class = MODELS.get(model_cfg.get("type", "ImageClassifier"))
    is_capable = model_class and issubclass(model_class, MirrorClassifier)
    return bool(is_capable and model_cfg.get("mirror", True))


def has_multi_label_head(model_cfg: Mapping[str, Any]) -> bool:
    """Return whether a classifier's config, or a checkpoint's architecture, has a sigmoid head."""
    # Not `Registry.get`, which would import a name from a checkpoint.
    head_class = MODELS.module_dict.get((model_cfg.get("head") or {}).get("type"), object)
    return issubclass(head_class, MULTI_LABEL_HEADS)


def describe_architecture(model_cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return `CheckpointMetadata.architecture` for a classifier's config."""
    architecture = {name: to_plain_data(model_cfg.get(name)) for name in _COMPONENTS}
    for component in filter(None, architecture.values()):
        component.pop("init_cfg", None)
        for key in ("for_alterations", "for_dihedral"):  # They add `training_only` weights.
            component.pop(key, None)
    if uses_flip_averaging(model_cfg):
        architecture["mirror"] = True
    return architecture


def get_model_config(metadata: CheckpointMetadata, path: str | Path) -> dict[str, Any]:
    """Convert a checkpoint's architecture to a config that is safe to build.

    Args:
        metadata: The checkpoint's metadata.
        path: The file that error messages name.

    Returns:
        The classifier's config.

    Raises:
        UserError: If there is no architecture, or if building it could run foreign code.
    """
    architecture = metadata.architecture
    if not (isinstance(architecture, dict) and architecture and metadata.preprocessing):
        raise UserError(f"{path} does not describe its model and preprocessing. Pass its config.")
    components = {name: architecture.get(name) for name in _COMPONENTS}
    validate_checkpoint_config(components, path)
    model_type = "MirrorClassifier" if architecture.get("mirror") else "ImageClassifier"
    return {"type": model_type, **components}


def infer_head_options(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the head's arguments that planning added, and that the weights depend on."""
    return {"for_mirrors": True} if "head.mirror.weight" in get_state_dict(checkpoint) else {}


def _get_effective_options(backbone_cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument that affects the backbone's output, defaults included."""
    backbone_class = MODELS.get(backbone_cfg["type"])
    defaults = {name: p.default for name, p in inspect.signature(backbone_class).parameters.items()}
    options = {**defaults, **backbone_cfg}
    if backbone_class is MSCViT:
        overrides = {k: v for k, v in backbone_cfg.items() if k not in (*defaults, "type")}
        options |= vars(resolve_arch(options["arch"], overrides))
    return {k: v for k, v in to_plain_data(options).items() if k not in _TRAINING_OPTIONS}


def load_into_classifier(
    model: ImageClassifier,
    model_cfg: Mapping[str, Any],
    checkpoint: Mapping[str, Any],
    path: str | Path,
) -> None:
    """Load a checkpoint into a classifier that was built from a config.

    Some options change the network but no tensor's shape, so the backbones are compared too.

    Args:
        model: The classifier.
        model_cfg: The config that it was built from.
        checkpoint: The result of `read_checkpoint`.
        path: The file that error messages name.

    Raises:
        UserError: If the weights or the backbone's options do not match.
    """
    load_weights(model, get_state_dict(checkpoint), path)
    architecture = CheckpointMetadata.from_checkpoint(checkpoint).architecture
    if not architecture.get("backbone"):
        return
    if isinstance(model, MirrorClassifier):
        model.mirror = bool(architecture.get("mirror"))
    backbone_cfg = model_cfg["backbone"]
    saved = _get_effective_options({**architecture["backbone"], "type": backbone_cfg["type"]})
    configured = _get_effective_options(backbone_cfg)
    for key in sorted(saved.keys() | configured.keys()):
        if saved.get(key) != configured.get(key):
            raise UserError(
                f"{path} does not fit the model: its backbone has {key}={saved.get(key)!r}, "
                f"and the config's has {configured.get(key)!r}."
            )
