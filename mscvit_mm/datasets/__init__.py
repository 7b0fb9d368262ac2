"""Datasets, image decoding and augmentation, which do not depend on the models."""

from .adapter import StockImages
from .base import ImageDataset, Listing
from .builtin.chaoyang import ChaoyangImages
from .builtin.cifar import Cifar10Images, Cifar100Images
from .builtin.digits import DigitImages
from .builtin.oxford import Flowers102Images, PetImages
from .builtin.tiny_imagenet import TinyImageNetImages
from .custom import OwnImages
from .transforms.loading import LoadImage, LoadTestImage
from .transforms.preprocessor import BatchPreprocessor

__all__ = [
    "BatchPreprocessor",
    "ChaoyangImages",
    "Cifar10Images",
    "Cifar100Images",
    "DigitImages",
    "Flowers102Images",
    "ImageDataset",
    "Listing",
    "LoadImage",
    "LoadTestImage",
    "OwnImages",
    "PetImages",
    "StockImages",
    "TinyImageNetImages",
]
