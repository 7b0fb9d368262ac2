"""Locating and loading the pretrained network that `--pretrained` or `--teacher` names."""

import contextlib
import functools
import hashlib
import json
import logging
import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
import torch
from mmengine.hooks import Hook

from mscvit_mm.checkpoint.io import get_state_dict, read_checkpoint
from mscvit_mm.checkpoint.validation import validate_checkpoint_config
from mscvit_mm.datasets.io.cache import get_file_state
from mscvit_mm.models import FrozenTimmBackbone
from mscvit_mm.models.timm_backbone import create_timm_model
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.errors import UserError

DEFAULT_NETWORK = "vit_small_patch14_dinov2.lvd142m"
DEFAULT_IMAGE_SIZE = 224
_HUB_FILE = "model.safetensors"


@dataclass(frozen=True)
class PretrainedSource:
    """A timm network and the local file of its weights.

    Attributes:
        reference: The name or absolute path that locates it again.
        model_name: timm's name for it.
        file: The weights.
        mean: Each RGB channel's mean, for values from 0 to 255.
        std: Each channel's standard deviation.
        digest: The digest of `file`.
        native_size: The image size that it was trained at.
        has_fixed_size: Whether the network is built for one image size.
        license: The license of the weights.
        model_args: The arguments in which it differs from timm's architecture.
    """

    reference: str
    model_name: str
    file: Path
    mean: tuple[float, ...]
    std: tuple[float, ...]
    digest: str
    native_size: int
    has_fixed_size: bool
    license: str
    model_args: dict[str, Any] = field(hash=False)

    def format_note(self, relation: str) -> str:
        """Format the remark that a model depends on this network, as `relation` describes."""
        return (
            f"Not trained from scratch: {relation} {self.model_name} (licence: {self.license}), "
            "which may have been trained on public images"
        )

    def round_to_patch_size(self, side: int) -> int:
        """Round an image side up to whole patches, since the network drops remaining pixels."""
        patch_size = int((re.findall(r"patch(\d+)", self.model_name) or [1])[0])
        return patch_size * math.ceil(side / patch_size)

    def get_backbone_options(self, image_size: int) -> dict[str, Any]:
        """Return the arguments of `FrozenTimmBackbone`."""
        img_size = image_size if self.has_fixed_size else None
        model_args = {"model_args": self.model_args} if self.model_args else {}
        return {"model_name": self.model_name, "img_size": img_size, **model_args}

    def get_hook_config(self, hook_type: str) -> dict[str, str]:
        """Return the config of a `PretrainedHook` subclass that names this network."""
        return {"digest": self.digest, "type": hook_type, "weights": self.reference}


@functools.lru_cache(maxsize=1)
def _hash_file(file: Path, file_state: tuple[int, ...]) -> str:
    """`file_state` is part of the cache key, so that a changed file is hashed again."""
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def _read_hub_config(file: Path) -> dict[str, Any]:
    """Read timm's `config.json` beside a weights file, or return {}."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads(file.with_name("config.json").read_bytes())
        if isinstance(content["architecture"], str):
            return content
    return {}


def _infer_model_name(file: Path, hub_config: dict[str, Any]) -> str:
    """Take the name from the hub's config, or else from the file name."""
    if not hub_config:
        return file.stem if timm.is_model(file.stem) else DEFAULT_NETWORK
    architecture = hub_config["architecture"]
    name = f"{architecture}.{hub_config.get('pretrained_cfg', {}).get('tag')}"
    return name if name in timm.list_pretrained(f"{architecture}.*") else architecture


def _fetch_from_hub(name: str, pretrained_cfg: Any, allow_download: bool) -> Path:
    import huggingface_hub as hub

    repository, filename = pretrained_cfg.hf_hub_id, pretrained_cfg.hf_hub_filename or _HUB_FILE
    if not repository:
        raise UserError(f"The hub has no weights for {name}. Pass a weights file instead.")
    if isinstance(cached := hub.try_to_load_from_cache(repository, filename), str):
        return Path(cached)
    if not allow_download:
        raise UserError(f"This run used {name}. To download that, repeat its flag with --resume.")
    print_message(f"Downloading {name} (licence: {pretrained_cfg.license or 'not stated'})")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # It logs each attempt.
    try:
        return Path(hub.hf_hub_download(repository, filename))
    except Exception as error:  # From the hub, its HTTP library or the disk.
        raise UserError(
            f"Cannot download {name} ({type(error).__name__}). Fetch {filename} from "
            f"huggingface.co/{repository} elsewhere, save it as {name}{Path(filename).suffix}, "
            "and pass that file in place of the name."
        ) from error


def find_pretrained(reference: str, allow_download: bool = True) -> PretrainedSource:
    """Locate a pretrained network's weights.

    Args:
        reference: A timm model name, a weights file, or a directory in the hub's layout.
        allow_download: Whether weights that are not cached may be downloaded.

    Returns:
        The network's description.

    Raises:
        UserError: If the reference is unknown, or the weights cannot be fetched.
    """
    path, file = Path(os.path.abspath(os.path.expanduser(reference))), None
    name, hub_config = reference.removeprefix("hf-hub:").removeprefix("timm/"), {}
    if not timm.is_model(name) or path.is_file():
        file = path / _HUB_FILE if path.is_dir() else path
        if not file.is_file():
            hint = " Download another hub repository, and pass its directory." * (
                "/" in name and ":" in reference
            )
            raise UserError(f"{reference} is neither a network of timm's nor a weights file.{hint}")
        name = _infer_model_name(file, hub_config := _read_hub_config(file))
    try:
        pretrained_cfg = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        raise UserError(f"timm has no weights named {name}.") from error
    if pretrained_cfg is None:
        raise UserError(f"timm has no network named {name}.")
    # A directory's own values take precedence, as under timm's `local-dir:`.
    own_values = hub_config | hub_config.get("pretrained_cfg", {})
    keys = own_values.keys() & {"mean", "std", "license", "fixed_input_size"}
    pretrained_cfg = replace(pretrained_cfg, **{key: own_values[key] for key in keys})
    model_args = hub_config.get("model_args") or {}
    validate_checkpoint_config(model_args, f"The config.json of {reference}")
    weights = file or _fetch_from_hub(name, pretrained_cfg, allow_download)
    return PretrainedSource(
        reference=str(path) if file else name,
        model_name=name,
        file=weights,
        digest=_hash_file(weights, get_file_state(str(weights))),
        mean=tuple(round(255 * value, 4) for value in pretrained_cfg.mean),
        std=tuple(round(255 * value, 4) for value in pretrained_cfg.std),
        native_size=pretrained_cfg.input_size[-1],
        has_fixed_size=pretrained_cfg.fixed_input_size,
        license=pretrained_cfg.license or "not stated",
        model_args=model_args,
    )


def _read_weights(file: Path) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if file.suffix != ".safetensors":
        return get_state_dict(read_checkpoint(file))
    try:
        return load_file(file)
    except SafetensorError as error:
        raise UserError(f"{file} is cut off or damaged. Delete it, and fetch it again.") from error


@functools.lru_cache(maxsize=1)
def load_backbone(source: PretrainedSource, image_size: int) -> FrozenTimmBackbone:
    """Build the network on the CPU, with its weights.

    Args:
        source: The network.
        image_size: The side of its input.

    Returns:
        The frozen backbone.

    Raises:
        UserError: If the file does not hold this network.
    """
    options, state = source.get_backbone_options(image_size), _read_weights(source.file)
    size_advice = f" It was trained at --image-size {source.native_size}; try that." * (
        image_size != source.native_size
    )
    mismatch_error = UserError(
        f"{source.file} does not hold {source.model_name} for {image_size} px.{size_advice} For "
        "another network, name the file after it, as in resnet18.a1_in1k.safetensors."
    )
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    try:
        with torch.random.fork_rng(devices=[]):
            backbone = FrozenTimmBackbone(**options)
        backbone(torch.zeros(1, len(source.mean), image_size, image_size))
    except UserError:
        raise
    except Exception as error:  # Each architecture rejects a size or an argument in its own way.
        raise UserError(
            f"{source.model_name} gives no single feature map for {image_size} px images "
            f"({error!r:.100}).{size_advice or ' Choose another network.'}"
        ) from error
    try:
        with torch.random.fork_rng(devices=[]):
            # timm's own loader resamples the position embeddings to the image size.
            loaded = create_timm_model(
                source.model_name,
                **{**source.model_args, "img_size": options["img_size"]},
                pretrained=bool(state),
                pretrained_cfg_overlay={"state_dict": state},
            )
    except (RuntimeError, KeyError, ValueError, AssertionError, AttributeError, TypeError) as error:
        raise mismatch_error from error
    # That loader skips missing weights, which then keep the values that both networks drew.
    pairs = zip(backbone.network.parameters(), loaded.parameters(), strict=True)
    if any(torch.equal(drawn, read) and drawn.min() < drawn.max() for drawn, read in pairs):
        raise mismatch_error
    # It also skips surplus weights, as those of ResNet-34 in ResNet-18.
    pattern = re.compile(r".*?\.\d+\.(\d+\.)?")  # The index of a block, as in 'layer1.2.'.
    stored, built = (
        {*filter(None, (m and m[0] for m in map(pattern.match, names)))}
        for names in (state, loaded.state_dict())
    )
    classifiers = loaded.pretrained_cfg.get("classifier") or ()
    surplus = {name for name in stored - built if not name.startswith(classifiers)}
    if surplus and stored >= built:
        raise mismatch_error
    backbone.network.load_state_dict(loaded.state_dict())
    return backbone


class PretrainedHook(Hook):
    """Names a task's pretrained network in a config.

    Args:
        weights: A timm model name or a path.
        digest: The digest of the weights file, so that a resumed run detects other weights.
    """

    priority = "HIGHEST"

    def __init__(self, weights: str, digest: str | None = None) -> None:
        self.weights, self.digest = weights, digest

    @functools.cached_property
    def source(self) -> PretrainedSource:
        return find_pretrained(self.weights)
