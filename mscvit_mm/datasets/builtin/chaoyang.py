"""Chaoyang (Zhu et al., 2022): colon slide patches in four classes."""

import json

import numpy as np
from mmpretrain.registry import DATASETS

from mscvit_mm.datasets.base import ImageDataset, Listing
from mscvit_mm.utils.errors import UserError

CLASSES = ("normal", "serrated", "adenocarcinoma", "adenoma")


@DATASETS.register_module()
class ChaoyangImages(ImageDataset):
    """The Chaoyang dataset, which must be downloaded manually."""

    def read(self, split: str) -> Listing:
        annotation_file = self.root / f"{split}.json"
        if not annotation_file.is_file():
            raise UserError(
                f"{annotation_file} is missing. Chaoyang is available from its authors on request: "
                "see https://bupt-ai-cz.github.io/HSA-NRL/\nExtract it so that train.json, "
                f"test.json, train/ and test/ are in {self.root}, or pass --data."
            )
        try:
            records = json.loads(annotation_file.read_bytes())
            labels = np.array([int(record["label"]) for record in records])
            return Listing(CLASSES, labels, [str(self.root / record["name"]) for record in records])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{annotation_file} is not a list of 'name' and 'label' records ({error!r})."
            ) from error
