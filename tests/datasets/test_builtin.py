"""Tests for the built-in datasets, on small synthetic files in each dataset's real layout."""

import functools
import hashlib
import http.server
import json
import pickle
import shutil
import threading

import numpy as np
import pytest
import scipy.io

from mscvit_mm import UserError
from mscvit_mm.datasets import Cifar100Images
from mscvit_mm.datasets.adapter import build_dataset
from mscvit_mm.datasets.builtin.download import DownloadResource
from mscvit_mm.zoo import load_config
from tests.helpers import (
    COLORS,
    MaliciousPickle,
    make_cifar100,
    make_noisy_image,
    read_metrics,
    run_cli,
    run_cli_expecting_error,
    save_image,
)

# In every layout, even-indexed images are red and odd-indexed images are blue.
RED, BLUE = COLORS["red"], COLORS["blue"]


def make_image(index):
    return make_noisy_image(BLUE if index % 2 else RED, index, (32, 32))


def make_cifar10_dataset(root):
    directory = root / "cifar-10-batches-py"
    directory.mkdir()
    data = np.stack([make_image(0), make_image(1)]).transpose(0, 3, 1, 2).reshape(2, -1)
    files = {
        name: {"data": data, "labels": [3, 9]}
        for name in ["test_batch", *(f"data_batch_{i}" for i in range(1, 6))]
    }
    files["batches.meta"] = {"label_names": list("abcdefghij")}
    for name, content in files.items():
        numpy1_pickle = pickle.dumps(content, protocol=2).replace(b"numpy._core", b"numpy.core")
        (directory / name).write_bytes(numpy1_pickle)
    return ("d", "j"), 10, 2


def make_cifar100_dataset(root):
    make_cifar100(root, 6, 3)
    return ("c0", "c1"), 6, 3


def make_flowers102_dataset(root):
    for index in range(9):
        save_image(make_image(index), root / f"jpg/image_{index + 1:05d}.jpg")
    scipy.io.savemat(root / "imagelabels.mat", {"labels": np.uint8([[1, 102] * 4 + [1]])})
    ids = {"trnid": [1, 2, 3], "valid": [4, 5, 6], "tstid": [7, 8, 9]}
    scipy.io.savemat(root / "setid.mat", {name: np.uint16([row]) for name, row in ids.items()})
    return ("pink primrose", "blackberry lily"), 6, 3


def make_pets_dataset(root):
    rows = []
    for index in range(9):
        breed, label = ("yorkshire_terrier", 37) if index % 2 else ("Abyssinian", 1)
        save_image(
            make_image(index),
            root / f"images/{breed}_{index}.jpg",
            ("JPEG", "PNG", "GIF")[index % 3],
        )
        rows.append(f"{breed}_{index} {label} 1 1\n")
    (root / "images/Abyssinian_0.mat").touch()
    (root / "annotations").mkdir()
    (root / "annotations/trainval.txt").write_text("".join(rows[:6]))
    (root / "annotations/test.txt").write_text("".join(rows[6:]))
    return ("Abyssinian", "yorkshire_terrier"), 6, 3


def make_chaoyang_dataset(root):
    for split, count in (("train", 6), ("test", 3)):
        rows = [{"name": f"{split}/{i}.JPG", "label": 3 * (i % 2)} for i in range(count)]
        for index, row in enumerate(rows):
            save_image(make_image(index), root / row["name"])
        (root / f"{split}.json").write_text(json.dumps(rows))
    return ("normal", "adenoma"), 6, 3


def make_tiny_imagenet_dataset(root):
    root /= "tiny-imagenet-200"
    wnids = [f"n{index:03d}" for index in reversed(range(200))]
    for index in range(6):
        save_image(make_image(index), root / f"train/{wnids[index % 2]}/images/{index}.JPEG")
        save_image(make_image(index), root / f"val/images/{index}.JPEG")
    (root / "train/n199/n199_boxes.txt").touch()
    (root / "wnids.txt").write_text("\n".join(wnids))
    (root / "words.txt").write_text("n199\trose, rosa\nn198\tsky\nn999\tother\n")
    rows = (f"{index}.JPEG\t{wnids[index % 2]}\t0\t0\t9\t9\n" for index in range(3))
    (root / "val/val_annotations.txt").write_text("".join(rows))
    return ("rose", "sky"), 6, 3


# Each factory returns (class names of the red and blue images, train count, test count).
DATASET_FACTORIES = {
    "cifar10": make_cifar10_dataset,
    "cifar100": make_cifar100_dataset,
    "flowers102": make_flowers102_dataset,
    "pets": make_pets_dataset,
    "chaoyang": make_chaoyang_dataset,
    "tiny-imagenet": make_tiny_imagenet_dataset,
}


@pytest.mark.parametrize("recipe", ["", "-fast"])
@pytest.mark.parametrize("dataset_name", DATASET_FACTORIES)
def test_labels_match_images(tmp_path, dataset_name, recipe):
    class_names, _, _ = DATASET_FACTORIES[dataset_name](tmp_path)
    cfg = load_config(f"mscvit-t_{dataset_name}{recipe}")
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.dataset.data_root = str(tmp_path)
        dataset = build_dataset(loader.dataset, "train")
        for index, label in enumerate(dataset.listing.labels):
            red, _, blue = dataset.load_image(index, 8).getpixel((0, 0))
            assert dataset.metainfo["classes"][label] == class_names[blue > red]


@pytest.mark.parametrize("recipe", ["", "-fast"])
@pytest.mark.parametrize("dataset_name", DATASET_FACTORIES)
def test_training_uses_dataset_splits(tmp_path, dataset_name, recipe):
    _, train_count, test_count = DATASET_FACTORIES[dataset_name](tmp_path)
    config, work_dir = f"mscvit-t_{dataset_name}{recipe}", tmp_path / "run"
    flags = ("--epochs", 1, "--image-size", 32)
    run_cli("train", config, "--data", tmp_path, "--work-dir", work_dir, *flags)
    (log_path,) = work_dir.glob("*/*.log")
    expected_line = f"train split of {train_count} images, test split of {test_count} images"
    assert expected_line in log_path.read_text()
    metrics = read_metrics(work_dir)
    assert (metrics["split"], metrics["num_images"]) == ("test", test_count)


def test_missing_chaoyang_reports_instructions():
    assert "on request" in run_cli_expecting_error("train", "mscvit-t_chaoyang")


def test_download_into_custom_dataset_raises(color_dataset):
    with pytest.raises(UserError, match="mscvit train"):
        DownloadResource("file:///none/x.zip", "", "x").ensure_available(color_dataset)


def test_cifar_pickle_cannot_execute_code(tmp_path):
    make_cifar100(tmp_path)
    (tmp_path / "cifar-100-python/train").write_bytes(
        pickle.dumps(MaliciousPickle(tmp_path / "ran"))
    )
    with pytest.raises(UserError, match="refused to load the global"):
        Cifar100Images(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_holdout_partitions_train_split(tmp_path):
    make_cifar100(tmp_path, train_count=40)
    split_images = [
        Cifar100Images(tmp_path, split, holdout=True).listing.images for split in ("train", "val")
    ]
    assert [len(images) for images in split_images] == [36, 4]
    assert len(np.unique(np.concatenate(split_images), axis=0)) == 40


def test_limit_is_deterministic(tmp_path):
    make_cifar100(tmp_path, train_count=40)
    first, second = (Cifar100Images(tmp_path, limit=5).listing.images for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.fixture
def remote_archive(tmp_path, monkeypatch):
    """The URL and MD5 of a synthetic CIFAR-100 archive on a loopback server."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    make_cifar100(tmp_path / "source")
    archive = shutil.make_archive(tmp_path / "site/cifar", "gztar", tmp_path / "source")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, open(archive, "rb") as file:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield (
            f"http://127.0.0.1:{server.server_port}/cifar.tar.gz",
            hashlib.md5(file.read()).hexdigest(),
        )
        server.shutdown()


def test_download_on_first_use_only(tmp_path, remote_archive, monkeypatch):
    resource = DownloadResource(*remote_archive, "cifar-100-python")
    monkeypatch.setattr(Cifar100Images, "ARCHIVE", resource)
    assert len(Cifar100Images(tmp_path / "data")) == 24
    (tmp_path / "site/cifar.tar.gz").unlink()
    shutil.rmtree(tmp_path / "data/cifar-100-python")  # The local archive is extracted again.
    assert len(Cifar100Images(tmp_path / "data", "test")) == 9


@pytest.mark.parametrize(
    ("url_path", "md5_override", "message"),
    [("/cifar", "0" * 32, "Checksum mismatch"), ("/gone/cifar", None, "Cannot download")],
    ids=["checksum_mismatch", "not_found"],
)
def test_failed_download_reports_target_path(
    tmp_path, remote_archive, url_path, md5_override, message
):
    url, md5 = remote_archive
    resource = DownloadResource(url.replace("/cifar", url_path), md5_override or md5, "x")
    with pytest.raises(UserError, match=rf"(?s){message}.*save it as .*data/cifar\.tar\.gz"):
        resource.ensure_available(tmp_path / "data")
    assert not list((tmp_path / "data").glob("*cifar*"))
