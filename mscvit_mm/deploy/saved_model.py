"""A trained classifier, restored from a checkpoint for inference."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from mmengine import Config
from mmpretrain.models import ImageClassifier
from torch import Tensor

from mscvit_mm.checkpoint.io import get_state_dict, load_weights, read_checkpoint
from mscvit_mm.checkpoint.metadata import CheckpointMetadata
from mscvit_mm.checkpoint.validation import limit_parameter_count
from mscvit_mm.datasets.transforms.input_spec import InputSpec
from mscvit_mm.evaluation.thresholds import check_thresholds
from mscvit_mm.models.builder import (
    MULTI_LABEL_HEADS,
    build_classifier,
    get_model_config,
    infer_head_options,
    load_into_classifier,
)
from mscvit_mm.tasks import Task, get_task
from mscvit_mm.utils.config import get_classifier_config
from mscvit_mm.utils.errors import UserError


@dataclass
class SavedModel:
    """A classifier in eval mode, with everything that prediction needs.

    Attributes:
        network: The classifier.
        classes: The class names.
        input_spec: The conversion of an image to its input.
        outlier_detector: The statistics of its training images, or {}.
        thresholds: The decision thresholds, by class name.
    """

    network: ImageClassifier
    classes: list[str]
    input_spec: InputSpec
    outlier_detector: Mapping[str, Any]
    thresholds: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def load(cls, path: str | Path, cfg: Config | None = None) -> Self:
        """Build the model that a checkpoint describes, and load its weights.

        Args:
            path: The checkpoint.
            cfg: The run's config. Only a model or a pipeline with custom modules needs it.

        Raises:
            UserError: If the description is unsafe or invalid, or does not match the weights.
        """
        checkpoint = read_checkpoint(path)
        metadata, state = CheckpointMetadata.from_checkpoint(checkpoint), get_state_dict(checkpoint)
        model_cfg = dict(get_classifier_config(cfg)) if cfg else get_model_config(metadata, path)
        try:
            if cfg and (not metadata.preprocessing or "pipeline" in metadata.preprocessing):
                spec = InputSpec.from_config(cfg, metadata.preprocessing.get("shape"))
            else:
                spec = InputSpec.from_dict(metadata.preprocessing, path)
            classes = list(metadata.classes or map(str, range(model_cfg["head"]["num_classes"])))
            class_count = {"num_classes": len(classes)}
            head = {**model_cfg["head"], **infer_head_options(checkpoint), **class_count}
            preprocessor = {"mean": spec.mean, "std": spec.std, "to_rgb": spec.to_rgb}
            preprocessor |= {"type": "BatchPreprocessor", **class_count}
            model_cfg |= {"head": head, "data_preprocessor": preprocessor}
            with torch.random.fork_rng(devices=[]), limit_parameter_count(state, path):
                network = build_classifier(model_cfg)
        except (LookupError, TypeError, AssertionError, RuntimeError, ArithmeticError) as error:
            raise UserError(
                f"{path} describes no model that can be built ({error!r:.150})."
            ) from error
        if cfg:
            load_into_classifier(network, model_cfg, checkpoint, path)
        else:
            load_weights(network, state, path)
        network._dataset_meta = {"classes": classes}  # Where mmpretrain's own loader puts them.
        thresholds = check_thresholds(metadata.thresholds, classes)
        return cls(network.eval(), classes, spec, metadata.outlier_detector, thresholds)

    @property
    def task(self) -> Task:
        """The task, which converts logits to probabilities and decisions."""
        return get_task(is_multi_label=isinstance(self.network.head, MULTI_LABEL_HEADS))

    def preprocess(self, pixels: np.ndarray) -> Tensor:
        """Convert (B, H, W, C) uint8 pixels to the network's input, on its device."""
        return self.input_spec.to_tensor(pixels, self.network.data_preprocessor.device)

    def compute_logits(self, pixels: np.ndarray) -> Tensor:
        """Return the (B, classes) logits of (B, H, W, C) uint8 pixels."""
        return self.network(self.preprocess(pixels))

    def compute_features(self, pixels: np.ndarray) -> np.ndarray:
        """Return the (B, features) input of the head's last layer."""
        features = self.network.extract_feat(self.preprocess(pixels))
        return self.network.head.pre_logits(features).cpu().numpy()


def load_model(path: str | Path) -> ImageClassifier:
    """Load the classifier in a checkpoint.

    Args:
        path: A `.pth` file that describes its model, or its address.

    Returns:
        The classifier in float32 and eval mode, ready for inference or further training.
        Called on a normalized RGB batch, it returns logits.
    """
    return SavedModel.load(path).network
