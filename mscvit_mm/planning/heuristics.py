"""The fast recipe's heuristics: values that follow from the data, the run length and the device."""

import math
from dataclasses import replace

from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.utils.device import HardwareInfo

# Below this side, an image has too few pixels for a stride, a crop margin or strong augmentation.
_SMALL_IMAGE_SIZE = 48
# The most samples that a run on a custom dataset trains on, on a CPU with bfloat16.
_MAX_SAMPLE_BUDGET = 256_000
# A run stops improving after about this many samples, times the square root of the dataset's size.
_SMALL_IMAGE_BUDGET_COEFFICIENT, _SAMPLE_BUDGET_COEFFICIENT = 2000, 4000
_MAX_EPOCHS = 800
FINETUNING_LR_DIVISOR = 3


def choose_image_size(median_size: int, hardware: HardwareInfo) -> int:
    """Choose the side of the network's input, given the median side of the dataset's images."""
    if median_size < _SMALL_IMAGE_SIZE:
        return 32
    if median_size < 96:
        return 64
    return 128 if hardware.has_gpu and median_size >= 128 else 96


def resize_eval_transform(size: int, transform: EvalTransform) -> EvalTransform:
    """Return a center-crop `transform` at another size, with its crop ratio if `size` allows."""
    resize = size if size < _SMALL_IMAGE_SIZE else round(size * transform.resize / transform.crop)
    return replace(transform, resize=resize, crop=size)


def choose_input_shape(size: int, aspect_ratio: float) -> tuple[int, int]:
    """Choose a height and width with about the area of a square of side `size`.

    The short side keeps the 32 px that the network needs, so a long strip may have twice the area.

    Args:
        size: The side of the square.
        aspect_ratio: The images' width over their height.

    Returns:
        The height and the width.
    """
    elongation = max(aspect_ratio, 1 / aspect_ratio)
    short = max(min(size, 32), min(size, 16 * round(size / elongation**0.5 / 16)))
    long = 16 * round(min(short * elongation, 2 * size**2 / short) / 16)
    if long <= short or elongation < 1.15:
        return size, size
    return (short, long) if aspect_ratio > 1 else (long, short)


def choose_stem_stride(size: int) -> int:
    """Choose the stem's stride for images of side `size`."""
    return 1 if size < _SMALL_IMAGE_SIZE else 2


def choose_step_count(
    image_count: int, image_size: int, batch_size: int, hardware: HardwareInfo, finetuning: bool
) -> int:
    """Choose the length of a run on a custom dataset.

    Args:
        image_count: The size of the training split.
        image_size: The side of the network's input.
        batch_size: The total batch size of all processes.
        hardware: The machine, which limits the budget.
        finetuning: Whether the run starts from trained weights.

    Returns:
        The number of steps.
    """
    cpu_budget = _MAX_SAMPLE_BUDGET // (1 if hardware.supports_bfloat16 else 3)
    hardware_budget = 4 * _MAX_SAMPLE_BUDGET if hardware.has_gpu else cpu_budget
    is_small = image_size < _SMALL_IMAGE_SIZE
    coefficient = _SMALL_IMAGE_BUDGET_COEFFICIENT if is_small else _SAMPLE_BUDGET_COEFFICIENT
    useful_budget = round(coefficient * math.sqrt(image_count))
    sample_count = min(hardware_budget, useful_budget, _MAX_EPOCHS * image_count)
    return max(sample_count // (4 if finetuning else 1), image_count) // batch_size


def choose_weight_decay(epoch_count: float, steps_per_epoch: int, lr: float) -> float:
    """Choose a decay whose time constant is a few epochs, so a smaller dataset gets more decay."""
    time_constant = min(8, math.sqrt(epoch_count)) * steps_per_epoch
    return round(min(3.0, max(0.05, 2 / (time_constant * lr))), 3)


def choose_augment_strength(epoch_count: float, image_size: int) -> float:
    """Choose 0 up to 5 epochs, where a model still underfits, and the maximum from 200 epochs."""
    maximum = 0.55 if image_size < _SMALL_IMAGE_SIZE else 0.8
    return round(maximum * min(1.0, max(0.0, math.log(epoch_count / 5) / math.log(40))), 3)
