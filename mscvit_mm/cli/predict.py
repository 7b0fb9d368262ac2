"""Classify images, or every image in a directory."""

import argparse
import contextlib
import sys
from collections import Counter
from pathlib import Path

from mscvit_mm.apis.predict import Classifier, Prediction, list_image_paths
from mscvit_mm.apis.prediction_files import SUFFIXES, open_prediction_writer
from mscvit_mm.checkpoint.remote import resolve_checkpoint
from mscvit_mm.datasets.io.decode import UnreadableImageError
from mscvit_mm.datasets.splitting.manifest import list_label_sources
from mscvit_mm.utils.console import create_progress_bar, print_message, sanitize_text
from mscvit_mm.utils.errors import format_truncated_list
from mscvit_mm.utils.overwrite import check_output_path

from .arguments import (
    CHECKPOINT_HELP,
    add_config_argument,
    add_threshold_argument,
    make_integer_parser,
    make_path_parser,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mscvit predict` to `parser`."""
    add = parser.add_argument
    add("checkpoint", metavar="MODEL.pth|MODEL.onnx", help=CHECKPOINT_HELP)
    add("images", nargs="+", type=Path, metavar="IMAGE_OR_DIR")
    add("--out", type=make_path_parser(*SUFFIXES), metavar="FILE", help="a .csv or .json file")
    add(
        "--top-k",
        type=make_integer_parser(1),
        default=3,
        metavar="K",
        help="the number of classes per image (default: 3)",
    )
    add(
        "--batch-size",
        type=make_integer_parser(1),
        metavar="N",
        help="default: chosen for the device",
    )
    add_threshold_argument(parser)
    add_config_argument(parser)


def _print_prediction(prediction: Prediction) -> None:
    warning = f" (unsure: {prediction['reason']})" if prediction["unsure"] else ""
    top_classes = (f"{entry['class']} {entry['score']:.1%}" for entry in prediction["top"])
    text = ", ".join(top_classes)
    if "classes" in prediction:
        text = f"{', '.join(prediction['classes']) or 'no label'} [{text}]"
    print_message(f"{prediction['path']}: {text}{warning}")


def _collect_image_paths(sources: list[Path]) -> list[str]:
    """List the image paths in `sources`, and report the skipped files on stderr."""
    paths, skipped_paths = list_image_paths(sources)
    if skipped_paths:
        suffix_counts = Counter(Path(path).suffix.lower() or "no suffix" for path in skipped_paths)
        summary = ", ".join(f"{count} {suffix}" for suffix, count in suffix_counts.items())
        examples = format_truncated_list(skipped_paths, 10)
        message = f"Skipped files that are not in a supported image format ({summary}): {examples}"
        print(sanitize_text(message), file=sys.stderr)
    return paths


def run(args: argparse.Namespace) -> int:
    """Print or write the predictions, and return exit status 1 if an image is unreadable."""
    if args.out:
        check_output_path(
            args.out, list_label_sources(resolve_checkpoint(args.checkpoint)), "predict"
        )
    has_earlier_output = args.out and args.out.exists()
    writer = (
        open_prediction_writer(args.out) if args.out else contextlib.nullcontext(_print_prediction)
    )
    written_count = unsure_count = 0
    try:
        with writer as write_prediction, create_progress_bar() as progress_bar:
            classifier = Classifier(args.checkpoint, args.config, dict(args.threshold))
            paths = _collect_image_paths(args.images)
            results = classifier.stream(paths, args.top_k, args.batch_size)
            for result in progress_bar.track(results, len(paths), description="Predicting"):
                if isinstance(result, UnreadableImageError):
                    print(f"error: {sanitize_text(str(result))}", file=sys.stderr)
                    continue
                write_prediction(result)
                written_count, unsure_count = written_count + 1, unsure_count + result["unsure"]
    except KeyboardInterrupt as interrupt:
        message = f"The first {written_count} predictions are in {args.out}."
        if has_earlier_output:
            message = f"{args.out} is unchanged."
        raise KeyboardInterrupt(message if args.out and written_count else "") from interrupt
    if args.out and written_count:
        print_message(
            f"Wrote {written_count} of {len(paths)} predictions to {args.out}; "
            f"{unsure_count} unsure"
        )
    return int(written_count < len(paths))
