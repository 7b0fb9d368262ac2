"""Tiny ImageNet (Stanford CS231n): 200 classes at 64 px."""

import numpy as np
from mmpretrain.registry import DATASETS

from mscvit_mm.datasets.base import ImageDataset, Listing
from mscvit_mm.utils.errors import UserError

from .download import DownloadResource


@DATASETS.register_module()
class TinyImageNetImages(ImageDataset):
    """The Tiny ImageNet dataset; `val/` is the 'test' split because `test/` has no labels."""

    ARCHIVE = DownloadResource(
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "90528d7ca1a48142e341f4ef8d21d0de",
        "tiny-imagenet-200",
    )

    def read(self, split: str) -> Listing:
        directory = self.ARCHIVE.ensure_directory(self.root, marker_file="wnids.txt")

        def read_tsv(name: str) -> list[list[str]]:
            lines = (directory / name).read_text("utf-8-sig").splitlines()
            return [line.strip().split("\t") for line in lines if line.strip()]

        # Sorted to match the class order of directory-based loaders, which the release uses.
        wnid_to_label = {row[0]: label for label, row in enumerate(sorted(read_tsv("wnids.txt")))}
        class_names = {row[0]: row[-1].split(",")[0] for row in read_tsv("words.txt")}
        if split == "train":
            samples = [
                (path, wnid)
                for wnid in wnid_to_label
                for path in sorted((directory / "train" / wnid / "images").glob("[!.]*.JPEG"))
            ]
        else:
            samples = [
                (directory / "val/images" / row[0], row[1])
                for row in read_tsv("val/val_annotations.txt")
            ]
        if unknown_wnids := {wnid for _, wnid in samples} - wnid_to_label.keys():
            raise UserError(
                f"{directory / 'wnids.txt'} does not list the class {min(unknown_wnids)}."
            )
        return Listing(
            [class_names.get(wnid, wnid) for wnid in wnid_to_label],
            np.array([wnid_to_label[wnid] for _, wnid in samples]),
            [str(path) for path, _ in samples],
        )
