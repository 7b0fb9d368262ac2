"""`--teacher`: knowledge distillation from a frozen network's features and pseudo-labels."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine import Config
from mmpretrain.registry import HOOKS, MODELS
from torch import Tensor, nn

from mscvit_mm.datasets.base import NO_LABEL
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.loaders import BatchLoader
from mscvit_mm.datasets.splitting.folds import sample_fixed_indices
from mscvit_mm.datasets.transforms.loading import get_eval_transform
from mscvit_mm.evaluation.complexity import count_passes, measure_complexity
from mscvit_mm.evaluation.metrics import compute_top1
from mscvit_mm.models import MirrorClassifier, MSCViT
from mscvit_mm.models.builder import uses_flip_averaging
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.device import get_default_device
from mscvit_mm.utils.errors import UserError

from .classification import ClassificationTask
from .features import FeatureStore, compute_features
from .logistic_regression import LinearFit, fit_head
from .pretrained import DEFAULT_IMAGE_SIZE, PretrainedHook, PretrainedSource

if TYPE_CHECKING:
    from mscvit_mm.engine import MSCViTRunner

_COMPONENT_COUNT, _PCA_IMAGE_COUNT = 128, 512
_NO_UNLABELED_IMAGES_ADVICE = (
    "Distillation without unlabelled images has gained little in trials. Start a new run with "
    "--unlabelled DIR, or use --pretrained if a larger model is acceptable"
)


@MODELS.register_module()
class TaughtClassifier(MirrorClassifier):
    """A student whose last two feature maps and pooled features also regress the teacher's.

    The projections for that are `training_only`, so `model.pth` is a plain MSCViT.

    Args:
        backbone: The config of an `MSCViT`.
        map_weight: The weight of the feature maps' squared error, beside the classification loss.
        vector_weight: The weight of the pooled features' squared error.
        options: The arguments of `MirrorClassifier`.
    """

    def __init__(
        self, backbone: Any, map_weight: float = 3.0, vector_weight: float = 1.0, **options: Any
    ) -> None:
        if MODELS.get(backbone["type"]) is not MSCViT:
            raise UserError("--teacher trains an MSCViT, and this config has another network.")
        super().__init__({**backbone, "out_indices": (2, 3)}, **options)
        self.map_weight, self.vector_weight = map_weight, vector_weight
        convs = (nn.Conv2d(width, _COMPONENT_COUNT, 1) for width in self.backbone.arch.widths[2:])
        projections = nn.ModuleList([*convs, nn.Linear(self.head.in_channels, _COMPONENT_COUNT)])
        # Named 'head', so that they get the head's optimizer settings.
        self.training_only = nn.ModuleDict({"head": projections})

    def loss(self, inputs: Tensor, data_samples: Any) -> dict[str, Tensor]:
        maps, targets = self.backbone(inputs), data_samples.teacher_features
        features = self.neck(maps[-1:])
        *map_projections, vector_projection = self.training_only["head"].children()
        map_losses = [
            F.mse_loss(project(x).float(), F.adaptive_avg_pool2d(targets["grids"], x.shape[2:]))
            for project, x in zip(map_projections, maps, strict=True)
        ]
        vector_loss = F.mse_loss(vector_projection(features[-1]).float(), targets["vectors"])
        return {
            **self.head.loss(features, data_samples),
            "loss_maps": self.map_weight * torch.stack(map_losses).mean(),
            "loss_vectors": self.vector_weight * vector_loss,
        }


class _PCAProjection:
    """Projects axis 1 onto the principal components of `samples`, at a mean variance of 1."""

    def __init__(self, samples: Tensor) -> None:
        variances, axes = torch.linalg.eigh(torch.cov(samples.T.double(), correction=0))
        scale = variances[-_COMPONENT_COUNT:].mean().clamp(min=1e-12).sqrt()
        padding = (0, max(0, _COMPONENT_COUNT - len(axes)))
        axes = F.pad(axes[:, -_COMPONENT_COUNT:] / scale, padding)
        self.mean, self.axes = (t.float().to(get_default_device()) for t in (samples.mean(0), axes))

    def __call__(self, values: Tensor) -> Tensor:
        return ((values.movedim(1, -1).float() - self.mean) @ self.axes).movedim(-1, 1)


class _TeacherTargetProvider:
    """Returns the teacher's labels and features for a batch, given its dataset indices."""

    def __init__(self, store: FeatureStore, head: LinearFit, loader: BatchLoader) -> None:
        assert store.grids is not None
        self.vectors, self.grids, self.head = store.vectors, store.grids, head
        self.rows = store.get_rows(loader.dataset.listing.images)
        self.labels, self.device = torch.from_numpy(loader.dataset.listing.labels), loader.device
        sample = self.rows[sample_fixed_indices(len(self.rows), _PCA_IMAGE_COUNT)]
        patches = torch.from_numpy(self.grids[sample]).movedim(1, 3).flatten(0, 2).float()
        self.project_grids = _PCAProjection(patches)
        self.project_vectors = _PCAProjection(torch.from_numpy(self.vectors[sample]))

    def __call__(self, indices: Tensor) -> dict[str, Any]:
        rows, labels = self.rows[indices.numpy()], self.labels[indices]
        vectors, grids = torch.from_numpy(self.vectors[rows]), torch.from_numpy(self.grids[rows])
        scores, is_labeled = self.head(vectors).softmax(1), labels != NO_LABEL
        scores[is_labeled] = F.one_hot(labels[is_labeled], scores.shape[1]).float()
        scores, vectors, grids = (
            tensor.to(self.device, non_blocking=True) for tensor in (scores, vectors, grids)
        )
        features = {"grids": self.project_grids(grids), "vectors": self.project_vectors(vectors)}
        return {"labels": scores.argmax(1), "scores": scores, "teacher_features": features}


@HOOKS.register_module()
class TeacherHook(PretrainedHook):
    """Runs the teacher once on each image, and makes the loader add its targets to each batch.

    Attributes:
        store: The teacher's features.
        head: The linear probe on them that labels the unlabeled images.
    """

    def before_train(self, runner: MSCViTRunner) -> None:
        loader, transform = runner.train_dataloader, get_eval_transform(runner.cfg)
        if not (isinstance(loader, BatchLoader) and transform and transform.size):
            raise UserError("--teacher needs the fast recipe's loader, with uncropped images.")
        listing = loader.dataset.listing
        labeled = np.flatnonzero(listing.labels != NO_LABEL)
        if len(labeled) == len(listing.labels) and runner.val_loop and not runner.iter:
            print_message(_NO_UNLABELED_IMAGES_ADVICE)
        side = self.source.round_to_patch_size(DEFAULT_IMAGE_SIZE)
        teacher_transform = EvalTransform(size=(side, side), values=transform.values)
        self.store = compute_features(runner, self.source, teacher_transform, with_grids=True)
        self.head = fit_head(self.store, listing.take(labeled), loader.balanced)
        loader.get_extra_targets = _TeacherTargetProvider(self.store, self.head, loader)


class DistillationTask(ClassificationTask):
    """Classification by a student that also learns from a frozen pretrained teacher."""

    model_type = "TaughtClassifier"

    def configure(self, base: Config, source: PretrainedSource) -> Config:
        """Return a copy of a custom dataset's config that distills from `source`."""
        cfg = copy.deepcopy(base)
        cfg.model.update(type=self.model_type, mirror=uses_flip_averaging(cfg.model))
        cfg.default_hooks.pretrained = source.get_hook_config("TeacherHook")
        return cfg

    def get_notes(self, runner: MSCViTRunner) -> list[str]:
        return [runner.get_hook(TeacherHook).source.format_note("distilled from")]

    def compute_reference_metrics(self, runner: MSCViTRunner) -> dict[str, Any]:
        """Return the teacher's validation accuracy, and the complexity of both networks."""
        hook, listing = runner.get_hook(TeacherHook), runner.val_dataloader.dataset.listing
        transform = get_eval_transform(runner.cfg)
        assert transform is not None  # `TeacherHook` has checked it.
        logits = hook.head(hook.store.get_vectors(listing.images))
        teacher = measure_complexity(hook.store.network, hook.store.input_spec.shape)["total"]
        student = measure_complexity(runner.network, (transform.channel_count, *transform.shape))[
            "total"
        ]
        metrics = {
            "name": hook.source.model_name,
            "top1": compute_top1(logits.numpy(), listing.labels),
            "params": teacher.params,
            "macs": teacher.macs,
            "student_params": student.params,
            "student_macs": student.macs * count_passes(runner.network),
        }
        return {"teacher": metrics}
