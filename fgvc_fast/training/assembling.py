"""Putting a Learner together: from loaders and a recipe, or from an export's parts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from fastai.callback.core import Callback

from fgvc_fast.callbacks.crops import ObjectCrop, PartCrops
from fgvc_fast.callbacks.metrics import PCP, AccuracyMargin, BranchAccuracy
from fgvc_fast.data.loaders import PhotoLoaders
from fgvc_fast.data.prepare import at_side, with_fitted
from fgvc_fast.errors import InputError
from fgvc_fast.inference.format import FORMAT, Saved, rebuild
from fgvc_fast.inference.pretrained import load_pretrained
from fgvc_fast.nn.build import build_network
from fgvc_fast.nn.locating import Localiser
from fgvc_fast.nn.network import Choice, Network
from fgvc_fast.nn.readout import Readout
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.options import ComputeOptions, StartOptions
from fgvc_fast.recipes import Recipe
from fgvc_fast.runtime.precision import choose_device
from fgvc_fast.training import head, stages
from fgvc_fast.training.learner import FgvcLearner
from fgvc_fast.training.starting import adopt, start_from
from fgvc_fast.training.steps import OWN_CALLBACKS, own_callbacks


@dataclass(frozen=True)
class Additions:
    """The objects that a user gives a learner."""

    cbs: list[Callback] = field(default_factory=list)
    metrics: list = field(default_factory=list)
    localiser: Localiser | None = None
    loss_func: Callable | None = None
    opt_func: Callable | None = None


def _learner(
    dls: PhotoLoaders, network: Network, recipe: Recipe, compute: ComputeOptions, own: Additions
) -> FgvcLearner:
    """A user's kind of `ObjectCrop` or `PartCrops` takes the place of the built-in one."""
    replaced = [kind for kind in (ObjectCrop, PartCrops) if any(isinstance(cb, kind) for cb in own.cbs)]
    cbs = [cb for cb in own_callbacks(recipe, network) if type(cb) not in replaced]
    branches = [branch for branch in network.branch_weights if branch != "cells"]
    metrics = [*map(BranchAccuracy, branches if len(branches) > 1 else []), BranchAccuracy(), AccuracyMargin()]
    if len(branches) > 1 and any(photo.has_box for photo in dls.valid.items):
        metrics.append(PCP())
    dls.follow(recipe)
    return FgvcLearner(
        dls,
        network,
        recipe,
        compute,
        cbs=cbs + own.cbs,
        metrics=metrics + own.metrics,
        loss_func=own.loss_func,
        opt_func=own.opt_func,
    )


def new_learner(
    dls: PhotoLoaders,
    recipe: Recipe,
    options: StartOptions,
    earlier: Saved | None,
    compute: ComputeOptions,
    own: Additions,
) -> FgvcLearner:
    """A learner with pretrained weights, or with those of the `earlier` run."""
    assert dls.given is not None
    photos, classes, start = at_side(dls.given, max(recipe.size, dls.own_size or 0)), dls.given.classes, None
    if earlier:
        if earlier.recipe.backbone != recipe.backbone:
            raise InputError(
                f"--start holds a {earlier.recipe.backbone}, not a {recipe.backbone}. Drop --backbone and --preset."
            )
        photos = with_fitted(photos, earlier.fitted)
        if not options.replace_classes:
            classes = sorted({*classes, *earlier.classes})
            old, new = earlier.ranks, photos.ranks
            photos = replace(photos, ranks={rank: old.get(rank, {}) | new.get(rank, {}) for rank in new or old})
        folder = Path(options.start or "").expanduser().resolve()
        start = start_from(folder, earlier, photos.table, classes, options.replace_classes)
        if not start.complete and recipe.size == earlier.recipe.size:
            photos = replace(photos, side=earlier.source_side)
    if len(classes) < 2:
        raise InputError(f"{photos.name}: found only the class {classes[0]!r}. Training needs two classes or more.")
    dls.take(photos, classes)

    config = earlier.predictor.network.backbone.config if earlier else None
    network = build_network(recipe, len(classes), localiser=own.localiser, config=config)
    choice = None
    if earlier:
        choice = _take_over(network, recipe, classes, earlier)
    elif options.pretrained or options.weights:
        load_pretrained(network.backbone, options.weights)
        network.backbone_loaded()
    if not start or start.complete:
        head.set_log_prior(network, dls.train_ds.labels(range(dls.train.n)))
    network.place(torch.device(dls.device))

    learn = _learner(dls, network, recipe, compute, own)
    if earlier:
        learn.start = start
        learn.fitted, learn.calibrated, learn.tuned = earlier.fitted, earlier.calibrated, earlier.tuned
    stages.fit_steps_to(learn, choice)
    learn.freeze_to(recipe.frozen_groups)
    return learn


def _take_over(network: Network, recipe: Recipe, classes: list[str], earlier: Saved) -> Choice | None:
    """Adopt an earlier run's weights, and its way of finding the object unless all the classes are new."""
    choice = (
        earlier.predictor.network.choice if recipe.localiser == "readout" and recipe.network == "branches" else None
    )
    related = not set(classes).isdisjoint(earlier.classes)
    if choice and (recipe.size, recipe.raw_size) != (earlier.recipe.size, earlier.recipe.raw_size):
        choice = replace(
            choice, raw_side=network.backbone.fit_side(recipe.size) if choice.way == "whole" else network.raw_side
        )
    if choice and related:
        network.follow(choice)
    adopt(network, classes, earlier)
    if related:
        return choice
    network.shrinkage.zero_()
    if isinstance(network, ThreeBranch) and network.readout:
        network.readout.load_state_dict(Readout(network.backbone.num_channels).state_dict())
    return None


def rebuild_learner(settings: dict[str, Any], tensors: dict[str, torch.Tensor], own: dict[str, Any]) -> FgvcLearner:
    """Make an exported learner again. Every export calls this as it loads, so its name and arguments never change.

    Args:
        settings: plain values: the format, the classes, the recipe and so on
        tensors: the network's state
        own: the callbacks, metrics and other objects that a user gave

    Example:
        learn = fastai.learner.load_learner("birds.pkl")
    """
    if settings["format"] > FORMAT:
        raise InputError(f"This learner has the newer format {settings['format']}. Upgrade fgvc_fast.")
    network, recipe = rebuild(settings, own["localiser"]), Recipe(**settings["recipe"])
    network.load_state_dict(tensors)
    network.place(torch.device("cpu"))  # fastai moves it to the loaders' device
    dls = PhotoLoaders.empty(settings["classes"], settings["source_side"], choose_device(None))
    dls.own_augmentation = own["augment"]
    for step in own["batch_tfms"]:
        dls.valid.after_batch.add(step)
    additions = Additions(own["cbs"], own["metrics"], own["localiser"], own["loss_func"], own["opt_func"])
    learn = _learner(dls, network, recipe, ComputeOptions(**settings["compute"]), additions)
    learn.remove_cbs(
        [cb for cb in learn.cbs if type(cb) in OWN_CALLBACKS and type(cb).__name__ not in settings["callbacks"]]
    )
    stages.fit_steps_to(learn, network.choice)
    dls.set_batch_size(settings["batch_size"])
    learn.history, learn.tuned = settings["history"], settings["tuned"]
    return learn
