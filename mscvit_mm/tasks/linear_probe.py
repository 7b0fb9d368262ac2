"""`--pretrained`: a linear probe, which is a linear head fitted on a frozen network."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmengine import Config
from mmengine.runner import BaseLoop
from mmpretrain.models import ImageClassifier
from mmpretrain.registry import HOOKS, LOOPS, MODELS
from torch import Tensor, nn

from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.transforms.input_spec import InputSpec, set_eval_transform
from mscvit_mm.datasets.transforms.loading import get_eval_transform

from .classification import ClassificationTask
from .features import compute_features
from .logistic_regression import fit_head
from .multi_label import MultiLabelTask
from .pretrained import DEFAULT_IMAGE_SIZE, PretrainedHook, PretrainedSource, load_backbone

if TYPE_CHECKING:
    from mscvit_mm.engine import MSCViTRunner


@MODELS.register_module()
class ProbeClassifier(ImageClassifier):
    """A classifier that can validate on stored features instead of running its backbone.

    Attributes:
        lookup_features: Returns the stored features of image paths, or None to run the backbone.
    """

    lookup_features: Callable[[list[str]], Tensor] | None = None

    def predict(self, inputs: Tensor, data_samples: Any = None, **kwargs: Any) -> Any:
        if self.lookup_features is None:
            return super().predict(inputs, data_samples, **kwargs)
        features = self.lookup_features([sample.img_path for sample in data_samples])
        return self.head.predict((features.to(inputs),), data_samples, **kwargs)


@HOOKS.register_module()
class ProbeHook(PretrainedHook):
    """Names the frozen network, and makes a test run it instead of using stored features."""

    def before_test(self, runner: MSCViTRunner) -> None:
        runner.network.lookup_features = None


@LOOPS.register_module()
class LinearProbeLoop(BaseLoop):
    """Loads the frozen network and solves for the head. It has no optimizer and no epochs.

    Attributes:
        head: The solution.
    """

    epoch = iter = max_epochs = max_iters = 0

    def run(self) -> nn.Module:
        runner: MSCViTRunner = self.runner
        transform, network = get_eval_transform(runner.cfg), runner.network
        assert transform is not None  # A custom dataset always has one.
        store = compute_features(runner, runner.get_hook(ProbeHook).source, transform)
        head = self.head = fit_head(
            store, self.dataloader.dataset.listing, self.dataloader.balanced
        )
        runner.logger.info(f"The head's L2 penalty is {head.penalty}")
        network.backbone.load_state_dict(store.network.state_dict())
        network.head.fc.load_state_dict({"weight": head.weight, "bias": head.bias})
        network.lookup_features = store.get_vectors
        return runner.model


class LinearProbeTask(ClassificationTask):
    """Classification by logistic regression on a frozen pretrained network's features."""

    model_type = "ProbeClassifier"
    is_iterative = False

    def configure(self, base: Config, source: PretrainedSource, image_size: int | None) -> Config:
        """Turn a custom dataset's config into that of a linear probe.

        Args:
            base: The config, which is not modified.
            source: The frozen network.
            image_size: The requested side of its input, which is rounded up to whole patches.

        Returns:
            The new config.
        """
        cfg, transform = copy.deepcopy(base), get_eval_transform(base)
        is_probe = transform and cfg.model.type == self.model_type
        default_size = cfg.image_size if is_probe else DEFAULT_IMAGE_SIZE
        size = source.round_to_patch_size(image_size or default_size)
        transform = replace(transform or EvalTransform(1, 1), resize=0, crop=0, size=(size, size))
        spec = InputSpec(transform, list(source.mean), list(source.std))
        (features,) = load_backbone(source, size)(torch.zeros(1, *spec.shape))
        cfg.model = {
            "type": self.model_type,
            "backbone": {"type": "FrozenTimmBackbone", **source.get_backbone_options(size)},
            "head": {
                "type": "BatchLinearHead",
                "in_channels": features.shape[1],
                "num_classes": cfg.model.head.num_classes,
                "loss": {"type": "CrossEntropyLoss", "use_soft": True},
            },
        }
        statistics = {"mean": spec.mean, "std": spec.std, "to_rgb": True}
        cfg.data_preprocessor = {"type": "BatchPreprocessor", **statistics}
        cfg.default_hooks.pretrained = source.get_hook_config("ProbeHook")
        # mmengine requires an `optim_wrapper` that is not None beside any `train_cfg`.
        cfg.train_cfg, cfg.optim_wrapper = {"type": "LinearProbeLoop"}, {}
        cfg.update(param_scheduler=None, image_size=size)
        set_eval_transform(cfg, transform)
        return cfg

    def list_calibration_data(self, runner: MSCViTRunner) -> list[tuple[np.ndarray, np.ndarray]]:
        """Add the cross-validated logits of the training images, which the fit has computed."""
        data, head = super().list_calibration_data(runner), runner.train_loop.head
        if len(head.held_out_labels):
            data.append((head.held_out_logits.numpy(), head.held_out_labels.numpy()))
        return data

    def get_notes(self, runner: MSCViTRunner) -> list[str]:
        return [runner.get_hook(ProbeHook).source.format_note("a linear probe on")]


class MultiLabelProbeTask(MultiLabelTask, LinearProbeTask):  # type: ignore[misc]
    """A linear probe with one logistic regression for each class."""
