"""`mscvit test`: evaluating a checkpoint, with or without its config."""

import json
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process
from mmengine.evaluator import BaseMetric

from mscvit_mm.checkpoint.io import hash_weights, read_checkpoint
from mscvit_mm.checkpoint.metadata import CheckpointMetadata
from mscvit_mm.checkpoint.remote import is_address, resolve_checkpoint
from mscvit_mm.checkpoint.work_dir import contains_checkpoints
from mscvit_mm.datasets.sources.directories import has_image_suffix, iter_files
from mscvit_mm.datasets.splitting.manifest import SPLIT_FILE, list_label_sources
from mscvit_mm.datasets.transforms.input_spec import InputSpec, apply_input_spec
from mscvit_mm.datasets.transforms.loading import get_eval_transform
from mscvit_mm.deploy.saved_model import SavedModel
from mscvit_mm.models.builder import get_model_config, has_multi_label_head, infer_head_options
from mscvit_mm.planning.completion import fit_to_data_and_hardware
from mscvit_mm.planning.options import RunOptions
from mscvit_mm.planning.overrides import apply_flags
from mscvit_mm.planning.plan import set_split_file
from mscvit_mm.tasks import MultiLabelTask
from mscvit_mm.utils.config import get_pipeline, remove_loops, uses_custom_dataset
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.device import HardwareInfo
from mscvit_mm.utils.errors import UserError
from mscvit_mm.utils.files import format_json, is_output_directory
from mscvit_mm.utils.overwrite import check_output_path, is_replaceable, open_output, write_output
from mscvit_mm.zoo import CONFIG_DIRECTORY, CUSTOM_DATA_CONFIG, load_config

from .held_out_data import read_held_out_split
from .outputs import METRICS_FILE, RESULT_FILES, Report, check_work_dir, write_outputs
from .setup import build_runner, init_distributed, lock_directory

# The options that change no result.
_OUTPUT_OPTIONS = {"work_dir", "out", "out_item", "show_dir", "interval", "batch_size", "launcher"}


def run_evaluation(
    config: str | None, reference: str | Path, options: RunOptions
) -> dict[str, Any]:
    """Evaluate a checkpoint, and write its report.

    Args:
        config: A config's path or shipped name, or None for what the checkpoint describes.
        reference: The path or address of the checkpoint.
        options: The run options.

    Returns:
        The content of `metrics.json`.

    Raises:
        UserError: For an error in the files, the options or the machine.
    """
    path = resolve_checkpoint(reference)
    _check_out_file(path, options)
    checkpoint = read_checkpoint(path)
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    cfg = _create_config(metadata, path, options) if config is None else load_config(config)
    if not cfg.get("test_dataloader"):
        raise UserError(f"{config} has no test_dataloader.")
    init_distributed(cfg, options)
    # The results of a downloaded model do not belong in the download cache.
    location = Path("work_dirs", path.name) if is_address(reference) else path
    work_dir = _choose_work_dir(location, options)
    subject = _describe_subject(config, checkpoint, options)
    is_chosen = work_dir == options.work_dir
    if is_chosen:
        check_work_dir(work_dir)

    with lock_directory(
        work_dir, lambda d: _can_replace(d, None if is_chosen else subject)
    ) as work_dir:
        options = _apply_checkpoint(cfg, metadata, path, options, has_config=config is not None)
        cfg.update(work_dir=str(work_dir), load_from=str(path), resume=False)
        cfg.model.head.update(infer_head_options(checkpoint))
        manifest = None
        if uses_custom_dataset(cfg):
            if has_multi_label_head(metadata.architecture):
                MultiLabelTask.configure_head(cfg)
            manifest, root, split = read_held_out_split(cfg, metadata, path, options)
            cfg.test_dataloader.dataset.split = split
            set_split_file(cfg, root)
        class_count = len(metadata.classes) or cfg.model.head.num_classes
        fit_to_data_and_hardware(cfg, options, HardwareInfo.detect(), class_count)
        _apply_test_flags(cfg, options)

        runner = build_runner(cfg, manifest)
        if options.out and options.out_item != "metrics":
            runner.test_evaluator.metrics.append(_PredictionDumper(options.out))
        result = runner.run_test()
        description = {
            "config": Path(cfg.filename).stem if config else path.name,
            "subject": subject,
            "tta": bool(options.tta),
            "temperature": result.temperature,
            "notes": [*runner.test_dataloader.dataset.notes, *runner.metadata.notes],
        }
        metrics = write_outputs(work_dir, Report(description, result))
    if options.out and options.out_item == "metrics" and is_main_process():
        write_output(options.out, format_json(metrics), "test")
    print_message(f"Report: {work_dir / 'report.html'}")
    return metrics


def _describe_subject(config: str | None, checkpoint: dict[str, Any], options: RunOptions) -> str:
    """Describe what decides a test's result, so that different tests keep separate directories."""
    resolved = vars(options) | {"config": config, "data": options.data and options.data.resolve()}
    flags = (f"{k}={v}" for k, v in resolved.items() if v and k not in _OUTPUT_OPTIONS)
    return " ".join([hash_weights(checkpoint), *flags])


def _check_out_file(path: Path, options: RunOptions) -> None:
    if not options.out:
        return
    suffixes = (".json",) if options.out_item == "metrics" else (".json", ".pkl", ".pickle")
    if options.out.suffix not in suffixes:
        raise UserError(f"--out must end in {' or '.join(suffixes)}.")
    inputs: list[Any] = [path.with_name(METRICS_FILE), *list_label_sources(path), options.data]
    check_output_path(options.out, filter(None, inputs), "test")


def _choose_work_dir(path: Path, options: RunOptions) -> Path:
    """Choose an output directory that holds neither a run's own results nor a dataset's split."""
    if options.work_dir and not contains_checkpoints(options.work_dir):
        return options.work_dir
    directory = (options.work_dir or path.parent) / "test"
    is_foreign = directory.is_dir() and not is_output_directory(str(directory))
    if is_foreign and any(map(has_image_suffix, iter_files(directory))):
        return directory.with_name("test_results")
    return directory


def _can_replace(directory: Path, subject: str | None) -> bool:
    """Return whether a directory holds no edit and, given a `subject`, no other test's results."""
    if not all(is_replaceable(directory / name) for name in (*RESULT_FILES, SPLIT_FILE)):
        return False
    metrics_file = directory / METRICS_FILE
    has_results = subject and metrics_file.is_file()
    return (
        not has_results or json.loads(metrics_file.read_bytes() or "{}").get("subject") == subject
    )


def _create_config(metadata: CheckpointMetadata, path: Path, options: RunOptions) -> Config:
    """Create a config for the model and the dataset that a checkpoint describes."""
    model_cfg = get_model_config(metadata, path)
    SavedModel.load(path)  # Rejects an architecture that does not match the weights.
    dataset = metadata.dataset or ({"type": "OwnImages"} if options.data else {})
    cfg = load_config(CUSTOM_DATA_CONFIG)
    if dataset.get("type") != "OwnImages":
        # Matched against the shipped datasets, since a type from a file must not be built.
        bases = map(Config.fromfile, sorted(CONFIG_DIRECTORY.glob("_base_/datasets/*-fast.py")))
        loaders = (base.test_dataloader for base in bases)
        cfg.test_dataloader = next(
            (x for x in loaders if x.dataset.type == dataset.get("type")), None
        )
        if cfg.test_dataloader is None:
            raise UserError(f"{path} names no dataset. Pass --data, or: mscvit test CONFIG {path}")
        if Path(str(dataset.get("root"))).is_dir():
            cfg.test_dataloader.dataset.data_root = dataset["root"]
    cfg.model = model_cfg
    return cfg


def _apply_checkpoint(
    cfg: Config, metadata: CheckpointMetadata, path: Path, options: RunOptions, has_config: bool
) -> RunOptions:
    """Fit `cfg` to the checkpoint and the flags. Return the options with the restored ones."""
    remove_loops(cfg, "train", "val")
    # A given config describes the network as it was before --arch and --image-size.
    names = ("arch", "image_size") * has_config + ("skip_unreadable",) * (not options.data)
    options = options.merge_saved_options({name: metadata.options.get(name) for name in names})
    apply_flags(cfg, replace(options, cfg_options=None, limit=None))
    # A given config keeps a pipeline of mmpretrain's transforms.
    saved = metadata.preprocessing
    if saved and (not has_config or (get_eval_transform(cfg) and "pipeline" not in saved)):
        apply_input_spec(cfg, InputSpec.from_dict(saved, path))
    apply_flags(cfg, replace(options, arch=None, image_size=None))
    return options


def _apply_test_flags(cfg: Config, options: RunOptions) -> None:
    if options.batch_size:
        cfg.test_dataloader.batch_size = options.batch_size
    if options.amp:
        cfg.test_cfg.fp16 = True
    if options.show_dir:
        hook = {"type": "PictureHook", "enable": True, "out_dir": str(options.show_dir)}
        interval = {"interval": options.interval or 1}
        cfg.merge_from_dict({"default_hooks.visualization": hook | interval})
    if options.tta:
        *steps, pack = get_pipeline(cfg.test_dataloader.dataset)
        flips = [{"type": "RandomFlip", "prob": probability} for probability in (0.0, 1.0)]
        flip_pipeline = [*steps, {"type": "TestTimeAug", "transforms": [flips, [pack]]}]
        get_pipeline(cfg.test_dataloader.dataset)[:] = cfg.get("tta_pipeline") or flip_pipeline
        cfg.model = {**cfg.get("tta_model", {"type": "AverageClsScoreTTA"}), "module": cfg.model}


class _PredictionDumper(BaseMetric):
    """Writes each image's label and probabilities, as JSON or as mmpretrain's pickle."""

    def __init__(self, path: Path) -> None:
        super().__init__(collect_device="gpu", prefix="dump")
        self.path = path

    def process(self, data_batch: Any, data_samples: list[dict[str, Any]]) -> None:
        self.results.extend(data_samples)

    def compute_metrics(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        if self.path.suffix == ".json":
            rows = [
                {
                    key: value.tolist() if hasattr(value, "tolist") else value
                    for key, value in row.items()
                }
                for row in results
            ]
            write_output(self.path, format_json(rows), "test")
        else:
            with open_output(self.path, "test") as file:
                pickle.dump(results, file)
        return {}
