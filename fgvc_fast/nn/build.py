"""From a recipe to an untrained network."""

import torch

from fgvc_fast.errors import InputError
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.nn.dmcfn import DMCFN
from fgvc_fast.nn.locating import Localiser
from fgvc_fast.nn.network import Network
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.recipes import Recipe
from fgvc_fast.runtime.timm_models import Config


def build_network(
    recipe: Recipe, classes: int, *, localiser: Localiser | None = None, config: Config | None = None
) -> Network:
    """The recipe's network on the CPU, initialised from its seed without touching the caller's random state.

    `localiser` replaces the recipe's, and `config` is a saved backbone's.
    """
    if localiser and (recipe.network == "dmcfn" or recipe.localiser == "none"):
        raise InputError("This preset has no localiser to replace. Leave out localiser=, or choose another preset.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        backbone = Backbone(recipe.backbone, recipe.batch_norm, config=config)
        if recipe.network == "dmcfn":
            return DMCFN(recipe, classes, backbone)
        return ThreeBranch(recipe, classes, backbone, localiser)
