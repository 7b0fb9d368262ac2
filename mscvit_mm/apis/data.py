"""Reading and splitting the data of a training run, and verifying it when the run resumes."""

import functools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from mmengine import Config

from mscvit_mm.checkpoint.io import read_metadata
from mscvit_mm.checkpoint.migration import find_root_without_source
from mscvit_mm.checkpoint.work_dir import contains_checkpoints, get_fold_directory
from mscvit_mm.datasets.adapter import build_dataset
from mscvit_mm.datasets.inspection import (
    MedianImageShape,
    check_images,
    count_bands,
    estimate_median_shape,
    read_band_ranges,
)
from mscvit_mm.datasets.io.bands import RGB_CHANNEL_COUNT
from mscvit_mm.datasets.io.cache import get_image_cache, require_readable
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.labels import decode_label
from mscvit_mm.datasets.sources.arrays import convert_array_file, is_array_file
from mscvit_mm.datasets.sources.discovery import discover_samples
from mscvit_mm.datasets.sources.samples import DataSource, SampleSet
from mscvit_mm.datasets.splitting.leakage import TrainingFingerprints
from mscvit_mm.datasets.splitting.manifest import (
    LEFT_OUT,
    SET_ASIDE,
    SPLIT_FILE,
    UNLABELED,
    SplitManifest,
)
from mscvit_mm.datasets.splitting.splitter import Splitter, format_split_summary
from mscvit_mm.datasets.splitting.unlabeled import UnlabeledPool
from mscvit_mm.datasets.splitting.verification import verify_manifest
from mscvit_mm.datasets.transforms.input_spec import InputSpec
from mscvit_mm.datasets.transforms.loading import get_eval_transform
from mscvit_mm.models.builder import has_multi_label_head
from mscvit_mm.planning.options import RunOptions
from mscvit_mm.planning.overrides import InitialCheckpoint
from mscvit_mm.planning.plan import CustomSplit, StageData
from mscvit_mm.utils.config import list_initial_checkpoints
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.errors import UserError

from .initial_checkpoint import load_resumed_checkpoint


def resolve_data_source(
    options: RunOptions, path: Path | None, saved: Mapping[str, Any] | None, is_moved: bool = False
) -> DataSource:
    """Combine the flags with a run's saved data source.

    Args:
        options: The flags, which take precedence.
        path: The directory or table that the user named, or None for the saved one.
        saved: The fields of the saved `DataSource`. They apply only to its own path.
        is_moved: Apply them to `path` too, since the data may have been moved there.

    Returns:
        The data source, with absolute paths.
    """
    flags = {field.name: getattr(options, field.name, None) for field in fields(DataSource)}
    given = {name: value for name, value in flags.items() if value or value is False}
    root = options.data if path and options.data != path else None
    paths = {"path": path, "root": root, "unlabelled": options.unlabelled}
    given |= {key: os.path.abspath(value.expanduser()) for key, value in paths.items() if value}
    applies = saved and (path is None or is_moved or saved["path"] == given["path"])
    return DataSource(**{**(saved if saved and applies else {}), **given})


def convert_arrays(
    options: RunOptions, path: Path | None, work_dir: Path
) -> tuple[RunOptions, Path | None]:
    """Convert a `.npz` file to a table in `work_dir`, and return the new options and path."""
    if not (path and is_array_file(path)):
        return options, path
    return replace(
        options, data=None, path_column="path", label_column="label"
    ), convert_array_file(path, work_dir)


def require_eval_transform(cfg: Config) -> EvalTransform:
    """Return the config's test-time transform, which a custom dataset cannot do without."""
    transform = get_eval_transform(cfg)
    if transform is None:
        raise UserError("A custom dataset needs the test pipeline LoadTestImage, PackInputs.")
    return transform


class CustomData:
    """A custom dataset, which one command lists, decodes and groups once for all its stages."""

    def __init__(self, source: DataSource, is_new: bool = True) -> None:
        self._source, self._is_new = source, is_new
        self._splitter: Splitter | None = None
        self._unlabeled: UnlabeledPool | None = None

    @functools.cached_property
    def samples(self) -> SampleSet:
        return discover_samples(self._source, check_labels=self._is_new)

    @property
    def source(self) -> DataSource:
        """The source, with the kind of label that a new run has found."""
        if self._is_new:
            return replace(self._source, multi_label=self.samples.is_multi_label)
        return self._source

    def estimate_median_shape(self) -> MedianImageShape:
        return estimate_median_shape(self.samples)

    def create_split(
        self,
        cfg: Config,
        options: RunOptions,
        fold_index: int | None,
        earlier_folds: Sequence[SplitManifest],
    ) -> CustomSplit:
        """Split the images for a new model. The last two arguments are as in `Splitter.split`."""
        transform, skip_unreadable = require_eval_transform(cfg), bool(options.skip_unreadable)
        if transform == replace(transform, values=(cfg.get("by_rule") or {}).get("values")):
            transform = replace(transform, values=None)  # It may have been measured on other data.
        if self._splitter is None:
            if options.teacher and self.samples.is_multi_label:
                raise UserError("--teacher needs one label for each image. Try --pretrained.")
            records = (read_metadata(path).dataset for path in list_initial_checkpoints(cfg))
            fingerprints = map(TrainingFingerprints.from_record, records)
            inherited = functools.reduce(operator.or_, fingerprints, TrainingFingerprints())
            band_count = _choose_band_count(cfg, options, count_bands(self.samples))
            measured = transform
            if band_count and len(transform.band_ranges) != band_count:
                if transform.values:
                    raise UserError(f"values needs a range for each of the {band_count} bands.")
                measured = replace(transform, values=read_band_ranges(self.samples, band_count))
            images = check_images(self.samples, measured, skip_unreadable, options.limit)
            self._splitter = Splitter(images, inherited, self.source.infers_groups)
            if options.teacher and (self.source.unlabelled or self.samples.unlabeled_entries):
                pool = UnlabeledPool(self.samples, self.source, self._splitter, skip_unreadable)
                self._unlabeled = pool
        manifest = self._splitter.split(
            cfg.randomness.seed, options.folds, fold_index, earlier_folds
        )
        if self._unlabeled:
            manifest = self._unlabeled.add_to_manifest(manifest)
        manifest, root = replace(manifest, source=asdict(self.source)), str(self.samples.root)
        if fold_index == 0:
            print_message(format_split_summary(manifest, root))
        measured = self._splitter.images.eval_transform
        return CustomSplit(self.source, root, manifest, measured, measured != transform)

    def restore_split(
        self, cfg: Config, options: RunOptions, resumed: InitialCheckpoint
    ) -> CustomSplit:
        """Read a resumed model's split, and verify that its images are unchanged."""
        manifest, source = SplitManifest.read(resumed.path.with_name(SPLIT_FILE)), self.source
        if options.unlabelled and not (manifest.source or {}).get("unlabelled"):
            raise UserError(
                "This run was started without --unlabelled. Start a new one in another --work-dir."
            )
        transform = require_eval_transform(cfg)
        if manifest.source:
            manifest, root = verify_manifest(manifest, self.samples, transform), self.samples.root
        else:
            root = find_root_without_source(
                Path(source.path), source.root, resumed.metadata.dataset
            )
        return CustomSplit(source, str(root), manifest, transform)


def _choose_band_count(cfg: Config, options: RunOptions, image_bands: int | None) -> int | None:
    """Return the number of bands to train on, or None for RGB, given that of the images."""
    if options.pretrained or options.teacher:
        subject, hint = "A pretrained network", "Train from scratch, without that flag"
    elif not cfg.train_dataloader.get("batched"):
        subject, hint = "This config's pipeline", "Use the default config, mscvit-t_folder"
    elif options.finetune:
        path = options.finetune
        spec = InputSpec.from_dict(read_metadata(path).preprocessing, path)
        if (expected := len(spec.transform.band_ranges)) and expected != image_bands:
            actual = image_bands or "only gray or RGB channels"
            raise UserError(f"{path} takes {expected} bands, but the images have {actual}.")
        if expected:
            return expected
        subject, hint = path, "Train from scratch, without --from"
    else:
        return image_bands
    if image_bands and image_bands > RGB_CHANNEL_COUNT:
        raise UserError(
            f"{subject} takes RGB images, but these have {image_bands} bands. {hint}, or save "
            "three of the bands."
        )
    return None


def open_custom_data(cfg: Config, options: RunOptions, path: Path | None) -> CustomData:
    """Locate a run's custom dataset.

    Args:
        cfg: The config, with its `work_dir`.
        options: The run options.
        path: The directory or table that the user named, if any.

    Returns:
        The dataset, already listed if the run is new.
    """
    saved, work_dir = cfg.get("own_data"), Path(cfg.work_dir)
    if options.resume:  # The manifest records the columns and --exclude.
        directories = [get_fold_directory(work_dir, 0), work_dir]
        if options.resume != "auto":
            directories = [Path(options.resume).parent]
        manifest = next(filter(None, map(SplitManifest.find, directories)), None)
        saved = (manifest and manifest.source) or saved
    if not (path or saved):
        raise UserError("This config trains on your own images: pass --data FOLDER_OR_TABLE.")
    options, path = convert_arrays(options, path, work_dir)
    source = resolve_data_source(options, path, saved, is_moved=bool(options.resume))
    if has_multi_label_head(cfg.model) and not options.resume:
        source = replace(source, multi_label=True)
    data = CustomData(source, is_new=not options.resume)
    if not options.resume:
        _ = data.samples  # So that an error in the listing leaves no work directory behind.
    return data


def read_stage_data(
    cfg: Config,
    options: RunOptions,
    initial: InitialCheckpoint | None,
    custom_data: CustomData | None,
) -> list[StageData]:
    """Read and split the data of each model that a run trains from its start.

    Args:
        cfg: The result of `apply_overrides`.
        options: The run options.
        initial: The checkpoint that the first stage starts from.
        custom_data: The custom dataset, if the config has one.

    Returns:
        The `data` argument of `resolve_plan`.
    """
    work_dir, resumed = Path(str(options.work_dir)), initial if options.resume else None
    if custom_data is None:
        dataset = build_dataset(cfg.train_dataloader.dataset, "train")
        return [StageData(work_dir, len(dataset.CLASSES), len(dataset), resumed=resumed)]
    data: list[StageData] = []
    for directory, fold_index in _iter_model_directories(work_dir, options.folds):
        if data:  # Each model of a cross-validation resumes on its own.
            has_started = contains_checkpoints(directory, include_folds=False)
            resumed = load_resumed_checkpoint(directory, options.resume if has_started else None)
        earlier_folds = [fold.custom.manifest for fold in data if fold.custom]
        if resumed:
            split = custom_data.restore_split(cfg, options, resumed)
        else:
            split = custom_data.create_split(cfg, options, fold_index, earlier_folds)
        manifest = split.manifest
        if earlier_folds and _list_paths(manifest) - _list_paths(earlier_folds[0]):
            raise UserError(
                "Images have been added since the first fold started. Remove them, or start a new "
                "run in another --work-dir."
            )
        if cfg.get("all_images") and manifest.has_generated_val and not options.folds:
            split = replace(split, refit_manifest=_create_refit_manifest(split))
        limit = cfg.train_dataloader.dataset.get("limit")
        image_count = sum(len(manifest.get_entries(name)[:limit]) for name in ("train", UNLABELED))
        data.append(StageData(directory, len(manifest.classes), image_count, split, resumed))
    return data


def _list_paths(manifest: SplitManifest) -> set[str]:
    return {
        entry.path for entry in manifest.get_entries("train", "val", "test", SET_ASIDE, LEFT_OUT)
    }


def _iter_model_directories(
    work_dir: Path, fold_count: int | None
) -> Iterator[tuple[Path, int | None]]:
    """Yield each model's directory, and the `fold_index` of its split."""
    for fold_index in range(fold_count or 0):
        yield get_fold_directory(work_dir, fold_index), fold_index
    yield work_dir, None if fold_count else 0


def _create_refit_manifest(split: CustomSplit) -> SplitManifest:
    """Move the validation images into the training split."""
    manifest, entries = split.manifest, split.manifest.splits["val"]
    paths = [os.path.abspath(os.path.join(split.root, entry.path)) for entry in entries]
    images = require_readable(get_image_cache(split.transform).load(paths), "Restore these files:")
    fingerprints = TrainingFingerprints.from_record(manifest.fingerprints).add_images(
        images, [decode_label(entry.label, manifest.classes) for entry in entries]
    )
    splits = {**manifest.splits, "train": manifest.get_entries("train", "val"), "val": []}
    return replace(manifest, splits=splits, fingerprints=fingerprints.to_record())
