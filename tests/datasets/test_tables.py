"""Tests for reading label tables in the formats that other tools export."""

import json
from pathlib import Path

import openpyxl
import pytest

from mscvit_mm import UserError
from tests.helpers import find_samples, make_noisy_image, save_image

CLASS_NAMES = ("ant", "bée", "cod")
EXPECTED_SAMPLES = [(f"p{i}", CLASS_NAMES[i % 3]) for i in range(12)]


def write_images(directory, indices=range(12)):
    """Write the images `x/DIRECTORY/pINDEX.jpg`."""
    for index in indices:
        save_image(
            make_noisy_image((99, 99, 99), index, (4, 4)), Path("x", directory, f"p{index}.jpg")
        )


def write_table(header, format_row, name="labels.csv", encoding="utf-8", indices=range(12)):
    """Write `x/NAME` with one `format_row(index, label)` line per index and return its path."""
    lines = [header] * bool(header) + [format_row(i, CLASS_NAMES[i % 3]) for i in indices]
    Path("x", name).write_text("\n".join(lines), encoding=encoding)
    return f"x/{name}"


def read_samples(source, **options):
    """Return the (file stem, label) pair of each sample in `source`."""
    entries = find_samples(source, **options).entries
    return [(Path(entry.path).stem, entry.label) for entry in entries]


def format_one_hot(label):
    return ", ".join(str(int(label == name)) for name in CLASS_NAMES)


@pytest.mark.parametrize(
    ("header", "format_row"),
    [
        ("id,breed", lambda i, label: f"p{i},{label}"),
        (",photo,breed", lambda i, label: f"{i},p{i}.jpg,{label}"),
        ("Export of 3 May, all,\n\nfile;kind", lambda i, label: f"P{i}.JPG;{label}"),
        ("filename, ant, bée, cod", lambda i, label: f"p{i}.jpg, {format_one_hot(label)}"),
        (
            "image,label_1,label_2,label",
            lambda i, label: f"p{i}.jpg,ant,{CLASS_NAMES[i % 2]},{label}",
        ),
        ("path,label", lambda i, label: f"C:\\data\\train\\p{i}.jpg,{label}"),
        (
            "annotator,choice,id,image",
            lambda i, label: f"1,{label},{i},/data/upload/3/0a1b2c3d-p{i}.jpg",
        ),
        ("choice,image", lambda i, label: f"{label},/data/local-files/?d=my%20train/p{i}.jpg"),
        ("", lambda i, label: f"train/p{i}.jpg   {label}"),
    ],
)
def test_column_detection(header, format_row):
    write_images("train")
    assert read_samples(write_table(header, format_row)) == EXPECTED_SAMPLES


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_excel_text_encodings(encoding):
    write_images("images")
    table = write_table("path\tlabel", lambda i, label: f"p{i}.jpg\t{label}", "l.txt", encoding)
    assert read_samples(table, encoding=None if "utf" in encoding else encoding) == EXPECTED_SAMPLES


def test_excel_workbook():
    write_images("images")
    workbook = openpyxl.Workbook()
    for row in [["My bugs"], [], ["Image", "Class"], *EXPECTED_SAMPLES]:
        workbook.active.append(row)
    workbook.save("x/labels.xlsx")
    assert read_samples("x/labels.xlsx") == EXPECTED_SAMPLES


def test_label_studio_json():
    write_images("images")
    tasks = [
        dict(
            data=dict(image=f"{name}.jpg"),
            annotations=[dict(result=[dict(value=dict(choices=[label]))])],
        )
        for name, label in EXPECTED_SAMPLES
    ]
    Path("x/export.json").write_text(json.dumps(tasks))
    assert read_samples("x/export.json") == EXPECTED_SAMPLES


@pytest.mark.parametrize(
    ("name", "header", "format_row"),
    [
        (
            "metadata.jsonl",
            "",
            lambda i, label: json.dumps(dict(file_name=f"p{i}.jpg", label=label)),
        ),
        (
            "_classes.csv",
            "filename, ant, bée, cod",
            lambda i, label: f"p{i}.jpg, {format_one_hot(label)}",
        ),
    ],
)
def test_table_per_split_directory(name, header, format_row):
    for split, indices in (("train", range(9)), ("valid", range(9, 12))):
        write_images(split, indices)
        write_table(header, format_row, f"{split}/{name}", indices=indices)
    assert read_samples("x") == EXPECTED_SAMPLES
    assert [entry.split for entry in find_samples("x").entries] == ["train"] * 9 + ["val"] * 3


@pytest.fixture
def kaggle_layout():
    """Kaggle's image directories and train.csv, without test.csv."""
    write_images("train_images")
    write_images("test_images", range(3))
    write_table("id,label", lambda i, label: f"p{i},{label}", "train.csv")


def test_kaggle_unlabeled_test_table_is_skipped(kaggle_layout):
    write_table("id", lambda i, label: f"p{i}", "test.csv", indices=range(3))
    assert read_samples("x") == EXPECTED_SAMPLES
    assert "test.csv has no labels" in find_samples("x").notes[-1]


def test_kaggle_labeled_test_table_is_read(kaggle_layout):
    write_table("id,label", lambda i, label: f"p{i},{label}", "test.csv", indices=range(3))
    entries = find_samples("x/train.csv").entries
    directory_splits = {(Path(entry.path).parent.name, entry.split) for entry in entries}
    assert directory_splits == {("train_images", "train"), ("test_images", "test")}


def test_unlabeled_rows_are_counted():
    write_images(".")
    table = write_table(
        "path,label", lambda i, label: f"p{i}.jpg,{('NA', '#N/A', '')[i] if i < 3 else label}"
    )
    assert read_samples(table) == EXPECTED_SAMPLES[3:]
    assert "3 row(s)" in find_samples(table).notes[-1]


@pytest.mark.parametrize(
    ("column_name", "true_split"), [("is_valid", "val"), ("is_training_image", "train")]
)
def test_boolean_split_column(column_name, true_split):
    write_images(".")
    table = write_table(f"path,label,{column_name}", lambda i, label: f"p{i}.jpg,{label},{i < 3}")
    entries = find_samples(table).entries
    assert [entry.split == true_split for entry in entries] == [True] * 3 + [False] * 9


@pytest.mark.parametrize(
    ("header", "format_row", "message", "options"),
    [
        (
            "lesion_id,image_id,dx,age",
            lambda i, label: f"l{i},p{i},{label},{i}",
            "3 dx",
            {"label_column": "dx"},
        ),
        ("", lambda i, label: f"a/p{i}.jpg  {i % 2}  {label}", "no header", {"label_column": "3"}),
        (
            "path,ant,bée,cod,by",
            lambda i, label: f"p{i}.jpg,{format_one_hot(label)},me",
            "no unambiguous label column",
            {"label_column": "2,3,4"},
        ),
        (
            "path,label,set",
            lambda i, label: f"p{i}.jpg,{label},{i % 2}",
            "not train",
            {"split_column": "none"},
        ),
        (
            "before,after,label",
            lambda i, label: f"p{i}.jpg,p{11 - i}.jpg,{label}",
            "--path-column",
            {"path_column": "1"},
        ),
    ],
)
def test_ambiguous_column_requires_flag(header, format_row, message, options):
    write_images("a")
    table = write_table(header, format_row)
    with pytest.raises(UserError, match=message):
        read_samples(table)
    assert read_samples(table, **options) == EXPECTED_SAMPLES


@pytest.mark.parametrize(
    ("header", "format_row", "message"),
    [
        ("path,ant,bée,cod", lambda i, label: f"p{i}.jpg,1,{int(i == 3)},0", "row 5: expected one"),
        ("path,label", lambda i, label: f"p{i // 2}.jpg,{label}", "one label for each"),
        ("path,label", lambda i, label: f"p{i}.jpg,{'0' * (i % 2)}{i % 3}", "Use one spelling"),
    ],
)
def test_conflicting_labels_raise(header, format_row, message):
    write_images("a")
    table = write_table(header, format_row)
    with pytest.raises(UserError, match=message):
        read_samples(table)


def test_ambiguous_image_name_requires_exclude():
    write_images("a")
    write_images("b", [4])
    table = write_table("id,label", lambda i, label: f"p{i},{label}")
    message = r"row 6: 'p4' matches multiple files: a/p4\.jpg, b/p4\.jpg"
    with pytest.raises(UserError, match=message):
        read_samples(table)
    assert read_samples(table, exclude=["b"]) == EXPECTED_SAMPLES


@pytest.fixture
def sharded_layout():
    """Images in the directories part_1 and part_2, labeled by one table."""
    write_images("part_1", range(6))
    write_images("part_2", range(6, 12))
    write_table("image_id,label", lambda i, label: f"p{i},{label}", "skin_metadata.csv")


def test_shard_directories_are_not_classes(sharded_layout):
    assert read_samples("x") == EXPECTED_SAMPLES


def test_table_conflicting_with_class_directories_raises(sharded_layout):
    Path("x/part_1").rename("x/Monday")
    with pytest.raises(UserError, match="different labels"):
        read_samples("x")


def test_utf8_labels_are_preserved():
    write_images(".")
    table = write_table("path,label", lambda i, label: f"p{i}.jpg,{'猫狗α'[i % 3]}")
    assert {label for _, label in read_samples(table)} == set("猫狗α")


def test_table_metadata_merges_into_class_directories():
    write_images("train/a", range(5))
    write_images("train/b", range(5, 9))
    write_images("test/a", range(9, 11))
    # The row for p11.jpg is stale: that file does not exist.
    write_table(
        "file,patient,is_valid", lambda i, label: f"p{i}.jpg,{i // 2},{'YN'[i > 1]}", "metadata.csv"
    )
    metadata = {Path(entry.path).stem: entry[1:] for entry in find_samples("x").entries}
    assert metadata["p0"] == ("a", "val", ("patient=0",))
    assert metadata["p10"] == ("a", "test", ("patient=5",))


@pytest.mark.parametrize(
    ("header", "format_row"),
    [
        (
            "file,label,split",
            lambda i, label: f"p{i % 6}.jpg,{label},{'train' if i < 6 else 'test'}",
        ),
        ("file,label", lambda i, label: f"{'train' if i < 6 else 'test'}/p{i % 6}.jpg,{label}"),
    ],
    ids=["split_column", "split_in_path"],
)
def test_row_resolves_to_file_in_same_split(header, format_row):
    write_images("train", range(6))
    write_images("test", range(6))
    table = write_table(header, format_row)
    assert all(Path(entry.path).parent.name == entry.split for entry in find_samples(table).entries)


def test_held_out_table_requires_same_label_column():
    write_images("images")
    write_table(
        "file,view,target",
        lambda i, label: f"p{i}.jpg,{i % 2},{i % 3}",
        "train.csv",
        indices=range(9),
    )
    write_table("file,view", lambda i, label: f"p{i}.jpg,{i % 2}", "test.csv", indices=range(9, 12))
    assert len(read_samples("x/train.csv")) == 9


@pytest.mark.parametrize("header", ["file,group,sex", "file,cancer,implant"])
def test_label_column_is_not_inferred_by_elimination(header):
    write_images(".")
    table = write_table(header, lambda i, label: f"p{i}.jpg,{int(i < 3)},{int(i == 5)}")
    with pytest.raises(UserError, match="--label-column"):
        read_samples(table)
