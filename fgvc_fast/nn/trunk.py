"""A timm network's pass up to its head: the last feature map as NCHW, and the class token's attention."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# How `forward_features` lays out its result. "other" holds no single map: the class token alone, or several branches.
Layout = Literal["NCHW", "NHWC", "NLC", "other"]


def layout_of(net: Any, last: object) -> Layout:
    """The layout of a result of `net.forward_features`."""
    if not isinstance(last, Tensor) or (last.ndim == 3 and last.shape[1] < 4):
        return "other"
    if last.ndim == 3:
        return "NLC"
    return "NHWC" if getattr(net, "output_fmt", "") == "NHWC" else "NCHW"


class _LastAttention(TorchFunctionMode):
    """Notes the last attention that a pass computes, as the network itself hands it to torch.

    Rotary positions, QK norms and position biases are thus already in, and fused attention stays on.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fused: tuple[Tensor, Tensor, Tensor | None, float | None] | None = None
        self.weights: Tensor | None = None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            self.fused, self.weights = (args[0], args[1], kwargs.get("attn_mask"), kwargs.get("scale")), None
        elif (func is Tensor.softmax or func is F.softmax) and result.ndim == 4:
            self.fused, self.weights = None, result
        return result

    def first_row(self) -> Tensor | None:
        """The first token's weights over all tokens (B, N), averaged over the heads."""
        if self.fused is None:
            return None if self.weights is None else self.weights.detach()[:, :, 0].float().mean(1)
        queries, keys, bias, scale = self.fused
        logits = (queries.detach()[:, :, :1].float() * keys.detach().float()).sum(3) * (scale or keys.shape[3] ** -0.5)
        return (logits if bias is None else logits + bias.detach()[..., 0, :]).softmax(2).mean(1)


def trunk(net: Any, images: Tensor, intermediate: bool, attention: bool) -> tuple[Any, Any, Tensor | None]:
    """What `forward_head` takes, the map, and with `attention` the class token's weights over all tokens.

    The map is that first result again or, with `intermediate`, the last of timm's intermediates.
    """
    watch = _LastAttention() if attention else None
    with watch or nullcontext():
        if intermediate:
            last, (grid,) = net.forward_intermediates(images, indices=1, norm=True)
        else:
            last = grid = net.forward_features(images)
    return last, grid, watch.first_row() if watch else None


@cache
def compiled_trunk() -> Callable[[Any, Tensor, bool, bool], tuple[Any, Any, Tensor | None]]:
    """`trunk`, compiled once for each shape."""
    return torch.compile(trunk, dynamic=False)


def as_grid(net: Any, grid: Tensor, layout: Layout) -> Tensor:
    """`trunk`'s map as B, C, H, W."""
    if layout == "NLC":
        cells = math.isqrt(grid.shape[1] - getattr(net, "num_prefix_tokens", 0))
        grid = grid[:, -cells * cells :].unflatten(1, (cells, cells))
    return grid.permute(0, 3, 1, 2) if layout in ("NLC", "NHWC") else grid
