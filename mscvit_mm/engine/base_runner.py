"""The overrides of mmengine's builders: loaders, hooks, logging, weights and DDP on CPUs."""

import itertools
import logging
from typing import Any, Self

import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import EpochBasedTrainLoop
from mmpretrain.registry import LOOPS, MODEL_WRAPPERS
from torch import nn

from mscvit_mm.checkpoint.io import get_state_dict, load_pretrained, load_weights, read_checkpoint
from mscvit_mm.checkpoint.migration import migrate_config
from mscvit_mm.datasets.adapter import build_dataset
from mscvit_mm.tasks import Task, get_task
from mscvit_mm.utils.config import ROLES, get_classifier_config
from mscvit_mm.utils.errors import UserError

from .checkpoint_runner import CheckpointRunner
from .config_keys import check_config_keys
from .dataloaders import build_eval_loader, build_train_loader
from .distributed import init_process_group
from .hooks.autotune import CudnnAutotuneHook
from .hooks.collector import PredictionCollector
from .hooks.cuda_graphs import CudaGraphHook
from .hooks.monitor import MonitorHook

_run_counter = itertools.count(1)


class BaseRunner(CheckpointRunner):
    """Builds the components of a run from a complete config."""

    _is_multi_label = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # mmengine identifies a run's logger by this name and the second in which it started.
        kwargs["experiment_name"] = kwargs.get("experiment_name") or f"run{next(_run_counter)}"
        super().__init__(*args, **kwargs)

    @classmethod
    def from_cfg(cls, cfg: Any) -> Self:
        if isinstance(cfg, Config):  # mmengine would run yapf over it three times, for a second.
            cfg = Config(cfg.to_dict(), cfg.text or " ", cfg.filename, format_python_code=False)
            migrate_config(cfg)
        check_config_keys(cfg)
        optimizer = (cfg.get("optim_wrapper") or {}).get("optimizer", {})
        if optimizer.get("weight_decay", 0) is None:
            raise UserError("This config leaves values to the data. Run it with `mscvit train`.")
        return super().from_cfg(cfg)

    @property
    def task(self) -> Task:
        """The task of the model, and of the labels of the loaders that have been built."""
        return get_task(get_classifier_config(self.cfg).get("type"), self._is_multi_label)

    def get_hook[HookType: Hook](self, hook_class: type[HookType]) -> HookType:
        """Return the registered hook of a class."""
        return next(hook for hook in self.hooks if isinstance(hook, hook_class))

    def dump_config(self) -> None:
        """Defer saving: a refused run or a test must leave a saved config unchanged."""

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        init_process_group(self.launcher, env_cfg)
        super().setup_env(env_cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler) and not self._has_stock_logger:
                handler.setLevel(logging.ERROR)
        return logger

    @property
    def _has_stock_logger(self) -> bool:
        logger = (self.cfg.get("default_hooks") or {}).get("logger") or {}
        return logger.get("type", "MonitorHook") != "MonitorHook"

    def register_default_hooks(self, hooks: dict[str, Any] | None = None) -> None:
        defaults: dict[str, Any] = {
            "epochs": {"type": "EpochHook"},
            "collector": PredictionCollector(),
            "param_scheduler": {"type": "ParamSchedulerHook"},
            "checkpoint": {"type": "SafeCheckpointHook"},
        }
        uses_graphs = self.cfg.get("cuda_graphs", True) and not self.cfg.get("compile")
        if uses_graphs and torch.cuda.is_available():
            defaults["graphs"] = CudaGraphHook()
        if torch.cuda.is_available() and "cudnn_benchmark" not in self.cfg.get("env_cfg", {}):
            defaults["autotune"] = CudnnAutotuneHook()
        if self._has_stock_logger:  # These read the loss at every step, so only it gets them.
            defaults |= {
                "runtime_info": {"type": "RuntimeInfoHook"},
                "timer": {"type": "IterTimerHook"},
            }
        for hook in filter(None, {**defaults, **(hooks or {})}.values()):
            self.register_hook(hook)
        if not any(isinstance(hook, MonitorHook) for hook in self.hooks):
            self.register_hook(MonitorHook(scalars=not self._has_stock_logger))

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if self.distributed and not torch.cuda.is_available():
            options = {"find_unused_parameters": self.cfg.get("find_unused_parameters", False)}
            options |= {"type": MMDistributedDataParallel, "broadcast_buffers": False}
            return MODEL_WRAPPERS.build({**options, **(model_wrapper_cfg or {}), "module": model})
        return super().wrap_model(model_wrapper_cfg, model)

    def _init_model_weights(self) -> None:
        for module in self.network.modules():  # mmengine would skip weights that do not fit.
            load_pretrained(module)
        super()._init_model_weights()
        if (source := self.cfg.get("finetune_from")) and not self._resume:
            checkpoint = read_checkpoint(source)
            for name in ("backbone", "neck"):
                if module := getattr(self.network, name):
                    load_weights(module, get_state_dict(checkpoint, name), source)

    def _maybe_compile(self, target: str) -> None:
        """Compile the backbone in place, since Dynamo cannot trace mmengine's steps."""
        if options := self.cfg.get("compile"):
            self.network.backbone.compile(**({} if options is True else options))

    def build_train_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict) and self.task.is_iterative:
            loop = {"type": "StepBudgetLoop", **loop}
            loop_class = LOOPS.get(loop["type"]) or EpochBasedTrainLoop  # A typo fails below.
            if not (loop.pop("by_epoch", True) and issubclass(loop_class, EpochBasedTrainLoop)):
                raise UserError(
                    "train_cfg.type must be a loop by epochs, not by iterations. For a length in "
                    "steps, use StepBudgetLoop with max_steps."
                )
        return super().build_train_loop(loop)

    def build_dataloader(self, dataloader: Any, *_: Any, **__: Any) -> Any:
        if not isinstance(dataloader, dict):
            return dataloader
        role = next(r for r in ROLES if dataloader is getattr(self, f"_{r}_dataloader"))
        dataset = build_dataset(dataloader["dataset"], role)
        self._is_multi_label = dataset.listing.is_multi_label
        if role == "train":
            preprocessor = self.network.data_preprocessor
            return build_train_loader(self.cfg, dataloader, dataset, preprocessor, self.seed)
        return build_eval_loader(dataloader, dataset, self.seed, is_reused=role == "val")
