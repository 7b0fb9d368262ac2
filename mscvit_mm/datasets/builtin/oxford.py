"""Flowers102 (Nilsback and Zisserman, 2008) and Oxford-IIIT Pet (Parkhi et al., 2012).

mmpretrain parses both datasets. This module adds the download, the class names and the paper's
split, which trains on the union of the official train and val splits.
"""

from pathlib import Path

from mmpretrain.datasets import Flowers102, OxfordIIITPet
from mmpretrain.registry import DATASETS

from mscvit_mm.datasets.adapter import build_listing
from mscvit_mm.datasets.base import ImageDataset, Listing

from .download import DownloadResource

_FLOWERS_URL = "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/"
_PETS_URL = "https://www.robots.ox.ac.uk/~vgg/data/pets/data/"
_OFFICIAL_SPLITS = {"train": "trainval", "test": "test"}


@DATASETS.register_module()
class Flowers102Images(ImageDataset):
    """The Oxford Flowers102 dataset, downloaded on first use."""

    RESOURCES = (
        DownloadResource(
            _FLOWERS_URL + "102flowers.tgz", "52808999861908f626f3c1f4e79d11fa", "jpg"
        ),
        DownloadResource(
            _FLOWERS_URL + "imagelabels.mat", "e0620be6f572b9609742df49c70aed4d", "imagelabels.mat"
        ),
        DownloadResource(
            _FLOWERS_URL + "setid.mat", "a5357ecc9cb78c4bef273ce3793fc85c", "setid.mat"
        ),
    )

    def read(self, split: str) -> Listing:
        from torchvision.datasets import Flowers102 as TorchvisionFlowers102

        for resource in self.RESOURCES:
            resource.ensure_available(self.root)
        return build_listing(
            Flowers102(str(self.root), _OFFICIAL_SPLITS[split]), TorchvisionFlowers102.classes
        )


@DATASETS.register_module()
class PetImages(ImageDataset):
    """The Oxford-IIIT Pet dataset, downloaded on first use."""

    RESOURCES = (
        DownloadResource(_PETS_URL + "images.tar.gz", "5c4f3ee8e5d25df40f4fd59a7f44e54c", "images"),
        DownloadResource(
            _PETS_URL + "annotations.tar.gz", "95a8c909bbe2e81eed6a22bccdf3f68f", "annotations"
        ),
    )

    def read(self, split: str) -> Listing:
        for resource in self.RESOURCES:
            resource.ensure_available(self.root)
        listing = build_listing(OxfordIIITPet(str(self.root), _OFFICIAL_SPLITS[split]))
        # File names have the form BREED_NUMBER, which maps each label to its breed reliably.
        breeds = {
            label: Path(path).stem.rpartition("_")[0]
            for label, path in zip(listing.labels, listing.images, strict=True)
        }
        listing.classes = [breeds.get(label, name) for label, name in enumerate(listing.classes)]
        return listing
