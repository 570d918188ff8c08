"""Passes that leave no trace in a module."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def statistics_kept(module: nn.Module) -> Iterator[None]:
    """Undo what the passes in this block do to BatchNorm's running statistics."""
    saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)  # unseen by autograd, which may hold the buffer for an earlier pass
