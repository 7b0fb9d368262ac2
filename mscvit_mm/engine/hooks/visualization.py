"""Visualization of predictions on the evaluated images."""

from pathlib import Path
from typing import Any

import numpy as np
from mmengine.runner import Runner
from mmpretrain.engine import VisualizationHook
from mmpretrain.registry import HOOKS
from mmpretrain.structures import DataSample

from mscvit_mm.datasets import ImageDataset
from mscvit_mm.utils.files import create_output_directory
from mscvit_mm.utils.fonts import select_font
from mscvit_mm.utils.overwrite import open_output


@HOOKS.register_module()
class PictureHook(VisualizationHook):
    """`VisualizationHook` with correct colors, unique file names, and '$' drawn as text."""

    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Any) -> None:
        self._draw_batch(runner, runner.val_dataloader, batch_idx, outputs, f"_epoch{runner.epoch}")

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Any
    ) -> None:
        self._draw_batch(runner, runner.test_dataloader, batch_idx, outputs, "")

    def _draw_batch(
        self, runner: Runner, loader: Any, batch_index: int, outputs: Any, suffix: str
    ) -> None:
        first_index = batch_index * loader.batch_size
        for local_index, sample in enumerate(outputs if self.enable else (), first_index):
            index = local_index * runner.world_size + runner.rank
            if index % self.interval or index >= len(loader.dataset):
                continue
            name = f"{index}_{Path(sample.get('img_path', 'image')).stem}{suffix}"
            figure = _create_figure(loader.dataset, index, sample)
            if self.out_dir:
                create_output_directory(Path(self.out_dir))
                with open_output(Path(self.out_dir, f"{name}.png")) as file:
                    figure.savefig(file, format="png")
                continue
            figure.canvas.draw()
            pixels = np.asarray(figure.canvas.buffer_rgba())[..., :3]
            if self.show:
                self._visualizer.show(pixels, name, self.draw_args.get("wait_time", 0))
            else:
                self._visualizer.add_image(name, pixels)


def _create_figure(dataset: ImageDataset, index: int, sample: DataSample) -> Any:
    """Draw an image, with its label and the prediction as the caption."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    image, classes = dataset.load_image(index, 256), dataset.CLASSES
    predictions = (f"{classes[n]} {sample.pred_score[n]:.0%}" for n in sample.pred_label.tolist())
    labels = (classes[n] for n in sample.gt_label.tolist())
    caption, font = select_font(f"label: {', '.join(labels)}\npredicted: {', '.join(predictions)}")
    height = 3.2 * np.clip(image.height / image.width, 0.1, 2)
    figure = Figure(figsize=(3.2, height + 0.5))
    FigureCanvasAgg(figure)
    axes = figure.add_axes((0, 0, 1, height / (height + 0.5)))
    axes.imshow(image, aspect="auto")
    axes.set_axis_off()
    axes.set_title(caption, loc="left", x=0.02, fontsize=10, **font)
    return figure
