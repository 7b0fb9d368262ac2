"""Reading the images of a custom dataset that a checkpoint is evaluated on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from mmengine import Config

from mscvit_mm.checkpoint.metadata import CheckpointMetadata
from mscvit_mm.datasets.inspection import check_images
from mscvit_mm.datasets.sources.discovery import discover_samples
from mscvit_mm.datasets.splitting.leakage import TrainingFingerprints
from mscvit_mm.datasets.splitting.manifest import SPLIT_FILE, SplitManifest
from mscvit_mm.datasets.splitting.splitter import Splitter
from mscvit_mm.datasets.splitting.verification import describe_changes, find_validation_samples
from mscvit_mm.models.builder import has_multi_label_head
from mscvit_mm.planning.options import RunOptions
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.errors import UserError

from .data import convert_arrays, require_eval_transform, resolve_data_source

# The given splits to take the images from, in order of preference, by the requested split.
_CANDIDATE_SPLITS = {None: ("test", "val", "train"), "test": ("test",), "val": ("val", "train")}


def read_held_out_split(
    cfg: Config, metadata: CheckpointMetadata, path: Path, options: RunOptions
) -> tuple[SplitManifest, str, str]:
    """Read the run's own held-out images as they are now, or those of `--data`.

    If `--data` has no held-out split, all its images are taken. The runner then excludes any that
    the model was trained on.

    Args:
        cfg: The test config.
        metadata: The checkpoint's metadata.
        path: The checkpoint.
        options: The run options.

    Returns:
        A manifest, the directory that its paths are relative to, and the split to evaluate.
    """
    saved, root = SplitManifest.find(path.parent), str(metadata.dataset.get("root"))
    saved_source = saved.source if saved else None
    own = None if options.data else saved
    if not options.data and not (own and Path((saved_source or {}).get("path", root)).exists()):
        raise UserError(f"Pass --data: {path} has no {SPLIT_FILE} beside it, or its images moved.")
    if own and not saved_source:
        return own, root, "test" if own.splits["test"] else "val"

    options, data_path = convert_arrays(options, options.data, Path(cfg.work_dir))
    source = replace(
        resolve_data_source(options, data_path, saved_source),
        multi_label=has_multi_label_head(cfg.model),
        known_classes=metadata.classes,
    )
    samples = discover_samples(source, check_labels=False)
    given_splits = {sample.split for sample in samples.entries}
    requested = (options.cfg_options or {}).get("test_dataloader.dataset.split")
    split = next((s for s in _CANDIDATE_SPLITS.get(requested, ()) if s in given_splits), None)
    if not split:
        raise UserError(f"{samples.root} has no held-out split {requested!r}.")
    samples = replace(samples, entries=[s for s in samples.entries if s.split == split])
    transform = require_eval_transform(cfg)
    if own and split == "train":
        samples = replace(samples, entries=find_validation_samples(own, samples, transform))
        if not samples.entries:
            raise UserError(
                f"{path} has no held-out images. After --folds, its accuracy is in the "
                "metrics.json beside it; to evaluate other images, pass --data."
            )
    skip_unreadable = bool(options.skip_unreadable)
    images = check_images(samples, transform, skip_unreadable, options.limit, [*metadata.classes])
    if split == "train":
        trained = TrainingFingerprints.from_record(metadata.dataset).file_digests
        split = (
            "val" if own or any(i.file_digest in trained for i in images.cache_entries) else "test"
        )
    splitter = Splitter(
        replace(images, entries=[s._replace(split="test") for s in images.entries]),
        infer_groups=source.infers_groups,
    )
    manifest = splitter.create_manifest(np.full(len(images.entries), split, object))
    if own:  # The run's groups were inferred from all its images, and its intervals count them.
        groups = {entry.path: entry.group for entry in own.splits[split]}
        offset = max(groups.values(), default=0) + 1
        entries = [
            e._replace(group=groups.get(e.path, offset + e.group)) for e in manifest.splits[split]
        ]
        manifest = replace(manifest, splits={**manifest.splits, split: entries})
    new_notes = describe_changes(own, manifest, split) if own else splitter.notes
    for note in new_notes:
        print_message(note)
    earlier_notes = dict.fromkeys([*own.notes, *images.notes]) if own else ()
    return replace(manifest, notes=[*earlier_notes, *new_notes]), str(samples.root), split
