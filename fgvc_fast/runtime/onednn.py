"""A CPU's matrix products through oneDNN. On AMD's with AVX-512, torch's default, MKL, is half as fast."""

import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MOST_TOKENS = 1100  # beyond this, the attention weights that `_attention` keeps for backward would take gigabytes
_AVAILABLE = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


@cache
def linear_gains() -> bool:
    """Whether oneDNN's fp32 products beat MKL's, which uses AVX-512 on Intel's processors only."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    cpuinfo = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())


def _attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """One image at a time, so that its weights stay in the processor's cache."""
    images = zip(queries * queries.shape[3] ** -0.5, keys, values, strict=True)
    return torch.stack([(query @ key.mT).softmax(2) @ value for query, key, value in images])


def _suits_linear(args: tuple, kwargs: dict) -> bool:
    plain = not (kwargs or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return plain and args[0].ndim > 2 and linear_gains()


def _suits_attention(args: tuple, kwargs: dict) -> bool:
    plain = len(args) == 3 and not any(isinstance(option, Tensor) or option for option in kwargs.values())
    return plain and args[0].dtype == torch.bfloat16 and args[0].ndim == 4 and args[0].shape[2] <= MOST_TOKENS


class _OneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and _suits_linear(args, kwargs):
            return func(*(None if part is None else part.detach().to_mkldnn() for part in args)).to_dense()
        if func is F.scaled_dot_product_attention and _suits_attention(args, kwargs):
            return _attention(*args)
        return func(*args, **kwargs)


def onednn_products(device: torch.device) -> AbstractContextManager:
    """On a CPU, reroutes fp32 linear layers that need no gradient, and bf16 attention; never while being traced."""
    return _OneDnn() if _AVAILABLE and device.type == "cpu" and not torch.compiler.is_compiling() else nullcontext()
