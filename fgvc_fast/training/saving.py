"""From a learner to the saved format."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fgvc_fast.data.photo import sample
from fgvc_fast.errors import InputError
from fgvc_fast.features.extractor import Extractor
from fgvc_fast.files import claim_folder, remove
from fgvc_fast.inference.card import write_card
from fgvc_fast.inference.format import Saved, write
from fgvc_fast.inference.predictor import Predictor
from fgvc_fast.progress import is_first_process
from fgvc_fast.training import head, stages
from fgvc_fast.training.run_folder import CHECKPOINT, check_replaceable, choose_folder, trained_state
from fgvc_fast.training.steps import LearnerSteps

if TYPE_CHECKING:
    from fgvc_fast.training.learner import FgvcLearner

HURRIED_PHOTOS = 100  # describe the classes of a run that was stopped


class Save(NamedTuple):
    """What a learner left in a run folder."""

    weights_crc32: int | None  # None if it wrote no model
    state: str  # of its network at that time
    origin: dict[str, Any] | None  # of the `fine_tune` that led there


def check_rebuildable(extractor: Extractor) -> None:
    """Refuse steps that `load` would not have."""
    if isinstance(extractor.steps, LearnerSteps) and extractor.steps.foreign:
        raise InputError(
            f"{', '.join(type(step).__name__ for step in extractor.steps.foreign)} changes predictions, and `load` "
            "cannot rebuild it. Remove it before saving a run folder, or keep the whole learner with `learn.export`."
        )


def validation_score(learn: "FgvcLearner", extractor: Extractor) -> dict[str, int]:
    """How many validation photos had no part in making the model, and how many of those it gets right."""
    valid, extractor = learn.dls.valid.items, stages.predicting(learn, extractor)
    logits = head.predict_logits(extractor, extractor.features(valid, "Validating")).cpu()
    unseen = torch.tensor([photo.digest not in learn.calibrated.digests for photo in valid], dtype=torch.bool)
    hits = (logits.argmax(1) == head.class_indices(valid, list(learn.dls.vocab), logits.device))[unseen]
    return {"photos": len(hits), "correct": int(hits.sum())}


def to_saved(learn: "FgvcLearner", extractor: Extractor, *, hurried: bool = False) -> Saved:
    """The model as it stands. If `hurried`, `unknown` is fitted to a few photos, and no bank is kept."""
    if learn.dls.photos is None or not learn.fitted:
        raise InputError("Only a learner that has been trained, and still has its photos, can be saved or scored.")
    classes, valid, predicting = list(learn.dls.vocab), learn.dls.valid.items, stages.predicting(learn, extractor)
    if hurried:
        photos = sample(learn.dls.train.items, max(HURRIED_PHOTOS, 3 * len(classes)))
        bank = head.to_bank(extractor.embed(extractor.features(photos, "Describing the classes")), photos, classes)
    else:
        bank = stages.training_bank(learn, extractor, "Describing the classes")
    held_out = head.to_bank(extractor.embed(predicting.features(valid, "Validating")), valid, None)
    bank = bank.updated(held_out)
    whole = not hurried and (not learn.start or learn.start.complete or stages.earlier_bank(learn))
    unknown = head.fit_unknown(bank, learn.network.pooled_width(learn.crops), memorised=learn.tuned)
    return Saved(
        Predictor(learn.network, learn.crops, unknown),
        learn.recipe,
        classes,
        extractor.side,
        learn.fitted,
        learn.calibrated,
        bank if whole else None,
        learn.photos.ranks,
        learn.history,
        learn.tuned,
        validation_score(learn, extractor),
    )


def copied(saved: Saved) -> Saved:
    """The same model, which further training leaves alone."""
    return replace(saved, predictor=copy.deepcopy(saved.predictor), history=list(saved.history))


def write_run(saved: Saved, folder: Path) -> int:
    """Write a model and its card, and give the weights' checksum."""
    checksum = write(saved, folder)
    write_card(saved, folder)
    return checksum


def save_run(learn: "FgvcLearner", out: str | Path, overwrite: bool) -> None:
    """`FgvcLearner.save_run`."""
    extractor = learn.extractor()
    check_rebuildable(extractor)
    if not is_first_process():
        return
    photos = learn.photos
    with claim_folder(choose_folder(out, photos), inputs=photos.files) as folder:
        own = learn.saves.get(folder.resolve())
        check_replaceable(folder, overwrite, own and own.weights_crc32)
        checksum = write_run(to_saved(learn, extractor), folder)
        remove(folder / CHECKPOINT)
        learn.saves[folder.resolve()] = Save(checksum, trained_state(learn.network), None)
