"""The specification of a network's input, and its conversion from and to configs."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from mmengine import Config
from torch import Tensor

from mscvit_mm.checkpoint.validation import validate_checkpoint_config
from mscvit_mm.datasets.io.bands import RGB_CHANNEL_COUNT
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.utils.config import (
    get_classifier_config,
    get_pipeline,
    get_preprocessor_config,
    get_test_pipeline,
    iter_loader_configs,
    to_plain_data,
    unwrap_dataset_config,
)

from .loading import PipelineTransform, get_eval_transform
from .preprocessor import normalize_images


@dataclass(frozen=True)
class InputSpec:
    """The conversion of an image to the network's input at test time.

    Attributes:
        transform: The geometry, and the value range of images of more than 8 bits.
        mean: Each channel's mean, for values from 0 to 255.
        std: Each channel's standard deviation.
        to_rgb: False if the network's input, `mean` and `std` are in BGR order.
    """

    transform: EvalTransform | PipelineTransform
    mean: list[float]
    std: list[float]
    to_rgb: bool = True

    @property
    def shape(self) -> tuple[int, int, int]:
        """The channel count, height and width of one input."""
        return (self.transform.channel_count, *self.transform.shape)

    @classmethod
    def from_config(cls, cfg: Config, pipeline_shape: Sequence[int] | None = None) -> Self:
        """Read the specification from a config.

        Args:
            cfg: A config with a test or validation loader.
            pipeline_shape: The output height and width of a pipeline of mmpretrain's transforms.
        """
        shape = pipeline_shape or [cfg.get("image_size", 224)] * 2
        pipeline = to_plain_data(get_test_pipeline(cfg))
        preprocessor = get_preprocessor_config(cfg)
        return cls(
            get_eval_transform(cfg) or PipelineTransform(pipeline, shape),
            preprocessor.get("mean") or [0.0] * RGB_CHANNEL_COUNT,
            preprocessor.get("std") or [1.0] * RGB_CHANNEL_COUNT,
            preprocessor.get("to_rgb", False),
        )

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], path: str | Path) -> Self:
        """Restore the result of `to_dict` from the untrusted file at `path`."""
        arguments = dict(content)
        validate_checkpoint_config(arguments, path)
        mean, std = ([float(value) for value in arguments.pop(key)] for key in ("mean", "std"))
        to_rgb = bool(arguments.pop("to_rgb", True))
        transform_class = PipelineTransform if "pipeline" in arguments else EvalTransform
        return cls(transform_class(**arguments), mean, std, to_rgb)

    def to_dict(self) -> dict[str, Any]:
        """Return the `preprocessing` entry of a checkpoint or an ONNX file."""
        channel_order = {} if self.to_rgb else {"to_rgb": False}
        statistics = {"mean": self.mean, "std": self.std}
        return to_plain_data({**self.transform.to_dict(), **statistics, **channel_order})

    def to_tensor(self, pixels: np.ndarray, device: torch.device | None = None) -> Tensor:
        """Convert (B, H, W, C) uint8 pixels to a normalized (B, C, H, W) batch on `device`."""
        images = torch.tensor(pixels, device=device).permute(0, 3, 1, 2)
        mean, std = torch.tensor([self.mean, self.std], device=device)[..., None, None]
        return normalize_images(images if self.to_rgb else images.flip(1), mean, std)


def set_eval_transform(cfg: Config, transform: EvalTransform | PipelineTransform) -> None:
    """Write `transform` into the pipelines of `cfg`, and fit the training augmentation to it."""
    if isinstance(transform, PipelineTransform):
        for loader in iter_loader_configs(cfg, "val", "test"):
            unwrap_dataset_config(loader.dataset).pipeline = transform.pipeline
        return
    for loader in iter_loader_configs(cfg):
        for step in get_pipeline(loader.dataset):
            if step["type"] == "LoadTestImage":
                step.clear()
                step.update(type="LoadTestImage", **transform.to_dict())
            elif step["type"] == "RandomResizedCrop":
                step["scale"] = transform.crop or min(transform.shape)
            elif step["type"] == "LoadImage" and (transform.values or "values" in step):
                step["values"] = transform.values
    if augment := get_preprocessor_config(cfg).get("augment"):
        augment.size = transform.size or transform.crop
    if transform.crop:
        cfg.image_size = transform.crop
    # A config that was saved for bands may be reused for RGB.
    mean_count = len(get_preprocessor_config(cfg).get("mean") or ())
    if transform.band_ranges or mean_count not in (0, 1, RGB_CHANNEL_COUNT):
        _fit_to_bands(cfg, transform.channel_count)
    backbone = get_classifier_config(cfg).get("backbone") or {}
    if transform.band_ranges and backbone.get("type") == "MSCViT":
        backbone.setdefault("gated_stem", True)


def _fit_to_bands(cfg: Config, band_count: int) -> None:
    preprocessor = get_preprocessor_config(cfg)
    get_classifier_config(cfg).backbone.in_channels, preprocessor["to_rgb"] = band_count, True
    for key in ("mean", "std"):  # Each band has been scaled to the range of an 8-bit color.
        if (values := preprocessor.get(key)) and len(values) != band_count:
            preprocessor[key] = [round(statistics.mean(values), 3)] * band_count
    if augment := preprocessor.get("augment"):
        augment.color = False


def apply_input_spec(cfg: Config, spec: InputSpec) -> None:
    """Write the normalization and the transform of `spec` into `cfg`."""
    get_preprocessor_config(cfg).update(mean=spec.mean, std=spec.std, to_rgb=spec.to_rgb)
    set_eval_transform(cfg, spec.transform)
