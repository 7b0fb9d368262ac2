"""Parameter and multiply-accumulate (MAC) counts from fvcore, including attention."""

import contextlib
import copy
import importlib
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn

from mscvit_mm.checkpoint.io import count_parameters
from mscvit_mm.models import MirrorClassifier, MSCViT
from mscvit_mm.models.wavelet import WaveletLevel, WaveletTransform

_PAPER_NUM_CLASSES = 1000
_TABLE_DEPTH = 6  # Down to LFE, the mixer and the FFN of each block.


@dataclass(frozen=True)
class Complexity:
    """The size and per-image cost of a module.

    Attributes:
        params: Number of parameters.
        macs: Number of MACs, including `attention_macs`.
        attention_macs: Number of MACs in the attention products.
    """

    params: int
    macs: int
    attention_macs: int


def _count_fused_attention_macs(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
    """Count the MACs of the QK and AV products, which fvcore counts as zero."""
    queries, keys, values = (tensor.type().sizes() for tensor in inputs[:3])
    return Counter(matmul=math.prod(queries[:-1]) * keys[-2] * (queries[-1] + values[-1]))


def _import_fvcore() -> ModuleType:
    """Import `fvcore.nn`, whose focal loss calls `torch.jit.script`, which torch 2.16 lacks."""
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        return importlib.import_module("fvcore.nn")


def count_passes(classifier: nn.Module) -> int:
    """Return the forward passes of one prediction: 2 with flip averaging, and else 1."""
    return 2 if isinstance(classifier, MirrorClassifier) and classifier.mirror else 1


@contextlib.contextmanager
def _create_analyses(
    classifier: nn.Module, input_shape: Sequence[int]
) -> Iterator[tuple[Any, Any, Any]]:
    """Yield a copy of the classifier for one pass, and fvcore's MAC and activation analyses."""
    fvcore, model = _import_fvcore(), copy.deepcopy(classifier).cpu().eval()
    for module in list(model.modules()):
        if isinstance(module, WaveletLevel):  # Exclude the dense form's multiplications by zero.
            transform = module.transform
            module.transform = WaveletTransform(transform.channels, transform.wavelet, grouped=True)
        elif isinstance(module, MirrorClassifier):
            module.mirror = False
    inputs = torch.zeros(1, *input_shape)
    macs = fvcore.FlopCountAnalysis(model, inputs)
    macs.set_op_handle("aten::scaled_dot_product_attention", _count_fused_attention_macs)
    activations = fvcore.ActivationCountAnalysis(model, inputs)
    for analysis in (macs, activations):
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    with torch.no_grad(), warnings.catch_warnings():  # An analysis traces when it is first read.
        warnings.simplefilter("ignore")
        yield model, macs, activations


def measure_details(classifier: nn.Module, input_shape: Sequence[int]) -> dict[str, Any]:
    """Return fvcore's `table` by module, its MACs `by_operator`, and its count of `activations`."""
    with _create_analyses(classifier, input_shape) as (_, macs, activations):
        return {
            "table": _import_fvcore().flop_count_table(macs, _TABLE_DEPTH, activations, False),
            "by_operator": {name: int(count) for name, count in macs.by_operator().most_common()},
            "activations": int(activations.total()),
        }


def measure_complexity(classifier: nn.Module, input_shape: Sequence[int]) -> dict[str, Complexity]:
    """Measure the parameter count of a classifier, and the MACs of one pass over one image.

    Args:
        classifier: An `ImageClassifier`.
        input_shape: The channel count, height and width of its input.

    Returns:
        The complexity of each component by name, and of the entire model under 'total'.
    """
    with _create_analyses(classifier, input_shape) as (model, macs, _):
        counts = macs.by_module_and_operator()
    module_paths = {"backbone": "backbone"} if hasattr(model, "backbone") else {}
    if module_paths and isinstance(model.backbone, MSCViT):
        module_paths = {"stem": "backbone.stem"} | {
            f"stage {i + 1}": f"backbone.stages.{i}" for i in range(4)
        }
    module_paths |= {
        name: name for name in ("neck", "head") if getattr(model, name, None) is not None
    }
    return {
        name: Complexity(
            params=count_parameters(model.get_submodule(path)),
            macs=int(sum(counts[path].values())),
            # Layers with weights trace as 'linear' or 'conv', so every matmul belongs to attention.
            attention_macs=int(counts[path]["matmul"] + counts[path]["bmm"]),
        )
        for name, path in {**module_paths, "total": ""}.items()
    }


def convert_to_paper_convention(classifier: Any, total: Complexity) -> Complexity:
    """Convert a measured complexity to the paper's counting convention.

    Args:
        classifier: The measured classifier.
        total: Its total complexity.

    Returns:
        The complexity with a 1000-class head and without the attention products.
    """
    head = getattr(classifier.head, "fc", None)
    extra_classes, in_features = (
        (_PAPER_NUM_CLASSES - head.out_features, head.in_features) if head else (0, 0)
    )
    macs = total.macs - total.attention_macs + extra_classes * in_features
    return Complexity(total.params + extra_classes * (in_features + 1), macs, 0)
