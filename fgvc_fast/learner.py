"""The entry points for training."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
from fastai.data.core import DataLoaders
from fastcore.foundation import L

from fgvc_fast.data.augment import Compose, check_augmentation
from fgvc_fast.data.foreign import read_loaders
from fgvc_fast.data.loaders import PhotoLoaders
from fgvc_fast.data.prepare import Photos, prepare
from fgvc_fast.data.sources import Data, read_source
from fgvc_fast.errors import InputError
from fgvc_fast.files import claim_folder
from fgvc_fast.inference.format import Saved, read
from fgvc_fast.inference.hub import local_folder
from fgvc_fast.nn.locating import Localiser
from fgvc_fast.options import (
    ComputeKeywords,
    ComputeOptions,
    DataKeywords,
    DataOptions,
    RunKeywords,
    RunOptions,
    StartKeywords,
    StartOptions,
    sort_options,
    takes,
)
from fgvc_fast.progress import is_first_process, say
from fgvc_fast.recipes import Recipe, RecipeKeywords, make_recipe
from fgvc_fast.training.assembling import Additions, new_learner
from fgvc_fast.training.distributed import join, rank_and_count
from fgvc_fast.training.fine_tuning import run_fine_tuning
from fgvc_fast.training.learner import Callbacks, FgvcLearner
from fgvc_fast.training.run_folder import RunFolder, choose_folder
from fgvc_fast.training.stages import free_memory
from fgvc_fast.training.suiting import suit

__all__ = ["FgvcLearner", "fgvc_learner", "fine_tune", "image_loaders"]


class LearnerKeywords(RecipeKeywords, StartKeywords, ComputeKeywords, total=False):
    """The options of `fgvc_learner`."""


class TrainingKeywords(LearnerKeywords, DataKeywords, RunKeywords, total=False):
    """The options of `fine_tune`."""


@takes(DataOptions)
def image_loaders(
    data: Data,
    *,
    size: int | None = None,
    batch_size: int | None = None,
    bs: int | None = None,
    augment: Compose | None = None,
    seed: int = 0,
    device: str | None = None,
    **options: Unpack[DataKeywords],
) -> PhotoLoaders:
    """Read, verify and split a source, and give fastai DataLoaders of its source views.

    Args:
        data: as for `fine_tune`
        size: a source view is at most twice this a side, or twice the learner's `size` if that is more
        batch_size: photos in a step; the learner's recipe says by default
        bs: fastai's name for `batch_size`
        augment: an albumentations `Compose` on 8-bit RGB, in place of the recipe's flips and crops
        seed: seeds the split, and the learner that takes these loaders
        device: where the batches go; a GPU if there is one

    Example:
        dls = image_loaders("labels.csv", bs=32, valid_pct=0.1)
    """
    (reading,) = sort_options(options, DataOptions)
    asked = Recipe(seed=seed, **_renamed({"size": size, "batch_size": batch_size}, bs, None))
    photos = prepare(data, DataOptions(**reading), size=asked.size, seed=seed)
    dls = _loaders(photos, check_augmentation(augment), join(device), asked)
    dls.own_size, dls.own_seed, dls.batch_size = size, seed, batch_size or bs
    return dls


def _loaders(photos: Photos, augment: Compose | None, device: torch.device, recipe: Recipe) -> PhotoLoaders:
    dls = PhotoLoaders.empty(photos.classes, photos.side, device)
    dls.given, dls.own_augmentation = photos, augment
    dls.train.rank, dls.train.ranks = rank_and_count()
    dls.take(photos)
    dls.follow(recipe)
    return dls


def _own_loaders(dls: DataLoaders, device: str | None) -> PhotoLoaders:
    """Loaders that a learner may change: the package's own, or the like of a user's fastai ones."""
    if isinstance(dls, PhotoLoaders) and dls.given:
        own = dls.for_learner()
        return own.to(join(device)) if device else own
    source, classes, skipped = read_loaders(dls)
    if skipped:
        say(f"Not applied: {', '.join(skipped)}. The recipe sizes and augments the photos; see size= and augment=.")
    photos = prepare(source)
    own = _loaders(replace(photos, classes=classes), None, join(device or str(dls.device or "cpu")), Recipe())
    own.batch_size = dls.train.bs
    return own


def _renamed(changes: Mapping[str, Any], bs: int | None, wd: float | None) -> dict[str, Any]:
    """Recipe fields, with fastai's names for two of them. None means that one is not given."""
    given = {name: value for name, value in changes.items() if value is not None or getattr(Recipe, name) is None}
    for alias, name, value in (("bs", "batch_size", bs), ("wd", "weight_decay", wd)):
        if value is not None and given.setdefault(name, value) != value:
            raise InputError(f"{alias}= and {name}= are one option. Give one of them.")
    if not isinstance(given.get("backbone", ""), str):
        raise InputError(
            f"backbone= takes a timm name such as 'resnet50.tv_in1k', not a {type(given['backbone']).__name__}. "
            "For a model of your own, name its architecture and give its saved state_dict as weights=."
        )
    return given


def _additions(
    cbs: Callbacks, metrics: Any, localiser: str | Localiser | None, *functions: Callable | None
) -> Additions:
    if not isinstance(localiser, str | Localiser | None):
        raise InputError(f"localiser= takes a name or an instance of fgvc_fast.Localiser, not {localiser!r:.60}.")
    callbacks = [cb() if isinstance(cb, type) else cb for cb in L(cbs)]
    return Additions(callbacks, list(L(metrics)), localiser if isinstance(localiser, Localiser) else None, *functions)


def _asked(changes: Mapping[str, Any], start: StartOptions, own: Additions, augment: Compose | None) -> set[str]:
    """What a call without a preset has settled by itself."""
    objects = {"weights": start.weights, "cbs": own.cbs, "localiser": own.localiser, "augment": augment}
    return {*changes, *(name for name, value in objects.items() if value), *["processes"] * (rank_and_count()[1] > 1)}


def _build(
    dls: PhotoLoaders,
    base: str | Recipe,
    changes: Mapping[str, Any],
    start: StartOptions,
    earlier: Saved | None,
    compute: ComputeOptions,
    own: Additions,
) -> FgvcLearner:
    learn = new_learner(dls, make_recipe(base, **changes), start, earlier, compute, own)
    if changes.get("batch_norm", "frozen") != "frozen" and not learn.network.backbone.learning_norms:
        raise InputError("--batch-norm (batch_norm=) has no effect on a backbone without BatchNorm. Leave it out.")
    if learn.start and not learn.start.complete and learn.recipe.epochs and "epochs" not in changes:
        say("The new data lacks many of the earlier photos, so only the classifier is updated (epochs=0).")
        learn.recipe = replace(learn.recipe, epochs=0, freeze_epochs=0)
    return learn


def _forget_stopped_cell() -> None:
    """A notebook keeps its last exception's frames, and with them the memory of a fit that was stopped."""
    step, package = getattr(sys, "last_traceback", None), Path(__file__).parent
    while step and step.tb_next:
        if Path(step.tb_next.tb_frame.f_code.co_filename).is_relative_to(package):
            step.tb_next = None
            free_memory()
        step = step.tb_next


def _earlier(start: StartOptions) -> Saved | None:
    return read(local_folder(start.start)) if start.start else None


def _training_rows(table: Any) -> int:
    return int((table.split != "test").sum())


@takes(Recipe, StartOptions, ComputeOptions)
def fgvc_learner(
    dls: DataLoaders,
    preset: str | Recipe | None = None,
    *,
    localiser: str | Localiser | None = None,
    cbs: Callbacks = None,
    metrics: Any = None,
    loss_func: Callable | None = None,
    opt_func: Callable | None = None,
    bs: int | None = None,
    wd: float | None = None,
    **options: Unpack[LearnerKeywords],
) -> FgvcLearner:
    """A Learner for `dls`. A recipe field that is not given comes from the preset; the defaults shown are `best`'s.

    Args:
        dls: from `image_loaders`, or your own fastai DataLoaders of image files, whose labels and split are kept
        preset: as for `fine_tune`
        localiser: readout, caolm, aolm, none, or a `Localiser` of your own
        cbs: callbacks to add; your own kind of `ObjectCrop` or `PartCrops` replaces the built-in one
        metrics: metrics to add
        loss_func: the loss of every branch, as in fastai
        opt_func: a fastai optimiser, in place of the recipe's
        bs: fastai's name for `batch_size`
        wd: fastai's name for `weight_decay`

    Example:
        learn = fgvc_learner(image_loaders("photos/"), "fast", metrics=error_rate)
    """
    _forget_stopped_cell()
    changes, starting, computing = sort_options(options, Recipe, StartOptions, ComputeOptions)
    changes = _renamed(changes | ({"localiser": localiser} if isinstance(localiser, str) else {}), bs, wd)
    start, compute = StartOptions(**starting), ComputeOptions(**computing)
    own, earlier = _additions(cbs, metrics, localiser, loss_func, opt_func), _earlier(start)
    loaders = _own_loaders(dls, compute.device)
    chosen = {"batch_size": loaders.batch_size, "seed": loaders.own_seed}
    changes = {name: value for name, value in chosen.items() if value} | changes
    assert loaders.given is not None
    suited = None
    if not (base := preset or (earlier and earlier.recipe)):
        asked = _asked(changes, start, own, loaders.own_augmentation)
        base = suited = suit(torch.device(loaders.device), asked, _training_rows(loaders.given.table), None)
    learn = _build(loaders, base, changes, start, earlier, compute, own)
    learn.suited = suited
    return learn


@takes(RunOptions, Recipe, StartOptions, DataOptions, ComputeOptions)
def fine_tune(
    data: Data,
    *,
    preset: str | Recipe | None = None,
    localiser: str | Localiser | None = None,
    augment: Compose | None = None,
    cbs: Callbacks = None,
    metrics: Any = None,
    loss_func: Callable | None = None,
    opt_func: Callable | None = None,
    bs: int | None = None,
    wd: float | None = None,
    **options: Unpack[TrainingKeywords],
) -> FgvcLearner:
    """Train on labelled photos, save the run folder, and return the Learner.

    Repeating a call resumes it or, if it has finished, returns its model. A recipe field that is not given comes
    from the preset; the defaults shown are `best`'s.

    Args:
        data: a folder, an archive, a label table, a DataFrame, a name from `fgvc datasets`, or a list of them
        preset: a name from `PRESETS` or a `Recipe`; by default what suits the device, the photos and `minutes`
        localiser: readout, caolm, aolm, none, or a `Localiser` of your own
        augment: an albumentations `Compose` on 8-bit RGB, in place of the recipe's flips and crops
        cbs: callbacks to add; your own kind of `ObjectCrop` or `PartCrops` replaces the built-in one
        metrics: metrics to add
        loss_func: the loss of every branch, as in fastai
        opt_func: a fastai optimiser, in place of the recipe's
        bs: fastai's name for `batch_size`
        wd: fastai's name for `weight_decay`

    Example:
        learn = fine_tune("photos/")
    """
    began = time.monotonic()
    _forget_stopped_cell()
    changes, starting, computing, reading, running = sort_options(
        options, Recipe, StartOptions, ComputeOptions, DataOptions, RunOptions
    )
    changes = _renamed(changes | ({"localiser": localiser} if isinstance(localiser, str) else {}), bs, wd)
    start, compute, run = StartOptions(**starting), ComputeOptions(**computing), RunOptions(**running)
    own, augment = _additions(cbs, metrics, localiser, loss_func, opt_func), check_augmentation(augment)
    device, earlier, source = join(compute.device), _earlier(start), read_source(data, DataOptions(**reading))
    folder, inputs = choose_folder(run.out, source), [*source.files, start.weights]
    with claim_folder(folder, inputs=inputs) if is_first_process() else nullcontext():
        found, suited = RunFolder(folder, run.overwrite), None
        if not (base := preset or (earlier and earlier.recipe)):
            base = suited = found.suited_recipe() or suit(
                device, _asked(changes, start, own, augment), _training_rows(source.table), run.minutes
            )
        base = replace(make_recipe(base), **found.later_fields())
        recipe, fitted = make_recipe(base, **changes), earlier.fitted if earlier else None
        photos = prepare(source, DataOptions(**reading), size=recipe.size, seed=recipe.seed, fitted=fitted)
        learn = _build(_loaders(photos, augment, device, recipe), base, changes, start, earlier, compute, own)
        learn.suited = suited
        if not run.out and learn.extractor().steps.custom:
            say("`load` cannot rebuild your own steps, so no run folder is written. Keep the model with learn.export.")
        else:
            run = replace(run, out=str(folder))
        run_fine_tuning(learn, run, [], began)
    return learn
