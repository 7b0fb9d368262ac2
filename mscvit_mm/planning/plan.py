"""Resolution of a config into the stages of a run. No file is read and no argument modified."""

import copy
import inspect
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mmengine import Config
from mmpretrain.registry import HOOKS

from mscvit_mm.checkpoint.work_dir import MODEL_FILE, SCORED_FILE
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.sources.samples import DataSource
from mscvit_mm.datasets.splitting.manifest import SPLIT_FILE, SplitManifest
from mscvit_mm.datasets.transforms.input_spec import set_eval_transform
from mscvit_mm.tasks import MultiLabelTask, get_task
from mscvit_mm.utils.config import iter_loader_configs, remove_loops
from mscvit_mm.utils.device import HardwareInfo

from .completion import complete_model, complete_schedule, fit_to_data_and_hardware
from .options import RunOptions
from .overrides import InitialCheckpoint

_REFIT_DIRECTORY = ".all_images"


@dataclass(frozen=True)
class CustomSplit:
    """One split of a custom dataset.

    Attributes:
        source: Where and how the images were listed.
        root: The directory that the manifest's paths are relative to.
        manifest: The split.
        transform: The test-time transform, with the value range of these images.
        is_range_measured: Whether that range was measured, and not configured.
        refit_manifest: The split that also trains on its generated validation images.
    """

    source: DataSource
    root: str
    manifest: SplitManifest
    transform: EvalTransform
    is_range_measured: bool = False
    refit_manifest: SplitManifest | None = None


@dataclass(frozen=True)
class StageData:
    """What planning needs to know about the data of one model.

    Attributes:
        directory: The model's work directory.
        class_count: The number of classes.
        image_count: The size of the training split.
        custom: The split, for a custom dataset.
        resumed: The checkpoint that this model resumes from.
    """

    directory: Path
    class_count: int
    image_count: int
    custom: CustomSplit | None = None
    resumed: InitialCheckpoint | None = None


@dataclass(frozen=True)
class Stage:
    """The training of one model.

    Attributes:
        cfg: The complete config. mmpretrain's `train.py` can run it.
        manifest: The training and validation splits of a custom dataset.
        step_count: The number of optimizer steps.
        output_file: The finished model.
        initial_weights: The output of the previous stage, if this one continues from it.
        inherits_calibration: Calibrate on the validation logits of all previous stages.
        is_fold: Whether this is one fold of a cross-validation.
        title: A heading for the terminal.
        automatic_values: A message for each config value that planning replaced.
    """

    cfg: Config
    manifest: SplitManifest | None
    step_count: int
    output_file: Path
    initial_weights: Path | None = None
    inherits_calibration: bool = False
    is_fold: bool = False
    title: str | None = None
    automatic_values: Sequence[str] = ()

    @property
    def directory(self) -> Path:
        return Path(self.cfg.work_dir)


@dataclass(frozen=True)
class RunPlan:
    """A run's options, and its stages in order. The last stage writes `model.pth`."""

    options: RunOptions
    stages: Sequence[Stage]


def resolve_plan(
    cfg: Config, options: RunOptions, hardware: HardwareInfo, data: Sequence[StageData]
) -> RunPlan:
    """Resolve a run into stages with complete configs.

    Args:
        cfg: The result of `apply_overrides`.
        options: The run options.
        hardware: The machine.
        data: One entry; or with `--folds`, one for each fold and one for the final model.

    Returns:
        One stage; one stage and its refit; or the folds and the final model.
    """
    *folds, last = data
    stages = [
        replace(
            _plan_stage(_create_fold_config(cfg), options, hardware, fold),
            is_fold=True,
            title=f"Fold {index + 1} of {len(folds)}",
        )
        for index, fold in enumerate(folds)
    ]
    if folds:
        final = _plan_stage(_create_fold_config(cfg), options, hardware, last)
        final.cfg.folds = len(folds)  # Its saved config then repeats the whole cross-validation.
        title = "Training the final model on the images of all folds"
        return RunPlan(options, [*stages, replace(final, inherits_calibration=True, title=title)])
    stage = _plan_stage(cfg, options, hardware, last)
    manifest = last.custom and last.custom.refit_manifest
    if manifest and stage.cfg.get("all_images") and _allows_refit(stage.cfg):
        stage = replace(stage, output_file=stage.directory / SCORED_FILE)
        return RunPlan(options, [stage, _plan_refit(stage, manifest)])
    return RunPlan(options, [stage])


def _create_fold_config(base: Config) -> Config:
    """Return the config of one model of a cross-validation, which validates and has no refit."""
    cfg = copy.deepcopy(base)
    for key in ("all_images", "folds", "temperature", "thresholds"):
        cfg.pop(key, None)
    if not cfg.val_dataloader:
        for name in ("dataloader", "cfg", "evaluator"):
            cfg[f"val_{name}"] = copy.deepcopy(cfg[f"test_{name}"])
        cfg.val_dataloader.dataset.split = "val"
    return cfg


def _plan_stage(
    base: Config, options: RunOptions, hardware: HardwareInfo, data: StageData
) -> Stage:
    cfg = copy.deepcopy(base)
    cfg.work_dir = str(data.directory)
    if data.resumed:
        cfg.resume, cfg.load_from = True, str(data.resumed.path)
    if data.custom:
        _apply_custom_split(cfg, data.custom)
    step_count, messages = 0, fit_to_data_and_hardware(cfg, options, hardware, data.class_count)
    if cfg.train_dataloader.get("balanced") and (sampler := cfg.train_dataloader.get("sampler")):
        messages.append(f"Class-balanced sampling replaces {sampler.type}.")
    if get_task(cfg.model.get("type")).is_iterative:
        saved = data.resumed.metadata.settings if data.resumed else {}
        step_count, replaced = complete_schedule(cfg, options, hardware, data.image_count, saved)
        messages += replaced + complete_model(cfg)
    manifest = data.custom.manifest if data.custom else None
    return Stage(cfg, manifest, step_count, data.directory / MODEL_FILE, automatic_values=messages)


def set_split_file(cfg: Config, root: str) -> None:
    """Point the datasets of `cfg` at the images in `root` and the manifest in its `work_dir`."""
    split_file = Path(os.path.abspath(cfg.work_dir), SPLIT_FILE)
    for loader in iter_loader_configs(cfg):
        loader.dataset.update(data_root=root, split_file=str(split_file))


def _apply_custom_split(cfg: Config, split: CustomSplit) -> None:
    cfg.own_data = {key: value for key, value in asdict(split.source).items() if value}
    cfg.own_data.update(encoding=split.source.encoding, multi_label=split.source.multi_label)
    if split.manifest.is_multi_label:
        MultiLabelTask.configure_head(cfg)
    set_split_file(cfg, split.root)
    set_eval_transform(cfg, split.transform)
    if split.is_range_measured:
        cfg.by_rule = {**(cfg.get("by_rule") or {}), "values": split.transform.values}
    if split.manifest.splits["test"]:
        cfg.test_dataloader.dataset.split = "test"
    if not split.manifest.splits["val"]:
        remove_loops(cfg, "val")


def _allows_refit(cfg: Config) -> bool:
    """Return whether the run validates, and no early-stopping hook selects its model by that."""
    hooks = filter(None, [*cfg.default_hooks.values(), *(cfg.get("custom_hooks") or [])])
    classes = (HOOKS.get(h["type"]) if isinstance(h["type"], str) else h["type"] for h in hooks)
    stops_early = any("patience" in inspect.signature(c).parameters for c in filter(None, classes))
    return bool(cfg.val_dataloader) and not stops_early


def _plan_refit(scored: Stage, manifest: SplitManifest) -> Stage:
    """Plan the stage that continues from `scored` on its training and validation splits."""
    cfg = copy.deepcopy(scored.cfg)
    cfg.update(work_dir=str(scored.directory / _REFIT_DIRECTORY), finetune_from=None)
    cfg.update(load_from=None, resume=False)
    remove_loops(cfg, "val")
    set_split_file(cfg, cfg.train_dataloader.dataset.data_root)
    if step_count := math.ceil(cfg.all_images * scored.step_count):
        cfg.train_cfg = {"type": "StepBudgetLoop", "max_steps": step_count, "milestones": 2}
    cfg.default_hooks.checkpoint = {"type": "SafeCheckpointHook"}
    return Stage(
        cfg,
        manifest,
        step_count,
        output_file=scored.directory / MODEL_FILE,
        initial_weights=scored.output_file,
        inherits_calibration=True,
        title="Refitting on the training and validation splits",
    )
