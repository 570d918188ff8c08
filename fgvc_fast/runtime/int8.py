"""A ViT's wide products in 8-bit integers, through oneDNN.

Each norm writes bytes, with the range of each channel evened out between it and the weights that read it. The ranges
come from two generated images, which serve as well as photos do, so that any saved model can take this path.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn

from fgvc_fast.runtime.onednn import AVAILABLE, USUAL_ROWS

HEADROOM = 1.1  # photos reach further than the generated images
SMOOTHING = 0.6  # the share of a channel's range that moves into the weights
WIDEST_HIDDEN = 12  # a layer whose hidden values reach beyond this has outliers, and its second product stays in float
TOLERANCE = 0.3  # of the features' length on the generated images
_LEAST_GELU = -0.17


def int8_gains() -> bool:
    """Whether this CPU multiplies bytes faster than floats."""
    return AVAILABLE and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class _ByteNorm(nn.Module):
    """A layer norm that gives bytes: 128 stands for zero, and `step` (D) is each channel's unit."""

    def __init__(self, norm: nn.LayerNorm, step: Tensor) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight / step, norm.bias / step + 128.5, norm.eps

    def forward(self, tokens: Tensor) -> Tensor:
        return F.layer_norm(tokens, self.weight.shape, self.weight, self.bias, self.eps).clamp_(0, 255).byte()


class _ByteLinear(nn.Module):
    """`layer` for bytes with that `step` and `zero`. It gives `out`: a float type, or a step and a zero for bytes."""

    def __init__(
        self,
        layer: nn.Linear,
        step: Tensor | float,
        zero: int,
        out: torch.dtype | tuple[float, int],
        gelu: bool = False,
    ) -> None:
        super().__init__()
        # A CPU without VNNI sums pairs of products in 16 bits, which larger weights would overflow.
        weight, levels = layer.weight * step, 127 if torch.cpu._is_vnni_supported() else 63
        scales = weight.abs().amax(1).clamp(min=1e-12) / levels
        integers = (weight / scales[:, None]).round().to(torch.int8)
        packed = torch.ops.onednn.qlinear_prepack(integers, [USUAL_ROWS, weight.shape[1]])
        output = (*out, None) if isinstance(out, tuple) else (1.0, 0, out)
        after: tuple = ("gelu", [], "none") if gelu else ("none", [], "")
        zeros = torch.zeros_like(scales, dtype=torch.long)
        self.arguments = 1.0, zero, packed, scales, zeros, layer.bias, *output, *after

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(tokens, *self.arguments)


def _suits(block: Any) -> bool:
    plain = type(block.mlp) is Mlp and isinstance(block.mlp.norm, nn.Identity) and isinstance(block.norm1, nn.LayerNorm)
    return plain and type(block.mlp.act) is nn.GELU and block.norm1.bias is not None


def _step(layer: nn.Linear, peaks: Tensor) -> Tensor:
    ranges = peaks.clamp(min=1e-6) ** SMOOTHING / layer.weight.abs().amax(0).clamp(min=1e-6) ** (1 - SMOOTHING)
    return ranges * (peaks / ranges).max() * HEADROOM / 127


def _quantise_block(block: Any, peaks: dict[nn.Module, Tensor], dtype: torch.dtype) -> None:
    attention, mlp = block.attn, block.mlp
    for name, layer in (("ls1", attention.proj), ("ls2", mlp.fc2)):
        if hasattr(scale := getattr(block, name), "gamma") and layer.bias is not None:
            layer.weight *= scale.gamma[:, None]
            layer.bias *= scale.gamma
            setattr(block, name, nn.Identity())

    step = _step(attention.qkv, peaks[attention.qkv])
    block.norm1, attention.qkv = _ByteNorm(block.norm1, step), _ByteLinear(attention.qkv, step, 128, dtype)

    step, widest = _step(mlp.fc1, peaks[mlp.fc1]), float(peaks[mlp.fc2].max())
    hidden: torch.dtype | tuple[float, int] = dtype
    if widest < WIDEST_HIDDEN:
        unit = (HEADROOM * widest - _LEAST_GELU) / 254
        hidden = unit, int(-_LEAST_GELU / unit) + 1
        mlp.fc2 = _ByteLinear(mlp.fc2, *hidden, torch.float32)
    block.norm2, mlp.act = _ByteNorm(block.norm2, step), nn.Identity()
    mlp.fc1 = _ByteLinear(mlp.fc1, step, 128, hidden, gelu=True)


def _clouds(side: int) -> Tensor:
    """Two images in 0..1 with detail at every scale."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    layers = (F.interpolate(draw(2, 3, cells, cells), side, mode="bicubic") for cells in (3, 7, 20, 60, 200))
    return (0.5 + 0.1 * torch.stack(list(layers)).sum(0)).clamp(0, 1)


@torch.no_grad()
def quantise_blocks(blocks: nn.Module, features: Callable[[Tensor], Tensor], side: int, dtype: torch.dtype) -> bool:
    """Rewrite timm's `blocks` in place, with `dtype` for what stays in float. On False they are of no further use.

    `features` runs them on images of that `side`, and must give nearly the same afterwards.
    """
    suited, images = [block for block in blocks.children() if _suits(block)], _clouds(side)
    peaks: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, inputs: tuple) -> None:
        peaks[layer] = inputs[0].float().abs().amax((0, 1))

    with ExitStack() as hooks:
        for layer in (layer for block in suited for layer in block.modules() if isinstance(layer, nn.Linear)):
            hooks.enter_context(layer.register_forward_pre_hook(note))
        expected = features(images)
    try:
        for block in suited:
            _quantise_block(block, peaks, dtype)
        return bool((features(images) - expected).norm() < TOLERANCE * expected.norm())
    except (AttributeError, RuntimeError):  # a build of torch without these operators
        return False
