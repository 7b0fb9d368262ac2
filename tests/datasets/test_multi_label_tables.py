"""Tests for reading and splitting data with any number of labels for each image."""

import json
from pathlib import Path

import numpy as np
import pytest

from mscvit_mm import UserError
from mscvit_mm.datasets.labels import encode_multi_hot
from mscvit_mm.datasets.sources.in_memory import save_as_table
from mscvit_mm.datasets.splitting.folds import assign_grouped_folds
from tests.helpers import create_splitter, find_samples, get_split_names, make_photo, save_image

LABELS = [("a", "b"), ("b",), (), ("a", "c"), ("b", "c"), ("a",)]


@pytest.fixture(autouse=True)
def _write_images():
    for index in range(len(LABELS)):
        save_image(make_photo(index), Path(f"{index}.png"))


def write_table(header, cells, name="table.csv"):
    lines = [f"path,{header}", *(f"{index}.png,{cell}" for index, cell in enumerate(cells))]
    Path(name).write_text("\n".join(lines))
    return name


def read_labels(table, **options):
    return [sample.label for sample in find_samples(table, **options).entries]


@pytest.mark.parametrize(
    ("header", "format_cell"),
    [
        ("Finding Labels", "|".join),
        ("label", "; ".join),
        ("label", lambda label: f'"{list(label)}"'),
        ("label", lambda label: str(np.array(label))),
        (" a, b, c", lambda label: ",".join(f" {int(name in label)}" for name in "abc")),
        ("a,b,c", lambda label: ",".join("1" * (name in label) or "0.0" for name in "abc")),
    ],
)
def test_unambiguous_table_is_multi_label(header, format_cell):
    assert read_labels(write_table(header, map(format_cell, LABELS))) == LABELS


@pytest.mark.parametrize("separator", [" ", ", "])
def test_ambiguous_separator_requires_flag(separator):
    table = write_table("label", (f'"{separator.join(label)}"' for label in LABELS))
    with pytest.raises(UserError, match="--multi-label"):
        read_labels(table)
    assert read_labels(table, multi_label=True) == LABELS
    assert read_labels(table, multi_label=False)[0] == f"a{separator}b"


@pytest.mark.parametrize(
    ("header", "cells"),
    [("Target", ["16 0", "7 1 0", "1"]), ("tags", ["clear primary", "partly_cloudy", "primary"])],
)
def test_spaces_separate_numbers_and_snake_case_tags(header, cells):
    expected = [tuple(sorted(cell.split())) for cell in cells]
    assert read_labels(write_table(header, cells)) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["hot dog", "dog", "golden retriever", "labrador retriever"],
        ["red apple", "green apple", "red pepper", "green pepper", "red grape", "green grape"],
        ["[other]", "cat", "[3]"],
        ["3 + 4", "4 + 3", "3 + 3", "4 + 4"],
        ["bird|crow", "bird|wren", "fish|carp"],
    ],
)
def test_compound_class_names_stay_single_labels(cells):
    assert read_labels(write_table("label", cells)) == cells


def test_label_studio_export_distinguishes_no_label_from_unlabeled():
    tasks = [
        {
            "data": {"image": f"{index}.png"},
            "annotations": [{"result": [{"value": {"choices": c}}]}],
        }
        for index, c in enumerate(LABELS)
    ]
    tasks[-1]["annotations"] = []
    Path("export.json").write_text(json.dumps(tasks))
    assert read_labels("export.json") == LABELS[:-1]


@pytest.mark.parametrize(
    "cells", [["[1 0 1]", "[0 0 0]"], ['"[1.0, 0, 1]"', '"[0, 0, 0]"'], ["1 0 1", "0 0 0"]]
)
def test_vectors_become_class_indices(cells):
    assert read_labels(write_table("labels", cells)) == [("0", "2"), ()]


def test_copies_in_class_directories_are_merged():
    for path, seed in (("cat/1", 1), ("dog/1", 1), ("cat/2", 2), ("dog/2", 3)):
        save_image(make_photo(seed), Path(f"data/{path}.png"))
    assert read_labels("data", multi_label=True) == [("cat", "dog"), ("cat",), ("dog",)]


def test_label_in_file_name_is_not_group():
    lines = ["path,labels"]
    for index in range(120):
        save_image(make_photo(index), Path(path := f"{'abcdefghij'[index % 10]}_{index}.png"))
        lines.append(f"{path},c{index % 10}|c{index % 7}")
    Path("table.csv").write_text("\n".join(lines))
    assert len(set(create_splitter("table.csv").groups)) > 100


def test_rows_of_one_image_are_merged():
    Path("rows.csv").write_text("path,label\n0.png,red light\n0.png,red car\n1.png,red car")
    assert read_labels("rows.csv", multi_label=True) == [("red car", "red light"), ("red car",)]


def test_held_out_table_keeps_names_with_spaces():
    write_table("label", ["No Finding", "Mass|Fluid", "Fluid"], "train.csv")
    Path("val.csv").write_text("path,label\n4.png,No Finding\n5.png,Mass")
    assert read_labels("train.csv")[-2:] == [("No Finding",), ("Mass",)]


def test_blank_test_split_is_unlabeled():
    table = write_table("label,split", ["a|b,train", ",train", "b,train", ",test", ",test"])
    assert read_labels(table) == [("a", "b"), (), ("b",)]


def test_uncertain_indicator_is_refused():
    table = write_table("a,b,c", ["1,1,0", "0,1,1", "-1,0,0"])
    with pytest.raises(UserError, match="row 4"):
        read_labels(table, label_column="a,b,c")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([["a", "b"], {"b"}, [], None], [("a", "b"), ("b",), ()]),
        (np.array([[1, 1, 0], [0, 0, 1], [0, 0, 0]]), [("0", "1"), ("2",), ()]),
        (np.eye(2), ["0", "1"]),
    ],
)
def test_python_labels(labels, expected):
    pairs = ((f"{index}.png", label) for index, label in enumerate(labels))
    assert read_labels(save_as_table(pairs, Path("run"))) == expected


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_stratified_over_labels(seed):
    rng = np.random.default_rng(seed)
    indicators = rng.random((600, 12)) < np.geomspace(0.02, 0.6, 12)
    labels = [tuple(np.flatnonzero(row).tolist()) for row in indicators]
    folds = assign_grouped_folds(labels, range(600), list(map(str, range(600))), 5, seed)
    for fold in range(5):
        counts = encode_multi_hot(labels, 12)[folds == fold].sum(0)
        np.testing.assert_allclose(counts, indicators.sum(0) / 5, rtol=0.12, atol=1)


def test_split_keeps_groups_and_duplicates_together():
    cells = []
    for index in range(40):
        save_image(make_photo(min(index, 33)), Path(f"{index}.png"))
        cells.append(f"{'|'.join(LABELS[index // 2 % 6])},v{index // 2}")
    splitter = create_splitter(write_table("label,video_id", cells))
    for seed in range(4):
        splits = get_split_names(splitter.split(seed))
        assert all(splits[f"{index}.png"] == splits[f"{index ^ 1}.png"] for index in range(40))
        assert len({splits[f"{index}.png"] for index in range(33, 40)}) == 1
        assert "val" in splits.values()
