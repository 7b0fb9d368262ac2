"""Hardware detection, and selection of the device and precision."""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from mmengine.dist import get_world_size

from .errors import UserError

_GPU_DEVICE_GLOB = "/dev/nvidia[0-9]*"


def _diagnose_gpu() -> str | None:
    """Return why torch cannot use the GPU, or None if it is usable, absent or hidden."""
    if not torch.cuda.is_available():
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not glob.glob(_GPU_DEVICE_GLOB):
            return None
        if not torch.version.cuda:
            return "torch was built without CUDA"
        return f"the driver is too old for CUDA {torch.version.cuda}, or does not respond"
    # The compute capabilities of this torch build. HIP architecture names have no such ordering.
    arch_list = str(torch.cuda.get_arch_list())
    capabilities = [int(digits) for digits in re.findall(r"(?:sm|compute)_(\d+)", arch_list)]
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < min(capabilities, default=0):
        return (
            f"it is an sm_{major}{minor} card, but torch requires sm_{min(capabilities)} or newer"
        )
    return None


def check_gpu_usable() -> None:
    """Check that torch can use the GPU, if the machine has one.

    Otherwise a run intended for a GPU would take days on the CPU, or fail in its first kernel.

    Raises:
        UserError: If the torch build or the driver does not support the GPU.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns about the same problem.
        reason = _diagnose_gpu()
    if reason:
        raise UserError(
            f"This machine has a GPU that torch {torch.__version__} cannot use: {reason}.\n"
            "Install the last builds for CUDA 12.6, which supports older drivers and cards:\n"
            "  pip install --force-reinstall 'torch<2.15' torchvision "
            "--index-url https://download.pytorch.org/whl/cu126\n"
            "Or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Temporarily disable TF32, which Ampere and newer GPUs use for float32 convolutions."""
    backend_settings = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    previous_precisions = [settings.fp32_precision for settings in backend_settings]
    for settings in backend_settings:
        settings.fp32_precision = "ieee"
    try:
        yield
    finally:
        for settings, precision in zip(backend_settings, previous_precisions, strict=True):
            settings.fp32_precision = precision


def get_default_device() -> torch.device:
    """Return the current CUDA device if CUDA is available, otherwise the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def count_usable_cores() -> int:
    """Return the number of available CPU cores per local process, at least 1."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    return max(1, (core_count or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Get the fastest floating-point dtype of a device.

    bfloat16 requires hardware support, because its emulation is far slower than float32.

    Args:
        device: CPU or CUDA device.

    Returns:
        bfloat16 if supported; otherwise float16 on a GPU and float32 on a CPU.
    """
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.half
    if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return torch.bfloat16
    return torch.float32


class HardwareInfo(NamedTuple):
    """The hardware available to a run.

    Attributes:
        has_gpu: Whether CUDA is available.
        supports_bfloat16: Whether the default device supports bfloat16 natively.
        core_count: Number of CPU cores per process.
        world_size: World size.
    """

    has_gpu: bool = False
    supports_bfloat16: bool = False
    core_count: int = 2
    world_size: int = 1

    @classmethod
    def detect(cls) -> "HardwareInfo":
        """Return the hardware information of the current process."""
        bfloat16 = get_fastest_dtype(get_default_device()) == torch.bfloat16
        return cls(torch.cuda.is_available(), bfloat16, count_usable_cores(), get_world_size())
