"""Tests of near-duplicate detection, and of splits that keep each group in a single split."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_digits

from mscvit_mm import UserError
from mscvit_mm.datasets.splitting import duplicates
from mscvit_mm.datasets.splitting.folds import assign_grouped_folds
from tests.helpers import (
    create_splitter,
    get_split_names,
    make_class_directories,
    make_photo,
    save_image,
)

DUPLICATE_TRANSFORMS = (
    lambda image: image,
    ImageOps.mirror,
    lambda image: image.transpose(Image.Transpose.ROTATE_90),
    lambda image: image.resize((50, 40)),
    lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    lambda image: ImageEnhance.Brightness(image).enhance(0.6),
)


@pytest.fixture(scope="module")
def near_duplicate_splitter(tmp_path_factory):
    """A splitter for 24 photos, each saved once per element of `DUPLICATE_TRANSFORMS`."""
    root = tmp_path_factory.mktemp("near_duplicates")
    for photo_id in range(24):
        for transform_index, transform in enumerate(DUPLICATE_TRANSFORMS):
            path = root / f"{photo_id % 2}/{photo_id}_{transform_index}.jpg"
            save_image(transform(make_photo(photo_id)), path, quality=80)
    return create_splitter(root)


def get_photo_ids(splitter):
    return [Path(name).stem.split("_")[0] for name in splitter.names]


def test_near_duplicates_share_group(near_duplicate_splitter):
    photo_ids, groups = get_photo_ids(near_duplicate_splitter), near_duplicate_splitter.groups
    assert len(set(zip(photo_ids, groups, strict=True))) == 24
    assert len(set(groups)) == 24


@pytest.mark.parametrize(("seed", "options"), [(3, {}), (0, dict(fold_count=3, fold_index=1))])
def test_near_duplicates_share_split(near_duplicate_splitter, seed, options):
    split_names = get_split_names(near_duplicate_splitter.split(seed, **options))
    splits = [split_names[name] for name in near_duplicate_splitter.names]
    assert len(set(zip(get_photo_ids(near_duplicate_splitter), splits, strict=True))) == 24
    assert "val" in splits


def test_burst_larger_than_knn_rank_forms_one_group():
    for index in range(40):
        save_image(make_photo(index), Path(f"x/{index % 2}/{index}.png"))
    for index in range(45):
        brightened = DUPLICATE_TRANSFORMS[4](make_photo(0))
        save_image(brightened, Path(f"x/0/burst{index}.jpg"), quality=50 + index)
    assert np.bincount(create_splitter("x").duplicates.likely).max() == 46


def write_digits(root):
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images[:600], digits.target, strict=False)):
        save_image(Image.fromarray((15 * image).astype(np.uint8)), root / f"{label}/{index}.png")


def write_stripes(root):
    stripes = np.tile(np.repeat([40, 200], 4), (32, 4))
    for index in range(20):
        noise = np.random.RandomState(index).randint(9, size=(32, 32))
        pixels = (stripes if index % 2 else stripes.T // 2) + noise
        save_image(Image.fromarray(pixels.astype(np.uint8)), root / f"{index % 2}/{index}.png")


@pytest.mark.parametrize("write_dataset", [write_digits, write_stripes])
def test_homogeneous_classes_remain_splittable(write_dataset):
    write_dataset(Path("x"))
    splitter = create_splitter("x")
    val_labels = [entry.label for entry in splitter.split(0).splits["val"]]
    val_fractions = np.bincount(val_labels) / np.bincount(splitter.labels)
    assert val_fractions == pytest.approx(0.2, abs=0.101)


def test_clustered_search_finds_duplicates(monkeypatch):
    monkeypatch.setattr(duplicates, "_CLUSTER_SIZE", 40)
    monkeypatch.setattr(duplicates, "_CANDIDATE_PAIR_BUDGET", 0)
    thumbnails = np.stack([make_photo(seed, (32, 32)).convert("L") for seed in range(1000)])
    thumbnails = np.concatenate([thumbnails, 0.8 * np.rot90(thumbnails[:100], axes=(1, 2))])
    fingerprints = np.zeros(1100, duplicates.FINGERPRINT_DTYPE)
    fingerprints["digest"] = duplicates.compute_perceptual_hashes(thumbnails)
    fingerprints["pixels"] = np.arange(1100)
    fingerprints["tones"] = duplicates.compute_tone_statistics(thumbnails)
    groups = duplicates.find_duplicates(fingerprints).certain
    assert np.array_equal(groups[:100], groups[1000:])
    assert len(set(groups)) > 990


def test_duplicate_of_test_image_excluded_from_training():
    for index in range(30):
        split_name = "test" if index < 6 else "train"
        save_image(make_photo(index), Path(f"x/{split_name}/{index % 2}/{index}.png"))
    save_image(ImageOps.mirror(make_photo(0)), Path("x/train/0/duplicate.jpg"))
    split = create_splitter("x").split(0)
    assert get_split_names(split)["train/0/duplicate.jpg"] == "left_out"
    assert len(split.splits["test"]) == 6
    assert "Left out 1 training image(s)" in "".join(split.notes)


def write_label_table(root, header, format_row, row_count=40):
    make_class_directories(root, {"p": row_count})
    rows = (f"p/{index}.png,{format_row(index)}" for index in range(row_count))
    (root / "t.csv").write_text("\n".join([header, *rows]))
    return root / "t.csv"


@pytest.fixture(scope="module")
def patient_splitter(tmp_path_factory):
    """A splitter for a table with two images per patient, and rows 35 to 39 for validation."""

    def format_row(index):
        return f"{index // 2 % 2},P{index // 2},{'valid' if index >= 35 else 'train'},{index}"

    root = tmp_path_factory.mktemp("patients")
    return create_splitter(
        write_label_table(root, "path,label,Patient ID,partition,age", format_row)
    )


@pytest.fixture(scope="module")
def patient_folds(patient_splitter):
    """The split name of each image, for each of three folds."""
    return [get_split_names(patient_splitter.split(0, 3, fold)) for fold in range(3)]


def test_unused_column_reported(patient_splitter):
    assert "not used: age" in patient_splitter.notes[0]


def test_folds_keep_groups_together(patient_folds):
    for split_names in patient_folds:
        for index in range(0, 34, 2):
            assert split_names[f"p/{index}.png"] == split_names[f"p/{index + 1}.png"]


def test_folds_exclude_predefined_validation_split(patient_folds):
    for split_names in patient_folds:
        actual = [split_names[f"p/{index}.png"] for index in (34, 35, 39)]
        assert actual == ["left_out", "set_aside", "set_aside"]


def test_folds_validate_each_image_once(patient_folds):
    val_images = [
        name
        for split_names in patient_folds
        for name, split_name in split_names.items()
        if split_name == "val"
    ]
    assert len(val_images) == len(set(val_images)) == 34


def test_single_group_per_class_raises():
    path = write_label_table(Path("x"), "path,label,site", lambda index: f"{index % 2},{index % 2}")
    with pytest.raises(UserError, match="too few"):
        create_splitter(path, group_column="3").split(0)


@pytest.fixture(scope="module")
def random_fold_assignments():
    """Labels, groups, fold count and fold indices for 30 datasets of 150 unequal groups."""
    rng, assignments = np.random.RandomState(0), []
    for seed in range(30):
        group_sizes, fold_count = rng.choice([1, 1, 2, 3, 12], 150), rng.randint(2, 7)
        groups = np.repeat(np.arange(150), group_sizes)
        labels = np.where(rng.rand(len(groups)) < 0.1, 2, groups % 2)
        fold_indices = assign_grouped_folds(
            labels.tolist(), groups.tolist(), list(map(str, groups)), fold_count, seed
        )
        assignments.append((labels, groups, fold_count, fold_indices))
    return assignments


def test_grouped_folds_assign_one_fold_per_group(random_fold_assignments):
    for _, groups, _, fold_indices in random_fold_assignments:
        assert len(set(zip(groups, fold_indices, strict=True))) == 150


def test_grouped_folds_balance_image_counts(random_fold_assignments):
    for labels, _, fold_count, fold_indices in random_fold_assignments:
        for label in (0, 1):
            fractions = np.bincount(fold_indices[labels == label]) / sum(labels == label)
            assert fractions == pytest.approx(1 / fold_count, abs=0.06)


def compute_first_fold(image_count, seed):
    indices = list(range(image_count))
    labels = [index % 5 for index in indices]
    fold_indices = assign_grouped_folds(labels, indices, list(map(str, indices)), 5, seed)
    return set(np.flatnonzero(fold_indices == 0))


def test_grouped_folds_stable_after_adding_images():
    for seed in range(20):
        original_fold = compute_first_fold(300, seed)
        assert len(original_fold) == 60
        assert len(original_fold & compute_first_fold(320, seed)) >= 54


def test_grouped_folds_depend_on_seed():
    assert len(compute_first_fold(300, 0) & compute_first_fold(300, 1)) < 25
