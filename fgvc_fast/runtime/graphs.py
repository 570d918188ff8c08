"""CUDA graphs: record a pass once for each input shape, then replay it with a single launch.

In training only the backbone's passes are recorded, so callbacks, losses and optimisers stay ordinary Python.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fgvc_fast.runtime.execution import current_execution, executing
from fgvc_fast.runtime.precision import autocast_type
from fgvc_fast.runtime.statistics import statistics_kept


def _warm_up(work: Callable[[], object]) -> None:
    """Let the libraries allocate their workspaces, on a side stream as recording requires."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)


def _record(work: Callable[[], Any], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # loader threads go on pinning memory
        result = work()
    return graph, result


class Replayed:
    """A function from one tensor to several, without gradients. A shape is recorded when it comes a second time."""

    MOST_SHAPES = 4

    def __init__(self, function: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self.function = function
        self._seen: set[torch.Size] = set()
        self._recorded: dict[torch.Size, tuple[Tensor, torch.cuda.CUDAGraph, Sequence[Tensor]]] = {}

    @torch.no_grad()
    def __call__(self, batch: Tensor) -> Sequence[Tensor]:
        if batch.shape not in self._recorded:
            if not batch.is_cuda or batch.shape not in self._seen or len(self._recorded) == self.MOST_SHAPES:
                self._seen.add(batch.shape)
                return self.function(batch)
            slot = batch.clone()
            _warm_up(lambda: self.function(slot))
            self._recorded[batch.shape] = (slot, *_record(lambda: self.function(slot)))
        slot, graph, outputs = self._recorded[batch.shape]
        slot.copy_(batch)
        graph.replay()
        return [output.clone() for output in outputs]

    def close(self) -> None:
        """Free every graph."""
        self._recorded.clear()


class _Gradients:
    """Fixed buffers that every recorded backward pass adds to, and that serve as the parameters' `.grad`."""

    def __init__(self, backbone: nn.Module) -> None:
        self.parameters = {name: weight for name, weight in backbone.named_parameters() if weight.requires_grad}
        self.buffers = [torch.zeros_like(weight) for weight in self.parameters.values()]

    def attach(self) -> None:
        cleared = []
        for weight, buffer in zip(self.parameters.values(), self.buffers, strict=True):
            if weight.grad is None:
                cleared.append(buffer)
            elif weight.grad is not buffer:
                buffer.copy_(weight.grad)
            weight.grad = buffer
        if cleared:
            torch._foreach_zero_(cleared)


class _Recording:
    """One view's forward and backward passes."""

    def __init__(self, backbone: nn.Module, images: Tensor, view: str, gradients: _Gradients) -> None:
        self.images, self.gradients = images.clone(), gradients
        self.awaited: Callable[[], object] = lambda: None  # alive while a backward pass needs these activations
        # Aliases of the weights keep the recording apart from the autograd graph that this step is building.
        aliases = {name: weight.detach().requires_grad_() for name, weight in gradients.parameters.items()}

        def forward() -> Sequence[Tensor]:
            return functional_call(backbone, aliases, (self.images, view))

        def backward(outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> Sequence[Tensor]:
            return torch.autograd.grad([out for out in outputs if out.requires_grad], list(aliases.values()), seeds)

        def rehearse() -> None:
            outputs = forward()
            backward(outputs, [torch.zeros_like(out) for out in outputs if out.requires_grad])

        with statistics_kept(backbone):
            _warm_up(rehearse)
        self.forward, outputs = _record(forward)
        self.learns = [output.requires_grad for output in outputs]
        self.seeds = [torch.zeros_like(output) for output in outputs if output.requires_grad]
        self.backward, _ = _record(
            lambda: torch._foreach_add_(gradients.buffers, list(backward(outputs, self.seeds))), self.forward.pool()
        )
        self.outputs = [output.detach() for output in outputs]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, images: Tensor, _weight: Tensor) -> tuple[Tensor, ...]:
        recording.images.copy_(images)
        recording.forward.replay()
        ctx.recording, ctx.claim = recording, torch.empty(0)
        recording.awaited = weakref.ref(ctx.claim)
        outputs = tuple(output.clone() for output in recording.outputs)
        ctx.mark_non_differentiable(*(out for out, learns in zip(outputs, recording.learns, strict=True) if not learns))
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[None, None, None]:
        recording = ctx.recording
        wanted = [gradient for gradient, learns in zip(incoming, recording.learns, strict=True) if learns]
        for seed, gradient in zip(recording.seeds, wanted, strict=True):
            seed.copy_(gradient)
        recording.gradients.attach()
        recording.backward.replay()
        ctx.claim = None
        return None, None, None


class TrainingGraphs:
    """Replays a module's training passes on a GPU. It is what `Execution.replay` holds."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.weights = module, list(module.parameters())
        self.trainable: list[bool] = []
        self.recordings: dict[tuple, _Recording] = {}

    def __call__(self, module: nn.Module, images: Tensor, view: str) -> Sequence[Tensor] | None:
        """The outputs, or None where this pass has to run in the ordinary way."""
        if module is not self.module or not (module.training and torch.is_grad_enabled()):
            return None
        trainable = [weight.requires_grad for weight in self.weights]
        if not images.is_cuda or images.requires_grad or not any(trainable):
            return None
        if trainable != self.trainable:
            self.trainable, self.gradients, self.recordings = trainable, _Gradients(module), {}
        key = (view, autocast_type(images.device))
        if key not in self.recordings:
            with executing(replace(current_execution(), replay=None)):
                self.recordings[key] = _Recording(module, images, view, self.gradients)
        recording = self.recordings[key]
        if recording.images.shape != images.shape or recording.awaited() is not None:
            return None
        return _Replay.apply(recording, images, self.weights[trainable.index(True)])

    def close(self) -> None:
        """Free every graph."""
        self.trainable, self.recordings = [], {}
