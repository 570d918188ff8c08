"""Between a Learner and the stages: each function here hands one what it needs, and takes up its result."""

import gc
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from fgvc_fast.callbacks.crops import ObjectCrop, PartCrops
from fgvc_fast.callbacks.hold import HoldLocaliser
from fgvc_fast.callbacks.metrics import PCP, BranchAccuracy
from fgvc_fast.data.copies import Seen
from fgvc_fast.data.photo import Photo
from fgvc_fast.features.extractor import Extracted, Extractor
from fgvc_fast.heads.bank import Bank
from fgvc_fast.nn.network import Choice
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.runtime.execution import Execution
from fgvc_fast.training import head
from fgvc_fast.training.distributed import broadcast, broadcast_state
from fgvc_fast.training.locating import fit_codewords, fit_localiser

if TYPE_CHECKING:
    from fgvc_fast.training.learner import FgvcLearner


def free_memory() -> None:
    """Give back what only cycles of references still hold, CUDA graphs above all."""
    gc.collect()
    torch.cuda.empty_cache()


def find_objects(learn: "FgvcLearner", extractor: Extractor, *, may_recall: bool) -> Extractor:
    """Fit the localiser and the codewords, unless that has been done. Gives the extractor for the steps then active."""
    network = learn.network
    if not isinstance(network, ThreeBranch) or all(part.fitted for part in network.closed_form_parts().values()):
        return extractor
    if network.readout and not network.readout.fitted:
        may_skip = not extractor.steps.custom and not network.token_pass
        choice = fit_localiser(extractor, network, learn.photos, learn.recipe, may_skip=may_skip, may_recall=may_recall)
        extractor = follow(learn, extractor, broadcast(choice))
    fit_codewords(extractor, network, learn.dls.train.items)  # where the localiser is a user's, or an earlier run's
    broadcast_state(network)
    return extractor


def follow(learn: "FgvcLearner", extractor: Extractor, choice: Choice | None) -> Extractor:
    """Take up a choice, and give the extractor for the steps that are then active."""
    if choice is None:
        return extractor
    learn.network.follow(choice)
    if learn.opt and choice.way == "labels":  # the network has gained a layer
        learn.create_opt()
    fit_steps_to(learn, choice)
    return extractor if learn.crops == extractor.steps.crops else replace(extractor, steps=learn.extractor().steps)


def fit_steps_to(learn: "FgvcLearner", choice: Choice | None) -> None:
    """Make the loaders, the callbacks and the metrics agree with a choice."""
    if choice is None:
        return
    for loader in learn.dls.loaders:
        loader.dataset.small_objects = choice.small and learn.crops
    if choice.way != "whole":
        return
    learn.remove_cbs([cb for cb in learn.cbs if type(cb) in (ObjectCrop, PartCrops, HoldLocaliser)])
    learn.metrics = [
        metric
        for metric in learn.metrics
        if not isinstance(metric, PCP) and not (isinstance(metric, BranchAccuracy) and metric.branch)
    ]


def earlier_bank(learn: "FgvcLearner") -> Bank | None:
    """The embeddings of the run that it started from, as long as they are what its network gives."""
    start = learn.start
    return start.usable_bank(learn.network, learn.crops, learn.dls.valid_ds.cache.side) if start else None


def check_start(learn: "FgvcLearner", *, steps: bool) -> None:
    """Refuse a fit that would forget what the run that it started from knew."""
    if learn.start:
        learn.start.check(steps, earlier_bank(learn) is not None)


def training_bank(learn: "FgvcLearner", extractor: Extractor, title: str) -> Bank:
    """The embeddings of all that the head is to learn from."""
    photos = learn.dls.train.items
    return to_bank(learn, extractor, extractor.features(photos, title), photos)


def to_bank(learn: "FgvcLearner", extractor: Extractor, extracted: Extracted, photos: Sequence[Photo]) -> Bank:
    """The embeddings of some training photos, and of those that the run it started from knew."""
    bank = head.to_bank(extractor.embed(extracted), photos, list(learn.dls.vocab))
    return earlier.updated(bank) if (earlier := earlier_bank(learn)) else bank


def fit_discriminant(learn: "FgvcLearner", bank: Bank) -> None:
    """Fit the classifier. Once the features are tuned, it keeps at least the shrinkage that it took before."""
    network = learn.network
    least = float(network.shrinkage) if learn.tuned else 0
    chosen = head.fit_head(network, learn.crops, bank, least_shrinkage=least)
    network.shrinkage.fill_(least or chosen)


def record_fitting(learn: "FgvcLearner", *, tuned: bool) -> None:
    """Note that the network has now seen the training photos."""
    table = learn.photos.table
    learn.fitted |= Seen.of(table[table.split == "train"])
    learn.tuned = learn.tuned or tuned


def predicting(learn: "FgvcLearner", extractor: Extractor, *, keep_tokens: bool = False) -> Extractor:
    """The same steps in the precision of prediction, so that `evaluate` finds their features stored."""
    return replace(extractor, execution=Execution(learn._half_type(fitting=False)), keep_tokens=keep_tokens)


def calibration_rows(learn: "FgvcLearner", photos: Sequence[Photo]) -> torch.Tensor:
    """Which of some validation photos may tune the model. Without a test split they then score it no more."""
    table, valid = learn.photos.table, learn.dls.valid.items
    has_test = bool((table.split == "test").any())
    paths = {photo.path for photo in itertools.compress(valid, head.calibration_half(valid, has_test))}
    if not has_test:
        learn.calibrated |= Seen.of(table[table.path.isin(paths)])
    return torch.tensor([photo.path in paths for photo in photos], dtype=torch.bool)


def calibrate(learn: "FgvcLearner", extractor: Extractor) -> None:
    """Set a tuned model's temperature."""
    valid: list[Photo] = learn.dls.valid.items
    extractor, rows = predicting(learn, extractor), calibration_rows(learn, valid)
    labels = head.class_indices(valid, list(learn.dls.vocab), torch.device("cpu"))[rows].to(extractor.device)
    head.fit_temperature(extractor, extractor.features(valid, "Calibrating").rows(rows), labels)
