"""Tests that related images stay in one split, by their paths, identifiers and pixels."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mscvit_mm.datasets.inspection import check_images
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.splitting.splitter import Splitter
from tests.helpers import create_splitter, find_samples, get_split_names, make_photo, save_image


def make_frames(seed, count, stride):
    """Return the frames of a camera that pans by `stride` pixels over a random scene."""
    cells = np.random.default_rng(seed).integers(256, size=(8, 8 + count * stride // 8, 3))
    scene = Image.fromarray(cells.astype(np.uint8)).resize((64 + count * stride, 64))
    return [scene.crop((index * stride, 0, index * stride + 64, 64)) for index in range(count)]


def write_related_images(root, template):
    """Write 3 unlike images for each of 10 sources in 2 classes. Return each path's source."""
    sources = {}
    for seed, (label, source, index) in enumerate(itertools.product("ab", range(10), range(3))):
        name = f"{label}/{template.format(source=f'{ord(label)}{source}', index=index)}"
        save_image(make_photo(seed), root / name)
        sources[name] = label, source
    return sources


@pytest.mark.parametrize(
    "template",
    [
        "donor{source}/{index}.png",
        "site/donor {source}/left/scan{index}.png",
        "SOB_B-14-{source}-400-00{index}.png",
        "IMG_{source}_aug{index}.jpg",
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_common_prefix_stays_in_one_split(tmp_path, template, seed):
    sources = write_related_images(tmp_path, template)
    splits = get_split_names(create_splitter(tmp_path).split(seed))
    assert set(splits.values()) == {"train", "val"}
    assert len({(source, splits[name]) for name, source in sources.items()}) == 20


def test_summary_names_grouping_reason(tmp_path):
    write_related_images(tmp_path, "donor{source}/{index}.png")
    notes = "\n".join(create_splitter(tmp_path).notes)
    assert "60 images into 20 groups by a common start of their paths" in notes


def test_group_inference_can_be_disabled(tmp_path):
    write_related_images(tmp_path, "donor{source}/{index}.png")
    images = check_images(find_samples(tmp_path), EvalTransform(size=(32, 32)))
    assert len(set(Splitter(images, infer_groups=False).groups)) == 60


def test_numbered_independent_images_are_not_grouped(tmp_path):
    for index in range(60):
        save_image(make_photo(index), tmp_path / f"{index % 2}/photo_{index}.png")
    assert len(set(create_splitter(tmp_path).groups)) == 60


def test_single_clip_is_held_out_in_blocks(tmp_path):
    for label in range(2):
        for index, frame in enumerate(make_frames(label, 50, stride=4)):
            save_image(frame, tmp_path / f"{label}/frame{index}.png")
    splits = get_split_names(create_splitter(tmp_path).split(seed=0))
    for label in range(2):
        is_held_out = [splits[f"{label}/frame{index}.png"] == "val" for index in range(50)]
        assert sum(is_held_out) >= 5
        assert np.diff(is_held_out).sum() <= 4


def test_clips_with_random_names_are_grouped_by_pixels(tmp_path):
    rng, clips = np.random.default_rng(0), {}
    for clip in range(6):
        for frame in make_frames(clip, 80, stride=1):
            name = f"{clip % 2}/{rng.bytes(5).hex()}.png"
            clips[name] = clip
            save_image(frame, tmp_path / name)
    splitter = create_splitter(tmp_path)
    assert len(set(zip(map(clips.get, splitter.names), splitter.groups, strict=True))) == 6


def test_augmented_versions_of_held_out_images_leave_training(tmp_path):
    for source, version in itertools.product(range(40), range(3)):
        split = "valid" if source < 12 and version == 0 else "train"
        image = make_photo(source, (96, 96)).rotate(9 * version, Image.Resampling.BICUBIC)
        path = tmp_path / f"{split}/{source % 2}/p{source}_jpg.rf.{version}x{source}.jpg"
        save_image(image.crop((14, 14, 82, 82)), path)
    training = create_splitter(tmp_path).split(seed=0).splits["train"]
    assert {Path(entry.path).name.split("_")[0] for entry in training} == {
        f"p{source}" for source in range(12, 40)
    }


@pytest.mark.parametrize("column", ["video_id", "StudyInstanceUID", "session", "Person ID"])
def test_identifier_column_defines_groups(tmp_path, column):
    for index in range(32):
        save_image(make_photo(index), tmp_path / f"{index}.png")
    rows = [f"{index}.png,{'ab'[index // 4 % 2]},{100 + index // 4}" for index in range(32)]
    (tmp_path / "labels.csv").write_text("\n".join([f"file,label,{column}", *rows]))
    assert len(set(create_splitter(tmp_path / "labels.csv").groups)) == 8
