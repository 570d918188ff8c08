"""All that decides a run's result, as plain values that a run folder keeps."""

import hashlib
import inspect
import re
import zlib
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from fastai.callback.core import Callback

from fgvc_fast.callbacks.crops import ObjectCrop, PartCrops
from fgvc_fast.features.store import checksum
from fgvc_fast.training.run_folder import data_digest, trained_state
from fgvc_fast.training.steps import users_callbacks

if TYPE_CHECKING:
    from fgvc_fast.training.learner import FgvcLearner


ORIGIN = ("weights", "state", "crops")


def _digest(value: object) -> str:
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(value)).encode(errors="replace")).hexdigest()


def _described(thing: object) -> tuple:
    """A function's name, or an object's class and those of its constructor's arguments that are plain values."""
    if thing is None or inspect.isroutine(thing) or inspect.isclass(thing):
        return (getattr(thing, "__qualname__", None),)
    if hasattr(thing, "keywords") and hasattr(thing, "func"):  # a partial, or one of fastai's losses
        return _described(thing.func), repr(thing.keywords)
    held = vars(thing)
    given = {name: held.get(name) for name in inspect.signature(type(thing).__init__).parameters}
    plain = {name: value for name, value in given.items() if isinstance(value, str | int | float)}
    return type(thing).__qualname__, plain, _described(held["func"]) if "func" in held else None


def origin(learn: "FgvcLearner") -> dict[str, Any]:
    """The learner as a call finds it."""
    leading = (weight.detach().flatten()[:64].cpu().numpy().tobytes() for weight in learn.network.backbone.parameters())
    return {
        "weights": zlib.crc32(b"".join(leading)),
        "state": trained_state(learn.network),
        "crops": sorted(cb.name for cb in learn.cbs if isinstance(cb, ObjectCrop | PartCrops)),
    }


def identify(
    learn: "FgvcLearner", began_as: dict[str, Any], cbs: list[Callback], minutes: float | None
) -> dict[str, Any]:
    """The identity of a call of `fine_tune` on a learner whose `origin` was `began_as`."""
    start, photos = learn.start, learn.photos
    return {
        **asdict(replace(learn.recipe, backbone=learn.network.backbone.public_name)),
        **began_as,
        "minutes": minutes,
        "data": data_digest(photos.table, learn.recipe.box_hints),
        "augment": _digest(learn.dls.own_augmentation),
        "processes": learn.dls.train.ranks,
        "start": start and checksum(start.bank or [], start.features_key, start.complete, list(learn.dls.vocab)),
        "callbacks": _digest(sorted(repr(_described(cb)) for cb in users_callbacks(learn) + cbs)),
        "functions": _digest([_described(learn.own_loss_func), _described(learn.own_opt_func)]),
        "ranks": _digest(photos.ranks),
        "suited": learn.suited and asdict(learn.suited),
    }
