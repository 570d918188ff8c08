"""From a recipe to an untrained network."""

import torch

from fgvc_fast.nn.dmcfn import DMCFN
from fgvc_fast.nn.network import Network
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.recipes import Recipe


def build_network(recipe: Recipe, classes: int) -> Network:
    """The recipe's network on the CPU, initialised from its seed without touching the caller's random state."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        return (DMCFN if recipe.network == "dmcfn" else ThreeBranch)(recipe, classes)
