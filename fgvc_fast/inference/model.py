"""A saved model at work."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

from fgvc_fast.data.images import View, read_view
from fgvc_fast.data.prefetch import prefetched
from fgvc_fast.data.rows import BOX
from fgvc_fast.data.sources import TABLE_SUFFIXES, photo_paths
from fgvc_fast.errors import InputError
from fgvc_fast.inference.format import Saved, read
from fgvc_fast.inference.predictor import Prediction
from fgvc_fast.options import ComputeOptions, DataOptions, PredictOptions, sort_options
from fgvc_fast.progress import progress
from fgvc_fast.runtime.execution import Execution, executing
from fgvc_fast.runtime.graphs import Replayed
from fgvc_fast.runtime.precision import choose_device, half_type

ROWS_A_FRAME = 256


def load(run: str | Path, **options: Any) -> "Model":
    """Open a run folder for prediction: no pickle, no fastai, no network. Takes the compute options."""
    (compute,) = sort_options(options, ComputeOptions)
    return Model(read(run), ComputeOptions(**compute))


def _photos(inputs: Any, options: DataOptions) -> Iterator[Any]:
    """Each single photo in `inputs`."""
    if isinstance(inputs, str | os.PathLike | pd.DataFrame):
        yield from photo_paths(inputs, options)  # type: ignore[arg-type]
    elif isinstance(inputs, np.ndarray) and inputs.dtype.kind not in "OU" and inputs.ndim != 4:
        yield inputs
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes | torch.Tensor):
        for item in inputs:
            is_file = isinstance(item, str | os.PathLike) and not (os.path.isdir(item) or _is_table(item))
            yield from [os.fspath(item)] if is_file else _photos(item, options)
    elif isinstance(inputs, Image.Image | bytes):
        yield inputs
    else:
        raise InputError(
            f"Cannot predict on {type(inputs).__name__}. Give a path, a folder, a table, a PIL image or an array."
        )


def _is_table(path: Any) -> bool:
    """Whether a path names a table of photos."""
    return Path(path).suffix.lower() in TABLE_SUFFIXES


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

    def stream(self, inputs: Any, **options: Any) -> Iterator[pd.DataFrame]:
        """The rows of `predict`, a few hundred at a time, so that memory stays flat however many photos there are."""
        reading, asked = sort_options(options, DataOptions, PredictOptions)
        wanted, side = PredictOptions(**asked), self.saved.source_side
        photos, rows, count = _photos(inputs, DataOptions(**reading)), [], 0
        with progress("Predicting", None) as bar:
            for items, views, prediction in self.batches(photos, lambda item: read_view(item, side), wanted.batch_size):
                for index, (item, view) in enumerate(zip(items, views, strict=True)):
                    name = item if isinstance(item, str) else f"<image {count + index}>"
                    rows.append(
                        {"path": name, **self._row(view, Prediction(*(part[index] for part in prediction)), wanted)}
                    )
                count += len(items)
                bar.update(len(items))
                if len(rows) >= ROWS_A_FRAME:
                    yield self._frame(rows, wanted)
                    rows = []
        if not count:
            raise InputError(f"No photos were found in {inputs!s:.200}.")
        if rows:
            yield self._frame(rows, wanted)

    def predict(self, inputs: Any, **options: Any) -> pd.DataFrame:
        """One row a photo: path, label, confidence, unknown, x0, y0, x1, y1, error.

        `inputs` is a path, a folder, a table of paths, a PIL image, an RGB array, or a list of them. Boxes are in
        pixels of the upright photo. A file that cannot be read gets a row with only its `error`. Takes the
        prediction options (`top_k`, `embeddings`, `batch_size`) and the table options.
        """
        return pd.concat(self.stream(inputs, **options), ignore_index=True)

    def _ranks(self, wanted: PredictOptions) -> list[tuple[str, str]]:
        later = range(2, min(wanted.top_k, len(self.classes)) + 1)
        return [("label", "confidence"), *((f"label_{rank}", f"confidence_{rank}") for rank in later)]

    def _row(self, view: View | InputError, prediction: Prediction, wanted: PredictOptions) -> dict[str, Any]:
        if isinstance(view, InputError):
            return {"error": str(view)}
        ranks = self._ranks(wanted)
        row: dict[str, Any] = {"unknown": bool(prediction.unknown)}
        for (label, confidence), value, index in zip(ranks, *prediction.probabilities.topk(len(ranks)), strict=True):
            row[label], row[confidence] = self.classes[index], float(value)
        row |= zip(BOX, (prediction.box.numpy() * ((view.width, view.height) * 2)).round(), strict=True)
        return row | ({"embedding": prediction.embedding.numpy().copy()} if wanted.embeddings else {})

    def _frame(self, rows: list[dict[str, Any]], wanted: PredictOptions) -> pd.DataFrame:
        types: dict[str, Any] = {"path": object, "label": "str", "confidence": float, "unknown": "boolean"}
        types |= dict.fromkeys(BOX, "Int64") | {"error": "str"}
        for label, confidence in self._ranks(wanted):
            types |= {label: "str", confidence: float}
        types |= {"embedding": object} if wanted.embeddings else {}
        return pd.DataFrame(
            {name: pd.Series([row.get(name) for row in rows], dtype=kind) for name, kind in types.items()}
        )
