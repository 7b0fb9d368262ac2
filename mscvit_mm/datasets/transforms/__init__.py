"""Batched augmentation, with independent random parameters for each image.

Parameters are sampled on the CPU and copied to the images' device, to avoid GPU synchronization.
"""

from .batch_augment import BatchAugment
from .regions import erase_random_boxes, mix_batch

__all__ = ["BatchAugment", "erase_random_boxes", "mix_batch"]
