"""Support for `mmpretrain.get_model("mscvit-t_folder", pretrained=...)` and its inferencers.

A template config leaves the classes, the input shape and parts of the network to the data. But
`get_model` builds the network from the config alone, and then passes it only the weights.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from mmengine import Config
from mmengine.runner.checkpoint import CheckpointLoader, load_from_local
from mmpretrain.registry import MODELS

from mscvit_mm.checkpoint.io import read_checkpoint
from mscvit_mm.checkpoint.remote import resolve_checkpoint
from mscvit_mm.datasets.transforms.input_spec import InputSpec, apply_input_spec
from mscvit_mm.models import MirrorClassifier
from mscvit_mm.utils.errors import UserError

from .saved_model import SavedModel

_PATH_KEY = "mscvit_checkpoint"
_PLACEHOLDER_CLASS_COUNT = 1000


@dataclass(frozen=True)
class _LoadedFile:
    """The path that a loader was given. Unlike a string, it cannot come from a checkpoint."""

    path: str


def _record_path(checkpoint: Any, path: str) -> Any:
    """Add the path of one of this package's checkpoints to its weights' metadata."""
    if isinstance(checkpoint, dict) and {"format_version", "architecture"} <= checkpoint.keys():
        state: Any = OrderedDict(checkpoint["state_dict"])
        state._metadata = {"": {_PATH_KEY: _LoadedFile(path)}}
        checkpoint["state_dict"] = state
    return checkpoint


@CheckpointLoader.register_scheme(prefixes=r"[^:]*\.pth$")
def load_from_local_file(filename: str, map_location: Any = None) -> Any:
    """Load a local file exactly as mmengine does."""
    return _record_path(load_from_local(filename, map_location), filename)


@CheckpointLoader.register_scheme(prefixes=["hf://", r"https://.*/model\.pth$"])
def load_from_address(filename: str, map_location: Any = None) -> Any:
    """Load a download safely, on the CPU. mmengine would cache every model.pth under one name."""
    return _record_path(read_checkpoint(filename), str(resolve_checkpoint(filename)))


@MODELS.register_module()
class TemplateClassifier(MirrorClassifier):
    """A classifier that becomes the model of the checkpoint that mmengine loads into it.

    Args:
        head: The head's config. If it sets `num_classes`, the network stays as configured.
        options: The arguments of `MirrorClassifier`.
    """

    def __init__(self, head: dict[str, Any], **options: Any) -> None:
        class_count = head.get("num_classes")
        head = {**head, "num_classes": class_count or _PLACEHOLDER_CLASS_COUNT}
        super().__init__(head=head, **options)
        self._is_template = class_count is None
        self._input_spec: InputSpec | None = None

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        if self._is_template and not isinstance(file := metadata.get(_PATH_KEY), _LoadedFile):
            raise UserError(
                "This config takes its network from a local .pth file of `mscvit train`. For other "
                "weights, pass head=dict(num_classes=N), or their own config."
            )
        if self._is_template:
            model = SavedModel.load(file.path)
            self._modules = model.network._modules
            self.mirror = getattr(model.network, "mirror", False)
            self._input_spec, self._is_template = model.input_spec, False
        super()._load_from_state_dict(state, prefix, metadata, *args)

    @property
    def _config(self) -> Config:
        """The config that `get_model` assigns, whose test pipeline the inferencers run."""
        return self._assigned_config

    @_config.setter
    def _config(self, cfg: Config) -> None:
        if self._input_spec:
            apply_input_spec(cfg, self._input_spec)
        self._assigned_config = cfg
