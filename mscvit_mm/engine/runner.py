"""The runner's two operations: training to a finished model, and testing without leakage."""

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import barrier, is_main_process
from mmpretrain.registry import RUNNERS
from torch import Tensor, nn

from mscvit_mm.checkpoint.io import read_metadata
from mscvit_mm.checkpoint.metadata import CheckpointMetadata
from mscvit_mm.checkpoint.remote import resolve_checkpoint
from mscvit_mm.checkpoint.work_dir import find_resume_checkpoint
from mscvit_mm.datasets import ImageDataset
from mscvit_mm.datasets.outliers import compute_image_statistics, fit_outlier_detector
from mscvit_mm.datasets.transforms.input_spec import InputSpec
from mscvit_mm.datasets.transforms.loading import get_eval_transform
from mscvit_mm.evaluation.calibration import apply_temperature, supports_temperature
from mscvit_mm.evaluation.results import EvalResult
from mscvit_mm.models.builder import describe_architecture
from mscvit_mm.utils.config import get_classifier_config, list_initial_checkpoints
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.errors import UserError, format_truncated_list
from mscvit_mm.utils.overwrite import is_replaceable, write_output

from .base_runner import BaseRunner
from .dataloaders import build_eval_loader
from .hooks.collector import PredictionCollector
from .hooks.epoch import EpochHook
from .hooks.monitor import MonitorHook
from .hooks.stopping import BestModelHook
from .selection import select_test_images
from .settings import check_same_settings, collect_settings
from .stage import StageContext, TrainResult, WarmStartHook

# The number of images of each split that the outlier detector is fitted on.
_OUTLIER_SAMPLE_SIZE = 400


@RUNNERS.register_module()
class MSCViTRunner(BaseRunner):
    """Runs a complete config. Training ends by calibrating and saving `model.pth`."""

    _context = StageContext()
    _load_from: str | None

    @property
    def datasets(self) -> list[ImageDataset]:
        """The training split, and the validation split if there is one."""
        loaders = [self.train_dataloader, *([self.val_dataloader] if self.val_loop else [])]
        return [loader.dataset for loader in loaders]

    def get_eval_result(self) -> EvalResult:
        """Return the result of the latest validation or test."""
        result = self.get_hook(PredictionCollector).result
        assert result is not None
        return result

    def run_stage(self, context: StageContext) -> TrainResult:
        """Train as one stage of `mscvit train`.

        Args:
            context: The stage's inputs that are not in the config.

        Returns:
            The outcome.
        """
        self._context = context
        if context.start_time:
            self.get_hook(MonitorHook).start_time = context.start_time
        if context.parent and context.parent.state_dict:
            self.register_hook(WarmStartHook(context.parent.state_dict))
        self.train()
        return self._train_result

    def run_test(self) -> EvalResult:
        """Test without printing the metrics, and return the result."""
        self.get_hook(MonitorHook).prints_test_metrics = False
        self.test()
        return self.get_eval_result()

    def train(self) -> nn.Module:
        resume = (self._load_from or "auto") if self._resume else None
        resumed = find_resume_checkpoint(Path(self.work_dir), resume)
        barrier()
        self.check_classes(self.datasets)
        if resumed:  # The config that a resumed run saves must start a new run from scratch.
            self._load_from, self.cfg.resume, self.cfg.load_from = str(resumed[0]), False, None
        self._metadata = self._create_metadata()
        if resumed:
            check_same_settings(resumed[1].settings, self.metadata.settings)
            self._update_metadata(notes=resumed[1].notes)
            print_message(f"Resuming from {self._load_from}")
        self._save_config()
        with contextlib.closing(self.get_hook(MonitorHook)):
            if self.task.is_iterative:
                super().train()
            else:
                self.call_hook("before_run")
                self.train_loop.run()
                self.call_hook("after_run")
        self._train_result = self._finish_training()
        return self.model

    def test(self) -> dict[str, Any]:
        dataset = self.test_dataloader.dataset
        self.check_classes([dataset])
        if self._load_from:
            # Here and not in `mscvit test`, so that mmpretrain's `test.py` cannot leak either.
            selection = select_test_images(dataset, resolve_checkpoint(self._load_from))
            self._load_from, self._metadata = str(selection.path), read_metadata(selection.path)
            if self.metadata.dataset and self.metadata.classes != dataset.CLASSES:
                raise UserError(
                    f"{selection.path} does not fit the data: it was trained on other classes."
                )
            for note in selection.notes:
                dataset.notes.append(note)
                print_message(note)
            if selection.is_leak.any():
                dataset.exclude(selection.is_leak)
                loader = build_eval_loader(self._test_dataloader, dataset, self.seed)
                self.test_loop.dataloader = loader
        with contextlib.closing(self.get_hook(MonitorHook)):
            return super().test()

    def check_classes(self, datasets: Sequence[ImageDataset]) -> None:
        """Check that the datasets and the head agree, and set unset `num_classes` attributes."""
        classes, head_size = datasets[0].CLASSES, getattr(self.network.head, "num_classes", None)
        if any(classes != dataset.CLASSES for dataset in datasets):
            raise UserError(
                "The training and validation sets list different classes, so their labels would "
                "not match. `mscvit train FOLDER` matches classes by name."
            )
        if head_size not in (None, len(classes)):
            raise UserError(
                f"The config sets num_classes={head_size}, but the data has {len(classes)} classes "
                f"({format_truncated_list(classes)}). Set model.head.num_classes, or check --data."
            )
        for module in self.network.modules():  # The loss and the preprocessor.
            if getattr(module, "num_classes", 0) is None:
                module.num_classes = len(classes)

    def _create_metadata(self) -> CheckpointMetadata:
        training, *validation = self.datasets
        has_stock_pipeline = get_eval_transform(self.cfg) is None
        shape = self.datasets[-1][0]["inputs"].shape[1:] if has_stock_pipeline else None
        spec = InputSpec.from_config(self.cfg, shape)
        statistics = (
            compute_image_statistics(
                dataset.sample_eval_images(spec.transform, _OUTLIER_SAMPLE_SIZE)
            )
            for dataset in (training, *(d for d in validation if d.split == "val"))
        )
        initial_names = [Path(path).name for path in list_initial_checkpoints(self.cfg)]
        notes = [f"Not trained from scratch: it started from {name}" for name in initial_names]
        parent = self._context.parent
        return CheckpointMetadata(
            architecture=describe_architecture(get_classifier_config(self.cfg)),
            preprocessing=spec.to_dict(),
            classes=training.CLASSES,
            dataset=training.describe_origin(),
            notes=parent.notes if parent else notes + self.task.get_notes(self),
            outlier_detector=fit_outlier_detector(*statistics),
            options=self._context.options,
            settings=collect_settings(self),
            scored_digest=self._context.parent_digest,
        )

    def _save_config(self) -> None:
        path = Path(self.work_dir, f"{Path(self.cfg.filename or 'config').stem}.py")
        # The config that is being run, or an edited one, may be in the work directory.
        is_input = path.exists() and path.samefile(self.cfg.filename or path.parent)
        while is_input or not is_replaceable(path):
            path, is_input = path.with_suffix(".resolved.py"), False
        if is_main_process():  # mmengine would read '{{' in a path as a variable.
            write_output(path, self.cfg.pretty_text.replace("{{", "{\\x7b"))

    def _finish_training(self) -> TrainResult:
        """Select the final weights, calibrate and validate them, and save the model."""
        picked_epoch = self._restore_best_epoch()
        weights = copy.deepcopy(self.get_saved_weights())
        if self.val_loop and (picked_epoch or self.get_hook(PredictionCollector).result is None):
            self._set_and_validate(weights)
        temperature, thresholds = self._choose_calibration(weights)
        self._update_metadata(temperature=temperature, thresholds=thresholds)
        if temperature:
            # Validated again, so that the reported metrics are exactly those of the saved file.
            self._set_and_validate(apply_temperature(weights, temperature))
        monitor = self.get_hook(MonitorHook)
        self._update_metadata(refit_seconds=monitor.elapsed_seconds)
        self.save_checkpoint(self.work_dir, self._context.output_name, save_optimizer=False)
        return TrainResult(
            state_dict=weights if self.task.is_iterative else {},
            step_count=self.iter,
            picked_epoch=picked_epoch,
            temperature=temperature,
            history=monitor.history,
            notes=self.metadata.notes,
            evaluation=replace(self.get_eval_result(), thresholds=thresholds)
            if self.val_loop
            else None,
            reference_metrics=self.task.compute_reference_metrics(self) if self.val_loop else {},
            seconds=monitor.elapsed_seconds,
        )

    def _restore_best_epoch(self) -> int | None:
        best = next((hook.best for hook in self.hooks if isinstance(hook, BestModelHook)), {})
        if not best.get("state_dict"):
            return None
        print_message(f"Keeping epoch {best['epoch']}, the best on the validation split.")
        note = (
            f"Epoch {best['epoch']} was selected on the validation split, so the accuracy on that "
            "split is slightly optimistic"
        )
        self._update_metadata(notes=[*self.metadata.notes, note])
        self.set_weights(best["state_dict"])
        return best["epoch"]

    def _choose_calibration(
        self, weights: dict[str, Tensor]
    ) -> tuple[float | None, dict[str, float]]:
        """Take the config's temperature and thresholds, or fit them on held-out logits."""
        temperature, thresholds = self.cfg.get("temperature"), self.cfg.get("thresholds") or []
        classes = self.metadata.classes
        if thresholds and len(thresholds) != len(classes):
            raise UserError(f"thresholds needs one value for each of the {len(classes)} classes.")
        if not (temperature or thresholds) and (data := self.task.list_calibration_data(self)):
            logits, labels = map(np.concatenate, zip(*data, strict=True))
            temperature = self.task.fit_temperature(logits, labels)
            thresholds = self.task.fit_thresholds(logits, labels)
        temperature = temperature if supports_temperature(weights) else None
        return temperature, dict(zip(classes, thresholds, strict=False))

    def _set_and_validate(self, weights: dict[str, Tensor]) -> None:
        """Load `weights` and validate them, without the hooks of the finished training run."""
        self.set_weights(weights)
        if self.val_loop:
            hooks, self._hooks = self.hooks, [EpochHook(), self.get_hook(PredictionCollector)]
            self.network.data_preprocessor.progress = 1.0
            self.val_loop.run()
            self._hooks = hooks
