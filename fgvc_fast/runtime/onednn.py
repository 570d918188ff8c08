"""A CPU's matrix products through oneDNN. On AMD's with AVX-512, torch's default, MKL, is up to half as fast."""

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

from fgvc_fast.runtime.execution import current_execution
from fgvc_fast.runtime.precision import autocast_type

MOST_TOKENS = 1100  # beyond this, the attention weights that `_attention` keeps for backward would take gigabytes
CACHED_WEIGHTS = 1_500_000  # attention weights that the processor's cache holds
USUAL_ROWS = 1024  # of a batch's tokens; a packed weight serves any number
AVAILABLE = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


@cache
def linear_gains(dtype: torch.dtype) -> bool:
    """Whether to call oneDNN directly. In fp32 it beats MKL, which uses AVX-512 on Intel's processors only."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or dtype not in (torch.float32, torch.bfloat16):
        return False
    cpuinfo = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())
    return is_amd or dtype == torch.bfloat16


def _linear(dtype: torch.dtype, tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Where the execution keeps them, a weight is converted and put into oneDNN's own layout only once."""
    packed = current_execution().packed
    if packed is None:
        ready = weight.to(dtype)
    else:
        if (key := (weight, dtype, weight.is_inference() or weight._version)) not in packed:
            packed[key] = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), USUAL_ROWS)
        ready = packed[key]
    return torch.ops.mkldnn._linear_pointwise(
        tokens.to(dtype), ready, None if bias is None else bias.to(dtype), "none", [], ""
    )


def _attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """As many images at a time as keep their weights in the processor's cache."""
    count = max(1, CACHED_WEIGHTS // (queries.shape[1] * queries.shape[2] * keys.shape[2]))
    groups = zip(*(part.split(count) for part in (queries * queries.shape[3] ** -0.5, keys, values)), strict=True)
    attended = [(query @ key.mT).softmax(3) @ value for query, key, value in groups]
    return torch.cat(attended) if len(attended) > 1 else attended[0]


def _suits_linear(args: tuple, kwargs: dict) -> bool:
    """Only a layer's own weight: one that is computed in the pass would be packed anew each time."""
    return not (kwargs or torch.is_grad_enabled()) and args[0].ndim > 2 and isinstance(args[1], torch.nn.Parameter)


def _suits_attention(args: tuple, kwargs: dict) -> bool:
    plain = len(args) == 3 and not any(isinstance(option, Tensor) or option for option in kwargs.values())
    return plain and args[0].dtype == torch.bfloat16 and args[0].ndim == 4 and args[0].shape[2] <= MOST_TOKENS


class _OneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and _suits_linear(args, kwargs):
            dtype = autocast_type(args[0].device) or args[0].dtype
            if linear_gains(dtype):
                return _linear(dtype, *args)
        if func is F.scaled_dot_product_attention and _suits_attention(args, kwargs):
            return _attention(*args)
        return func(*args, **kwargs)


def onednn_products(device: torch.device) -> AbstractContextManager:
    """On a CPU, reroutes linear layers that need no gradient, and bf16 attention; never while being traced."""
    return _OneDnn() if AVAILABLE and device.type == "cpu" and not torch.compiler.is_compiling() else nullcontext()
