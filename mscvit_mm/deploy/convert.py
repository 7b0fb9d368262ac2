"""Conversion of a checkpoint of the authors' release to this package's format."""

import argparse
from pathlib import Path

import torch

from mscvit_mm.checkpoint.io import load_weights, read_checkpoint, write_checkpoint
from mscvit_mm.checkpoint.metadata import CheckpointMetadata
from mscvit_mm.checkpoint.release_layout import convert_release_state_dict
from mscvit_mm.datasets.transforms.input_spec import InputSpec
from mscvit_mm.models.archs import ARCHS
from mscvit_mm.models.builder import build_classifier, describe_architecture
from mscvit_mm.utils.errors import UserError
from mscvit_mm.zoo import load_config


def convert_release_checkpoint(
    source: str | Path, target: Path, classes: list[str] | None = None
) -> tuple[str, int]:
    """Convert a checkpoint of the authors' release.

    Args:
        source: The release's checkpoint.
        target: The checkpoint to write.
        classes: The class names. Defaults to the class indices.

    Returns:
        The architecture name and the class count, both inferred from the weights.

    Raises:
        UserError: If `target` exists, `source` is invalid, or `classes` has the wrong length.
    """
    if target.exists():
        raise UserError(f"{target} exists already. Choose another output path.")
    # The release stores its command-line arguments in a Namespace, which is plain data.
    with torch.serialization.safe_globals([argparse.Namespace]):
        checkpoint = read_checkpoint(source)
    try:
        state_dict = convert_release_state_dict(checkpoint.get("model", checkpoint))
        stem_width = len(state_dict["backbone.stem.0.weight"])
        class_count = len(state_dict["head.fc.weight"])
        (arch,) = (name for name, spec in ARCHS.items() if spec.stem_width == stem_width)
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{source} is not a release checkpoint of MSCViT-T, XS or S.") from error
    if classes and len(classes) != class_count:
        raise UserError(
            f"{source} has {class_count} classes, but --classes has {len(classes)} names."
        )

    cfg = load_config(f"mscvit-{arch}_cifar100")
    cfg.model.head.num_classes = class_count
    network = build_classifier(cfg.model)
    load_weights(network, state_dict, source)
    metadata = CheckpointMetadata(
        architecture=describe_architecture(cfg.model),
        preprocessing=InputSpec.from_config(cfg).to_dict(),
        classes=classes or [str(label) for label in range(class_count)],
    )
    write_checkpoint({**metadata.to_dict(), "state_dict": dict(network.state_dict())}, target)
    return arch, class_count
