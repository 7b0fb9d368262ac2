"""The batched DeiT augmentation against timm's per-image one, on scikit-learn's sample photos."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from sklearn.datasets import load_sample_images
from timm.data import auto_augment, create_transform
from timm.data.transforms import RandomResizedCropAndInterpolation

from mscvit_mm.datasets.io.packed import PackedImages
from mscvit_mm.datasets.transforms import deit_augment
from mscvit_mm.datasets.transforms.deit_augment import DeitAugment, resize_crops, sample_crops
from mscvit_mm.planning.options import RunOptions
from mscvit_mm.planning.overrides import apply_flags
from mscvit_mm.utils.device import get_default_device
from mscvit_mm.zoo import load_config
from tests.helpers import save_image

DEVICE = get_default_device()
# In the order of our operation indices, with the sign of our level for timm's positive one.
TIMM_OPS = {
    **{"Rotate": 1, "ShearX": 1, "ShearY": 1, "TranslateXRel": -1, "TranslateYRel": -1},
    **dict.fromkeys(("AutoContrast", "Equalize", "Invert", "PosterizeIncreasing"), 1),
    **dict.fromkeys(("SolarizeIncreasing", "SolarizeAdd", "ColorIncreasing"), 1),
    **dict.fromkeys(("ContrastIncreasing", "BrightnessIncreasing", "SharpnessIncreasing"), 1),
}


@pytest.fixture(scope="module")
def photos():
    china, flower = map(Image.fromarray, load_sample_images().images)
    return [china, flower.crop((200, 0, 430, 427)), china.resize((32, 32))]


def pack(images, max_area=10**6, max_bytes=2**30):
    paths = [str(save_image(image, Path(f"{n}.png"))) for n, image in enumerate(images)]
    return PackedImages.load(paths, DEVICE, max_bytes, max_area)


def to_array(batch):
    return batch.permute(0, 2, 3, 1).cpu().numpy()


def get_pipeline(**flags):
    cfg = load_config("mscvit-s_cifar100")
    apply_flags(cfg, RunOptions(**flags))
    return cfg.train_dataloader.dataset.pipeline


@pytest.mark.parametrize("chunk_elements", [1, 2**26])
def test_resized_crops_match_pillow(photos, chunk_elements, monkeypatch):
    monkeypatch.setattr(deit_augment, "_MAX_CHUNK_ELEMENTS", chunk_elements)
    images, indices = pack(photos), torch.arange(9) % 3
    crops = sample_crops(images.shapes[indices])
    crops[-1] = torch.tensor([20, 20, 12, 12])  # It ends at the last stored pixel.
    batch = to_array(resize_crops(images, indices, crops, 224))
    for actual, index, (top, left, height, width) in zip(
        batch, indices, crops.tolist(), strict=True
    ):
        crop = photos[index].crop((left, top, left + width, top + height))
        error = np.abs(actual - np.asarray(crop.resize((224, 224), Image.Resampling.BICUBIC)))
        assert np.quantile(error, 0.999) <= 1
        assert error.mean() < 0.3


@pytest.mark.parametrize("shape", [(32, 32), (427, 640), (500, 130), (20, 400)])
def test_crop_distribution_matches_timm(shape):
    random.seed(0)
    image, sample = Image.new("L", shape[::-1]), RandomResizedCropAndInterpolation.get_params
    expected = np.array([sample(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(4000)])
    actual = sample_crops(torch.tensor([shape] * 4000)).numpy()
    assert ks_2samp(actual, expected, method="asymp").pvalue.min() > 1e-3


@pytest.mark.parametrize("magnitude", [-9.3, 4.4, 10])
@pytest.mark.parametrize("name", TIMM_OPS)
def test_operation_matches_timm(photos, name, magnitude, monkeypatch):
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: np.sign(magnitude) * value)
    image = photos[0].crop((100, 100, 250, 250)).resize((224, 224)).point(lambda v: 0.8 * v + 9)
    options = dict(img_mean=(124, 116, 104), interpolation=Image.Resampling.BICUBIC)
    expected = auto_augment.AugmentOp(name, 1.0, abs(magnitude), options)(image)
    batch = torch.tensor(np.asarray(image), device=DEVICE).permute(2, 0, 1)[None].float()
    op_index, level = list(TIMM_OPS).index(name), TIMM_OPS[name] * magnitude / 10
    DeitAugment(224).apply_ops(batch, torch.tensor([op_index]), torch.tensor([level]))
    error = np.abs(to_array(batch)[0] - np.asarray(expected))
    # torch's bicubic kernel is OpenCV's, and a little softer than that of Pillow's `transform`.
    assert error.mean() < 0.8
    assert np.quantile(error, 0.999) <= 6


def compute_statistics(images):
    """Return measures of color, contrast, sharpness, fill and layout for each image."""
    images = images.astype(float)
    gray, is_fill = images.mean(3), (images == (124, 116, 104)).all(3)
    columns = [*images.mean((1, 2)).T, gray.std((1, 2)), is_fill.mean((1, 2))]
    columns += [np.abs(np.diff(gray, axis=axis)).mean((1, 2)) for axis in (1, 2)]
    columns += [gray[:, :8, :8].mean((1, 2)), gray[:, -8:, -8:].mean((1, 2))]
    return np.stack(columns, 1).round(1)


@pytest.fixture(scope="module")
def timm_sample(photos):
    """A photo, and the statistics of 3,000 outputs of timm's pipeline for it."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    photo = photos[0].resize((96, 64))
    options = dict(auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", separate=True)
    crop, rand_augment, _ = create_transform(32, is_training=True, **options)
    outputs = np.stack([rand_augment(crop(photo)) for _ in range(3000)])
    return photo, compute_statistics(outputs)


@pytest.mark.parametrize(
    ("changes", "is_same"),
    [
        ({}, True),
        (dict(fill=(0, 0, 0)), False),
        (dict(op_count=1), False),
        (dict(flip_probability=0), False),
    ],
)
def test_two_sample_test_separates_only_other_recipes(timm_sample, changes, is_same):
    photo, expected = timm_sample
    batch = DeitAugment(32, **changes)(pack([photo]), torch.zeros(3000, dtype=torch.long))
    p_values = ks_2samp(compute_statistics(to_array(batch)), expected, method="asymp").pvalue
    assert (p_values.min() > 1e-3) == is_same


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, DeitAugment(224)),
        (dict(image_size=64), DeitAugment(64)),
        (dict(no_flip=True, no_color=True), DeitAugment(224, flip_probability=0, color=False)),
    ],
)
def test_shipped_pipeline_is_recognized(flags, expected):
    assert DeitAugment.from_pipeline(get_pipeline(**flags)) == expected


@pytest.mark.parametrize(
    "edit",
    [
        lambda steps: steps.insert(3, dict(type="ColorJitter", hue=0.1)),
        lambda steps: steps.pop(3),
        lambda steps: steps.insert(1, steps.pop(3)),
        lambda steps: steps[1].update(crop_ratio_range=(0.5, 1)),
        lambda steps: steps[1].update(scale=(224, 112)),
        lambda steps: steps[2].update(direction="vertical"),
        lambda steps: steps[3].update(policies="simple_increasing"),
    ],
)
def test_custom_pipeline_is_not_recognized(edit):
    pipeline = get_pipeline()
    edit(pipeline)
    assert DeitAugment.from_pipeline(pipeline) is None


def test_large_photo_keeps_aspect_ratio(photos):
    assert pack(photos, max_area=160 * 107).shapes.tolist() == [[107, 161], [179, 97], [32, 32]]


def test_rotated_png_is_stored_upright(photos):
    exif = Image.Exif()
    exif[0x0112] = 6
    photos[0].save("rotated.png", exif=exif)
    assert PackedImages.load(["rotated.png"], DEVICE, 2**30, 10**6).shapes.tolist() == [[640, 427]]


def test_images_over_memory_limit_are_not_loaded(photos):
    assert pack(photos, max_bytes=10**6) is None
