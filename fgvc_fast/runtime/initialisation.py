"""Building a network quickly when its weights are about to be loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DRAWS = (Tensor.uniform_, Tensor.normal_, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_)


class SkipInit(TorchFunctionMode):
    """In this block, linear layers and the very largest kernels get a cheap filling, not a random initialisation.

    Each row is the one before, shifted. That is no start for training, but a trial pass still sees varied values of
    both signs, which it would not with zeros or `torch.empty`. A CNN's trial depends on its kernels' scale as well.
    """

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        weight: Any = args[0] if args else kwargs.get("tensor")
        drawn = isinstance(weight, nn.Parameter) and func in (*_DRAWS, Tensor.erfinv_)
        if not (drawn and weight.numel() and (weight.ndim == 2 or weight.numel() > 10**7)):
            return func(*args, **kwargs)
        if func in _DRAWS:
            rows, columns = len(weight), weight[0].numel()
            noise = torch.randn(rows + columns - 1, generator=torch.Generator().manual_seed(0)) / columns**0.5
            weight.detach().view(rows, columns).copy_(noise.unfold(0, columns, 1))
        return weight
