"""fp32 linear layers through oneDNN. On AMD processors that is twice as fast as torch's default, MKL."""

import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_AVAILABLE = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is F.linear and not kwargs and args[0].ndim > 2:
            return func(*(None if part is None else part.detach().to_mkldnn() for part in args)).to_dense()
        return func(*args, **(kwargs or {}))


def onednn_linear(device: torch.device) -> AbstractContextManager:
    """Applies on a CPU, in fp32 and without gradients; never while a graph is being traced."""
    plain = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()
    return _OneDnnLinear() if _AVAILABLE and device.type == "cpu" and not plain else nullcontext()
