"""An exported learner: settings and tensors behind one function, so that no later move of a class breaks it."""

import io
import pickle
import types
import warnings
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger

from fgvc_fast.callbacks.checkpoint import save_atomically
from fgvc_fast.callbacks.metrics import OWN_METRICS
from fgvc_fast.errors import InputError
from fgvc_fast.files import claim
from fgvc_fast.inference.format import FORMAT, describe
from fgvc_fast.inference.format2 import added_buffers
from fgvc_fast.recipes import Recipe
from fgvc_fast.training.steps import FASTAI_CALLBACKS, OWN_CALLBACKS, users_callbacks, users_localiser

if TYPE_CHECKING:
    from fgvc_fast.training.learner import FgvcLearner


def parts_of(learn: "FgvcLearner") -> tuple[dict[str, Any], dict[str, torch.Tensor], dict[str, Any]]:
    """Plain settings, tensors, and the objects that the user gave."""
    network, dls = learn.network, learn.dls
    settings = describe(network, learn.recipe, list(dls.vocab)) | {
        "format": FORMAT,
        "source_side": dls.valid_ds.cache.side,
        "compute": asdict(learn.compute) | {"device": None},
        "batch_size": dls.valid.bs,
        "callbacks": [type(cb).__name__ for cb in learn.cbs if type(cb) in OWN_CALLBACKS],
        "history": learn.history,
        "tuned": learn.tuned,
    }
    own = {
        "cbs": [cb for cb in users_callbacks(learn) if not isinstance(cb, CSVLogger)],  # which holds an open file
        "metrics": [getattr(metric, "func", metric) for metric in learn.metrics if not isinstance(metric, OWN_METRICS)],
        "batch_tfms": [step for step in dls.valid.after_batch.fs if step.name != "noop"],
        "augment": dls.own_augmentation,
        "localiser": users_localiser(network),
        "loss_func": learn.own_loss_func,
        "opt_func": learn.own_opt_func,
    }
    return settings, {name: value.detach().cpu() for name, value in network.state_dict().items()}, own


class _Rebuilt:
    """Stands for `fgvc_fast.rebuild_learner(*parts)` in a pickle."""

    def __init__(self, parts: tuple) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple:
        return _Public(), self.parts


class _Public:
    """Stands for `fgvc_fast.rebuild_learner`, wherever a release defines it."""

    def __call__(self) -> None: ...

    def __reduce__(self) -> tuple:
        return resolve_name, ("fgvc_fast:rebuild_learner",)


class _Inspector(pickle.Pickler):
    """Notes the functions and classes that only this process has."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.local: set[str] = set()

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type | types.FunctionType) and thing.__module__ == "__main__":
            self.local.add(thing.__qualname__)
        return NotImplemented


def _is_export(file: Path) -> bool:
    with open(file, "rb") as stream:
        return b"fgvc_fast" in (start := stream.read(512)) and start.startswith(b"PK")


def export(learn: "FgvcLearner", fname: str | Path, pickle_module: Any, pickle_protocol: int, overwrite: bool) -> None:
    """`FgvcLearner.export`."""
    parts = parts_of(learn)
    callbacks: list[Callback] = parts[2]["cbs"]
    inputs = learn.dls.photos.files if learn.dls.photos else ()
    try:
        for cb in callbacks:
            cb.learn = None
        if pickle_module is pickle:
            (inspector := _Inspector()).dump(parts[2])
            if inspector.local:
                warnings.warn(
                    f"Another process will not find {', '.join(sorted(inspector.local))}, which this script or "
                    "notebook defines. Define it there before load_learner, move it to a module, or remove it.",
                    stacklevel=3,
                )
        with claim(fname, inputs=inputs, overwrite=overwrite, own=_is_export) as file:
            save_atomically(_Rebuilt(parts), file, pickle_module=pickle_module, pickle_protocol=pickle_protocol)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"This learner cannot be exported: {error}. Remove the callback, metric or augmentation that holds "
            "it, or define that at the top level of a module."
        ) from error
    finally:
        for cb in callbacks:
            cb.learn = learn


def format_2_parts(old: dict[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor], dict[str, Any]]:
    """`parts_of` for the attributes of a learner that format 2 pickled whole."""
    dls, cbs, classes = old["dls"], list(old["cbs"]), list(old["dls"].vocab)
    settings = {
        "format": 2,
        "classes": classes,
        "recipe": asdict(Recipe(**vars(old["recipe"]))),
        "backbone": None,
        "choice": None,
        "closeups": False,
        "source_side": dls.valid_ds.cache.side,
        "compute": vars(old["compute"]) | {"device": None},
        "batch_size": dls.valid.bs,
        "callbacks": [type(cb).__name__ for cb in cbs if type(cb) in OWN_CALLBACKS],
        "history": old["history"],
        "tuned": old.get("tuned", False),
    }
    own = {
        "cbs": [cb for cb in cbs if type(cb) not in OWN_CALLBACKS + FASTAI_CALLBACKS],
        "metrics": [metric for metric in old["_metrics"] if not isinstance(metric, OWN_METRICS)],
        "batch_tfms": [step for step in dls.valid.after_batch.fs if step.name != "noop"],
        "augment": dls.own_augmentation,
        "localiser": None,
        "loss_func": None if "label_smoothing" in vars(old["loss_func"]) else old["loss_func"],
        "opt_func": None,
    }
    return settings, old["model"].state_dict() | added_buffers(len(classes)), own
