"""Plot the Grad-CAM heatmaps of one or more models on some images."""

import argparse
from pathlib import Path

from mscvit_mm.analysis.cam import draw_cams
from mscvit_mm.apis.predict import list_image_paths
from mscvit_mm.checkpoint.remote import is_checkpoint, resolve_checkpoint
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.errors import UserError
from mscvit_mm.utils.overwrite import check_output_path

from .arguments import CHECKPOINT_HELP, add_config_argument, load_saved_model, make_path_parser

_MAX_IMAGE_COUNT = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mscvit cam` to `parser`."""
    add = parser.add_argument
    add("checkpoint", help=CHECKPOINT_HELP)
    add(
        "files",
        nargs="+",
        metavar="IMAGE",
        help="images, and additional .pth checkpoints",
    )
    add("--out", type=make_path_parser(".png", ".jpg", ".pdf"), required=True, metavar="FILE.png")
    add("--class", dest="class_name", metavar="NAME", help="default: the predicted class")
    add("--parts", action="store_true", help="show LFE, LMSSA and CFF separately")
    add(
        "--stage",
        type=int,
        choices=(1, 2, 3, 4),
        help="default: the last stage with a feature map of at least 4 x 4",
    )
    add_config_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Write the Grad-CAM figure to `args.out`."""
    references = list(filter(is_checkpoint, args.files))
    checkpoints = [resolve_checkpoint(file) for file in (args.checkpoint, *references)]
    images, _ = list_image_paths([Path(file) for file in args.files if file not in references])
    if not 1 <= len(images) <= _MAX_IMAGE_COUNT:
        raise UserError(f"Pass 1 to {_MAX_IMAGE_COUNT} images per figure, got {len(images)}.")
    check_output_path(args.out, images, "cam")
    models = [
        (
            path.absolute().parent.resolve().name if path.stem == "model" else path.stem,
            load_saved_model(path, args),
        )
        for path in checkpoints
    ]
    draw_cams(
        models, images, args.out, class_name=args.class_name, stage=args.stage, parts=args.parts
    )
    print_message(f"Wrote {args.out}")
