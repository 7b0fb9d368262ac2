"""Unlabeled images for knowledge distillation, without those that would leak held-out images."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mscvit_mm.datasets.base import NO_LABEL
from mscvit_mm.datasets.inspection import compute_fingerprints
from mscvit_mm.datasets.io.cache import CacheEntry, get_image_cache, require_readable
from mscvit_mm.datasets.sources.directories import is_image_file, iter_files
from mscvit_mm.datasets.sources.samples import DataSource, Sample, SampleSet
from mscvit_mm.utils.errors import UserError, format_truncated_list

from .duplicates import find_duplicates
from .leakage import TrainingFingerprints
from .manifest import UNLABELED, ManifestEntry, SplitManifest
from .splitter import Splitter


def _list_unlabeled_samples(samples: SampleSet, source: DataSource) -> list[Sample]:
    """List a table's rows without a label, and the images of `--unlabelled` that have none."""
    by_path = {sample.path: sample for sample in samples.unlabeled_entries}
    if directory := source.unlabelled:
        paths = [*filter(is_image_file, iter_files(directory))] if Path(directory).is_dir() else []
        if not paths:
            raise UserError(f"--unlabelled needs a directory with images, and {directory} is none.")
        included = (
            path for path in paths if not source.is_excluded(samples.get_relative_path(path))
        )
        by_path = {path: Sample(path, "", "train") for path in included} | by_path
    labeled_paths = {sample.path for sample in samples.entries}
    return [sample for sample in by_path.values() if sample.path not in labeled_paths]


class UnlabeledPool:
    """Unlabeled images, decoded and compared with the labeled ones once for all folds.

    Args:
        samples: The dataset's samples.
        source: The data source, which names the directory of unlabeled images.
        splitter: The splitter of the labeled images.
        skip_unreadable: Skip files that cannot be decoded, instead of raising `UserError`.
    """

    def __init__(
        self, samples: SampleSet, source: DataSource, splitter: Splitter, skip_unreadable: bool
    ) -> None:
        candidates = _list_unlabeled_samples(samples, source)
        results = get_image_cache(splitter.images.eval_transform).load([c.path for c in candidates])
        if not skip_unreadable:
            require_readable(results, "Repair or remove them, or pass --skip-unreadable:")
        self._notes = [f"Skipped {r}" for r in results if not isinstance(r, CacheEntry)]
        pairs = zip(candidates, results, strict=True)
        self._samples = [sample for sample, result in pairs if isinstance(result, CacheEntry)]
        self._decoded = [result for result in results if isinstance(result, CacheEntry)]
        self._splitter = splitter
        fingerprints = compute_fingerprints(self._decoded, [""] * len(self._decoded))
        self._duplicates = find_duplicates(np.concatenate([splitter.fingerprints, fingerprints]))

    def add_to_manifest(self, manifest: SplitManifest) -> SplitManifest:
        """Return `manifest` with the unlabeled images that its training split may use."""
        labeled, duplicates = self._splitter.images, self._duplicates
        training_names = {entry.path for entry in manifest.splits["train"]}
        # Rows that a table assigns to a held-out split are held out too, as are their duplicates.
        is_held_out = np.array(
            [name not in training_names for name in self._splitter.names]
            + [sample.split != "train" for sample in self._samples]
        )
        samples, offset = [*labeled.entries, *self._samples], len(labeled.entries)
        held_out_tags = {tag for i in np.flatnonzero(is_held_out) for tag in samples[i].groups}
        is_related = is_held_out | [not held_out_tags.isdisjoint(s.groups) for s in samples]
        is_leak = np.isin(duplicates.likely, duplicates.likely[is_related])[offset:]
        is_repeat = np.isin(duplicates.certain[offset:], duplicates.certain[:offset]) & ~is_leak

        names = [labeled.get_relative_path(sample.path) for sample in self._samples]
        used = np.flatnonzero(~(is_leak | is_repeat)).tolist()
        notes = [*self._notes, f"Unlabelled images, which the teacher labels: {len(used):,}"]
        for mask, original in (
            (is_leak, "held-out images, or in their groups"),
            (is_repeat, "labelled images"),
        ):
            if excluded := [names[index] for index in np.flatnonzero(mask)]:
                notes.append(
                    f"Left out {len(excluded)} unlabelled image(s) that are duplicates of "
                    f"{original}: {format_truncated_list(excluded)}"
                )
        entries = [
            ManifestEntry(names[i], NO_LABEL, -1, self._decoded[i].file_digest) for i in used
        ]
        fingerprints = TrainingFingerprints.from_record(manifest.fingerprints).add_images(
            [self._decoded[index] for index in used], [""] * len(used)
        )
        return replace(
            manifest,
            splits={**manifest.splits, UNLABELED: entries},
            notes=[*manifest.notes, *notes],
            fingerprints=fingerprints.to_record(),
        )
