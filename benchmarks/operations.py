"""The number of operations in one mixed-precision forward and backward pass, without views.

Without a GPU, it runs on fake CPU tensors, which compute nothing.
"""

import argparse
import contextlib
from collections import Counter
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from mscvit_mm.models.builder import build_classifier
from mscvit_mm.utils.device import get_default_device
from mscvit_mm.zoo import load_config

CONFIGS = ("mscvit-t_cifar100", "mscvit-s_cifar100", "mscvit-t_cifar100-fast")
_METADATA_OPERATIONS = ("_unsafe_view", "device", "detach")


class _OperationCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not (func.is_view or name in _METADATA_OPERATIONS):
            # Tensors with different strides are copied one at a time.
            is_loop = name == "_foreach_copy_" and not args[1][0].is_contiguous()
            self.counts[name] += len(args[1]) if is_loop else 1
        return func(*args, **(kwargs or {}))


def count_operations(config: str) -> Counter[str]:
    """Count the operations of a config's classifier by name, at its image size."""
    cfg, device = load_config(config), get_default_device()
    model = build_classifier(cfg.model).to(device).train()
    on_gpu = device.type == "cuda"
    with contextlib.nullcontext() if on_gpu else FakeTensorMode(allow_non_fake_inputs=True):
        images = torch.randn(2, 3, cfg.image_size, cfg.image_size, device=device)
        with _OperationCounter() as counter:
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(images).float().square().mean()
            torch.autograd.grad(loss, [*model.parameters()])
    return counter.counts


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIGS, metavar="CONFIG")
    print("| config | operations | most frequent |\n| --- | --- | --- |")
    for config in parser.parse_args(arguments).configs:
        counts = count_operations(config)
        frequent = ", ".join(f"{name} {count}" for name, count in counts.most_common(12))
        print(f"| {config} | {counts.total():,} | {frequent} |")


if __name__ == "__main__":
    main()
