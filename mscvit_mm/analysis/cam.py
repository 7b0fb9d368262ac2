"""Grad-CAM (Selvaraju et al., 2017) for any saved classifier, using the grad-cam library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mscvit_mm.datasets.io.bands import DecodedImage, describe_display_bands
from mscvit_mm.deploy.saved_model import SavedModel
from mscvit_mm.models import MSCViT, PlainCNN
from mscvit_mm.utils.errors import UserError, format_truncated_list
from mscvit_mm.utils.fonts import select_font
from mscvit_mm.utils.overwrite import open_output

_MIN_FEATURE_MAP_SIZE = 4
_DISPLAY_SIZE = 256
_MAX_ASPECT_RATIO = 4


@dataclass
class GradCamResult:
    """The Grad-CAM heatmaps of one image for one class.

    Attributes:
        class_name: The target class.
        probability: The predicted probability of that class.
        heatmaps: Heatmaps from 0 to 1 that cover the entire image, by layer name.
    """

    class_name: str
    probability: float
    heatmaps: dict[str, np.ndarray]


def _to_feature_map(output: Tensor) -> Tensor:
    """Reshape (B, N, C) tokens to a square (B, C, H, W) map, dropping a leading class token."""
    if output.ndim == 4:
        return output
    size = math.isqrt(output.shape[1])
    return output[:, -size * size :].unflatten(1, (size, size)).permute(0, 3, 1, 2)


def _find_target_block(network: Any, inputs: Tensor) -> nn.Module:
    """Find the last block whose feature map is large enough to localize and gets a gradient."""
    container_types = (nn.Sequential, nn.ModuleList)
    blocks = [
        child
        for parent in network.backbone.modules()
        if isinstance(parent, container_types)
        for child in parent.children()
        if not isinstance(child, container_types) and any(child.children())
    ]
    if isinstance(network.backbone, MSCViT | PlainCNN):
        blocks = list(network.backbone.stages)
    outputs: list[tuple[nn.Module, Any]] = []
    hooks = [
        block.register_forward_hook(lambda module, _, output: outputs.append((module, output)))
        for block in blocks
    ]
    with torch.no_grad():
        network(inputs)
    for hook in hooks:
        hook.remove()
    candidates = [
        (block, output)
        for block, output in outputs
        if isinstance(output, Tensor)
        and output.ndim in (3, 4)
        and min(_to_feature_map(output).shape[2:]) >= _MIN_FEATURE_MAP_SIZE
    ]
    if not candidates:
        raise UserError(
            f"Grad-CAM requires a feature map of at least {_MIN_FEATURE_MAP_SIZE} x "
            f"{_MIN_FEATURE_MAP_SIZE}, but no block of this network outputs one."
        )
    last_shape = candidates[-1][1].shape
    # If the head reads only the class token, the last block's patch tokens get no gradient.
    has_class_token = len(last_shape) == 3 and math.isqrt(last_shape[1]) ** 2 != last_shape[1]
    return candidates[-2 if has_class_token else -1][0]


def _select_target_layers(
    network: Any, inputs: Tensor, stage: int | None, parts: bool
) -> dict[str, nn.Module]:
    """Select the Grad-CAM target layers by name. The name of an entire block is ''."""
    if not isinstance(network.backbone, MSCViT):
        if parts or stage:
            raise UserError(
                "--parts and --stage require an MSCViT backbone, "
                f"got {type(network.backbone).__name__}."
            )
        return {"": _find_target_block(network, inputs)}
    target_stage: Any = (
        network.backbone.stages[stage - 1] if stage else _find_target_block(network, inputs)
    )
    block = target_stage.blocks[-1]
    if not parts:
        return {"": block}
    layers = {"LFE": block.lfe, "LMSSA": block.mixer.lmssa, "CFF": block.mixer.cff}
    return {k: v for k, v in layers.items() if v is not None and not isinstance(v, nn.Identity)}


def compute_grad_cam(
    model: SavedModel,
    image: DecodedImage,
    class_name: str | None = None,
    stage: int | None = None,
    parts: bool = False,
) -> GradCamResult:
    """Compute the Grad-CAM heatmaps of an image.

    Args:
        model: The classifier.
        image: The decoded image.
        class_name: The target class. Defaults to the class that `mscvit predict` outputs.
        stage: The MSCViT stage, from 1. Defaults to the last with a feature map of at least 4 x 4.
        parts: Whether to compute separate heatmaps for MSCViT's LFE, LMSSA and CFF.

    Returns:
        The target class, its probability and the heatmaps.

    Raises:
        UserError: If `class_name` is unknown, or the network has no matching target layer.
    """
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    if class_name is not None and class_name not in model.classes:
        raise UserError(
            f"The model has no class {class_name!r}. "
            f"Its classes are {format_truncated_list(model.classes, 8)}."
        )
    network, transform = model.network, model.input_spec.transform
    with torch.no_grad():
        logits = model.compute_logits(transform(image)[None])
        probabilities = model.task.compute_probabilities(logits)[0]
    label = int(probabilities.argmax()) if class_name is None else model.classes.index(class_name)

    short_edge = min(transform.shape)
    # Round to a multiple of the last stage's stride, because that stage drops any remainder.
    stride = math.gcd(short_edge, 32)
    ratios = (min(edge / min(image.size), _MAX_ASPECT_RATIO) for edge in image.size)
    heatmap_size = [round(short_edge * ratio / stride) * stride for ratio in ratios]
    # To cover more than a center crop, MSCViT gets the image at its own aspect ratio. Some
    # baselines accept only their fixed input shape.
    keep_aspect_ratio = isinstance(network.backbone, MSCViT) and not getattr(
        transform, "size", None
    )
    input_size = heatmap_size if keep_aspect_ratio else transform.shape[::-1]
    resized = image.resize((input_size[0], input_size[1]), Image.Resampling.BICUBIC)
    inputs = model.preprocess(np.asarray(resized)[None]).requires_grad_()
    heatmaps = {}
    for name, layer in _select_target_layers(network, inputs, stage, parts).items():
        with GradCAM(network, [layer], reshape_transform=_to_feature_map) as cam:
            heatmap = Image.fromarray(cam(inputs, [ClassifierOutputTarget(label)])[0])
        heatmaps[name] = np.asarray(heatmap.resize(heatmap_size, Image.Resampling.BILINEAR))
    return GradCamResult(model.classes[label], float(probabilities[label]), heatmaps)


def draw_cams(
    models: Sequence[tuple[str, SavedModel]],
    image_paths: Sequence[str],
    output_path: Path,
    **options: Any,
) -> None:
    """Write a figure with one row per image: the image, then each model's heatmaps.

    Args:
        models: The display name and the classifier of each model.
        image_paths: The image files.
        output_path: The file to write, whose suffix selects the format.
        **options: Keyword arguments of `compute_grad_cam`.
    """
    from matplotlib.figure import Figure

    rows, transform = [], models[0][1].input_spec.transform
    for path in image_paths:
        panels: list[tuple[str, np.ndarray | None]] = [(Path(path).name[-28:], None)]
        for name, model in models:
            result = compute_grad_cam(
                model, model.input_spec.transform.decode_image(path), **options
            )
            for layer_name, heatmap in result.heatmaps.items():
                heading = " ".join(filter(None, [name if len(models) > 1 else "", layer_name]))
                title = f"{heading}\n{result.class_name} {result.probability:.0%}"
                panels.append((title.strip(), heatmap))
        image = transform.read_for_display(path, _DISPLAY_SIZE)
        image.thumbnail((2 * _DISPLAY_SIZE,) * 2)
        rows.append((image, panels))

    heights = [0.45 + 2.2 * min(image.height / image.width, 1.5) for image, _ in rows]
    figure = Figure(figsize=(2.3 * len(rows[0][1]), sum(heights)), layout="constrained")
    if transform.band_ranges:
        figure.supxlabel(f"Shown: {describe_display_bands(transform.channel_count)}", fontsize=8)
    grid = figure.subplots(len(rows), len(rows[0][1]), squeeze=False, height_ratios=heights)
    for axes_row, (image, panels) in zip(grid, rows, strict=True):
        extent = (0, image.width, image.height, 0)
        for axes, (title, overlay) in zip(axes_row, panels, strict=True):
            axes.imshow(image, extent=extent)
            if overlay is not None:
                axes.imshow(overlay, extent=extent, cmap="turbo", alpha=0.5, vmin=0, vmax=1)
            text, font = select_font(title)
            axes.set_title(text, fontsize=9, **font)
            axes.set_axis_off()
    with open_output(output_path, "cam") as file:
        figure.savefig(file, format=output_path.suffix[1:].lower(), dpi=100)
