"""A saved model at work."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Unpack, runtime_checkable

import pandas as pd
import torch
from torch import Tensor

from fgvc_fast.data.batches import Batch, file_of, read_batches
from fgvc_fast.data.images import Item, View
from fgvc_fast.data.photo import Photo
from fgvc_fast.errors import InputError
from fgvc_fast.features.extractor import Extractor, Steps
from fgvc_fast.features.loop import run_batches
from fgvc_fast.inference.first_try import FirstTry, as_asked, in_int8
from fgvc_fast.inference.format import Saved, read
from fgvc_fast.inference.hub import local_folder
from fgvc_fast.inference.predicting import stream_frames
from fgvc_fast.inference.predictor import Prediction
from fgvc_fast.options import (
    ComputeKeywords,
    ComputeOptions,
    PathOptions,
    PredictKeywords,
    PredictOptions,
    flag,
    sort_options,
    takes,
)
from fgvc_fast.progress import say
from fgvc_fast.runtime.execution import Execution, executing
from fgvc_fast.runtime.precision import choose_device, half_type


@takes(ComputeOptions)
def load(run: str | Path, **options: Unpack[ComputeKeywords]) -> "Model":
    """Open a run folder for prediction: no pickle, no fastai, and no network unless it is on the Hub.

    Args:
        run: a run folder, or hf://USER/NAME

    Example:
        load("runs/birds").predict("new_photos/")
    """
    (compute,) = sort_options(options, ComputeOptions)
    folder = local_folder(run)
    return Model(read(folder), ComputeOptions(**compute), folder)


class Model:
    """What `load` returns. `classes`, `recipe` and `history` describe it."""

    def __init__(self, saved: Saved, compute: ComputeOptions, run_folder: Path | None = None) -> None:
        self.run_folder = run_folder
        self.saved, self.classes, self.recipe, self.history = saved, saved.classes, saved.recipe, saved.history
        self.device, self.predictor = choose_device(compute.device), saved.predictor.eval().requires_grad_(False)
        network = self.predictor.to(self.device).network
        network.place(self.device)
        self.compute, self.ranks = compute, saved.ranks
        self.class_shares = (network.log_prior / network.temperature).softmax(0).cpu()  # of the training data
        self.execution = Execution(half_type(compute.precision, self.device, False, False), compute.compile, packed={})
        self.extractor = Extractor(
            Steps(network, self.predictor.crops), saved.source_side, Execution(self.execution.half)
        )
        self.batch_size = self.extractor.batch_size

    def __getstate__(self) -> dict[str, Any]:
        """Without what is made again on first use: oneDNN's weights can be neither copied nor pickled."""
        state = {name: value for name, value in vars(self).items() if name != "_first_try"}
        return state | {"execution": replace(self.execution, packed={})}

    @property
    def fitting_extractor(self) -> Extractor:
        """The extractor in the precision that heads are fitted in, whose features training has stored."""
        return replace(self.extractor, execution=Execution(half_type(self.compute.precision, self.device, True, False)))

    @cached_property
    def _first_try(self) -> FirstTry:
        compute, half = self.compute, self.fitting_extractor.execution.half
        may_round = self.device.type == "cpu" and compute.precision == "auto" and not compute.compile
        rounded = in_int8(self.predictor, self.execution, half) if self.recipe.predict_int8 and may_round else None
        return rounded or as_asked(self.predictor, self.execution, compute.graphs)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Prediction:
        """The prediction for source views as bytes (B, S, S, 3), on the model's device."""
        return self._predict(Batch([None] * len(pixels), [], pixels.to(self.device)), file_of)

    def _predict(self, batch: Batch, photo_of: Callable[[Any], tuple[Item, int]]) -> Prediction:
        first = self._first_try
        closeups = batch.closeups(photo_of) if self.predictor.network.takes_closeups and self.predictor.crops else None
        with executing(first.execution):
            found = Prediction(*(first.predictor(batch.pixels, closeups) if closeups else first.replayed(batch.pixels)))
        if not first.inexact:
            return found
        tried = found.probabilities.clone()
        if rows := first.close_calls(tried):
            close = batch[rows]
            with executing(self.execution):
                for column, exact in zip(found, self.predictor(close.pixels, close.closeups(photo_of)), strict=True):
                    column[rows] = exact
        first.audit(tried, found.probabilities)
        if first.trusted:
            return found
        say("8 bits change too many of these labels; going on in fp32.")
        self._first_try = as_asked(self.predictor, self.execution, graphs=False)
        return self._predict(batch, photo_of)

    def batches(
        self,
        items: Iterable,
        view_of: Callable[[Any], View],
        batch_size: int | None = None,
        photo_of: Callable[[Any], tuple[Item, int]] = file_of,
    ) -> Iterator[tuple[list, list[View | InputError], Prediction]]:
        """Read and predict in batches: the items, their views or errors, and a row (on the CPU) for each.

        Args:
            items: anything that `view_of` takes
            view_of: gives an item's source view, or raises `InputError`
            batch_size: photos in a batch
            photo_of: gives an item's photo and the pixels to trim at its bottom, for a small object's close-up

        Example:
            for paths, views, found in model.batches(paths, lambda path: read_view(path, model.saved.source_side)):
                print(found.probabilities.argmax(1))
        """

        def attempt(item: Any) -> View | InputError:
            try:
                return view_of(item)
            except InputError as error:
                return error

        batches = read_batches(items, attempt, self.saved.source_side, batch_size or self.batch_size, self.device)
        for batch, outputs in run_batches(lambda batch: self._predict(batch, photo_of), batches):
            yield batch.items, batch.views, Prediction(*outputs)

    @torch.no_grad()
    def stored_predictions(self, photos: Sequence[Photo], title: str) -> Iterator[Prediction]:
        """Predictions for verified photos, many at a time and on the CPU, from the store of features.

        Args:
            photos: rows of a verified table
            title: for the progress bar

        Example:
            next(model.stored_predictions(learn.dls.valid.items, "Scoring")).probabilities
        """
        extracted = self.extractor.features(photos, title)
        for start in range(0, len(photos), 1024):
            part = extracted.rows(slice(start, start + 1024))
            found = self.predictor.conclude(self.extractor.embed(part), part.box, part.found, part.several)
            yield Prediction(*(column.cpu() for column in found))

    @takes(PredictOptions, PathOptions)
    def stream(self, inputs: Any, **options: Unpack[PredictKeywords]) -> Iterator[pd.DataFrame]:
        """The rows of `predict`, a few hundred at a time, so that memory stays flat however many photos there are.

        Args:
            inputs: as for `predict`

        Example:
            for rows in model.stream("camera/"):
                print(rows.label.value_counts())
        """
        return stream_frames(self, inputs, options)

    @takes(PredictOptions, PathOptions)
    def predict(self, inputs: Any, **options: Unpack[PredictKeywords]) -> pd.DataFrame:
        """One row a photo: path, label, confidence, unknown, x0, y0, x1, y1 and error, then unknown_score (higher is
        less like any class), object_found and several_objects, and taxon and rank if the run has ranks.

        Boxes are in pixels of the upright photo. A photo that cannot be read gets a row with only its `error`. A
        table keeps its rows, order, index and columns; one named like a column above gains `given_` before its name.

        Args:
            inputs: a path, a folder, a table of paths, a binary file object, a PIL image, an RGB array, or a list

        Example:
            load("runs/birds").predict("new_photos/", top_k=3, out="found.csv")
        """
        return pd.concat(self.stream(inputs, **options))


@runtime_checkable
class Trained(Protocol):
    """A Learner, as far as this layer needs to know one."""

    def to_model(self) -> Model:
        """The model that saving and loading it would give."""


Run = str | Path | Model | Trained


def as_model(run: Run, compute: Mapping[str, Any]) -> Model:
    """The model of a run folder or a Learner. Compute options are for a folder, since the others have theirs."""
    if isinstance(run, str | Path):
        return load(run, **compute)
    for name in compute:
        raise InputError(f"{flag(name)} ({name}=) has no effect on a model that is already loaded. Give it to `load`.")
    if not isinstance(run, Model | Trained):
        raise InputError(f"The run must be a run folder, a Model or a trained Learner, not {type(run).__name__}.")
    return run if isinstance(run, Model) else run.to_model()
