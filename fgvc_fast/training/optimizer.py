"""torch's fused optimisers behind fastai's interface, with a rate for each depth of the backbone."""

from typing import Any

import torch
from fastai.optimizer import OptimWrapper
from torch import nn

from fgvc_fast.nn.backbone import DEPTH_GROUPS, Backbone
from fgvc_fast.nn.network import Network
from fgvc_fast.recipes import Recipe


def split_by_depth(network: Network) -> list[list[nn.Parameter]]:
    """fastai's parameter groups: the backbone's sixths, then all new layers. `freeze` leaves the last trainable."""
    new = [weight for name, weight in network.named_parameters() if not name.startswith("backbone.")]
    return [*network.backbone.depth_groups(), new]


def rate_shares(recipe: Recipe, backbone: Backbone) -> list[float]:
    """Each group's learning rate as a share of `lr`."""
    top = recipe.backbone_lr
    if top is None and recipe.optimizer == "sgd":
        top = 1
    elif top is None:  # Adam moves every weight alike, so a wider ViT needs a lower rate
        top = min(0.1, 40 / backbone.num_features) if backbone.kind == "attention" else 0.2
    return [top * recipe.layer_decay**depth for depth in reversed(range(DEPTH_GROUPS))] + [1]


class DepthOptimizer(OptimWrapper):
    """Applies the shares at each step, so any schedule, `lr_find` included, may give one rate for the whole network."""

    scaler: torch.amp.GradScaler | None = None  # set by `LossScaling`

    def __init__(self, groups: list[list[nn.Parameter]], lr: float, *, kind: str, shares: list[float]) -> None:
        settings = [{"params": group} for group in groups]
        fused = groups[-1][0].device.type in ("cpu", "cuda")
        if kind == "sgd":
            super().__init__(opt=torch.optim.SGD(settings, lr, momentum=0.9, fused=fused))
        else:
            super().__init__(opt=torch.optim.AdamW(settings, lr, fused=fused))
        self.shares = shares

    def step(self, closure: Any = None) -> None:
        groups = self.opt.param_groups
        rates = [group["lr"] for group in groups]
        for group, rate, share in zip(groups, rates, self.shares, strict=True):
            group["lr"] = float(rate) * share
            for weight in group["params"] if "momentum" in group else ():
                if weight.grad is not None and weight not in self.opt.state:  # a skipped first step would leave noise
                    self.opt.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        if self.scaler:
            self.scaler.step(self.opt)
        else:
            self.opt.step(closure)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
