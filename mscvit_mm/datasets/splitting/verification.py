"""Comparison of a saved manifest with the dataset as it is now."""

from dataclasses import replace

from mscvit_mm.datasets.io.cache import get_image_cache
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.labels import decode_label
from mscvit_mm.datasets.sources.samples import Sample, SampleSet
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.errors import UserError, format_truncated_list

from .manifest import LEFT_OUT, SET_ASIDE, UNLABELED, SplitManifest


def _read_digests(paths: list[str], transform: EvalTransform) -> list[str | None]:
    """Return each file's digest, or None if it is unreadable."""
    return [getattr(entry, "file_digest", None) for entry in get_image_cache(transform).load(paths)]


def verify_manifest(
    manifest: SplitManifest, samples: SampleSet, transform: EvalTransform
) -> SplitManifest:
    """Check that a resumed run's images, labels and splits are unchanged.

    Args:
        manifest: The run's manifest.
        samples: The dataset as it is now.
        transform: The transform whose cache the images are decoded into.

    Returns:
        The manifest, with a note if the dataset has new images.

    Raises:
        UserError: If an image of the manifest is missing or has changed.
    """
    listed = [*samples.entries, *samples.ignored_entries]
    current = {samples.get_relative_path(sample.path): sample for sample in listed}
    assignments = {(samples.get_relative_path(s.path), s.label, s.split) for s in listed}
    given_splits = {"train": "train", "val": "train" if manifest.has_generated_val else "val"}
    given_splits |= {"test": "test", SET_ASIDE: "val"}
    expected = [
        (e, given) for split, given in given_splits.items() for e in manifest.get_entries(split)
    ]
    changes = [f"{entry.path} is gone" for entry, _ in expected if entry.path not in current]
    paths = [current[entry.path].path for entry, _ in expected if not changes]
    for (entry, given), digest in zip(expected, _read_digests(paths, transform), strict=False):
        if (entry.path, decode_label(entry.label, manifest.classes), given) not in assignments:
            sample = current[entry.path]
            changes.append(f"{entry.path} is now {sample.label!r} in {sample.split}")
        elif digest != entry.digest:
            changes.append(f"{entry.path} has other content")
    unlabeled = manifest.get_entries(UNLABELED)
    digests = _read_digests(
        [samples.get_absolute_path(entry.path) for entry in unlabeled], transform
    )
    for entry, digest in zip(unlabeled, digests, strict=True):
        if digest != entry.digest:
            changes.append(f"{entry.path} is gone or has other content")
    if changes:
        raise UserError(
            f"The data has changed since this run started: {format_truncated_list(changes)}.\n"
            "Restore it, or start a new run in another --work-dir."
        )
    usable_paths = {samples.get_relative_path(sample.path) for sample in samples.entries}
    new_paths = usable_paths - {e.path for e in manifest.get_entries(*given_splits, LEFT_OUT)}
    note = f"{len(new_paths)} image(s) of the data as it is now are not in this run"
    if not new_paths or note in manifest.notes:
        return manifest
    print_message(note)
    return replace(manifest, notes=[*manifest.notes, note])


def find_validation_samples(
    manifest: SplitManifest, samples: SampleSet, transform: EvalTransform
) -> list[Sample]:
    """Find a manifest's validation images by their paths, or by content if they were moved."""
    names = {entry.path for entry in manifest.splits["val"]}
    digests = {entry.digest for entry in manifest.splits["val"]}
    known = {entry.path for entry in manifest.get_entries("train", "val", LEFT_OUT)}
    new_paths = [s.path for s in samples.entries if samples.get_relative_path(s.path) not in known]
    new_digests = zip(new_paths, _read_digests(new_paths, transform), strict=True)
    moved = {path for path, digest in new_digests if digest in digests}
    return [
        s for s in samples.entries if s.path in moved or samples.get_relative_path(s.path) in names
    ]


def describe_changes(saved: SplitManifest, current: SplitManifest, split: str) -> list[str]:
    """Return a note on the images of a held-out split that differ, if there are any."""
    before, after = (
        {(entry.path, entry.label, entry.digest) for entry in manifest.splits[split]}
        for manifest in (saved, current)
    )
    names = sorted({path for path, _, _ in before ^ after})
    note = (
        f"{len(names)} held-out image(s) have been added, removed, changed or relabelled since "
        f"training, and are evaluated as they are now: {format_truncated_list(names)}"
    )
    return [note] if names else []
