"""Tests for reading custom datasets from class directories and label tables."""

import unicodedata
from collections import Counter

import numpy as np
import pytest

from mscvit_mm import UserError
from mscvit_mm.datasets import OwnImages
from mscvit_mm.datasets.inspection import check_images
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.splitting.folds import assign_folds
from mscvit_mm.datasets.splitting.splitter import Splitter, format_split_summary
from tests.helpers import (
    find_samples,
    get_split_names,
    make_class_directories,
    make_noisy_image,
    run_cli,
    save_image,
)

DUPLICATE_NAMES = ("a/x.png", "a/y.bmp", "b/z.png")


def load_checked_images(source, **options):
    return check_images(find_samples(source), EvalTransform(8, 8), **options)


def count_images(source):
    """Return the image count of each (split, label) pair in `source`."""
    return Counter((entry.split, entry.label) for entry in load_checked_images(source).entries)


@pytest.mark.parametrize(
    ("train_name", "val_name"),
    [
        ("train", "val"),
        ("Train", "valid"),
        ("train", "Validation"),
        ("seg_train", "val set"),
        ("trainset", "valset"),
    ],
)
def test_class_missing_from_val_keeps_index(tmp_path, train_name, val_name):
    make_class_directories(tmp_path / "x" / train_name, {"a": 2, "b": 2, "c": 2})
    make_class_directories(tmp_path / "x" / val_name, {"a": 1, "c": 1}, seed=1)
    manifest = Splitter(load_checked_images(tmp_path / "x")).split(seed=0)
    manifest.write(tmp_path / "split.json")
    dataset = OwnImages(tmp_path / "split.json", data_root=tmp_path / "x", split="val")
    assert dataset.listing.labels.tolist() == [0, 2]


def test_class_only_in_val_raises(tmp_path):
    make_class_directories(tmp_path / "train", {"a": 2, "b": 2})
    make_class_directories(tmp_path / "val", {"a": 1, "stranger": 1})
    with pytest.raises(UserError, match="stranger"):
        load_checked_images(tmp_path)


def test_train_is_valid_class_name(tmp_path):
    make_class_directories(tmp_path, {"bus": 2, "train": 2})
    assert load_checked_images(tmp_path).classes == ["bus", "train"]


def test_split_directory_among_class_directories_raises(tmp_path):
    make_class_directories(tmp_path, {"bus": 2, "train": 2})
    make_class_directories(tmp_path / "train", {"a": 1, "b": 1})
    with pytest.raises(UserError, match="mixes split directories"):
        load_checked_images(tmp_path)


def test_class_names_match_directory_names(tmp_path):
    names = ["1", "2", "10", "café au lait", "猫"]
    make_class_directories(tmp_path / "train", dict.fromkeys(names, 1))
    make_class_directories(tmp_path / "val", {unicodedata.normalize("NFD", names[3]): 1})
    assert load_checked_images(tmp_path).classes == names


def test_class_directories_are_read_recursively(tmp_path):
    make_class_directories(tmp_path, {"a": 1, "b": 1, "b/deep": 2})
    assert count_images(tmp_path) == {("train", "a"): 1, ("train", "b"): 3}


def test_non_dataset_files_are_ignored(tmp_path):
    make_class_directories(
        tmp_path, {"a": 1, "b": 1, "b/deep": 2, ".ipynb_checkpoints": 1, "__MACOSX/a": 1}
    )
    for name in ("a/._0.jpg", "a/.DS_Store", "a/Thumbs.db", "a/notes.txt", "LICENSE.txt"):
        (tmp_path / name).write_text("no image")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "a/self.png").symlink_to("self.png")
    (tmp_path / "empty").mkdir()
    assert count_images(tmp_path) == {("train", "a"): 1, ("train", "b"): 3}


@pytest.fixture
def corrupt_dataset(tmp_path):
    """A dataset with six readable and three unreadable images."""
    make_class_directories(tmp_path, {"a": 3, "b": 3})
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "a/phone.heic").write_bytes(b"ftypheic")
    (tmp_path / "b/cut.png").write_bytes((tmp_path / "b/0.png").read_bytes()[:300])
    return tmp_path


def test_unreadable_images_are_all_reported(corrupt_dataset):
    with pytest.raises(UserError, match=r"(?s)empty\.jpg.*phone\.heic.*cut\.png"):
        load_checked_images(corrupt_dataset)


def test_skip_unreadable_drops_images(corrupt_dataset):
    images = load_checked_images(corrupt_dataset, skip_unreadable=True)
    assert len(images.entries) == 6
    assert sum("Skipped" in note for note in images.notes) == 3


@pytest.fixture
def splitter(tmp_path):
    """A splitter for a dataset in which all `DUPLICATE_NAMES` contain the same image."""
    make_class_directories(tmp_path, {"a": 8, "b": 8})
    for name in DUPLICATE_NAMES:
        save_image(make_noisy_image((9, 9, 9), 99), tmp_path / name)
    return Splitter(load_checked_images(tmp_path))


def test_duplicates_share_split(splitter):
    split_names = [get_split_names(splitter.split(seed)) for seed in range(30)]
    splits_per_seed = [{names[name] for name in DUPLICATE_NAMES} for names in split_names]
    assert all(len(splits) == 1 for splits in splits_per_seed)
    assert {"val"} in splits_per_seed


def test_duplicates_across_classes_are_reported(splitter):
    assert "more than one class: a/x.png, a/y.bmp, b/z.png" in format_split_summary(
        splitter.split(0), "x"
    )


def test_split_directories_inside_classes(tmp_path):
    make_class_directories(
        tmp_path, {"a/train": 2, "a/Test": 1, "b/blood test": 2, "b/day 1/val_2": 1}
    )
    expected = {("train", "a"): 2, ("test", "a"): 1, ("train", "b"): 2, ("val", "b"): 1}
    assert count_images(tmp_path) == expected


@pytest.mark.parametrize(
    ("mask_template", "exclude_pattern"),
    [("{}.bmp", "*.bmp"), ("{}_mask.png", "*mask*"), ("{}_gt.png", "*_gt.*")],
)
def test_masks_require_exclude(tmp_path, mask_template, exclude_pattern):
    make_class_directories(tmp_path, {"a": 3, "b": 3})
    for index in range(3):
        save_image(make_noisy_image((0, 0, 0), index), tmp_path / "a" / mask_template.format(index))
    with pytest.raises(UserError, match=r"(?s)3 pair.*--exclude"):
        find_samples(tmp_path)
    assert len(find_samples(tmp_path, exclude=[exclude_pattern]).entries) == 6


def test_class_names_differing_in_case_raise(tmp_path):
    with pytest.raises(UserError, match="'Cat', 'cat'"):
        find_samples(make_class_directories(tmp_path, {"Cat": 1, "cat": 1, "dog": 1}))


def test_output_directories_are_not_classes(tmp_path, trained_run):
    make_class_directories(tmp_path, {"a": 1, "b": 1})
    run_cli("test", trained_run / "model.pth", "--work-dir", "out", "--show-dir", "drawn")
    assert load_checked_images(tmp_path).classes == ["a", "b"]


def test_folds_are_stratified():
    rng = np.random.RandomState(0)
    for seed in range(50):
        counts, fold_count = rng.choice([1, 2, 7, 20, 400], 6), rng.randint(2, 8)
        labels = rng.permutation(np.repeat(np.arange(6), counts))
        fold_indices = assign_folds(labels, fold_count, seed)
        for label, count in enumerate(counts):
            fold_sizes = [
                np.sum((fold_indices == fold) & (labels == label)) for fold in range(fold_count)
            ]
            assert sum(fold_sizes) == (count if count > 1 else 0)
            assert max(fold_sizes) - min(fold_sizes) <= 1


@pytest.mark.parametrize(
    ("counts", "message"),
    [({"a": 3}, "two classes"), ({"a": 1, "b": 1}, "too few"), ({}, "no class directories")],
)
def test_insufficient_data_raises(tmp_path, counts, message):
    with pytest.raises(UserError, match=message):
        Splitter(load_checked_images(make_class_directories(tmp_path, counts))).split(seed=0)


@pytest.fixture
def read_table(tmp_path):
    """A function that writes a table and returns its (file name, label, split) tuples."""
    make_class_directories(tmp_path, {"my pics": 2})

    def read_table_text(text, name="labels.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        entries = find_samples(tmp_path / name).entries
        return [(entry.path[-5:], entry.label, entry.split) for entry in entries]

    return read_table_text


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nmy pics/0.png,7\nmy pics/1.png,8\n",
        "my pics/0.png,7\nmy pics/1.png,8",
        "\ufeffPATH;Label\r\n\r\nmy pics\\0.png;7\r\n;\r\nmy pics/1.png ; 8\r\n",
        'My flowers\n\nid,class,File Name,\n1,7,"my pics/0.png",\n2, "8",my pics/1.png,\n',
        "sep=;\npath;label\nmy pics/0.png;7\npath;label\nmy pics/1.png;8\n",
        "my pics/0.png\t7\rmy pics/1.png\t8\r",
    ],
)
def test_csv_dialects(read_table, text):
    assert read_table(text) == [("0.png", "7", "train"), ("1.png", "8", "train")]


def test_nfd_path_resolves(read_table, tmp_path):
    save_image(make_noisy_image((9, 9, 9), 0), tmp_path / "é.png")
    assert read_table(unicodedata.normalize("NFD", "é.png,é")) == [("é.png", "é", "train")]


def test_split_column(read_table):
    rows = read_table("path,label,split\nmy pics/0.png,a,Train\nmy pics/1.png,a,valid\n")
    assert [split for _, _, split in rows] == ["train", "val"]


@pytest.fixture
def meta_directory(tmp_path):
    """An mmpretrain meta/ directory with val.txt and classes.txt."""
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/val.txt").write_text("my pics/1.png 0\n")
    (tmp_path / "meta/classes.txt").write_text("cat\ndog\n")


def test_mmpretrain_annotation_list(read_table, meta_directory):
    rows = read_table("\ufeffmy pics/0.png  1\r\n\r\n", "meta/train.txt")
    assert rows == [("0.png", "dog", "train"), ("1.png", "cat", "val")]


def test_annotation_list_requires_class_index(read_table, meta_directory):
    with pytest.raises(UserError, match="row 3"):
        read_table("my pics/0.png 1\n\nmy pics/1.png\n", "meta/train.txt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n\nmy pics/0.png,\n", "no labels"),
        ("path,label\nmy pics/0.png,a\ngone.png,b\n", "row 3: no file 'gone.png'"),
        ("path,label\nmy pics/0.png,a,b\n", "row 2: 3 cells"),
        ('path,label\nmy pics/0.png,"a\nmy pics/1.png,b\n', "row 2"),
        ("my pics/0.png,Cat\nmy pics/1.png,cat\n", "'Cat', 'cat'"),
        (bytes(range(256)), "not UTF-8 text"),
        ("path,label\n", "no images"),
    ],
)
def test_invalid_table_raises(read_table, text, message):
    with pytest.raises(UserError, match=message):
        read_table(text)
