"""CUDA graphs: the backbone's thousands of small operations, launched as two.

`torch.cuda.make_graphed_callables` does not fit a run. Its warm-up passes count in BatchNorm's
statistics, it fails beside DDP or a loader that pins memory, and it loses accumulated gradients.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.func import functional_call

from mscvit_mm.engine.loop import unwrap_model
from mscvit_mm.models import MSCViT, PlainCNN
from mscvit_mm.utils.console import print_message

# A tensor may differ from the eager one by these fractions of its own norm and of the joint norm.
# They admit the rounding of bfloat16 kernels that sum in no fixed order.
_TENSOR_TOLERANCE, _JOINT_TOLERANCE = 0.1, 0.01

Tensors = Sequence[Tensor | None]


class GraphRecorder:
    """Records functions as CUDA graphs on one side stream, with one memory pool."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def use_stream(self) -> Iterator[None]:
        """Run on the side stream, in order with the work before and after."""
        main_stream = torch.cuda.current_stream()
        self._stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main_stream.wait_stream(self._stream)

    def record(self, function: Callable[[], Tensors]) -> tuple[Tensors, Callable[[], None]]:
        """Return the outputs of `function`, and a function that recomputes them in place."""
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        previous_state = generator.clone_state()
        try:
            with torch.cuda.graph(
                graph, self._pool, self._stream, capture_error_mode="thread_local"
            ):
                outputs = function()
        except Exception:  # A failed capture leaves the generator's state in capture mode.
            generator.graphsafe_set_state(previous_state)
            raise
        return outputs, graph.replay


class _ReplayMismatchError(RuntimeError):
    pass


@contextlib.contextmanager
def _preserve_state(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore the module's buffers and the random state on exit."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for buffer, saved in buffers:
            buffer.data.copy_(saved)


def _check_close(name: str, replayed: Tensors, eager: Tensors) -> None:
    if [tensor is None for tensor in replayed] != [tensor is None for tensor in eager]:
        raise _ReplayMismatchError(f"the replay has other {name} than eager execution")
    pairs = [
        (a.float(), b.float())
        for a, b in zip(replayed, eager, strict=True)
        if a is not None and b is not None
    ]
    errors = torch.stack([(a - b).norm() for a, b in pairs])
    norms = torch.stack([b.norm() for _, b in pairs])
    if not (errors <= _TENSOR_TOLERANCE * norms + _JOINT_TOLERANCE * norms.norm()).all():
        error = float(errors.norm() / norms.norm())
        raise _ReplayMismatchError(f"the replayed {name} differ from eager ones by {error:.0%}")


class GraphedBackbone:
    """A backbone's forward and backward pass on static memory, verified against eager execution.

    Construction leaves the backbone's buffers, its gradients and the random state unchanged.

    Args:
        backbone: The module, in the modes in which it will be replayed.
        images: A training batch.
        recorder: Records the two passes.

    Raises:
        RuntimeError: If capture fails, or if a replay differs from eager execution on `images`.
    """

    def __init__(self, backbone: nn.Module, images: Tensor, recorder: GraphRecorder) -> None:
        trainable = {name: p for name, p in backbone.named_parameters() if p.requires_grad}
        self.parameters, self.images = list(trainable.values()), images.clone()
        # The same memory, without the autograd nodes that tie a parameter to the default stream.
        leaves = {
            name: parameter.detach().requires_grad_() for name, parameter in trainable.items()
        }
        device = images.device
        dtype, enabled = (
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )
        outputs: list[Tensor] = []
        self.output_gradients: list[Tensor] = []

        @torch.autocast(device.type, dtype, enabled, cache_enabled=False)
        def run_forward() -> Tensors:
            outputs[:] = functional_call(backbone, leaves, self.images)
            return [output.detach() for output in outputs]

        @torch.autocast(device.type, enabled=False)
        def run_backward() -> Tensors:
            gradients = torch.autograd.grad(
                outputs, [*leaves.values()], self.output_gradients, allow_unused=True
            )
            outputs.clear()
            return [None if gradient is None else gradient.contiguous() for gradient in gradients]

        def copy_statistics() -> Tensors:
            return [buffer.clone() for buffer in backbone.buffers() if buffer.is_floating_point()]

        with recorder.use_stream():
            with _preserve_state(backbone, device):  # The reference also warms up cuDNN.
                eager_outputs, eager_statistics = run_forward(), copy_statistics()
                # The gradients are those of a random linear loss, small enough for float16.
                self.output_gradients += [torch.randn_like(x) / x.numel() ** 0.5 for x in outputs]
                eager_gradients = run_backward()
            # A replay must follow its input, so it is not recorded on the batch that verifies it.
            self.images.copy_(images.flip(0))
            with _preserve_state(backbone, device):
                self.outputs, self.replay_forward = recorder.record(run_forward)
                self.gradients, self.replay_backward = recorder.record(run_backward)
            self.images.copy_(images)
            with _preserve_state(backbone, device):
                self.replay_forward()
                _check_close("features", self.outputs, eager_outputs)
                _check_close("BatchNorm statistics", copy_statistics(), eager_statistics)
                self.replay_backward()
                _check_close("gradients", self.gradients, eager_gradients)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: GraphedBackbone, images: Tensor, *parameters: Tensor) -> Any:
        for parameter in parameters:
            if parameter.grad is not None:  # It accumulates in memory that a replay overwrites.
                parameter.grad = parameter.grad.clone()
        ctx.graphed = graphed
        graphed.images.copy_(images)
        graphed.replay_forward()
        return tuple(output.detach() for output in graphed.outputs if output is not None)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> Any:
        graphed = ctx.graphed
        for static, gradient in zip(graphed.output_gradients, output_gradients, strict=True):
            static.copy_(gradient)
        graphed.replay_backward()
        return None, None, *(None if g is None else g.detach() for g in graphed.gradients)


class CudaGraphHook(Hook):
    """Replays the first backbone call of each training step, once two steps have the same shape.

    If capture fails or a replay differs from eager execution, it prints one line and the run
    continues eagerly. So does a backbone with something that a replay would skip: hooks on its
    layers, `with_cp` or `SyncBatchNorm`.

    Args:
        create_recorder: Returns a new recorder.

    Attributes:
        graphed: The current graphs, if any.
    """

    def __init__(self, create_recorder: Callable[[], GraphRecorder] = GraphRecorder) -> None:
        self.graphed: GraphedBackbone | None = None
        self._create_recorder = create_recorder
        self._signature: object = None

    def before_train(self, runner: Runner) -> None:
        self._backbone = backbone = unwrap_model(runner).backbone
        self._layers, self._parameters = list(backbone.modules()), list(backbone.parameters())
        self._logger = runner.logger
        self._is_enabled = type(backbone) in (MSCViT, PlainCNN) and not any(
            isinstance(layer, nn.SyncBatchNorm) or getattr(layer, "with_cp", False)
            for layer in self._layers
        )

    def before_train_iter(self, *_: Any, **__: Any) -> None:
        if self._is_enabled and not any(map(_has_hooks, self._layers)):
            self._backbone.forward = self._forward

    def after_train_iter(self, *_: Any, **__: Any) -> None:
        vars(self._backbone).pop("forward", None)

    def before_val(self, runner: Runner) -> None:
        # Validation cannot reuse the graphs' memory pool, as it does an eager step's memory.
        if self.graphed and self.graphed.images.is_cuda:
            free_bytes, total_bytes = torch.cuda.mem_get_info()
            if free_bytes < total_bytes / 3:
                self.graphed = None

    def after_train(self, runner: Runner) -> None:
        self.graphed = None

    def _forward(self, images: Tensor) -> tuple[Tensor, ...]:
        self.after_train_iter()  # A second replay would overwrite what this one's gradient needs.
        # A graph holds addresses, and `PreciseBNHook` replaces BatchNorm's buffers.
        buffers = (b for layer in self._layers for b in layer._buffers.values() if b is not None)
        addresses = [tensor.data_ptr() for tensor in (*self._parameters, *buffers)]
        is_trainable = [parameter.requires_grad for parameter in self._parameters]
        modes = [layer.training for layer in self._layers]
        signature = (images.shape, images.dtype, addresses, is_trainable, modes)
        if signature != self._signature:
            self._signature, self.graphed = signature, None
        elif any(is_trainable) and torch.is_grad_enabled() and not images.requires_grad:
            self.graphed = self.graphed or self._capture(images)
            if self.graphed:
                return _Replay.apply(self.graphed, images, *self.graphed.parameters)
        return self._backbone.forward(images)

    def _capture(self, images: Tensor) -> GraphedBackbone | None:
        if images.is_cuda:
            torch.cuda.empty_cache()  # The side stream cannot reuse the main stream's blocks.
        try:
            return GraphedBackbone(self._backbone, images, self._create_recorder())
        except Exception as error:  # Eager execution will raise again if the cause is not capture.
            reason = str(error).partition("\n")[0][:200] or type(error).__name__
        self._is_enabled = False
        self._logger.info(message := f"Training without CUDA graphs: {reason}")
        print_message(message)
        return None


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)
