"""`next`: the unlabelled photos most worth labelling."""

from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from fgvc_fast.data.copies import link
from fgvc_fast.data.folders import absolute
from fgvc_fast.data.photo import as_photos
from fgvc_fast.data.rows import make_table
from fgvc_fast.data.split import hashed
from fgvc_fast.data.verify import verify
from fgvc_fast.errors import InputError
from fgvc_fast.heads.picks import pick_next
from fgvc_fast.inference.inputs import Inputs
from fgvc_fast.inference.model import Model, Run
from fgvc_fast.inference.runs import check_overwrite, maker_of, scoring_model
from fgvc_fast.options import ComputeOptions, PathOptions, sort_options, takes
from fgvc_fast.options.scoring import PickingKeywords
from fgvc_fast.progress import say
from fgvc_fast.report.sheets import check_count, sheet_writer


def _candidates(model: Model, inputs: Inputs) -> pd.DataFrame:
    """A verified table of the photos that are readable and new to the run, with the largest of any copies."""
    items = [photo.item for photo in inputs]
    if not all(isinstance(item, str) for item in items):
        raise InputError("A sheet can only list photos that are files. Give a folder, an archive or a table of paths.")
    paths = sorted({str(absolute(item)) for item in items if item})
    table = verify(make_table(paths, [""] * len(paths)), model.saved.source_side)
    bad = table[table.error != ""]
    if len(bad) == len(table):
        first = f" The first of {len(bad):,} is {bad.path.iloc[0]}: {bad.error.iloc[0]}." if len(bad) else ""
        raise InputError(f"No photo could be read.{first}")
    table, saved = link(table[table.error == ""]), model.saved
    known = (saved.fitted | saved.calibrated).holds(table)
    if saved.bank:  # which has the validation photos too
        known |= table.digest.map(hashed).isin(saved.bank.photos.tolist()).to_numpy()
    new = table[~table.picture.isin(table.picture[known])]
    if new.empty:
        raise InputError(f"The run already has labels for all {len(table):,} photos, or for copies. Give new photos.")
    distinct = new.loc[(new.width * new.height).groupby(new.picture).idxmax()]
    say(
        f"Choosing among {len(distinct):,} photos; left out {len(table) - len(new):,} that the run has labels for, "
        f"{len(new) - len(distinct):,} copies and {len(bad):,} unreadable."
    )
    return distinct


@takes(PathOptions, ComputeOptions)
def next_photos(
    run: Run,
    inputs: Any,
    *,
    count: int = 100,
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Unpack[PickingKeywords],
) -> pd.DataFrame:
    """The photos most worth labelling, best first: path, suggested, probability and an empty correction.

    They are uncertain, unlike the labelled photos and unlike each other. Write each one's label under `correction`,
    and the sheet is a source to train on. This function is also `fgvc_fast.next`.

    Args:
        run: a run folder, a loaded `Model` or a trained Learner
        inputs: unlabelled photos: a folder, an archive, a table of paths, or a list
        count: how many to pick
        out: a .csv, .tsv or .xlsx to write; one that has been filled in is never replaced
        overwrite: replace a file that this run did not write

    Example:
        next_photos("runs/birds", "camera/", count=50, out="to_label.csv")
    """
    reading, compute = sort_options(options, PathOptions, ComputeOptions)
    check_overwrite(out, overwrite)
    check_count(count)
    model, given = scoring_model(run, compute), Inputs(inputs, reading)
    with sheet_writer(out, inputs=given.files(), overwrite=overwrite, maker=maker_of("next", run, model)) as write:
        table, bank = _candidates(model, given), model.saved.bank
        parts = [
            (found.embedding, *found.probabilities.topk(min(2, len(model.classes))))
            for found in model.stored_predictions(as_photos(table), "Looking at the photos")
        ]
        embeddings, shares, classes = map(torch.cat, zip(*parts, strict=True))
        rows = pick_next(embeddings, shares, bank.training.embeddings if bank else embeddings[:0], count).numpy()
        columns = {
            "path": table.path.to_numpy()[rows],
            "suggested": np.array(model.classes, object)[classes[rows, 0].numpy()],
            "probability": shares[rows, 0].double().numpy().round(4),
            "correction": "",
        }
        write(sheet := pd.DataFrame(columns))
    if out:
        say(f"Listed {len(sheet):,} in {out}. Under `correction` write their labels, then train on the sheet as well.")
    return sheet
