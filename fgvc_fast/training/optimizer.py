"""torch's fused optimisers behind fastai's interface, with a rate for each depth of the backbone."""

from collections.abc import Collection
from fnmatch import fnmatch
from typing import Any

import torch
from fastai.optimizer import Optimizer, OptimWrapper
from torch import nn

from fgvc_fast.nn.backbone import DEPTH_GROUPS, Backbone
from fgvc_fast.nn.network import Network
from fgvc_fast.recipes import Recipe


def split_by_depth(network: Network) -> list[list[nn.Parameter]]:
    """fastai's parameter groups: the backbone's sixths, then all new layers. `freeze` leaves the last trainable."""
    *lower, top = network.backbone.depth_groups()
    copied = [weight for part in network.pretrained_parts()[1:] for weight in part.parameters()]
    pretrained = {*network.backbone.parameters(), *copied}
    return [*lower, top + copied, [weight for weight in network.parameters() if weight not in pretrained]]


def rate_shares(recipe: Recipe, backbone: Backbone) -> list[float]:
    """Each group's learning rate as a share of `lr`."""
    top = recipe.backbone_lr
    if top is None and recipe.optimizer == "sgd":
        top = 1
    elif top is None:  # Adam moves every weight alike, so a wider ViT needs a lower rate
        top = min(0.1, 40 / backbone.num_features) if backbone.kind == "attention" else 0.2
    return [top * recipe.layer_decay**depth for depth in reversed(range(DEPTH_GROUPS))] + [1]


def no_weight_decay(network: Network) -> set[nn.Parameter]:
    """The weights that timm's optimisers spare: norms, biases, and those that the backbone names, as its positions."""
    net = network.backbone.net
    patterns = [f"backbone.net.{pattern}" for pattern in getattr(net, "no_weight_decay", set)()] + ["*.bias"]
    weights = network.named_parameters()
    return {weight for name, weight in weights if weight.ndim <= 1 or any(fnmatch(name, each) for each in patterns)}


class DepthOptimizer(OptimWrapper):
    """Applies the shares at each step, so any schedule, `lr_find` included, may give one rate for the whole network.

    The `spared` weights get groups without decay for the step alone, so `freeze` and checkpoints see one a depth.
    """

    scaler: torch.amp.GradScaler | None = None  # set by `LossScaling`

    def __init__(
        self,
        groups: list[list[nn.Parameter]],
        lr: float,
        *,
        kind: str,
        shares: list[float],
        spared: Collection[nn.Parameter] = (),
    ) -> None:
        settings = [{"params": group} for group in groups]
        fused = groups[-1][0].device.type in ("cpu", "cuda")
        if kind == "sgd":
            super().__init__(opt=torch.optim.SGD(settings, lr, momentum=0.9, fused=fused))
        else:
            super().__init__(opt=torch.optim.AdamW(settings, lr, fused=fused))
        self.shares, self.spared = shares, set(spared)

    def step(self, closure: Any = None) -> None:
        groups, stepping = self.opt.param_groups, []
        for group, share in zip(groups, self.shares, strict=True):
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for weight in weights if "momentum" in group else ():
                if weight not in self.opt.state:  # a skipped first step would leave noise
                    self.opt.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            for spared, decay in ((False, group["weight_decay"]), (True, 0.0)):
                if chosen := [weight for weight in weights if (weight in self.spared) == spared]:
                    stepping.append(group | {"params": chosen, "lr": float(group["lr"]) * share, "weight_decay": decay})
        self.opt.param_groups = stepping
        try:
            if self.scaler:
                self.scaler.step(self.opt)
            else:
                self.opt.step(closure)
        finally:
            self.opt.param_groups = groups


def apply_shares(opt: Optimizer | OptimWrapper, shares: list[float], spared: Collection[nn.Parameter]) -> None:
    """Give a user's own optimiser `shares` as `DepthOptimizer` has them. fastai's optimisers also spare `spared`.

    One that has its shares already, or is not split by depth, stays as it is.
    """
    if "shares" in vars(opt) or len(opt.param_lists) != len(shares):
        return
    for weight in spared:
        opt.state[weight]["do_wd"] = False
    plain_step = opt.step

    def step(*args: Any, **kwargs: Any) -> None:
        rates = [hypers["lr"] for hypers in opt.hypers]
        opt.set_hyper("lr", [rate * share for rate, share in zip(rates, opt.shares, strict=True)])
        try:
            plain_step(*args, **kwargs)
        finally:
            opt.set_hyper("lr", rates)

    opt.shares, opt.step = shares, step
