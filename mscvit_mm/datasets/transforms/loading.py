"""Image loading transforms for mmpretrain pipelines, whose images are BGR."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform, Compose
from mmengine import Config
from mmpretrain.registry import TRANSFORMS
from PIL import Image

from mscvit_mm.datasets.io.bands import RGB_CHANNEL_COUNT, DecodedImage
from mscvit_mm.datasets.io.decode import ImageSource, ValueRange, read_image
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.utils.config import get_test_pipeline


def swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    """Convert between RGB and BGR.

    Args:
        pixels: A (..., C) array.

    Returns:
        A new array. As in mmpretrain's preprocessor, only three channels are ever reversed.
    """
    if pixels.shape[-1] != RGB_CHANNEL_COUNT:
        return pixels.copy()
    return np.stack([pixels[..., 2], pixels[..., 1], pixels[..., 0]], axis=-1)


@TRANSFORMS.register_module()
class LoadImage(BaseTransform):
    """Decodes `img_path` into `img`, unless the dataset has already provided `img`.

    Args:
        values: The range that is mapped to 0 to 255 in an image of more than 8 bits.
    """

    def __init__(self, values: ValueRange | None = None) -> None:
        self.values = values

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Set `results["img"]` to the decoded BGR image."""
        if "img" not in results:
            results["img"] = swap_red_and_blue(
                np.asarray(read_image(results["img_path"], values=self.values))
            )
        return results


@TRANSFORMS.register_module()
class LoadTestImage(BaseTransform):
    """Loads an image as `LoadImage` does, then applies an `EvalTransform`.

    Args:
        *args: Passed to `EvalTransform`.
        **kwargs: Passed to `EvalTransform`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.eval_transform = EvalTransform(*args, **kwargs)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Set `results["img"]` to the transformed BGR image, unless the dataset has done so."""
        if "img" not in results:
            results["img"] = swap_red_and_blue(self.eval_transform.read(results["img_path"]))
        elif self.eval_transform.band_ranges and "eval_transform" not in results:
            # An array of bands, from mmpretrain's inferencer.
            results["img"] = swap_red_and_blue(self.eval_transform.read(results["img"]))
        elif results.get("eval_transform") != self.eval_transform:
            image = Image.fromarray(results["img"])
            if "eval_transform" not in results and self.eval_transform.values:
                # mmpretrain's inferencer has decoded it, without the stretch of dim images.
                image = self.eval_transform.read_for_display(image, max(image.size))
            results["img"] = self.eval_transform(image).copy()
        return results


class PipelineTransform:
    """Adapts an mmpretrain test pipeline to the interface of `EvalTransform`.

    Args:
        pipeline: The configs of the pipeline's transforms.
        shape: The output's (height, width).
    """

    band_ranges, channel_count = (), RGB_CHANNEL_COUNT

    def __init__(self, pipeline: Sequence[Mapping[str, Any]], shape: Sequence[int]) -> None:
        self.shape = (int(shape[0]), int(shape[1]))
        self.pipeline = [  # Checkpoints store lists, but mmcv requires tuples for sizes.
            {key: tuple(value) if isinstance(value, list) else value for key, value in step.items()}
            for step in pipeline
        ]
        skipped_types = ("LoadImageFromFile", "PackInputs")
        self._transforms = Compose(
            [TRANSFORMS.build(step) for step in self.pipeline if step["type"] not in skipped_types]
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor's keyword arguments."""
        return {"pipeline": self.pipeline, "shape": list(self.shape)}

    def __call__(self, image: DecodedImage) -> np.ndarray:
        """Run the pipeline on `image`, returning an (H, W, 3) uint8 RGB array."""
        bgr = self._transforms({"img": swap_red_and_blue(np.asarray(image))})["img"]
        # A CIFAR pipeline has no resize step, since all of its images have the input size.
        return np.asarray(Image.fromarray(swap_red_and_blue(bgr)).resize(self.shape[::-1]))

    def decode_image(self, source: ImageSource) -> Image.Image:
        """Decode an image without running the pipeline.

        Args:
            source: A path, a Pillow image or an array.

        Returns:
            An 8-bit RGB image.
        """
        return read_image(source)

    def read_for_display(self, source: ImageSource, min_side: int) -> Image.Image:
        """Decode an image as RGB. A large JPEG is reduced, but not below `min_side` pixels."""
        return read_image(source, min_side)

    def read(self, source: ImageSource) -> np.ndarray:
        """Decode an image and run the pipeline.

        Args:
            source: A path, a Pillow image or an array.

        Returns:
            An (H, W, 3) uint8 RGB array.
        """
        return self(self.decode_image(source))


def get_eval_transform(cfg: Config) -> EvalTransform | None:
    """Return the `EvalTransform` of a config's test pipeline.

    Args:
        cfg: The config.

    Returns:
        The transform, or None unless the pipeline is exactly `LoadTestImage` and `PackInputs`.
    """
    steps = get_test_pipeline(cfg)
    if [step["type"] for step in steps] != ["LoadTestImage", "PackInputs"]:
        return None
    return EvalTransform(**{key: value for key, value in steps[0].items() if key != "type"})
