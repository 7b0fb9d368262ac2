"""`mscvit export`, as a command and as a Python function."""

from collections.abc import Mapping
from pathlib import Path

from mscvit_mm.deploy.export import export_onnx
from mscvit_mm.deploy.saved_model import SavedModel
from mscvit_mm.evaluation.thresholds import check_thresholds
from mscvit_mm.utils.overwrite import check_output_path
from mscvit_mm.zoo import load_config


def export(
    checkpoint: str | Path,
    out: str | Path,
    config: str | Path | None = None,
    thresholds: Mapping[str, float] | None = None,
) -> float:
    """Export a checkpoint as one ONNX file.

    Args:
        checkpoint: A `.pth` file, or its address.
        out: The file to write.
        config: The run's config. Only a model with custom modules needs it.
        thresholds: Decision thresholds by class name, which the file keeps.

    Returns:
        The maximum absolute difference between the file's logits and PyTorch's.

    Raises:
        UserError: For an error in the files or the arguments, or if the logits differ.
    """
    check_output_path(Path(out), [checkpoint], "export")
    model = SavedModel.load(checkpoint, load_config(config) if config else None)
    model.thresholds = {**model.thresholds, **check_thresholds(thresholds or {}, model.classes)}
    return export_onnx(model, Path(out))
