"""Capturing CUDA graphs, and holding each to the plain pass. All of the package's calls to them are in `Recorder`."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import torch
from torch import Tensor

TOLERANCE = 0.05  # a replay runs the same kernels, so only the order of half-precision atomic sums may differ
T = TypeVar("T")


class Graph(Protocol):
    """What is used of `torch.cuda.CUDAGraph`."""

    def replay(self) -> None:
        """Run the captured work again, into the same tensors."""


class Recorder:
    """Captures graphs that share their memory and are freed together.

    Each recorder has a stream of its own: graphs of one stream share a cuBLAS workspace, which goes with any of them.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.graphs: list[torch.cuda.CUDAGraph] = []

    @staticmethod
    def suits(batch: Tensor) -> bool:
        """Whether work on this tensor can be captured."""
        return batch.is_cuda

    def warm_up(self, work: Callable[[], T]) -> T:
        """Run `work` plainly on the recorder's stream, so that the libraries allocate their workspaces."""
        current = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                return work()
        finally:
            current.wait_stream(self.stream)

    def capture(self, work: Callable[[], T]) -> tuple[Graph, T]:
        """The graph of `work`, and the tensors that each replay fills."""
        gc.collect()  # an old graph that is collected during a capture spoils it
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self.stream.device.index]
        random_state = generator.clone_state()
        # "thread_local" lets loader threads go on pinning memory.
        capturing = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(self.stream), capturing:  # a failed capture does not switch the stream back
                result = work()
        except BaseException:
            generator.graphsafe_set_state(random_state)  # nor release the generator, which would refuse to draw
            raise
        self.graphs.append(graph)
        return graph, result

    def close(self) -> None:
        """Free the graphs, whoever still refers to them."""
        while self.graphs:
            self.graphs.pop().reset()


def same_draws(device: torch.device) -> AbstractContextManager:
    """A block after which dropout will draw the same random numbers again."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def check_agreement(replayed: Sequence[Tensor], plain: Sequence[Tensor]) -> None:
    """Raise unless the tensors, taken together, are the same. Overflows, which fp16 training expects, count as 0."""
    lengths = []
    for pair in zip(replayed, plain, strict=True):
        actual, expected = (tensor.detach().float().nan_to_num(0, 0, 0) for tensor in pair)
        lengths.append(torch.stack([(actual - expected).norm(), expected.norm()]))
    error, size = torch.stack(lengths).norm(dim=0)
    if not error <= TOLERANCE * size:
        raise RuntimeError("the first replay disagreed with the plain pass")
