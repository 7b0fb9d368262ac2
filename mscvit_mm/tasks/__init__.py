"""Tasks: what a model is trained to predict, how it is fitted, and how it is evaluated."""

from .base import Task
from .classification import ClassificationTask
from .distillation import DistillationTask, TaughtClassifier, TeacherHook
from .linear_probe import (
    LinearProbeLoop,
    LinearProbeTask,
    MultiLabelProbeTask,
    ProbeClassifier,
    ProbeHook,
)
from .multi_label import MultiLabelTask

__all__ = [
    "ClassificationTask",
    "DistillationTask",
    "LinearProbeLoop",
    "LinearProbeTask",
    "MultiLabelTask",
    "ProbeClassifier",
    "ProbeHook",
    "Task",
    "TaughtClassifier",
    "TeacherHook",
    "get_task",
]


def get_task(model_type: str | None = None, is_multi_label: bool = False) -> Task:
    """Select the task of a model.

    Args:
        model_type: The `type` of the classifier's config.
        is_multi_label: Whether an image can have any number of labels.

    Returns:
        The task.
    """
    if is_multi_label:
        is_probe = model_type == LinearProbeTask.model_type
        return MultiLabelProbeTask() if is_probe else MultiLabelTask()
    tasks = {task.model_type: task for task in (LinearProbeTask, DistillationTask)}
    return tasks.get(model_type or "", ClassificationTask)()
