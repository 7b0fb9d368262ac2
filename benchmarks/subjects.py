"""Models and synthetic data for the benchmarks."""

import argparse
import functools
import importlib
import pickle
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

CLASS_COUNT = 100
ModelBuilder = Callable[..., nn.Module]


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--arch`, `--baseline`, `--size` and `--rounds` to `parser`."""
    parser.add_argument("--arch", nargs="+", default=["t", "s"], choices=("t", "xs", "s"))
    parser.add_argument(
        "--baseline",
        nargs="+",
        default=["benchmarks.subjects:pvt_v2"],
        metavar="MODULE:FUNCTION",
        help="FUNCTION(arch, num_classes) returns a torch module (default: timm's PVTv2-b0 and b1)",
    )
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=5)


def pvt_v2(arch: str, num_classes: int) -> nn.Module:
    """Build the default `--baseline`, whose function name labels its table rows.

    Args:
        arch: MSCViT variant.
        num_classes: Number of classes.

    Returns:
        The PVTv2 with about the same computational cost as `arch`.
    """
    import timm

    return timm.create_model("pvt_v2_b1" if arch == "s" else "pvt_v2_b0", num_classes=num_classes)


def _build_baseline(spec: str, arch: str, class_count: int = CLASS_COUNT) -> nn.Module:
    """Build the model that `spec` names as MODULE:FUNCTION."""
    module_name, _, function_name = spec.partition(":")
    return getattr(importlib.import_module(module_name), function_name)(arch, class_count)


def get_baseline_builders(args: argparse.Namespace, arch: str) -> dict[str, ModelBuilder]:
    """Return the builders of the baseline models.

    Args:
        args: Parsed arguments with `baseline`.
        arch: MSCViT variant to compare with.

    Returns:
        Model builders by function name.
    """
    return {
        spec.partition(":")[2]: functools.partial(_build_baseline, spec, arch)
        for spec in args.baseline
    }


def build_mscvit(arch: str, with_cp: bool = False) -> nn.Module:
    """Build the paper's CIFAR-100 classifier.

    Args:
        arch: MSCViT variant.
        with_cp: Whether to use gradient checkpointing.

    Returns:
        The untrained classifier.
    """
    from mscvit_mm.models.builder import build_classifier
    from mscvit_mm.zoo import load_config

    model_cfg = load_config(f"mscvit-{arch}_cifar100").model
    model_cfg.backbone.with_cp = with_cp
    return build_classifier(model_cfg)


def save_untrained_checkpoint(arch: str, image_size: int, path: Path) -> None:
    """Save a checkpoint of an untrained CIFAR-100 classifier.

    Args:
        arch: MSCViT variant.
        image_size: Input size in pixels.
        path: Output file.
    """
    from mscvit_mm.checkpoint.io import write_checkpoint
    from mscvit_mm.checkpoint.metadata import CheckpointMetadata
    from mscvit_mm.datasets.transforms.input_spec import InputSpec
    from mscvit_mm.models.builder import describe_architecture
    from mscvit_mm.planning.options import RunOptions
    from mscvit_mm.planning.overrides import apply_flags
    from mscvit_mm.zoo import load_config

    cfg = load_config(f"mscvit-{arch}_cifar100")
    apply_flags(cfg, RunOptions(image_size=image_size))
    metadata = CheckpointMetadata(
        architecture=describe_architecture(cfg.model),
        preprocessing=InputSpec.from_config(cfg).to_dict(),
        classes=[str(label) for label in range(CLASS_COUNT)],
    )
    state_dict = dict(build_mscvit(arch).state_dict())
    write_checkpoint({**metadata.to_dict(), "state_dict": state_dict}, path)


def write_cifar100(root: Path, image_count: int) -> Path:
    """Write random images in CIFAR-100's format.

    Args:
        root: Dataset directory.
        image_count: Number of images in each split.

    Returns:
        `root`.
    """
    directory = root / "cifar-100-python"
    directory.mkdir(parents=True, exist_ok=True)
    data = np.random.RandomState(0).randint(256, size=(image_count, 3072), dtype=np.uint8)
    split = {"data": data, "fine_labels": [index % CLASS_COUNT for index in range(image_count)]}
    meta = {"fine_label_names": [str(label) for label in range(CLASS_COUNT)]}
    for name, content in (("train", split), ("test", split), ("meta", meta)):
        (directory / name).write_bytes(pickle.dumps(content))
    return root


def write_synthetic_images(
    root: Path, count: int, size: tuple[int, int], suffix: str = "jpg"
) -> Path:
    """Write synthetic images to two class directories.

    Most large images are hard links to a few files; every path is still read and decoded.

    Args:
        root: Dataset directory.
        count: Number of images.
        size: Width and height in pixels.
        suffix: 'jpg' for about 2.5 bits per pixel, or 'tif' for 12-bit grayscale in 16-bit TIFFs.

    Returns:
        `root`.
    """
    rng, pixel_count = np.random.RandomState(0), size[0] * size[1]
    unique_count = count if pixel_count < 10**5 else max(20, 2 * (10**8 // pixel_count))
    paths = [root / f"class{index % 2}" / f"{index}.{suffix}" for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= unique_count:
            path.hardlink_to(paths[index % unique_count])
            continue
        background = Image.fromarray(rng.randint(16, 240, (9, 12, 3), dtype=np.uint8)).resize(size)
        noise = rng.randint(-10, 11, (size[1], size[0], 1), dtype=np.int16)
        array = (np.asarray(background) + noise).clip(0, 255).astype(np.uint8)
        image = Image.fromarray(array if suffix == "jpg" else 16 * array[..., 0].astype(np.uint16))
        image.save(path, **({"quality": 90} if suffix == "jpg" else {}))  # type: ignore[arg-type]
    return root
