"""The metadata of an exported ONNX file, and inference on that file."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mscvit_mm.datasets.transforms.input_spec import InputSpec
from mscvit_mm.evaluation.thresholds import check_thresholds
from mscvit_mm.tasks import get_task
from mscvit_mm.utils.device import count_usable_cores
from mscvit_mm.utils.errors import UserError

from .saved_model import SavedModel

_RENAMED_KEYS = {"short_side": "resize", "stretched_size": "size"}


def build_onnx_metadata(model: SavedModel) -> dict[str, str]:
    """Return the ONNX metadata of `model`, with each value encoded as JSON."""
    preprocessing = model.input_spec.to_dict()
    if "resize" in preprocessing and preprocessing.keys() & {"values", "to_rgb"}:
        # Code that handles only a resize and a crop would feed wrong inputs, so it must fail.
        preprocessing["short_side"] = preprocessing.pop("resize")
    is_stretched = (
        model.input_spec.transform.band_ranges or len(preprocessing.get("values", ())) > 2
    )
    if "size" in preprocessing and is_stretched:  # Likewise for dim images and for bands.
        preprocessing["stretched_size"] = preprocessing.pop("size")
    metadata = {
        "classes": model.classes,
        "preprocessing": preprocessing,
        "several_labels": model.task.is_multi_label,
        "thresholds": model.thresholds,
        "usual": {name: tensor.tolist() for name, tensor in model.outlier_detector.items()},
    }
    return {key: json.dumps(value) for key, value in metadata.items()}


class OnnxModel:
    """An exported model with the inference interface of `SavedModel`, run on the CPU.

    Args:
        source: The path or the content of an ONNX file.
        input_spec: A trusted specification to use instead of the file's.
    """

    def __init__(self, source: Path | bytes, input_spec: InputSpec | None = None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = count_usable_cores(), 4
        # Spinning threads would occupy the cores that decode the next images.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # A graph that is loaded from bytes cannot reference other files.
        content = source.read_bytes() if isinstance(source, Path) else source
        name = source if isinstance(source, Path) else "The export"
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            metadata = self._session.get_modelmeta().custom_metadata_map
            self.classes: list[str] = json.loads(metadata["classes"])
            preprocessing = json.loads(metadata["preprocessing"])
            detector = json.loads(metadata.get("usual", "{}"))
            thresholds = json.loads(metadata.get("thresholds", "{}"))
        except Exception as error:  # ONNX Runtime's errors have no common base class.
            raise UserError(f"{name} is damaged, or is not from `mscvit export`.") from error
        preprocessing = {_RENAMED_KEYS.get(k, k): v for k, v in preprocessing.items()}
        self.input_spec = input_spec or InputSpec.from_dict(preprocessing, name)
        self.thresholds: Mapping[str, float] = check_thresholds(thresholds, self.classes)
        self.task = get_task(is_multi_label=metadata.get("several_labels") == "true")
        self.outlier_detector = {
            k: torch.tensor(v, dtype=torch.double) for k, v in detector.items()
        }

    def compute_logits(self, pixels: np.ndarray) -> Tensor:
        """Return the (B, classes) logits of (B, H, W, C) uint8 pixels."""
        images = self.input_spec.to_tensor(pixels).contiguous().numpy()
        return torch.from_numpy(self._session.run(None, {"images": images})[0])
