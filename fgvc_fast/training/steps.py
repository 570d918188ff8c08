"""A Learner's callbacks as the steps of a pass, so that every stage sees what its predictions see."""

import itertools

import torch
from fastai.callback.core import Callback, TrainEvalCallback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.mixup import MixHandler
from fastai.callback.progress import ProgressCallback
from fastai.learner import CastToTensor, Learner, Recorder
from fastai.torch_core import TensorImage
from torch import Tensor

from fgvc_fast.callbacks.alternate import AlternatingFusion
from fgvc_fast.callbacks.branches import BranchLosses, OpenViews
from fgvc_fast.callbacks.crops import ObjectCrop, PartCrops
from fgvc_fast.callbacks.guard import FiniteLoss
from fgvc_fast.callbacks.hold import HoldLocaliser
from fgvc_fast.callbacks.mixup import MixUp
from fgvc_fast.callbacks.schedule import KeepHistory
from fgvc_fast.data.batches import Batch
from fgvc_fast.features.extractor import Steps
from fgvc_fast.nn.backbone import Features
from fgvc_fast.nn.boxes import to_source
from fgvc_fast.nn.localisers import AOLM, CAOLM
from fgvc_fast.nn.network import Network, Views
from fgvc_fast.recipes import Recipe

OWN_CALLBACKS = (
    *(OpenViews, ObjectCrop, PartCrops, HoldLocaliser, AlternatingFusion, BranchLosses, FiniteLoss, KeepHistory, MixUp),
)
FASTAI_CALLBACKS = (TrainEvalCallback, Recorder, CastToTensor, ProgressCallback)  # which every Learner has


def own_callbacks(recipe: Recipe, network: Network) -> list[Callback]:
    """The callbacks that a recipe asks for."""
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


def users_callbacks(learn: Learner) -> list[Callback]:
    """The callbacks that neither this package nor fastai put there."""
    return [cb for cb in learn.cbs if type(cb) not in OWN_CALLBACKS + FASTAI_CALLBACKS]


def users_localiser(network: Network) -> torch.nn.Module | None:
    """The network's localiser, if a user wrote it."""
    localiser = getattr(network, "localiser", None)
    return None if type(localiser) in (AOLM, CAOLM) else localiser


class LearnerSteps(Steps):
    """Runs the Learner's batch transforms, its object step, and those of a user's callbacks that change predictions."""

    def __init__(self, learn: Learner, changing: list[Callback]) -> None:
        crops = [cb for cb in learn.cbs if isinstance(cb, ObjectCrop)]
        super().__init__(learn.network, bool(crops))
        self.learn, self.callbacks = learn, sorted({*crops, *changing}, key=lambda cb: (cb.order, learn.cbs.index(cb)))
        self.foreign = [
            *(cb for cb in self.callbacks if type(cb) is not ObjectCrop),
            *(step for step in learn.dls.valid.after_batch.fs if step.name != "noop"),
            *filter(None, [users_localiser(learn.network) if crops else None]),
        ]
        self.custom = bool(self.foreign)

    def __call__(self, batch: Batch, raw: Features | None = None, *, raw_only: bool = False) -> Views:
        """The events of a batch without labels, as in fastai's `predict`."""
        learn, source = self.learn, to_source(batch.pixels)
        callbacks = [] if raw_only and not self.custom else self.callbacks
        (inputs,) = learn.dls.valid.after_batch((TensorImage(source),))
        learn.training, learn.xb, learn.yb = False, (inputs.as_subclass(Tensor),), ()
        try:
            for cb in callbacks:
                cb("before_batch")
            learn.pred = learn.views = views = self.network(learn.x, raw)
            views.closeups = batch.closeups() if learn.x.data_ptr() == source.data_ptr() else None
            for cb in callbacks:
                if cb.order > BranchLosses.order:
                    learn.pred = self.network.output(views)
                cb("after_pred")
            for event, cb in itertools.product(("after_loss", "after_batch"), callbacks):
                cb(event)
        finally:
            learn.xb, learn.pred, learn.views = (None,), None, None
        return views


def changing_callbacks(learn: Learner) -> list[Callback]:
    """A user's callbacks that may be what makes the Learner's predictions differ from its built-in steps' own."""
    suspects = [
        cb
        for cb in users_callbacks(learn)
        if cb.run_valid
        and not isinstance(cb, ObjectCrop | MixedPrecision | MixHandler)
        and any(hasattr(type(cb), event) or event in vars(cb) for event in ("before_batch", "after_pred"))
    ]
    if not suspects or not learn.dls.train.n:
        return []
    loader, record = learn.dls.test_dl(learn.dls.train.items[:4], with_labels=True), dict(vars(learn.recorder))

    def predictions(without: list[Callback]) -> Tensor:
        with learn.no_bar(), learn.removed_cbs(without), torch.random.fork_rng(devices=[]):
            return learn.get_preds(dl=loader, act=lambda logits: logits)[0]

    actual, plain = predictions([]), predictions(suspects)
    vars(learn.recorder).update(record)  # get_preds clears the last fit's curves
    return [] if actual.shape == plain.shape and torch.allclose(actual, plain, atol=1e-5) else suspects
