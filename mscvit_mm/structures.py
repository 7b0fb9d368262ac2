"""The labels of a training batch, in a form that any head accepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmpretrain.structures import DataSample
from torch import Tensor


@dataclass(eq=False)
class Targets(Sequence[DataSample]):
    """Batched tensors for `BatchLinearHead`, and a sequence of `DataSample` for other heads.

    Attributes:
        labels: Class indices (B,), or multi-hot labels (B, classes).
        scores: The target probabilities, (B, classes).
        is_soft: Whether `scores` holds more information than `labels`, as after Mixup.
        augmentation_flags: (B, 8) indicators of a horizontal flip, of a crop or color jitter, and
            of each of the six other flips and turns.
        teacher_features: The teacher's `vectors`, and its `grids`, warped as the images are.
    """

    labels: Tensor
    scores: Tensor
    is_soft: bool = False
    augmentation_flags: Tensor | None = None
    teacher_features: dict[str, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        label = self.labels[index]
        sample = DataSample().set_gt_label(label.nonzero()[:, 0] if label.ndim else label[None])
        return sample.set_gt_score(self.scores[index]) if self.is_soft else sample
