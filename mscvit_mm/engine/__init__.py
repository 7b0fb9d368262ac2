"""The runner, loops, hooks and optimizers, added through mmengine's registries."""

from mscvit_mm.evaluation.accuracy import BatchAccuracy

from .hooks.checkpoint import SafeCheckpointHook
from .hooks.epoch import EpochHook
from .hooks.monitor import MonitorHook
from .hooks.stopping import BestModelHook
from .hooks.visualization import PictureHook
from .loop import StepBudgetLoop
from .optimizers.muon import Muon
from .optimizers.scheduler import WarmupDecayLR
from .optimizers.wrapper import GroupedOptimConstructor, MixedPrecisionWrapper
from .runner import MSCViTRunner

__all__ = [
    "BatchAccuracy",
    "BestModelHook",
    "EpochHook",
    "GroupedOptimConstructor",
    "MSCViTRunner",
    "MixedPrecisionWrapper",
    "MonitorHook",
    "Muon",
    "PictureHook",
    "SafeCheckpointHook",
    "StepBudgetLoop",
    "WarmupDecayLR",
]
