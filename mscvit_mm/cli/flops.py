"""Count the parameters and multiply-accumulates of a config or a model, with fvcore."""

import argparse
import json
from dataclasses import asdict

from torch import nn

from mscvit_mm.checkpoint.remote import is_checkpoint
from mscvit_mm.datasets.io.bands import RGB_CHANNEL_COUNT
from mscvit_mm.datasets.transforms.loading import get_eval_transform
from mscvit_mm.evaluation.complexity import (
    convert_to_paper_convention,
    count_passes,
    measure_complexity,
    measure_details,
)
from mscvit_mm.models import get_network_name
from mscvit_mm.models.builder import build_classifier
from mscvit_mm.planning.overrides import apply_flags
from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.errors import UserError
from mscvit_mm.zoo import load_config

from .arguments import (
    add_config_argument,
    add_run_options,
    get_run_options,
    load_saved_model,
    make_integer_parser,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mscvit flops` to `parser`."""
    add = parser.add_argument
    add("source", metavar="CONFIG|MODEL.pth")
    add(
        "--shape",
        nargs="+",
        type=make_integer_parser(1),
        metavar=("H", "W"),
        help="default: the model's image size",
    )
    add("--json", action="store_true", help="print only JSON")
    add("--detail", action="store_true", help="add the counts by module and by operator")
    add_config_argument(parser)
    add_run_options(parser, "flops")


def _load_network(args: argparse.Namespace) -> tuple[nn.Module, tuple[int, ...]]:
    """Return the classifier of a checkpoint or a config, and the shape of its input."""
    if is_checkpoint(args.source):
        if args.cfg_options:
            raise UserError("--cfg-options applies to a config, not to a checkpoint.")
        model = load_saved_model(args.source, args)
        return model.network, model.input_spec.shape
    cfg = load_config(args.source)
    apply_flags(cfg, get_run_options(args))
    if cfg.model.head.get("num_classes") is None:
        raise UserError(
            "This config infers num_classes from the dataset. "
            "Pass a model.pth, or --cfg-options model.head.num_classes=N."
        )
    transform, channels = get_eval_transform(cfg), cfg.model.backbone.get("in_channels")
    shape = transform.shape if transform else [cfg.get("image_size", 224)] * 2
    return build_classifier(cfg.model), (channels or RGB_CHANNEL_COUNT, *shape)


def run(args: argparse.Namespace) -> None:
    """Print the parameter and MAC counts of `args.source`, as a table or as JSON."""
    if args.shape and len(args.shape) > 2:
        raise UserError(f"--shape takes a height and a width, got {len(args.shape)} values.")
    model, (channels, height, width) = _load_network(args)
    if args.shape:
        height, width = args.shape[0], args.shape[-1]
    costs = measure_complexity(model, (channels, height, width))
    details = measure_details(model, (channels, height, width)) if args.detail else {}
    total = costs.pop("total")
    paper_total = convert_to_paper_convention(model, total)
    if args.json:
        details |= {
            "passes": count_passes(model),
            "parts": {name: asdict(cost) for name, cost in costs.items()},
            "paper": asdict(paper_total),
        }
        print(json.dumps({**asdict(total), "shape": [height, width], **details}))
        return
    print_message(
        f"{get_network_name(model)}, for one pass over an image of {height} x {width} px."
    )
    print_message("1 GMAC is 10^9 multiply-accumulates.")
    print_message(f"{'':<20}{'parameters':>12}{'GMACs':>8}{'of which attention':>20}")
    for name, cost in {**costs, "total": total, "as the paper counts": paper_total}.items():
        print_message(
            f"{name:<20}{cost.params:>12,}{cost.macs / 1e9:>8.3f}{cost.attention_macs / 1e9:>20.3f}"
        )
    print_message(
        "The paper counts 1000 classes, excludes attention products, and calls GMACs 'GFLOPs'."
    )
    if count_passes(model) > 1:
        print_message("A prediction takes two passes: it averages over the image and its flip.")
    if details:
        print(f"\n{details['table']}\n")
        for operator, macs in details["by_operator"].items():
            print_message(f"{operator:<20}{macs:>16,} MACs")
        print_message(f"{'activations':<20}{details['activations']:>16,}")
