"""Tests of dataset layouts as they are distributed, and of the advice in their refusals."""

from collections import Counter

import numpy as np
import openpyxl
import pytest
from PIL import Image

from mscvit_mm import UserError
from mscvit_mm.datasets.inspection import check_images
from mscvit_mm.datasets.io.decode import read_image
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.sources.arrays import convert_array_file
from mscvit_mm.datasets.transforms.loading import LoadTestImage
from tests.helpers import MaliciousPickle, find_samples, make_class_directories, save_image


def count_splits(source, **options):
    return Counter(entry.split for entry in find_samples(source, **options).entries)


def get_labels(source, **options):
    return {entry.label for entry in find_samples(source, **options).entries}


def write_table(path, header, rows, encoding="utf-8"):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    path.write_text("\n".join(lines), encoding=encoding)
    return path


@pytest.fixture
def names(tmp_path):
    """The names of 20 images in `tmp_path / 'images'`."""
    make_class_directories(tmp_path, {"images": 20})
    return [f"{index}.png" for index in range(20)]


def test_wrapper_directory_is_named(tmp_path):
    make_class_directories(tmp_path / "Signs", {"stop": 12, "yield": 12})
    make_class_directories(tmp_path, {"Preview": 2})
    with pytest.raises(UserError, match="Signs looks like a dataset"):
        find_samples(tmp_path)
    assert get_labels(tmp_path / "Signs") == {"stop", "yield"}


@pytest.mark.parametrize("name", ["Test_Images", "masks"])
def test_advised_exclusion_removes_false_class(tmp_path, name):
    make_class_directories(tmp_path, {"cat": 3, "dog": 3})
    save_image(Image.new("L", (8, 8)), tmp_path / name / "other.png")
    with pytest.raises(UserError, match=f"--exclude '{name}'"):
        find_samples(tmp_path)
    assert get_labels(tmp_path, exclude=[name]) == {"cat", "dog"}


@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("valid", "invalid"), ("train", "bus")])
def test_ambiguous_names_stay_classes(tmp_path, classes):
    assert get_labels(make_class_directories(tmp_path, dict.fromkeys(classes, 3))) == set(classes)


def test_mask_directory_is_ignored(tmp_path):
    for label in ("nut", "bolt"):
        make_class_directories(tmp_path / label, {"photos": 3, "ground_truth": 3})
    assert {entry.path.split("/")[-2] for entry in find_samples(tmp_path).entries} == {"photos"}


def test_no_label_directory_is_unlabeled(tmp_path):
    samples = find_samples(make_class_directories(tmp_path, {"a": 2, "b": 2, "Unlabeled": 3}))
    assert (len(samples.entries), len(samples.unlabeled_entries)) == (4, 3)


def test_split_lists_apply_to_class_directories(tmp_path):
    make_class_directories(tmp_path, {"a": 5, "b": 5})
    (tmp_path / "val_list.txt").write_text("a/0.png\nb/0.png\n")
    (tmp_path / "test_list.txt").write_text("a/1.png\na/2.png\nb/1.png\n")
    assert count_splits(tmp_path) == {"train": 5, "val": 2, "test": 3}


def test_numbered_folds_are_not_mixed(tmp_path, names):
    rows = [(name, index % 2) for index, name in enumerate(names)]
    for fold, (val, train) in enumerate([(rows[:4], rows[4:]), (rows[-6:], rows[:-6])]):
        write_table(tmp_path / f"fold{fold}_train.csv", "file,label", train)
        write_table(tmp_path / f"fold{fold}_val.csv", "file,label", val)
    assert count_splits(tmp_path / "fold1_train.csv") == {"train": 14, "val": 6}


def test_continuous_label_requires_flag(tmp_path, names):
    rows = [(name, 1.25 + index) for index, name in enumerate(names)]
    table = write_table(tmp_path / "weights.csv", "file,grams", rows)
    with pytest.raises(UserError, match="continuous"):
        find_samples(table)
    assert len(get_labels(table, label_column="grams")) == 20


@pytest.mark.parametrize(("encoding", "label"), [("cp1251", "роза"), ("shift_jis", "猫")])
def test_legacy_encoding_requires_flag(tmp_path, names, encoding, label):
    rows = [(name, (label, "x")[index % 2]) for index, name in enumerate(names)]
    table = write_table(tmp_path / "labels.csv", "file,label", rows, encoding)
    with pytest.raises(UserError, match="--encoding"):
        find_samples(table)
    assert get_labels(table, encoding=encoding) == {label, "x"}


@pytest.fixture
def workbook(names):
    """A sheet of notes, and a sheet of labels in which each patient's two cells are merged."""
    book = openpyxl.Workbook()
    book.active.append(["Exported from the laboratory system"])
    sheet = book.create_sheet("Labels")
    sheet.append(["file", "label", "patient"])
    for index, name in enumerate(names):
        sheet.append([name, "ab"[index // 2 % 2], f"P{index // 2}"])
    for row in range(2, 22, 2):
        sheet.merge_cells(f"C{row}:C{row + 1}")
    return book


def test_workbook_merged_cells_keep_groups(tmp_path, workbook):
    workbook.save(tmp_path / "labels.xlsx")
    entries = find_samples(tmp_path / "labels.xlsx").entries
    assert list(Counter(entry.groups for entry in entries).values()) == [2] * 10


def test_workbook_with_distant_formatted_cell(tmp_path, workbook):
    workbook["Labels"]["XFD1048576"].number_format = "0.00"
    workbook.save(tmp_path / "labels.xlsx")
    assert count_splits(tmp_path / "labels.xlsx") == {"train": 20}


def test_npz_keeps_splits_and_pixels(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(6, 12, 12, 3), dtype=np.uint8)
    labels = (np.arange(6) % 2)[:, None]
    arrays = {"train_images": images[:4], "train_labels": labels[:4]}
    np.savez(tmp_path / "x.npz", **arrays, test_images=images[4:], test_labels=labels[4:])
    entries = find_samples(convert_array_file(tmp_path / "x.npz", tmp_path / "run")).entries
    assert [entry.split for entry in entries] == ["train"] * 4 + ["test"] * 2
    assert np.array_equal([read_image(entry.path) for entry in entries], images)


def test_npz_is_never_unpickled(tmp_path):
    payload = np.array([MaliciousPickle(tmp_path / "created")], object)
    np.savez(tmp_path / "x.npz", train_images=payload, train_labels=np.zeros(1))
    with pytest.raises(UserError, match="plain arrays"):
        convert_array_file(tmp_path / "x.npz", tmp_path / "run")
    assert not (tmp_path / "created").exists()


def test_dim_images_get_full_contrast(tmp_path):
    for index, pixels in enumerate(np.random.default_rng(0).integers(2, 20, (8, 16, 16), np.uint8)):
        save_image(Image.fromarray(pixels), tmp_path / f"{index % 2}/{index}.png")
    images = check_images(find_samples(tmp_path), EvalTransform(size=(16, 16)))
    assert np.ptp(read_image(tmp_path / "0/0.png", values=images.eval_transform.values)) > 230


def test_decoded_dim_image_is_stretched():
    pixels = np.arange(16, dtype=np.uint8).repeat(48).reshape(16, 16, 3)
    transform = LoadTestImage(size=(16, 16), values=(0, 15, 8))
    assert np.array_equal(transform({"img": pixels})["img"], 17 * pixels)
