"""Splitting a custom dataset without leakage between training and held-out images."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from mscvit_mm.datasets.inspection import (
    VALIDATION_FOLDS,
    CheckedImages,
    compute_coarse_pixels,
    compute_fingerprints,
)
from mscvit_mm.datasets.labels import count_classes, encode_label
from mscvit_mm.utils.errors import UserError, format_truncated_list

from .duplicates import find_connected_components, find_duplicates, find_equal_key_pairs
from .folds import assign_grouped_folds
from .leakage import TrainingFingerprints
from .manifest import LEFT_OUT, SET_ASIDE, ManifestEntry, SplitManifest
from .path_groups import are_related, infer_path_classes, infer_path_groups


def _index_keys(keys: Iterable[Hashable]) -> np.ndarray:
    """Number the distinct keys in the order of their appearance."""
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(key, len(indices)) for key in keys])


def _list_group_members(groups: np.ndarray) -> list[list[int]]:
    """List the indices of each group that has more than one member."""
    members = defaultdict(list)
    for index in np.flatnonzero(np.bincount(groups)[groups] > 1).tolist():
        members[groups[index]].append(index)
    return list(members.values())


class Splitter:
    """Groups related images, removes leakage from given splits, and generates validation splits.

    Args:
        images: The decoded dataset.
        inherited: The training images of the weights that the run starts from.
        infer_groups: Whether to group images by their paths, unless columns group them all.

    Attributes:
        given_splits: Each image's split as the user gave it, or `LEFT_OUT`.
        groups: Each image's group index, shared by related images.
        notes: Remarks that affect how metrics must be read.

    Raises:
        UserError: If removing leakage leaves a class without training images.
    """

    def __init__(
        self,
        images: CheckedImages,
        inherited: TrainingFingerprints | None = None,
        infer_groups: bool = True,
    ) -> None:
        self.images, self.notes = images, list(images.notes)
        self.inherited = inherited or TrainingFingerprints()
        samples, image_count = images.entries, len(images.entries)
        self.names = [images.get_relative_path(sample.path) for sample in samples]
        label_names = [sample.label for sample in samples]
        class_indices = {name: label for label, name in enumerate(images.classes)}
        self.labels = [encode_label(name, class_indices) for name in label_names]
        self.fingerprints = compute_fingerprints(images.cache_entries, label_names)
        self.duplicates = find_duplicates(self.fingerprints)
        self._describe_duplicates()

        tags = [(index, tag) for index, sample in enumerate(samples) for tag in sample.groups]
        tagged_indices = np.array([index for index, _ in tags], int)
        tag_pairs = tagged_indices[find_equal_key_pairs(np.array([tag for _, tag in tags]))]
        self.given_splits = np.array([sample.split for sample in samples], dtype=object)
        is_held_out = self.given_splits != "train"
        self._exclude_leaks(is_held_out, find_connected_components(image_count, tag_pairs))

        pairs = [tag_pairs, find_equal_key_pairs(self.duplicates.likely)]
        columns = format_truncated_list(sorted({tag.partition("=")[0] for _, tag in tags}))
        reasons = [f"the column {columns}"] if tags else []
        if infer_groups and len(set(tagged_indices)) < image_count:
            path_pairs, path_reasons = self._group_by_paths(is_held_out)
            pairs.append(path_pairs)
            reasons += path_reasons
        self._report_similar_images(is_held_out)
        if self.duplicates.likely.max() < self.duplicates.certain.max():
            reasons.append("similar pixels")
        self.groups = find_connected_components(image_count, np.hstack(pairs))
        self._grouping_hint = ""
        if reasons:
            self.notes.append(
                f"Grouped {image_count:,} images into {self.groups.max() + 1:,} groups by "
                f"{' and by '.join(reasons)}; no group is divided between generated splits"
            )
            self._grouping_hint = f"\n{self.notes[-1]}. --group-column takes another, or none."

        self._is_inherited = self.inherited.find_leaks(images.cache_entries, label_names)
        self._exclude(
            self._is_inherited & is_held_out,
            "held-out image(s) that the initial checkpoint was trained on",
        )
        if count := int((self._is_inherited & (self.given_splits == "train")).sum()):
            self.notes.append(
                f"The initial checkpoint was trained on {count} image(s), so they stay in training"
            )

    def _report_similar_images(self, is_held_out: np.ndarray) -> None:
        likely = self.duplicates.likely
        training_groups = likely[self.given_splits == "train"]
        is_similar = is_held_out & np.isin(likely, training_groups)
        if indices := np.flatnonzero(is_similar).tolist():
            self.notes.append(
                f"Possible leakage: {len(indices)} held-out image(s) closely resemble training "
                f"images: {self._format(indices)}"
            )

    def _group_by_paths(self, is_held_out: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Return the pairs that paths relate, and the reasons. Exclude leaks between splits."""
        features = compute_coarse_pixels(self.images.cache_entries)
        labels = [sample.label for sample in self.images.entries]
        path_classes = np.array(infer_path_classes(self.names, labels, features), object)
        keys, results = np.arange(len(self.names)).astype(str).astype(object), []
        # Each split on its own, since numbering often starts again in each.
        for split in sorted(set(self.given_splits) - {LEFT_OUT}):
            indices = np.flatnonzero(self.given_splits == split)
            names = [self.names[index] for index in indices]
            results.append(infer_path_groups(names, list(path_classes[indices]), features[indices]))
            keys[indices] = [f"{split} {key}" for key in results[-1].keys]
        if is_held_out.any() and not is_held_out.all():
            self._exclude_path_leaks(is_held_out, list(path_classes), features)
        examples = [result.prefix_example for result in results if result.prefix_example]
        reasons = [f"a common start of their paths (such as '{name}')" for name in examples[:1]]
        reasons += ["contiguous blocks of a sequence"] * any(r.has_blocks for r in results)
        return find_equal_key_pairs(_index_keys(keys)), reasons

    def _exclude_path_leaks(
        self, is_held_out: np.ndarray, label_names: list[str], features: np.ndarray
    ) -> None:
        """Exclude the training images that are named like, and resemble, held-out ones."""
        labels = _index_keys(label_names)
        result = infer_path_groups(self.names, label_names, features)
        groups = _index_keys(zip(result.keys, label_names, strict=True))
        partners = np.full(len(groups), -1)
        held_out_groups = groups[is_held_out]
        partners[held_out_groups] = np.flatnonzero(is_held_out)
        is_training = self.given_splits == "train"
        is_leak = is_training & (partners[groups] >= 0)
        for label in np.unique(labels[is_leak]):
            indices = np.flatnonzero(is_leak & (labels == label))
            partner_indices = partners[groups[indices]]
            pairs = np.stack([indices, partner_indices])
            is_leak[indices] = are_related(features, pairs, np.flatnonzero(labels == label))
        counts = (np.bincount(labels, mask) for mask in (is_leak, is_training))
        if (2 * next(counts) <= next(counts)).all():
            self._exclude(is_leak, "training image(s) that are named and look like held-out images")
        else:
            self.notes.append(
                f"Leakage: {is_leak.sum():,} training images are named and look like held-out "
                "images, which is too many to leave out. Remove the given split for a true estimate"
            )

    def _exclude_leaks(self, is_held_out: np.ndarray, tag_groups: np.ndarray) -> None:
        """Exclude the training images that are related to an image of a given held-out split."""
        for groups, relation in (
            (self.duplicates.certain, "duplicates of held-out images"),
            (tag_groups, "in a group that also has held-out images"),
        ):
            is_leak = (self.given_splits == "train") & np.isin(groups, groups[is_held_out])
            self._exclude(is_leak, f"training image(s) that are {relation}")
        remaining = self._find_classes(self.given_splits == "train")
        if lost_classes := self._find_classes(~is_held_out) - remaining:
            classes = format_truncated_list(sorted(lost_classes))
            raise UserError(
                f"No training image of {classes} is left: all are duplicates of held-out images, "
                "or share a group with them.\nCorrect the split, or name the right "
                "--group-column ('none' for none)."
            )

    def _find_classes(self, mask: np.ndarray) -> set[str]:
        """Return the names of the classes that the images of `mask` have."""
        return set(count_classes(self.images.entries[i].label for i in np.flatnonzero(mask)))

    def _exclude(self, mask: np.ndarray, description: str) -> None:
        if indices := np.flatnonzero(mask).tolist():
            self.given_splits[indices] = LEFT_OUT
            self.notes.append(f"Left out {len(indices)} {description}: {self._format(indices)}")

    def _format(self, indices: list[int]) -> str:
        return format_truncated_list(self.names[index] for index in indices)

    def _describe_duplicates(self) -> None:
        groups = _list_group_members(self.duplicates.certain)
        count = f"{len(groups):,} group(s) of near-duplicates, {sum(map(len, groups)):,} images"
        self.notes.append(f"Duplicates: {count if groups else 'none'}")
        conflicts = [indices for indices in groups if len({self.labels[i] for i in indices}) > 1]
        for indices in conflicts[:3]:
            self.notes.append(f"  in more than one class: {self._format(indices)}")
        for indices in groups[: 0 if conflicts else 2]:
            self.notes.append(f"  such as {self._format(indices)}")
        if classes := sorted(self._find_classes(self.duplicates.indistinguishable)):
            self.notes.append(
                f"Nearly all images of {format_truncated_list(classes)} look the same, so only "
                "exact duplicates among them are grouped. If they are one image, their accuracy "
                "is meaningless"
            )

    def _assign_folds(self, candidates: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
        samples, decoded = self.images.entries, self.images.cache_entries
        # A tag sorts before any digest, so a group keeps its fold when images are added to it.
        keys = [
            min((f" {tag}" for tag in samples[index].groups), default=decoded[index].file_digest)
            for index in candidates
        ]
        labels, groups = [self.labels[i] for i in candidates], self.groups[candidates].tolist()
        return assign_grouped_folds(labels, groups, keys, fold_count, seed)

    def split(
        self,
        seed: int,
        fold_count: int | None = None,
        fold_index: int | None = 0,
        earlier_folds: Sequence[SplitManifest] = (),
    ) -> SplitManifest:
        """Split the dataset, generating a validation split unless the user gave one.

        Args:
            seed: The seed of the generated split.
            fold_count: The number of cross-validation folds, or None for a single split.
            fold_index: The fold to validate on, or None to train on all folds.
            earlier_folds: The manifests of the folds before `fold_index`.

        Returns:
            The manifest, without its `source`.

        Raises:
            UserError: If there are too few images or groups.
        """
        splits = self.given_splits.copy()
        if (fold_index is None) if fold_count else ("val" in splits):
            return self.create_manifest(splits)
        is_training = splits == "train"
        is_inherited = np.isin(self.groups, self.groups[self._is_inherited])
        candidates = np.flatnonzero(is_training & ~is_inherited)
        # With few candidates, up to half of them are needed for a fifth of the training split.
        count = fold_count or max(2, round(VALIDATION_FOLDS * len(candidates) / is_training.sum()))
        is_possible = (fold_count or 0) <= len(candidates)
        folds = self._assign_folds(candidates, count, seed) if is_possible else np.zeros(0)
        if not (is_possible and np.isin(np.arange(fold_count or 1), folds).all()):
            raise UserError(
                f"{self.images.root} has too few {'new' if is_inherited.any() else 'different'} "
                "images or groups for "
                + (
                    f"{fold_count} folds."
                    if fold_count
                    else "a validation split: no class has two."
                )
                + self._grouping_hint
                + "\nTo validate on the same images again, start from that run's scored.pth."
                * bool(is_inherited.any())
            )
        validated = {entry.path for fold in earlier_folds for entry in fold.splits["val"]}
        is_validated = np.array([self.names[index] in validated for index in candidates], bool)
        if earlier_folds and (is_validated != ((folds >= 0) & (folds < len(earlier_folds)))).any():
            # Those folds were assigned in another way. Every image must still be validated once.
            candidates = candidates[~is_validated & (folds >= 0)]
            remaining = self._assign_folds(candidates, count - len(earlier_folds), seed)
            folds = len(earlier_folds) + remaining.clip(min=0)
        splits[splits == "val"] = SET_ASIDE
        val_indices = candidates[folds == fold_index]
        splits[val_indices] = "val"
        return self.create_manifest(splits, has_generated_val=True)

    def create_manifest(self, splits: np.ndarray, has_generated_val: bool = False) -> SplitManifest:
        """Record an assignment of the images to splits.

        Args:
            splits: Each image's split name.
            has_generated_val: Whether its validation split was generated.

        Returns:
            The manifest, without its `source`.
        """
        digests = np.array([image.file_digest for image in self.images.cache_entries])
        is_training, is_held_out = splits == "train", ~np.isin(splits, ["train", LEFT_OUT])
        fingerprints = TrainingFingerprints(
            {*self.inherited.file_digests, *digests[is_training].tolist()},
            np.unique(
                np.concatenate([self.inherited.fingerprints, self.fingerprints[is_training]])
            ),
            set(digests[is_held_out].tolist()),
        )
        entries: dict[str, list[ManifestEntry]] = {"train": [], "val": [], "test": []}
        columns = (self.labels, self.groups.tolist(), digests.tolist())
        for split, entry in zip(splits, map(ManifestEntry, self.names, *columns), strict=True):
            entries.setdefault(split, []).append(entry)
        notes, validated = list(self.notes), count_classes(entry.label for entry in entries["val"])
        missing = [name for n, name in enumerate(self.images.classes) if n not in validated]
        if validated and missing:
            notes.append(f"No validation images for: {format_truncated_list(missing, 10)}")
        records = sorted(
            repr((digest, sample.label, sample.split, sample.groups))
            for digest, sample in zip(digests.tolist(), self.images.entries, strict=True)
        )
        duplicates = _list_group_members(self.duplicates.likely)
        return SplitManifest(
            classes=list(self.images.classes),
            splits=entries,
            has_generated_val=has_generated_val,
            notes=notes,
            duplicates=[[self.names[index] for index in indices] for indices in duplicates],
            fingerprints=fingerprints.to_record(),
            digest=hashlib.sha256("".join(records).encode()).hexdigest()[:16],
        )


def format_split_summary(manifest: SplitManifest, root: str) -> str:
    """Format each class's image counts and the notes, for display before training."""
    splits = [split for split in ("train", "val", "test") if manifest.splits[split]]
    counts = [count_classes(entry.label for entry in manifest.splits[split]) for split in splits]
    lines = [f"{len(manifest.classes)} classes in {root}", "".join(f"{s:>7}" for s in splits)]
    for label, name in enumerate(manifest.classes):
        lines.append("".join(f"{count[label]:>7}" for count in counts) + f"  {name}")
    method = "seeded, stratified and grouped" if manifest.has_generated_val else "as given"
    return "\n".join([*lines, f"Validation split: {method}; saved in split.json", *manifest.notes])
