"""Rates by depth and weight decay, against torch's and timm's own optimisers."""

import copy
from functools import partial

import pytest
import torch
from fastai.optimizer import SGD, Adam, OptimWrapper, ranger
from timm.optim import create_optimizer_v2
from tiny_backbones import tiny_name

from fgvc_fast import Recipe
from fgvc_fast.nn.build import build_network
from fgvc_fast.training.optimizer import DepthOptimizer, apply_shares, no_weight_decay, split_by_depth

SHARES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 1]


def tiny_network(backbone="test_vit"):
    network = build_network(Recipe(backbone=backbone, size=64, batch_norm="shared"), 3)
    for weight in network.parameters():
        torch.nn.init.normal_(weight)
    return network


def depth_optimizer(network, kind="adamw", **options):
    return DepthOptimizer(split_by_depth(network), 0.1, kind=kind, shares=SHARES, **options)


def moves(network, opt, gradient):
    """What a step adds to each weight."""
    before = {weight: weight.detach().clone() for weight in network.parameters()}
    for weight in before:
        weight.grad = torch.full_like(weight, gradient) if weight.requires_grad else None
    opt.step()
    return {weight: weight.detach() - value for weight, value in before.items()}


@pytest.mark.parametrize("kind", ["adamw", "sgd", "fastai"])
@pytest.mark.parametrize("family", ["test_resnet", "distilled DeiT", "BEiT"])
def test_decay_spares_what_timm_spares(family, kind, tmp_path):
    network = tiny_network(tiny_name(family, tmp_path))
    if kind == "fastai":
        apply_shares(opt := Adam(split_by_depth(network), 0.1), SHARES, no_weight_decay(network))
    else:
        opt = depth_optimizer(network, kind, spared=no_weight_decay(network))
    opt.set_hypers(wd=0.5)
    decayed = {weight for weight, move in moves(network, opt, 0).items() if move.any()}
    groups = create_optimizer_v2(network.backbone.net, "adamw", weight_decay=0.5).param_groups
    expected = {weight for group in groups if group["weight_decay"] for weight in group["params"]}
    assert decayed & set(network.backbone.parameters()) == expected
    assert network.classifier.weight in decayed and network.classifier.bias not in decayed
    assert [(hypers["lr"], hypers["wd"]) for hypers in opt.hypers] == [(0.1, 0.5)] * 7


@pytest.mark.parametrize("opt_func", [None, SGD, Adam, ranger, partial(OptimWrapper, opt=torch.optim.SGD)])
def test_each_depth_moves_by_its_share_of_its_rate(opt_func):
    network = tiny_network()
    if opt_func:
        opt = opt_func(split_by_depth(network), lr=0.1)
    else:
        opt = depth_optimizer(network, spared=no_weight_decay(network))
    for _ in range(2):
        apply_shares(opt, SHARES, no_weight_decay(network))
    opt.set_hypers(lr=slice(0.1), wd=0)
    opt.freeze_to(2)
    moved = moves(network, opt, 1)
    for group, rate in zip(opt.param_lists, [0, 0, 0.003, 0.004, 0.005, 0.006, 0.1], strict=True):
        move = torch.cat([moved[weight].flatten() for weight in group])
        torch.testing.assert_close(move, torch.full_like(move, -rate), atol=1e-5, rtol=0)


def test_the_state_is_that_of_torchs_optimiser_with_a_group_a_depth():
    twin = copy.deepcopy(network := tiny_network())
    groups = [{"params": group, "lr": 0.1 * share} for group, share in zip(split_by_depth(twin), SHARES, strict=True)]
    plain = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    moves(twin, plain, 1)
    opt = depth_optimizer(network, spared=no_weight_decay(network))
    opt.load_state_dict(copy.deepcopy(plain.state_dict()))
    opt.set_hypers(lr=0.1)
    torch.testing.assert_close(list(moves(network, opt, -3).values()), list(moves(twin, plain, -3).values()))
    torch.testing.assert_close(opt.state_dict()["state"], plain.state_dict()["state"])
