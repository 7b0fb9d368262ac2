"""scikit-learn's bundled handwritten digits (Alpaydin and Kaynak, 1998)."""

import numpy as np
from mmpretrain.registry import DATASETS
from PIL import Image

from mscvit_mm.datasets.base import ImageDataset, Listing
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.splitting.folds import assign_folds


@DATASETS.register_module()
class DigitImages(ImageDataset):
    """The 1,797 8x8 digit images, resized to 16x16, with a fixed, stratified 20% test split."""

    def read(self, split: str) -> Listing:
        from sklearn.datasets import load_digits  # Slow to import, and only needed here.

        digits = load_digits()
        gray_images = (digits.images * 255 / 16).round().astype(np.uint8)
        images = np.stack(
            [EvalTransform(16, 16)(Image.fromarray(image).convert("RGB")) for image in gray_images]
        )
        is_test = assign_folds(digits.target, 5, seed=0) == 0
        listing = Listing(list("0123456789"), digits.target, images)
        return listing.take(np.flatnonzero(is_test == (split == "test")))
