"""CUDA graphs: record a pass once for each input shape, then replay it with a single launch.

In training only the backbone's passes are recorded, so callbacks, losses and optimisers stay ordinary Python.
A pass that cannot be captured, or whose first replay is wrong, runs plainly from then on.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fgvc_fast.progress import say
from fgvc_fast.runtime.capture import Graph, Recorder, check_agreement, same_draws
from fgvc_fast.runtime.execution import current_execution, executing
from fgvc_fast.runtime.precision import autocast_type
from fgvc_fast.runtime.statistics import statistics_kept

_one_replay = threading.RLock()  # a graph has one set of inputs and outputs


def _say_fallback(error: Exception) -> None:
    say(f"Going on without CUDA graphs: {(str(error).strip() or type(error).__name__).splitlines()[0][:120]}")


class Replayed:
    """A function from one tensor to several, without gradients. A shape is recorded when it comes a second time."""

    MOST_SHAPES = 4

    def __init__(self, function: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self.function, self.failed = function, False
        self._seen: set[tuple] = set()
        self._recorded: dict[tuple, tuple[Tensor, Graph, Sequence[Tensor]]] = {}
        self._recorders: list[Recorder] = []

    @torch.no_grad()
    def __call__(self, batch: Tensor) -> Sequence[Tensor]:
        if self.failed or not Recorder.suits(batch):
            return self.function(batch)
        key = (batch.shape, batch.dtype, autocast_type(batch.device))
        with _one_replay:
            if key in self._seen and key not in self._recorded and len(self._recorded) < self.MOST_SHAPES:
                try:
                    self._recorded[key] = self._record(batch)
                except Exception as error:  # running out of memory included: the plain pass needs less
                    _say_fallback(error)
                    self.failed = True
                    self.close()
            self._seen.add(key)
            if key not in self._recorded:
                return self.function(batch)
            slot, graph, outputs = self._recorded[key]
            slot.copy_(batch)
            graph.replay()
            return [output.clone() for output in outputs]

    def _record(self, batch: Tensor) -> tuple[Tensor, Graph, Sequence[Tensor]]:
        self._recorders.append(recorder := Recorder(batch.device))
        function, slot = self.function, torch.zeros_like(batch)
        with same_draws(batch.device):
            expected = recorder.warm_up(lambda: function(batch))
            graph, outputs = recorder.capture(lambda: function(slot))
        slot.copy_(batch)
        with same_draws(batch.device):
            graph.replay()
        for output, plain in zip(outputs, expected, strict=True):
            check_agreement([output], [plain])
        return slot, graph, outputs

    def close(self) -> None:
        """Free every graph."""
        with _one_replay:
            self._recorded.clear()
            while self._recorders:
                self._recorders.pop().close()


class _Gradients:
    """Fixed buffers that every recorded backward pass adds to, and that serve as the parameters' `.grad`."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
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

    def __init__(self, images: Tensor, gradients: _Gradients) -> None:
        self.images, self.gradients, self.recorder = torch.zeros_like(images), gradients, Recorder(images.device)
        self.awaited: Callable[[], object] = lambda: None  # alive while a backward pass needs these activations

    def record(self, module: nn.Module, images: Tensor, view: str) -> None:
        """Capture and check both passes, leaving statistics, gradients and random state as they were."""
        # Aliases of the weights keep the recording apart from the autograd graph that this step is building.
        aliases = {name: weight.detach().requires_grad_() for name, weight in self.gradients.parameters.items()}
        slot, buffers = self.images, self.gradients.buffers
        learning: list[Tensor] = []
        seeds: list[Tensor] = []

        def forward(batch: Tensor) -> list[Tensor]:
            outputs = functional_call(module, aliases, (batch, view))
            learning[:] = [output for output in outputs if output.requires_grad]
            return list(outputs)

        def backward() -> list[Tensor]:
            return list(torch.autograd.grad(learning, list(aliases.values()), seeds, materialize_grads=True))

        def plain() -> tuple[list[Tensor], list[Tensor]]:
            outputs = [output.detach() for output in forward(images)]
            generator = torch.Generator(images.device).manual_seed(0)
            seeds.extend(torch.empty_like(output).normal_(0, 0.01, generator=generator) for output in learning)
            return outputs, backward()

        with ExitStack() as undo:
            undo.callback(torch._foreach_copy_, buffers, [buffer.clone() for buffer in buffers])  # a sum in progress
            with statistics_kept(module), same_draws(images.device):
                expected, expected_gradients = self.recorder.warm_up(plain)
                learning.clear()  # or the capture would meet this pass's autograd nodes
                self.forward, outputs = self.recorder.capture(lambda: forward(slot))
                self.backward, _ = self.recorder.capture(lambda: torch._foreach_add_(buffers, backward()))
            self.outputs, self.seeds = [output.detach() for output in outputs], seeds
            self.learns = [output.requires_grad for output in outputs]
            slot.copy_(images)
            torch._foreach_zero_(buffers)
            with statistics_kept(module), same_draws(images.device):
                self.forward.replay()
                for output, wanted in zip(self.outputs, expected, strict=True):
                    check_agreement([output], [wanted])
                self.backward.replay()
            check_agreement(buffers, expected_gradients)

    def close(self) -> None:
        """Free the graphs and their tensors, though a loss or a traceback may still hold this object."""
        self.recorder.close()
        vars(self).clear()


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
        self.module, self.weights, self.failed = module, list(module.parameters()), False
        self.recordings: dict[tuple, _Recording] = {}
        self._trainable: list[bool] = []
        self._gradients: _Gradients | None = None
        self._open: weakref.WeakSet[_Recording] = weakref.WeakSet()  # also those that only a pending backward holds

    def __call__(self, module: nn.Module, images: Tensor, view: str) -> Sequence[Tensor] | None:
        """The outputs, or None where this pass has to run in the ordinary way."""
        if self.failed or module is not self.module or not (module.training and torch.is_grad_enabled()):
            return None
        trainable = [weight.requires_grad for weight in self.weights]
        if not Recorder.suits(images) or images.requires_grad or not any(trainable):
            return None
        if trainable != self._trainable:
            self._trainable, self._gradients, self.recordings = trainable, None, {}
        key = (view, autocast_type(images.device))
        if key not in self.recordings:
            try:
                self.recordings[key] = self._record(images, view)
            except Exception as error:  # running out of memory included: the plain pass needs less
                _say_fallback(error)
                self.failed, self._gradients, self.recordings = True, None, {}
                return None
        recording = self.recordings[key]
        if recording.images.shape != images.shape or recording.awaited() is not None:
            return None
        return _Replay.apply(recording, images, self.weights[trainable.index(True)])

    def _record(self, images: Tensor, view: str) -> _Recording:
        self._gradients = self._gradients or _Gradients(self.module)
        self._open.add(recording := _Recording(images, self._gradients))
        with executing(replace(current_execution(), replay=None)):
            recording.record(self.module, images, view)
        return recording

    def close(self) -> None:
        """Free every graph. A later pass is recorded afresh."""
        for recording in list(self._open):
            recording.close()
        self._open.clear()
        self._gradients, self.recordings = None, {}
