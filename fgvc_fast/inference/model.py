"""A saved model at work."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import torch
from torch import nn

from fgvc_fast.data.images import View
from fgvc_fast.data.prefetch import prefetched
from fgvc_fast.errors import InputError
from fgvc_fast.inference.format import Saved, read
from fgvc_fast.inference.hub import local_folder
from fgvc_fast.inference.predicting import stream_frames
from fgvc_fast.inference.predictor import Prediction
from fgvc_fast.options import (
    ComputeOptions,
    PathOptions,
    PredictKeywords,
    PredictOptions,
    sort_options,
    takes,
)
from fgvc_fast.runtime.execution import Execution, executing
from fgvc_fast.runtime.graphs import Replayed
from fgvc_fast.runtime.precision import choose_device, half_type


def load(run: str | Path, **options: Any) -> "Model":
    """Open a run folder for prediction: no pickle, no fastai, no network. Takes the compute options."""
    (compute,) = sort_options(options, ComputeOptions)
    return Model(read(local_folder(run)), ComputeOptions(**compute))


class Model:
    """What `load` returns. `classes`, `recipe` and `history` describe it."""

    def __init__(self, saved: Saved, compute: ComputeOptions) -> None:
        self.saved, self.classes, self.recipe, self.history = saved, saved.classes, saved.recipe, saved.history
        self.device, self.predictor = choose_device(compute.device), saved.predictor.eval().requires_grad_(False)
        self.predictor.to(self.device).network.place(self.device, compute)
        backbone = self.predictor.network.backbone
        self.execution = Execution(half_type(compute.precision, self.device, False, False), compute.compile)
        if half := self.execution.half:  # once, where autocast would convert them at every pass
            for layer in backbone.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    layer.to(half)
        self.class_shares = torch.full((len(self.classes),), 1 / len(self.classes))  # of the training data
        self.ranks: dict[str, dict[str, str]] = {}  # rank -> label -> taxon, lowest first
        self.batch_size = 32 if self.device.type == "cuda" else 4
        self._run = Replayed(self.predictor) if compute.graphs else self.predictor

    @torch.no_grad()
    def __call__(self, pixels: torch.Tensor) -> Prediction:
        """The prediction for source views as bytes (B, S, S, 3), on the model's device."""
        with executing(self.execution):
            return Prediction(*self._run(pixels.to(self.device, non_blocking=True)))

    def batches(
        self, items: Iterable, view_of: Callable[[Any], View], batch_size: int | None = None
    ) -> Iterator[tuple[list, list[View | InputError], Prediction]]:
        """Read and predict in batches: the items, their views or errors, and a row (on the CPU) for each."""
        batch_size, side = batch_size or self.batch_size, self.saved.source_side

        def attempt(item: Any) -> tuple[Any, View | InputError]:
            try:
                return item, view_of(item)
            except InputError as error:
                return item, error

        def fetch(batch: list, prediction: Prediction) -> tuple[list, list, Prediction]:
            return *map(list, zip(*batch, strict=True)), Prediction(*(column.cpu() for column in prediction))  # type: ignore[return-value]

        ready, running = prefetched(attempt, items, ahead=2 * batch_size, threads=16), None
        while batch := list(itertools.islice(ready, batch_size)):
            pixels = torch.empty(len(batch), side, side, 3, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            for slot, (_, view) in zip(pixels.numpy(), batch, strict=True):
                slot[:] = view.pixels if isinstance(view, View) else 0
            finished = running and fetch(*running)
            running = batch, self(pixels)  # a GPU works on this while the caller handles the batch before
            if finished:
                yield finished
        if running:
            yield fetch(*running)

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
