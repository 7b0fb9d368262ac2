"""Tests of batched augmentation, against Pillow and torchvision where they have an equivalent."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional as tv

from mscvit_mm.datasets import BatchPreprocessor
from mscvit_mm.datasets.transforms import (
    BatchAugment,
    color,
    erase_random_boxes,
    geometry,
    mix_batch,
)
from mscvit_mm.datasets.transforms.sampling import sample_rectangles

IMAGE_SIZE = 40
# Pillow pads with a constant and `warp` by reflection, so only the interior is compared.
INTERIOR = (..., slice(12, -12), slice(12, -12))


@pytest.fixture
def images():
    low_resolution = 30 + 190 * torch.rand(3, 3, 6, 6)
    return tv.resize(low_resolution, [IMAGE_SIZE, IMAGE_SIZE]).round()


def wrap_enhancer(enhancer_class):
    return lambda image, factor: enhancer_class(image).enhance(factor)


@pytest.mark.parametrize(
    ("batch_op", "pillow_op", "amounts"),
    [
        (color.adjust_brightness, wrap_enhancer(ImageEnhance.Brightness), (0.1, 1.0, 1.9)),
        (color.adjust_contrast, wrap_enhancer(ImageEnhance.Contrast), (0.1, 1.3, 1.9)),
        (color.adjust_saturation, wrap_enhancer(ImageEnhance.Color), (0.1, 1.3, 1.9)),
        (color.adjust_sharpness, wrap_enhancer(ImageEnhance.Sharpness), (0.1, 1.3, 1.9)),
        (color.posterize, ImageOps.posterize, (1, 3, 4)),
        (color.solarize, ImageOps.solarize, (26, 128, 256)),
        (
            color.solarize_add,
            lambda image, addend: image.point(lambda value: value + addend * (value < 128)),
            (0, 50, 110),
        ),
        (color.invert, lambda image, _: ImageOps.invert(image), (0, 0, 0)),
        (color.autocontrast, lambda image, _: ImageOps.autocontrast(image), (0, 0, 0)),
        (color.equalize, lambda image, _: ImageOps.equalize(image), (0, 0, 0)),
    ],
)
def test_color_op_matches_pillow(images, batch_op, pillow_op, amounts):
    images += torch.randint(-20, 20, images.shape)
    images[1, 0] = 77  # A constant channel must not cause a division by zero.
    results = batch_op(images, torch.tensor(amounts).float().view(-1, 1, 1, 1))
    for image, amount, result in zip(images, amounts, results, strict=True):
        expected = tv.pil_to_tensor(pillow_op(tv.to_pil_image(image.byte()), amount))
        assert (result - expected).abs().max() < 1.6  # Pillow rounds down twice.


def apply_affine(image, *coefficients):
    return image.transform(
        image.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
    )


@pytest.mark.parametrize(
    ("make_matrices", "pillow_op"),
    [
        pytest.param(
            lambda amounts: geometry.make_rotation_matrices(100 * amounts),
            lambda image, amount: image.rotate(100 * amount, Image.Resampling.BILINEAR),
            id="rotate",
        ),
        pytest.param(
            lambda amounts: geometry.make_shear_matrices(amounts, torch.zeros(3)),
            lambda image, amount: apply_affine(image, 1, amount, -amount * IMAGE_SIZE / 2, 0, 1, 0),
            id="shear_x",
        ),
        pytest.param(
            lambda amounts: geometry.make_shear_matrices(torch.zeros(3), amounts),
            lambda image, amount: apply_affine(image, 1, 0, 0, amount, 1, -amount * IMAGE_SIZE / 2),
            id="shear_y",
        ),
        pytest.param(
            lambda amounts: geometry.make_translation_matrices(amounts, -amounts),
            lambda image, amount: apply_affine(
                image, 1, 0, -amount * IMAGE_SIZE, 0, 1, amount * IMAGE_SIZE
            ),
            id="translate",
        ),
    ],
)
def test_affine_op_matches_pillow(images, make_matrices, pillow_op):
    amounts = torch.tensor([-0.2, 0.05, 0.25])
    results = geometry.warp_affine(images, make_matrices(amounts), IMAGE_SIZE)
    for image, amount, result in zip(images, amounts.tolist(), results, strict=True):
        expected = tv.pil_to_tensor(pillow_op(tv.to_pil_image(image.byte()), amount))
        assert (result - expected)[INTERIOR].abs().max() < 1.1


def test_crop_then_flip_matches_torchvision(images):
    half, half_size = torch.full((3,), 0.5), IMAGE_SIZE // 2
    crops = geometry.make_crop_matrices(half, half, half, -half)
    matrices = crops @ geometry.make_dihedral_matrices(torch.tensor([1, 0, 1]))
    expected = tv.resized_crop(images, 0, half_size, half_size, half_size, [IMAGE_SIZE, IMAGE_SIZE])
    expected[::2] = tv.horizontal_flip(expected[::2])
    interior = (..., slice(1, -1), slice(1, -1))
    assert (geometry.warp_affine(images, matrices, IMAGE_SIZE) - expected)[
        interior
    ].abs().max() < 0.01


@pytest.mark.parametrize("width", [200, 300, 1000])
def test_crop_distribution_matches_torchvision(width):
    ranges = (0.2, 1.0), (3 / 4, 4 / 3)
    reference = np.array(
        [RandomResizedCrop.get_params(torch.empty(1, 200, width), *ranges) for _ in range(1500)]
    )
    widths, heights = sample_rectangles(torch.full((5000,), width / 200), *ranges)
    assert widths.mean() == pytest.approx(reference[:, 3].mean() / width, abs=0.015)
    assert heights.mean() == pytest.approx(reference[:, 2].mean() / 200, abs=0.015)


def repeat_first_image(images, count):
    return images[:1].byte().repeat(count, 1, 1, 1)


@pytest.fixture(
    params=[
        dict(min_area=0.3),
        dict(rotate=20),
        dict(shift=0.2),
        dict(jitter=0.3),
        dict(rand_prob=1),
    ]
)
def augmented_batch(images, request):
    """32 identical images after one type of augmentation."""
    augment = BatchAugment(IMAGE_SIZE, flip=False, **request.param)
    return augment(repeat_first_image(images, 32), torch.ones(32))


def test_parameters_sampled_per_image(augmented_batch):
    assert len(augmented_batch.flatten(1).unique(dim=0)) > 24


def test_output_within_pixel_range(augmented_batch):
    assert augmented_batch.min() >= 0
    assert augmented_batch.max() <= 255.001


def test_flip_disabled_is_identity(images):
    batch = repeat_first_image(images, 200)
    results = BatchAugment(IMAGE_SIZE, flip=False)(batch, torch.ones(200))
    torch.testing.assert_close(results, batch.float(), atol=0.01, rtol=0)


def test_flip_probability(images):
    batch = repeat_first_image(images, 200)
    results = BatchAugment(IMAGE_SIZE)(batch, torch.ones(200))
    is_flipped = (results - batch.flip(3)).abs().amax((1, 2, 3)) < 0.01
    assert 70 < is_flipped.sum() < 130


def test_color_disabled_preserves_colors():
    batch = torch.tensor([200, 90, 10], dtype=torch.uint8).view(1, 3, 1, 1).repeat(64, 1, 8, 8)
    results = BatchAugment(8, 0.3, jitter=0.4, rand_prob=1, color=False)(batch, torch.ones(64))
    assert (results - batch).abs().max() < 0.01


@pytest.fixture(scope="module")
def erased_images():
    """600 zero images after random erasing with probability 0.25."""
    torch.manual_seed(0)  # The autouse seed runs after module-scoped fixtures.
    return erase_random_boxes(torch.zeros(600, 3, IMAGE_SIZE, IMAGE_SIZE), 0.25)


@pytest.fixture(scope="module")
def erased_masks(erased_images):
    """The erased region of each image that has one."""
    masks = erased_images[:, 0] != 0
    return masks[masks.any((1, 2))]


def test_erase_probability(erased_masks):
    assert 110 < len(erased_masks) < 190


def test_erase_region_is_rectangular(erased_masks):
    expected = erased_masks.any(2)[:, :, None] & erased_masks.any(1)[:, None, :]
    assert torch.equal(erased_masks, expected)


def test_erase_area_range(erased_masks):
    areas = erased_masks.float().mean((1, 2))
    assert areas.min() > 0.012
    assert areas.max() < 0.37


def test_erase_noise_has_unit_variance(erased_images):
    assert erased_images[erased_images != 0].std() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("mixup_alpha", "cutmix_alpha"), [(0.8, 0), (0, 1), (0.8, 1)])
def test_mixed_targets_match_pixel_fractions(mixup_alpha, cutmix_alpha):
    targets = torch.eye(64)  # Image n is 1 in channel n and 0 in the others.
    batch = targets[..., None, None].repeat(1, 1, 32, 32)
    mixed_images, mixed_targets = mix_batch(batch, targets, 1, mixup_alpha, cutmix_alpha)
    torch.testing.assert_close(mixed_images.mean((2, 3)), mixed_targets)
    assert len(mixed_targets.diagonal().unique()) > 15
    assert bool(((mixed_images > 0) & (mixed_images < 1)).any()) == bool(mixup_alpha)


@pytest.mark.parametrize("keep_whole", [0, 0.25, 1])
def test_preprocessor_never_synchronizes_device(keep_whole):
    """Meta tensors raise if their values are read or if they are combined with CPU tensors."""
    augment = dict(size=16, min_area=0.3, rotate=9, shift=0.1, jitter=0.2, rand_prob=1)
    options = dict(mean=[0.0] * 3, std=[1.0] * 3, num_classes=5, erase_prob=0.5, mix_prob=0.5)
    preprocessor = BatchPreprocessor({**augment, "keep_whole": keep_whole}, **options).to("meta")
    batch = dict(inputs=torch.zeros(99, 3, 20, 20).byte(), labels=torch.zeros(99).long())
    result = preprocessor({**batch, "aspect_ratios": torch.ones(99)}, training=True)
    assert result["inputs"].is_meta
    assert result["inputs"].shape == (99, 3, 16, 16)
    assert result["data_samples"].scores.is_meta


def collect_stage_sizes(final_size, progressive=True):
    """Return the preprocessor's output size in each sixth of a run."""
    options = dict(mean=[0.0] * 3, std=[1.0] * 3, num_classes=2, progressive=progressive)
    preprocessor = BatchPreprocessor(dict(size=final_size), **options)
    batch = dict(inputs=torch.zeros(2, 3, 9, 9), labels=torch.arange(2), aspects=torch.ones(2))
    sizes = []
    for stage in range(6):
        preprocessor.progress = (stage + 0.5) / 6
        sizes.append(preprocessor(batch, training=True)["inputs"].shape[3])
    return sizes


@pytest.mark.parametrize(
    ("progressive", "expected"), [(True, [32, 48, 48, 64, 64, 96]), (False, [96] * 6)]
)
def test_progressive_size_schedule(progressive, expected):
    assert collect_stage_sizes(96, progressive) == expected


def test_progressive_size_increases_to_final_size():
    for final_size in torch.randint(8, 200, (20,)).tolist():
        sizes = collect_stage_sizes(final_size)
        assert sizes == sorted(sizes)
        assert sizes[-1] == final_size
        assert sizes[0] >= min(final_size, 32)


@pytest.fixture(scope="module")
def corner_marker_results():
    """Images with a red top-left and a green bottom-right marker, augmented, and their flags."""
    torch.manual_seed(0)  # The autouse seed runs after module-scoped fixtures.
    images = torch.full((400, 3, 24, 72), 100.0)
    images[:, 0, :3, :3] = images[:, 1, -3:, -3:] = 250
    options = dict(min_area=0.2, shift=1 / 16, rotate=20, jitter=0.3, rand_prob=0.5)
    augment = BatchAugment((24, 72), keep_whole=0.5, **options)
    return augment.apply_with_metadata(images, torch.ones(400))[:2]


@pytest.fixture(scope="module")
def unflagged_images(corner_marker_results):
    results, flags = corner_marker_results
    return results[flags.sum(1) == 0]


def test_keep_whole_probability(unflagged_images):
    assert 70 < len(unflagged_images) < 130


def test_unflagged_images_preserve_color(unflagged_images):
    assert torch.allclose(unflagged_images[:, 2], torch.tensor(100.0))


def test_unflagged_images_preserve_corners(unflagged_images):
    assert unflagged_images[:, 0, :6, :12].amax((1, 2)).min() > 240
    assert unflagged_images[:, 1, -6:, -12:].amax((1, 2)).min() > 240


def test_augmented_images_mostly_lose_corners(corner_marker_results):
    results, flags = corner_marker_results
    augmented = results[flags[:, 1] == 1]
    assert (augmented[:, 0].amax((1, 2)) < 200).float().mean() > 0.5


@pytest.mark.parametrize(("shape", "expected_count"), [((8, 8), 8), ((8, 12), 4)])
def test_dihedral_flags_identify_orientation(shape, expected_count):
    images = torch.rand(1, 3, *shape).expand(200, -1, -1, -1) * 255
    augment = BatchAugment(shape, dihedral=0.75)
    outputs, flags, _ = augment.apply_with_metadata(images, torch.ones(200))
    assert len(flags.unique(dim=0)) == expected_count
    for row in flags.unique(dim=0):
        selected = outputs[(flags == row).all(1)]
        torch.testing.assert_close(selected, selected[:1].expand_as(selected))
        actual, expected = (x.flatten().sort().values for x in (selected[0], images[0]))
        torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)
