"""`review`: likely wrong labels, from out-of-fold predictions on frozen features."""

import math
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from fgvc_fast.data.photo import as_photos
from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.sources import Data, read_source
from fgvc_fast.errors import InputError
from fgvc_fast.features.extractor import Extractor
from fgvc_fast.heads.suspects import rank_suspects
from fgvc_fast.inference.model import Model, Run
from fgvc_fast.inference.runs import check_overwrite, maker_of, scoring_model
from fgvc_fast.inference.untuned import untuned_extractor
from fgvc_fast.options import ComputeOptions, DataOptions, sort_options, takes
from fgvc_fast.options.scoring import LabelOptions, ScoringKeywords
from fgvc_fast.progress import say
from fgvc_fast.report.sheets import check_count, sheet_writer
from fgvc_fast.training.head import to_bank

LEAST_SHARE = 0.1  # of the photos, listed even where their label is the likeliest class


def rank_labels(model: Model, extractor: Extractor, table: pd.DataFrame) -> pd.DataFrame:
    """A verified table, the least believable label first, with suggested, probability and label_probability.

    The run's other training photos help to judge them, if it has their features from the same network.
    """
    photos, classes = as_photos(table), sorted({*model.classes, *table.label})
    bank = to_bank(extractor.embed(extractor.features(photos, "Checking the labels")), photos, classes)
    if model.saved.bank and extractor.network is model.extractor.network:
        bank = model.saved.bank.training.renamed(model.classes, classes).updated(bank)
    present, labels = bank.labels.unique(return_inverse=True)
    if len(present) < 2 or table.empty:
        return table.assign(suggested=table.label, probability=1.0, label_probability=1.0)
    found = rank_suspects(bank.embeddings, labels, len(present), bank.units)
    order, suggested, probability, own = (column.cpu().numpy() for column in found)
    first, names = len(labels) - len(table), np.array(classes, object)[present.cpu().numpy()]
    ranked = table.assign(
        suggested=names[suggested[first:]], probability=probability[first:], label_probability=own[first:]
    )
    return ranked.iloc[order[order >= first] - first].reset_index(drop=True)


@takes(LabelOptions, ComputeOptions)
def review(
    run: Run,
    data: Data,
    *,
    count: int | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Unpack[ScoringKeywords],
) -> pd.DataFrame:
    """The labels most likely to be wrong, likeliest first: path, label, suggested, probability and correction.

    Each photo outside the test split is judged by a classifier that was fitted without it; `probability` is that of
    the `suggested` class. Write the right label, or drop, under `correction`, and train with `corrections=` the sheet.

    Args:
        run: a run folder, a loaded `Model` or a trained Learner
        data: labelled photos, as for `fine_tune`
        count: how many; by default every photo whose label is not the likeliest class, and at least the top tenth
        out: a .csv, .tsv or .xlsx to write; one that has been filled in is never replaced
        overwrite: replace a file that this run did not write

    Example:
        review("runs/birds", "photos/", out="suspects.csv")
    """
    reading, compute = sort_options(options, LabelOptions, ComputeOptions)
    check_overwrite(out, overwrite)
    if count is not None:
        check_count(count)
    model = scoring_model(run, compute)
    source = read_source(data, DataOptions(**reading))
    with sheet_writer(out, inputs=source.files, overwrite=overwrite, maker=maker_of("review", run, model)) as write:
        source.table = source.table[source.table.split != "test"]
        if source.table.empty:
            raise InputError(f"Every photo of {source.name} is in the test split, whose labels no model should mend.")
        table = prepare(source, side=model.saved.source_side, make_split=False, splits=()).table
        if not (untuned := untuned_extractor(model)):
            say("The pretrained weights are not at hand, and the tuned ones may have memorised wrong labels.")
        ranked = rank_labels(model, untuned or model.fitting_extractor, table)
        doubted = ranked.suggested != ranked.label
        listed = ranked[:count] if count else ranked[doubted | (ranked.index < math.ceil(LEAST_SHARE * len(ranked)))]
        sheet = listed[["path", "label", "suggested", "probability"]].assign(correction="").reset_index(drop=True)
        write(sheet := sheet.astype({"probability": float}).round(4))
    say(f"Another class is likelier than the label for {doubted.sum():,} of {len(ranked):,} photos.")
    if out:
        say(f"Listed {len(sheet):,} in {out}. Under `correction` write a label or drop, then train with --corrections.")
    return sheet
