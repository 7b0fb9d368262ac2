"""Descriptions of a stage for the user: its data, its preprocessing and its expected duration."""

import copy
import math
import time
from pathlib import Path

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper

from mscvit_mm.checkpoint.io import count_parameters
from mscvit_mm.datasets.inspection import estimate_median_shape
from mscvit_mm.datasets.io.bands import describe_display_bands, select_display_bands
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.sources.samples import Sample, SampleSet
from mscvit_mm.datasets.transforms.loading import get_eval_transform
from mscvit_mm.engine import MSCViTRunner
from mscvit_mm.engine.hooks.cuda_graphs import CudaGraphHook
from mscvit_mm.engine.hooks.monitor import compute_cumulative_cost
from mscvit_mm.models import get_network_name
from mscvit_mm.planning.plan import Stage
from mscvit_mm.utils.console import format_duration, print_message

_PREVIEW_COUNT = 16
_MAX_DOWNSCALING = 8


class SummaryHook(Hook):
    """Prints and logs what is about to be trained.

    Args:
        stage: The stage.
        refit_step_count: The steps of the refit that follows it, for the expected duration.
    """

    priority = "HIGHEST"

    def __init__(self, stage: Stage, refit_step_count: int) -> None:
        self.stage, self.refit_step_count = stage, refit_step_count

    def before_run(self, runner: MSCViTRunner) -> None:
        transform = get_eval_transform(runner.cfg)
        splits = ", ".join(f"{d.split} split of {len(d):,} images" for d in runner.datasets)
        size = f"; image size {_format_size(transform)}" if transform else ""
        _print_lines(runner, *self.stage.automatic_values, f"Data: {splits}{size}")
        if self.stage.manifest:
            _print_lines(runner, describe_preprocessing(runner))

    def before_train(self, runner: MSCViTRunner) -> None:
        network, batch_size = runner.network, runner.train_dataloader.batch_size * runner.world_size
        dtype = str(getattr(runner.optim_wrapper, "dtype", "float32")).removeprefix("torch.")
        _print_lines(
            runner,
            f"Training {get_network_name(network)} ({count_parameters(network):,} parameters) "
            f"for {runner.max_iters:,} steps ({runner.max_epochs} epochs) of {batch_size} images, "
            f"in {dtype} on {runner.world_size} x {network.data_preprocessor.device.type}",
        )
        if self.stage.manifest:
            seconds = _estimate_seconds(runner, self.refit_step_count)
            # The timed steps are eager, which CUDA graphs then outrun.
            bound = (
                "at most" if any(isinstance(h, CudaGraphHook) for h in runner.hooks) else "about"
            )
            _print_lines(runner, f"Expected time: {bound} {format_duration(seconds)}")


def _print_lines(runner: MSCViTRunner, *lines: str) -> None:
    for line in lines:
        runner.logger.info(line)
        print_message(line)


def _format_size(transform: EvalTransform) -> str:
    height, width = transform.shape
    return f"{width} px" if height == width else f"{width} x {height} px"


def describe_preprocessing(runner: MSCViTRunner) -> str:
    """Describe the test-time transform and the augmentation in one line."""
    transform = get_eval_transform(runner.cfg)
    if transform is None:
        return "The input is the output of the config's pipelines"
    region = "each whole image" if transform.size else "the center crop"
    line = f"The input is {region} at {_format_size(transform)}"
    if transform.band_ranges:
        line += (
            f", with each of its {transform.channel_count} bands scaled by its own range "
            f"(previews show {describe_display_bands(transform.channel_count)})"
        )
    elif transform.values:
        line += f", with {transform.values[0]:g} as black and {transform.values[1]:g} as white"
    augment = getattr(runner.network.data_preprocessor, "augment", None)
    if not augment:
        return line
    is_active = augment.keep_whole < 1
    operations = {
        "flipped": augment.flip,
        "quarter-turned": augment.flip and augment.dihedral,
        "cropped": is_active and augment.min_area < 1,
        "color-jittered": is_active and augment.color and (augment.jitter or augment.rand_prob),
    }
    if names := [name for name, is_enabled in operations.items() if is_enabled]:
        line += f"; augmentation adds {', '.join(names)} versions"
        if getattr(runner.network.head, "training_only", None) is not None:
            line += ", which may be of another class"
    return line


def warn_of_downscaling(runner: MSCViTRunner) -> list[str]:
    """Return a warning if the input is much smaller than a custom dataset's images."""
    listing, transform = runner.datasets[0].listing, get_eval_transform(runner.cfg)
    assert transform is not None  # A custom dataset always has one.
    samples = [Sample(path, "", "train") for path in listing.images]
    size = estimate_median_shape(SampleSet(Path(), samples)).size
    input_size = math.prod(transform.shape) ** 0.5
    if size <= _MAX_DOWNSCALING * input_size:
        return []
    suggestion = min(32 * math.ceil(size / _MAX_DOWNSCALING / 32), 32 * math.ceil(input_size / 16))
    return [
        f"The images are reduced {size / input_size:.0f} times, so small details are lost. If they "
        f"matter, crop the images or try --image-size {suggestion}."
    ]


def create_previews(runner: MSCViTRunner) -> dict[str, np.ndarray]:
    """Return some network inputs of each split as (B, H, W, 3) uint8 RGB, by the split's title."""
    preprocessor, previews = runner.network.data_preprocessor, {}
    batches = {"Training": next(iter(runner.train_dataloader))}
    if runner.val_loop:
        loader = runner.val_dataloader
        indices = np.unique(np.linspace(0, len(loader.dataset) - 1, _PREVIEW_COUNT).astype(int))
        batches["Validation"] = loader.collate_fn([loader.dataset[i] for i in indices.tolist()])
    for title, batch in batches.items():
        inputs = preprocessor(batch, training=title == "Training")["inputs"][:_PREVIEW_COUNT]
        pixels = inputs * getattr(preprocessor, "std", 1) + getattr(preprocessor, "mean", 0)
        pixels = (pixels if preprocessor.to_rgb else pixels.flip(1)).round().clamp(0, 255)
        pixels = pixels[:, select_display_bands(pixels.shape[1])]
        previews[title] = pixels.to("cpu", torch.uint8).permute(0, 2, 3, 1).numpy()
    return previews


def _estimate_seconds(runner: MSCViTRunner, refit_step_count: int) -> float:
    """Estimate the remaining time from a few steps on a copy of the network and its optimizer."""
    network = copy.deepcopy(runner.network).train()
    wrapper = build_optim_wrapper(network, runner.cfg.optim_wrapper)
    batch, step_seconds = next(iter(runner.train_dataloader)), []
    # The first step warms up. Further ones must not add much to a short run.
    for _ in range(min(5, runner.max_iters, 2 + runner.max_iters // 20)):
        start_time = time.perf_counter()
        network.train_step(batch, wrapper)["loss"].item()
        step_seconds.append(time.perf_counter() - start_time)
    costs = compute_cumulative_cost(runner)
    step_count = costs[-1] * (1 + refit_step_count / runner.max_iters) - costs[runner.iter]
    if runner.val_loop:  # Validating an image costs about half as much as training on it.
        image_count = len(runner.datasets[-1]) * runner.max_epochs / runner.train_loop.val_interval
        step_count += image_count / runner.train_dataloader.batch_size / 2
    return min(step_seconds) * step_count
