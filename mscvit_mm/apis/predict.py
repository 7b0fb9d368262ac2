"""Prediction on files, directories and in-memory images, from a checkpoint or an ONNX file."""

import functools
import io
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from mscvit_mm.checkpoint.remote import resolve_checkpoint
from mscvit_mm.datasets.io.bands import MAX_BAND_COUNT
from mscvit_mm.datasets.io.cache import read_in_parallel
from mscvit_mm.datasets.io.decode import ImageSource, UnreadableImageError
from mscvit_mm.datasets.outliers import detect_outliers
from mscvit_mm.datasets.sources.directories import is_image_file, iter_files
from mscvit_mm.deploy.fusion import fuse_for_inference
from mscvit_mm.deploy.onnx_model import OnnxModel
from mscvit_mm.deploy.saved_model import SavedModel
from mscvit_mm.evaluation.thresholds import check_thresholds
from mscvit_mm.utils.device import check_gpu_usable, disable_tf32, get_default_device
from mscvit_mm.utils.errors import UserError, format_truncated_list
from mscvit_mm.utils.process import use_large_image_limits
from mscvit_mm.zoo import load_config

Prediction = dict[str, Any]
_OUT_OF_DISTRIBUTION_REASON = "unlike the training images"
_AMBIGUOUS_REASON = "too close to call"
# Larger batches exceed the CPU cache, but under 16 images torch may run 1x1 convs without oneDNN.
_CPU_BATCH_PIXELS, _MIN_CPU_BATCH_SIZE = 2**18, 16
_MAX_BATCH_PIXELS, _GPU_BYTES_PER_PIXEL = 2**22, 4096

_COMPLETE_SOURCES = (Sequence, os.PathLike, Image.Image)


def list_image_paths(sources: Sequence[Path]) -> tuple[list[str], list[str]]:
    """Expand files and directories to image paths.

    Args:
        sources: Files, which are not checked, and directories, which are searched recursively.

    Returns:
        The image paths, and the paths in the directories that are not in a supported format.

    Raises:
        UserError: If a directory contains no image.
    """
    paths: list[str] = []
    skipped_paths: list[str] = []
    for source in sources:
        previous_count = len(paths)
        for path in iter_files(source) if source.is_dir() else [str(source)]:
            (paths if path == str(source) or is_image_file(path) else skipped_paths).append(path)
        if len(paths) == previous_count:
            detail = f", only {format_truncated_list(skipped_paths)}" if skipped_paths else ""
            raise UserError(f"{source} contains no images in a supported format{detail}.")
    return paths, skipped_paths


def choose_batch_size(shape: tuple[int, int], device: torch.device) -> int:
    """Choose an inference batch size that fits the CPU cache or the free GPU memory.

    Args:
        shape: The height and width of the network's input.
        device: The inference device.

    Returns:
        The batch size, at least 1.
    """
    pixel_budget = max(_CPU_BATCH_PIXELS, _MIN_CPU_BATCH_SIZE * math.prod(shape))
    if device.type == "cuda":
        pixel_budget = torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_PER_PIXEL
    return max(1, min(pixel_budget, _MAX_BATCH_PIXELS) // math.prod(shape))


class Classifier:
    """A trained model that classifies images.

    Args:
        path: A `.pth` checkpoint or an exported `.onnx` file, or its `https://` or `hf://` address.
        config: The run's config. Only a model with custom modules needs it.
        thresholds: A class named here is decided if and only if its probability reaches the
            value. They take precedence over the thresholds that the file holds.

    Attributes:
        classes: The class names.
        thresholds: The thresholds in effect.

    Raises:
        UserError: If the model or the config cannot be loaded.
    """

    def __init__(
        self,
        path: str | Path,
        config: str | Path | None = None,
        thresholds: Mapping[str, float] | None = None,
    ) -> None:
        self._model: SavedModel | OnnxModel
        path, self._device = resolve_checkpoint(path), torch.device("cpu")
        if path.suffix.lower() == ".onnx":
            self._model = OnnxModel(path)
        else:
            if torch.cuda.is_available():  # Otherwise, falling back to the CPU is acceptable.
                check_gpu_usable()
            self._model = SavedModel.load(path, load_config(config) if config else None)
            self._device = get_default_device()
            self._model.network.to(self._device)
        self.classes = self._model.classes
        self.thresholds = {
            **self._model.thresholds,
            **check_thresholds(thresholds or {}, self.classes),
        }
        self._image_count, self._is_fused = 0, False

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        top_k: int = 3,
        batch_size: int | None = None,
    ) -> list[Prediction]:
        """Classify images.

        Args:
            images: An image or a directory of images, or an iterable of those. An image is a path,
                a Pillow image, or an array of RGB, grayscale or the model's bands.
            top_k: The number of classes in each prediction's `top`.
            batch_size: The batch size. By default, it is chosen for the device.

        Returns:
            One dict per image, with the keys `path`, `class`, `score`, `top`, `unsure`, `reason`.
            A multi-label model adds `classes`, the list of those that reach their thresholds.

        Raises:
            UserError: If an image is unreadable, or an argument is invalid.
        """
        if batch_size is None:
            batch_size = choose_batch_size(self._model.input_spec.transform.shape, self._device)
        return _require_results(self.stream(images, top_k, batch_size))

    def stream(
        self,
        images: ImageSource | Iterable[ImageSource],
        top_k: int = 3,
        batch_size: int | None = None,
    ) -> Iterator[Prediction | UnreadableImageError]:
        """Classify images lazily. An iterator's images are classified one by one, by default.

        Args:
            images: The images, as in `predict`.
            top_k: The number of classes in each prediction's `top`.
            batch_size: The batch size. By default, it is chosen for the device.

        Yields:
            For each image in input order, its prediction, or an error if it is unreadable.

        Raises:
            UserError: If an argument is invalid.
        """
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, got {top_k}.")
        classify = functools.partial(self._classify_batch, top_k=top_k)
        yield from self._map_batches(images, batch_size, classify)

    def embed(
        self, images: ImageSource | Iterable[ImageSource], batch_size: int | None = None
    ) -> np.ndarray:
        """Compute the features that the head classifies.

        Args:
            images: The images, as in `predict`.
            batch_size: The batch size. By default, it is chosen for the device.

        Returns:
            An (images, features) float32 array.

        Raises:
            UserError: If an image is unreadable, or the model is an ONNX file.
        """
        if not isinstance(model := self._model, SavedModel):
            raise UserError("An ONNX file outputs only logits. For embed, load its .pth file.")
        batch_size = batch_size or choose_batch_size(model.input_spec.transform.shape, self._device)
        rows = self._map_batches(images, batch_size, lambda _, x: model.compute_features(x))
        empty = np.zeros((0, model.network.head.in_channels), np.float32)
        return np.array(_require_results(rows) or empty, np.float32)

    def _map_batches[Result](
        self,
        images: ImageSource | Iterable[ImageSource],
        batch_size: int | None,
        function: Callable[[Sequence[ImageSource], np.ndarray], Iterable[Result]],
    ) -> Iterator[Result | UnreadableImageError]:
        """Apply `function` to the sources and the pixels of the readable images of each batch."""
        if batch_size is not None and batch_size < 1:
            raise UserError(f"batch_size must be at least 1, got {batch_size}.")
        transform = self._model.input_spec.transform
        sources = _flatten_image_sources(images, bool(transform.band_ranges))
        chunks: Iterable[Sequence[ImageSource]]
        if isinstance(images, _COMPLETE_SOURCES) or hasattr(images, "shape"):
            chunks = [[*sources]]
        else:  # An iterator may block until its next frame, and then overwrite the previous one.
            chunks = itertools.batched(map(_copy_image, sources), batch_size or 1)
        batch_size = batch_size or choose_batch_size(transform.shape, self._device)
        for chunk in chunks:
            self._fuse_if_faster(len(chunk), batch_size)
            with use_large_image_limits():
                decoded = zip(chunk, read_in_parallel(transform.read, chunk), strict=True)
                for batch in itertools.batched(decoded, batch_size):
                    readable = [pair for pair in batch if isinstance(pair[1], np.ndarray)]
                    results: Iterator[Result] = iter(())
                    if readable:
                        names, arrays = zip(*readable, strict=True)
                        with torch.inference_mode(), disable_tf32():
                            results = iter([*function(names, np.stack(arrays))])
                    for _, pixels in batch:
                        yield next(results) if isinstance(pixels, np.ndarray) else pixels

    def _fuse_if_faster(self, image_count: int, batch_size: int) -> None:
        """Fuse the layers after one batch; on a single batch, that takes longer than it saves."""
        model, self._image_count = self._model, self._image_count + image_count
        if isinstance(model, SavedModel) and self._image_count > batch_size and not self._is_fused:
            model.network = fuse_for_inference(model.network, model.input_spec.shape)
            self._is_fused = True

    def _classify_batch(
        self, images: Sequence[ImageSource], pixels: np.ndarray, top_k: int
    ) -> Iterator[Prediction]:
        model = self._model
        logits = model.compute_logits(pixels)
        if not logits.isfinite().all():
            raise UserError("The model's logits are not finite, so its file is damaged.")
        probabilities = model.task.compute_probabilities(logits).cpu().double().numpy()
        thresholds = np.array([self.thresholds.get(name, np.nan) for name in self.classes])
        best, is_ambiguous, is_positive = model.task.decide_classes(probabilities, thresholds)
        outlier_mask = (
            detect_outliers(model.outlier_detector, pixels)
            if model.outlier_detector
            else [False] * len(images)
        )
        for index, (image, scores) in enumerate(zip(images, probabilities, strict=True)):
            ranking = np.argsort(-scores, kind="stable")
            best_label = int(best[index])
            other_labels = [label for label in ranking[:top_k].tolist() if label != best_label]
            top = [
                {"class": self.classes[label], "score": round(float(scores[label]), 6)}
                for label in [best_label, *other_labels[: top_k - 1]]
            ]
            prediction = {"path": str(image) if isinstance(image, str | Path) else None, **top[0]}
            if is_positive is not None:
                positive_labels = ranking[is_positive[index, ranking]]
                prediction["classes"] = [self.classes[label] for label in positive_labels]
            reason = _AMBIGUOUS_REASON if is_ambiguous[index] else None
            reason = _OUT_OF_DISTRIBUTION_REASON if outlier_mask[index] else reason
            yield prediction | {"top": top, "unsure": bool(reason), "reason": reason}


def _require_results[Result](results: Iterable[Result | UnreadableImageError]) -> list[Result]:
    """Collect `results`, and raise the first error among them."""
    collected = []
    for result in results:
        if isinstance(result, UnreadableImageError):
            raise result
        collected.append(result)
    return collected


def _copy_image(image: ImageSource) -> ImageSource:
    """Copy an image's pixels, unless they are still in its file."""
    if isinstance(image, Image.Image):
        is_unread = getattr(image, "tile", None) and not getattr(image, "is_animated", False)
        return image if is_unread else image.copy()
    return image if isinstance(image, str | os.PathLike) else np.asarray(image).copy()


def _has_channel_axis(shape: Sequence[int]) -> bool:
    """Return whether a 3-D array is one image rather than a batch of grayscale images."""
    first, middle, last = shape
    is_narrow = 2 * last <= min(first, middle, MAX_BAND_COUNT - 1)
    has_bands = is_narrow or (first == middle != last and last <= MAX_BAND_COUNT)
    return last <= 4 or first in (1, 3) or has_bands


def _flatten_image_sources(source: Any, has_bands: bool) -> Iterator[ImageSource]:
    """Expand directories, batched arrays and nested iterables to single images."""
    shape: Any = getattr(source, "shape", ())
    is_single = len(shape) == 2 or (len(shape) == 3 and (has_bands or _has_channel_axis(shape)))
    if isinstance(source, str | os.PathLike) and source:
        yield from list_image_paths([Path(source).expanduser()])[0]
    elif isinstance(source, Image.Image) or is_single:
        yield source
    elif isinstance(source, Iterable) and not isinstance(source, bytes | str | io.IOBase):
        for item in source:
            yield from _flatten_image_sources(item, has_bands)
    else:
        raise UserError(f"An image must be a path, a Pillow image or an array, got {source!r:.40}.")
