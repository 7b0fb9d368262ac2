"""Cut custom datasets out of training splits, so that `benchmarks.accuracy` tunes on no test image.

Each DIR gives two datasets, NAME-a and NAME-b, which validate on each other's training images.
CIFAR-100 gives cifar-a, -b and -c: 10 classes each, with 50 images per class to train and the other
450 to evaluate. Those are in `test`, so that a run generates its validation split and refits.
Flowers102 gives flowers102-half, for its own configs: the 2,040 training images, of which the
official `train` part trains and the official `val` part evaluates.
"""

import argparse
import random
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import loadmat, savemat

from mscvit_mm.datasets.builtin.cifar import Cifar100Images

_TRAIN_COUNT_PER_CLASS = 50


def write_halves(root: Path, output_directory: Path) -> None:
    """Divide each class directory of `root/train` in two, and write both assignments."""
    for class_directory in sorted((root / "train").iterdir()):
        paths = sorted(class_directory.iterdir())
        random.Random(0).shuffle(paths)
        for fold, suffix in enumerate("ab"):
            for index, path in enumerate(paths):
                split = "train" if index % 2 == fold else "val"
                target = output_directory / f"{root.name}-{suffix}" / split / class_directory.name
                target.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target / path.name)


def write_cifar_subsets(root: Path, output_directory: Path) -> None:
    """Write three disjoint sets of 10 classes from the training split of CIFAR-100 in `root`."""
    listing = Cifar100Images(str(root), "train").listing
    class_sets = np.random.default_rng(0).permutation(100)[:30].reshape(3, 10)
    for suffix, labels in zip("abc", class_sets, strict=True):
        for label in labels:
            for index, pixels in enumerate(np.asarray(listing.images)[listing.labels == label]):
                split = "train" if index < _TRAIN_COUNT_PER_CLASS else "test"
                target = output_directory / f"cifar-{suffix}" / split / str(label)
                target.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(target / f"{index}.png")


def write_flowers_half(root: Path, output_directory: Path) -> None:
    """Write a Flowers102 root whose test split is the official `val` part of the one in `root`."""
    target, ids = output_directory / "flowers102-half", loadmat(root / "setid.mat")
    target.mkdir(parents=True, exist_ok=True)
    for name in ("jpg", "imagelabels.mat"):
        (target / name).unlink(missing_ok=True)
        (target / name).symlink_to(root / name)
    # The dataset trains on `trnid` and `valid` together.
    first, second = np.array_split(ids["trnid"], 2, axis=1)
    savemat(target / "setid.mat", {"trnid": first, "valid": second, "tstid": ids["valid"]})


def main(arguments: Sequence[str] | None = None) -> None:
    """Write the datasets that `arguments` select (default: the command line)."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="*", type=Path, metavar="DIR", help="with train/CLASS/*")
    parser.add_argument("--cifar100", type=Path, metavar="DIR", help="the root of CIFAR-100")
    parser.add_argument("--flowers102", type=Path, metavar="DIR", help="the root of Flowers102")
    parser.add_argument("--out", type=Path, default=Path("data/tuning"))
    args = parser.parse_args(arguments)
    for root in args.roots:
        write_halves(root.resolve(), args.out)
    if args.cifar100:
        write_cifar_subsets(args.cifar100, args.out)
    if args.flowers102:
        write_flowers_half(args.flowers102.resolve(), args.out)


if __name__ == "__main__":
    main()
