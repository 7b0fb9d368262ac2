"""Export to a self-describing ONNX file, verified against PyTorch before it is written."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mscvit_mm.utils.errors import UserError
from mscvit_mm.utils.overwrite import open_output

from .fusion import fuse_for_inference
from .onnx_model import OnnxModel, build_onnx_metadata
from .saved_model import SavedModel

# The first opset with GELU. ONNX Runtime does not fuse this exporter's decomposition of it.
_OPSET = 20
_IR_VERSION = 9  # The newest that ONNX Runtime 1.17 loads.
_MAX_FILE_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the graph.
_TOLERANCE = 1e-3


def convert_to_onnx(network: torch.nn.Module, input_shape: tuple[int, int, int]) -> Any:
    """Trace a classifier to ONNX, with a dynamic batch size.

    Args:
        network: The classifier, in eval mode.
        input_shape: The channel count, height and width of one input.

    Returns:
        An `onnx.ModelProto` that maps normalized `images` (B, C, H, W) to `logits`.
    """
    logging.getLogger("torch.onnx._internal.exporter").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # Tracing fixes the image size, as intended.
        program = torch.onnx.export(
            network,
            (torch.zeros(2, *input_shape),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    proto.ir_version = _IR_VERSION
    for element in (proto.graph, *proto.graph.node, *proto.graph.value_info):
        del element.metadata_props[:]  # These hold stack traces, which contain local paths.
    return proto


def export_onnx(model: SavedModel, path: Path) -> float:
    """Export a model to ONNX, and verify its logits with ONNX Runtime.

    Args:
        model: The model to export.
        path: The file to write.

    Returns:
        The maximum absolute difference from PyTorch's logits.

    Raises:
        UserError: If that difference exceeds the tolerance. No file is written then.
    """
    import onnx

    if (size := sum(t.nbytes for t in model.network.state_dict().values())) > _MAX_FILE_BYTES:
        raise UserError(
            f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds under 2 GiB. "
            "Predict with the .pth file, or use a smaller network."
        )
    channel_count, height, width = model.input_spec.shape
    network = fuse_for_inference(model.network, model.input_spec.shape)
    proto = convert_to_onnx(network, model.input_spec.shape)
    onnx.helper.set_model_props(proto, build_onnx_metadata(model))
    onnx.checker.check_model(proto)
    content = proto.SerializeToString()

    exported = OnnxModel(content, model.input_spec)
    batch_shape = (3, height, width, channel_count)
    pixels = np.random.RandomState(0).randint(256, size=batch_shape, dtype=np.uint8)
    with torch.no_grad():
        expected = model.compute_logits(pixels)
    # Both batch sizes differ from the traced one.
    actual = torch.cat([exported.compute_logits(pixels[:batch_size]) for batch_size in (1, 3)])
    max_error = float((actual - expected[[0, 0, 1, 2]]).abs().max())
    tolerance = _TOLERANCE * max(1, float(expected.abs().max()))
    if not max_error <= tolerance:
        raise UserError(
            f"The exported logits differ from PyTorch's by {max_error:.2g} "
            f"(tolerance: {tolerance:.2g}), so {path} was not written."
        )
    with open_output(path, "export") as file:
        file.write(content)
    return max_error
