"""Scoring a saved model on labelled photos that it was not fitted on."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fgvc_fast.data.cache import ViewCache
from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.rows import BOX
from fgvc_fast.data.sources import Data
from fgvc_fast.errors import InputError
from fgvc_fast.inference.model import Model, load
from fgvc_fast.nn.boxes import box_hits
from fgvc_fast.options import ComputeOptions, DataOptions, sort_options
from fgvc_fast.progress import progress, say

CONFIDENCE_BINS = 15
FOUND_BOX = [f"found_{corner}" for corner in BOX]


def held_out_photos(model: Model, data: Data, options: DataOptions) -> tuple[pd.DataFrame, int]:
    """The test rows of `data`, else its valid rows, else all, less those fitted on; and how many those were."""
    photos = prepare(data, options, side=model.saved.source_side, make_split=False, splits=("test", "valid"))
    seen = photos.table.digest.isin(model.saved.fitted)
    if seen.all():
        raise InputError(
            f"The model was fitted on all {len(seen):,} photos of {photos.name}. Give photos it has not seen."
        )
    table = photos.table[~seen].reset_index(drop=True)
    new = sorted(set(table.label) - set(model.classes))
    say(
        f"Scoring {len(table):,} photos; left out {seen.sum():,} that the model was fitted on"
        + (f", and {photos.skipped:,} unusable (`fgvc check` lists them)." if photos.skipped else ".")
        + (f" {len(new)} classes are new to the model and count as errors, such as {new[0]!r}." if new else "")
    )
    return table, int(seen.sum())


def score(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """A verified table with more columns: predicted, confidence, correct, in_top5, unknown, familiarity, found_x0..."""
    cache, classes, parts = ViewCache(model.saved.source_side), np.array(model.classes, object), []
    with progress("Scoring", len(table)) as bar:
        for rows, views, found in model.batches(table.itertuples(), lambda row: cache.read(row.path, row.trim)):
            for row, view in zip(rows, views, strict=True):
                if isinstance(view, InputError):
                    raise InputError(f"{row.path}: {view}")
            best = found.probabilities.topk(min(5, len(classes)))
            parts.append((best.values[:, 0], best.indices, found.unknown, found.familiarity, found.box))
            bar.update(len(rows))
    confidence, top, unknown, familiarity, box = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
    hits = classes[top] == table.label.to_numpy(object)[:, None]
    return table.assign(
        predicted=classes[top[:, 0]],
        confidence=confidence,
        correct=hits[:, 0],
        in_top5=hits.any(1),
        unknown=unknown,
        familiarity=familiarity,
        **dict(zip(FOUND_BOX, box.T, strict=True)),
    )


def reliability(scored: pd.DataFrame) -> pd.DataFrame:
    """Mean confidence, accuracy and photo count in each occupied one of 15 equal bins of confidence."""
    bins = np.ceil(scored.confidence * CONFIDENCE_BINS).clip(1, CONFIDENCE_BINS).rename("bin")
    return scored.groupby(bins).agg(
        confidence=("confidence", "mean"), accuracy=("correct", "mean"), photos=("correct", "size")
    )


def summarise(scored: pd.DataFrame) -> dict[str, Any]:
    """The figures of `evaluate`."""
    curve = reliability(scored)
    hits = box_hits(*(torch.tensor(scored[corners].to_numpy(float)) for corners in (FOUND_BOX, BOX)))
    return {
        "images": len(scored),
        "accuracy": float(scored.correct.mean()),
        "balanced_accuracy": float(scored.groupby("label").correct.mean().mean()),
        "top5": float(scored.in_top5.mean()),
        "ece": float(np.average((curve.confidence - curve.accuracy).abs(), weights=curve.photos)),
        "pcp": hits.double().mean().item() if len(hits) else None,
    }


def evaluate(run: str | Path | Model, data: Data, **options: Any) -> dict[str, Any]:
    """Score `data`'s test split, else its validation split, else all of it, less the photos the model was fitted on.

    Gives images, accuracy, balanced_accuracy, top5, ece (15 bins) and pcp (None without boxes), as shares in 0..1.
    Takes the table options and the compute options.
    """
    reading, compute = sort_options(options, DataOptions, ComputeOptions)
    model = run if isinstance(run, Model) else load(run, **compute)
    return summarise(score(model, held_out_photos(model, data, DataOptions(**reading))[0]))
