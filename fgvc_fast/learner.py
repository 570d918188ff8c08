"""The entry points for training."""

import time
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from fastai.callback.core import Callback
from fastcore.foundation import L

from fgvc_fast.callbacks.alternate import AlternatingFusion
from fgvc_fast.callbacks.branches import BranchLosses, OpenViews
from fgvc_fast.callbacks.crops import ObjectCrop, PartCrops
from fgvc_fast.callbacks.guard import FiniteLoss
from fgvc_fast.callbacks.hold import HoldLocaliser
from fgvc_fast.callbacks.metrics import PCP, BranchAccuracy
from fgvc_fast.callbacks.mixup import MixUp
from fgvc_fast.callbacks.schedule import KeepHistory
from fgvc_fast.data.augment import Compose
from fgvc_fast.data.loaders import PhotoLoaders
from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.sources import Data
from fgvc_fast.errors import InputError
from fgvc_fast.inference.format import read, read_settings, write
from fgvc_fast.inference.pretrained import load_pretrained
from fgvc_fast.nn.build import build_network
from fgvc_fast.nn.localisers import CAOLM
from fgvc_fast.nn.network import Network
from fgvc_fast.options import ComputeOptions, DataOptions, RunOptions, StartOptions, sort_options
from fgvc_fast.progress import is_first_process
from fgvc_fast.recipes import Recipe, make_recipe
from fgvc_fast.training.distributed import join, rank_and_count
from fgvc_fast.training.fine_tuning import run_fine_tuning
from fgvc_fast.training.loop import NetworkLearner
from fgvc_fast.training.passes import calibrate, sample
from fgvc_fast.training.run_folder import choose_folder
from fgvc_fast.training.saving import adopt, check_rebuildable, to_saved, validate_on_unseen


class FgvcLearner(NetworkLearner):
    """A fastai Learner whose `fine_tune` follows its `recipe`. `history` has a row for each epoch so far."""

    run_folder: Path | None = None
    interrupted = False
    started_from: Path | None = None  # the run folder that `start` named
    origin = 0  # a checksum of the starting weights
    _called: float | None = None  # when the top-level `fine_tune` began, for its time budget

    def fine_tune(
        self, epochs: int | None = None, base_lr: float | None = None, *, cbs: Any = None, **options: Any
    ) -> None:
        """Fit the classifier to frozen features, then train for `epochs`; both arguments default to the recipe.

        Takes the run options. With `out` it checkpoints, resumes and saves there; without, it writes nothing.
        """
        if self.dls.photos is None:
            raise InputError(
                "An exported learner holds no photos. To train a saved model further, call fine_tune(data, start=RUN)."
            )
        (run,) = sort_options(options, RunOptions)
        asked: dict[str, Any] = {
            name: value for name, value in (("epochs", epochs), ("lr", base_lr)) if value is not None
        }
        self.recipe = replace(self.recipe, **asked)
        began, self._called = self._called or time.monotonic(), None
        run_fine_tuning(self, RunOptions(**run), list(L(cbs)), began)

    def save_run(self, out: str | Path) -> None:
        """Write the run folder that `load` and the command line read, however this learner was trained."""
        if self.dls.photos is None or not self.classifier_fitted:
            raise InputError(
                "Only a learner that has been trained, and still has its photos, can be saved as a run folder."
            )
        check_rebuildable(self)
        if is_first_process():
            write(to_saved(self, calibrate(self)[0]), choose_folder(out, self.dls.photos))

    def show_results(
        self, ds_idx: int = 1, dl: Any = None, max_n: int = 9, shuffle: bool = True, **kwargs: Any
    ) -> None:
        """Draw photos with their labels, object box and part boxes. `shuffle` spreads them over the classes."""
        from fgvc_fast.report.pictures import draw_results  # matplotlib is needed only here

        items = (self.dls[ds_idx] if dl is None else dl).items
        draw_results(self, sample(items, max_n) if shuffle and dl is None else items[:max_n], **kwargs)


def image_loaders(
    data: Data,
    *,
    size: int = Recipe.size,
    batch_size: int | None = None,
    augment: Compose | None = None,
    seed: int = 0,
    device: str | None = None,
    **options: Any,
) -> PhotoLoaders:
    """Read, verify and split a source, and give fastai DataLoaders of its source views.

    A source view is at most twice `size` a side. `augment` is an albumentations `Compose` on 8-bit RGB; it and
    `batch_size` default to the learner's recipe. Takes the table options.
    """
    (reading,) = sort_options(options, DataOptions)
    recipe, on = Recipe(size=size, seed=seed, batch_size=batch_size or Recipe.batch_size), join(device)
    dls = PhotoLoaders.from_photos(prepare(data, DataOptions(**reading), size=size, seed=seed), batch_size, augment, on)
    dls.train.rank, dls.train.ranks = rank_and_count()
    dls.follow(recipe)
    return dls


def _recipe(preset: str | Recipe | None, start: StartOptions, changes: dict[str, Any]) -> Recipe:
    if start.start and not preset:
        preset = read_settings(Path(start.start).expanduser())["recipe"]
    return make_recipe(preset, **changes)


def _callbacks(recipe: Recipe, network: Network) -> list[Callback]:
    localiser = getattr(network, "localiser", None)
    wanted = {
        OpenViews: True,
        ObjectCrop: len(network.branch_weights) > 1,
        PartCrops: "parts" in network.branch_weights,
        HoldLocaliser: isinstance(localiser, CAOLM) and any(True for _ in localiser.parameters()),
        AlternatingFusion: recipe.network == "dmcfn",
        BranchLosses: True,
        FiniteLoss: True,
        KeepHistory: True,
    }
    return [kind() for kind, on in wanted.items() if on] + ([MixUp(recipe.mixup)] if recipe.mixup else [])


def fgvc_learner(
    dls: PhotoLoaders, preset: str | Recipe | None = None, *, cbs: Any = None, metrics: Any = None, **options: Any
) -> FgvcLearner:
    """A Learner for `dls` from a preset (`best` by default).

    Takes any field of `Recipe`, and the start and compute options. `cbs` and `metrics` are added to its own.
    """
    if getattr(dls, "photos", None) is None:
        raise InputError("fgvc_learner needs the loaders that image_loaders gives.")
    changes, starting, computing = sort_options(options, Recipe, StartOptions, ComputeOptions)
    start, compute, classes = StartOptions(**starting), ComputeOptions(**computing), list(dls.vocab)
    chosen = {"batch_size": dls.batch_size} if dls.batch_size else {}
    recipe = _recipe(preset, start, chosen | ({"seed": dls.train_ds.seed} if dls.train_ds.seed else {}) | changes)
    network, earlier = build_network(recipe, len(classes)), read(start.start) if start.start else None
    if earlier:
        adopt(network, classes, earlier)
        validate_on_unseen(dls, earlier.fitted)
    elif start.pretrained or start.weights:
        load_pretrained(network.backbone, start.weights)
    origin = zlib.crc32(
        b"".join(weight.detach().flatten()[:64].numpy().tobytes() for weight in network.backbone.parameters())
    )

    counts = dls.train_ds.labels(range(dls.train.n)).bincount(minlength=len(classes))
    network.log_prior.copy_(torch.log(counts / counts.max()))
    network.place(dls.to(join(compute.device) if compute.device else dls.device).device, compute)
    dls.follow(recipe)

    branches = list(network.branch_weights)
    has_boxes = any(row.box[0] == row.box[0] for row in dls.valid.items)  # NaN differs from itself
    own = [
        *map(BranchAccuracy, branches[len(branches) == 1 :]),
        BranchAccuracy(),
        *[PCP()] * (has_boxes and len(branches) > 1),
    ]
    learn = FgvcLearner(
        dls, network, recipe, compute, cbs=_callbacks(recipe, network) + list(L(cbs)), metrics=own + list(L(metrics))
    )
    learn.origin = origin
    if start.start and earlier:
        learn.fitted, learn.tuned, learn.started_from = (
            earlier.fitted,
            earlier.tuned,
            Path(start.start).expanduser().resolve(),
        )
    learn.freeze_to(recipe.frozen_groups)
    return learn


def fine_tune(
    data: Data,
    *,
    preset: str | Recipe | None = None,
    augment: Compose | None = None,
    cbs: Any = None,
    metrics: Any = None,
    **options: Any,
) -> FgvcLearner:
    """Train on a folder, table, benchmark layout or data set name, save the run folder, and return the Learner.

    Takes any field of `Recipe` and every option of `fgvc train`, by the same name. Repeating a call resumes it or,
    if it has finished, returns its model.
    """
    called = time.monotonic()
    changes, starting, computing, reading, run = sort_options(
        options, Recipe, StartOptions, ComputeOptions, DataOptions, RunOptions
    )
    recipe, compute = _recipe(preset, StartOptions(**starting), changes), ComputeOptions(**computing)
    RunOptions(**run)  # a mistake should not wait for the photos to be read
    dls = image_loaders(data, size=recipe.size, augment=augment, seed=recipe.seed, device=compute.device, **reading)
    learn = fgvc_learner(dls, recipe, cbs=cbs, metrics=metrics, **starting, **computing)
    learn._called = called
    run["out"] = choose_folder(run.get("out"), learn.dls.photos)
    learn.fine_tune(**run)
    return learn
