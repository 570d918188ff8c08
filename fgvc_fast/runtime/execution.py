"""How the backbone's passes run. A caller sets it for a block of code, so no state stays on the network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Execution:
    """Outside any `executing` block, a pass is plain fp32."""

    half: torch.dtype | None = None  # the type that the backbone autocasts to
    compiled: bool = False
    replay: Callable[..., Any] | None = None  # gives a training pass's result from a CUDA graph, or None
    packed: dict | None = field(default=None, compare=False)  # oneDNN's copies of weights that will not change


_current: ContextVar[Execution] = ContextVar("execution")


def current_execution() -> Execution:
    """What the innermost `executing` block asked for."""
    return _current.get(Execution())


@contextmanager
def executing(execution: Execution) -> Iterator[None]:
    """Run this block's passes as `execution` says."""
    token = _current.set(execution)
    try:
        yield
    finally:
        _current.reset(token)
