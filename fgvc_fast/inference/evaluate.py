"""Scoring a saved model on labelled photos that had no part in making it."""

from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from fgvc_fast.data.photo import as_photos
from fgvc_fast.data.prepare import Photos, prepare
from fgvc_fast.data.rows import BOX
from fgvc_fast.data.sources import Data, Source, read_source
from fgvc_fast.errors import InputError
from fgvc_fast.heads.calibration import wilson_interval
from fgvc_fast.inference.model import Model, Run
from fgvc_fast.inference.runs import scoring_model
from fgvc_fast.nn.boxes import box_hits
from fgvc_fast.options import ComputeOptions, DataOptions, sort_options, takes
from fgvc_fast.options.scoring import LabelOptions, ScoringKeywords
from fgvc_fast.progress import say

CONFIDENCE_BINS = 15
SCORED_SPLITS = ("test", "valid")  # the first that a source has
FOUND_BOX = [f"found_{corner}" for corner in BOX]


def held_out_photos(source: Source, *models: Model) -> tuple[pd.DataFrame, int]:
    """The test rows of a source, else its valid rows, else all, less those that made a model; and their number."""
    side = models[0].saved.source_side
    return unseen_photos(prepare(source, side=side, make_split=False, splits=SCORED_SPLITS), *models)


def unseen_photos(photos: Photos, *models: Model) -> tuple[pd.DataFrame, int]:
    """The photos that had no part in making any of the models, and how many the others are."""
    records = [seen for model in models for seen in (model.saved.fitted, model.saved.calibrated)]
    seen, which = np.any([record.holds(photos.table) for record in records], axis=0), "a" if models[1:] else "the"
    if seen.all():
        raise InputError(
            f"{which.title()} model was fitted on all {len(seen):,} photos of {photos.name}, or on copies of them. "
            "Give photos it has not seen."
        )
    table = photos.table[~seen].reset_index(drop=True)
    new = sorted({label for model in models for label in set(table.label) - set(model.classes)})
    say(
        f"Scoring {len(table):,} photos; left out {seen.sum():,} that {which} model was fitted on, or copies of such"
        + (f", and {photos.skipped:,} unusable (`fgvc check` lists them)." if photos.skipped else ".")
        + (f" {len(new)} classes are new to {which} model and count as errors, such as {new[0]!r}." if new else "")
    )
    return table, int(seen.sum())


def score(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """A verified table with more columns: predicted, confidence, correct, in_top5, unknown, familiarity, found_x0..."""
    classes, parts = np.array(model.classes, object), []
    for found in model.stored_predictions(as_photos(table), "Scoring"):
        best = found.probabilities.topk(min(5, len(classes)))
        parts.append((best.values[:, 0], best.indices, found.unknown, found.familiarity, found.box))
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


def share_of(name: str, hits: pd.Series, units: pd.Series, weights: pd.Series | None = None) -> dict[str, float]:
    """A (weighted) share as `name`, with its 95% interval as `name_low` and `name_high`.

    Copies and the photos of one group tend to be right or wrong together, so they count as fewer photos.
    """
    weights = pd.Series(1.0, hits.index) if weights is None else weights
    weights = weights / weights.sum()
    share, photos = float(np.average(hits, weights=weights)), 1 / (weights**2).sum()
    if hits.nunique() > 1:
        residuals = (hits - share) * weights
        photos /= max(1, (residuals.groupby(units).sum() ** 2).sum() / (residuals**2).sum())
    else:
        photos = 1 / (weights.groupby(units).sum() ** 2).sum()
    low, high = wilson_interval(share * photos, photos)
    return {name: share, f"{name}_low": float(low), f"{name}_high": float(high)}


def summarise(scored: pd.DataFrame, box_hints: bool = False) -> dict[str, Any]:
    """The figures of `evaluate`."""
    curve = reliability(scored)
    hits = box_hits(*(torch.tensor(scored[corners].to_numpy(float)) for corners in (FOUND_BOX, BOX)))
    evenly = 1 / scored.groupby("label").label.transform("size")
    figures = {
        "images": len(scored),
        **share_of("accuracy", scored.correct, scored.unit),
        **share_of("balanced_accuracy", scored.correct, scored.unit, evenly),
        **share_of("top5", scored.in_top5, scored.unit),
        "ece": float(np.average((curve.confidence - curve.accuracy).abs(), weights=curve.photos)),
        "pcp": hits.double().mean().item() if len(hits) else None,
    }
    figures |= {"accuracy": float(scored.correct.mean()), "top5": float(scored.in_top5.mean())}
    return figures | ({"box_hints": True} if box_hints else {})


@takes(LabelOptions, ComputeOptions)
def evaluate(run: Run, data: Data, **options: Unpack[ScoringKeywords]) -> dict[str, Any]:
    """Score `data`'s test split, else its validation split, else all of it, less the photos that made the model.

    Gives images, accuracy, balanced_accuracy, top5, ece (15 bins) and pcp (None without boxes), as shares in 0..1.
    Each accuracy has its 95% interval beside it, as accuracy_low and accuracy_high. A run that box hints taught is
    marked by box_hints.

    Args:
        run: a run folder, a loaded `Model` or a trained Learner
        data: labelled photos, as for `fine_tune`

    Example:
        evaluate("runs/birds", "photos/")["accuracy"]
    """
    reading, compute = sort_options(options, LabelOptions, ComputeOptions)
    model = scoring_model(run, compute)
    table, _ = held_out_photos(read_source(data, DataOptions(**reading)), model)
    return summarise(score(model, table), model.recipe.box_hints)
