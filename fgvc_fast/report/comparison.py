"""`compare`: whether a difference between runs is more than noise."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

import pandas as pd
import torch

from fgvc_fast.data.images import read_view
from fgvc_fast.data.photo import Photo, as_photos
from fgvc_fast.data.sources import Data, read_source
from fgvc_fast.errors import InputError
from fgvc_fast.heads.comparison import paired_test
from fgvc_fast.inference.evaluate import held_out_photos, score, share_of
from fgvc_fast.inference.model import Model, Run, as_model
from fgvc_fast.inference.runs import check_overwrite, folder_of, maker_of
from fgvc_fast.options import ComputeOptions, DataOptions, sort_options, takes
from fgvc_fast.options.scoring import LabelOptions, ScoringKeywords
from fgvc_fast.report.sheets import sheet_writer

SIGNIFICANCE = 0.05
TIMED_BATCHES = 3
_PAIRED = ["difference", "difference_low", "difference_high", "p_value"]


def _named(runs: Sequence[Run] | Mapping[str, Run]) -> dict[str, Run]:
    if isinstance(runs, str) or not isinstance(runs, Sequence | Mapping) or len(runs) < 2:
        raise InputError("A comparison needs a list of two runs or more, and then the data.")
    if isinstance(runs, Mapping):
        return {str(name): run for name, run in runs.items()}
    names = [str(folder_of(run) or f"run {place}") for place, run in enumerate(runs, 1)]
    return {
        f"{name} ({place})" if names.count(name) > 1 else name: run
        for place, (name, run) in enumerate(zip(names, runs, strict=True), 1)
    }


def _milliseconds_a_photo(model: Model, photos: list[Photo]) -> float:
    """Reading and predicting, as the median of a few batches, so that the first one's set-up does not count."""
    batch, side, seconds = photos[: model.batch_size], model.saved.source_side, []
    for _ in range(TIMED_BATCHES):
        began = time.perf_counter()
        if model.extractor.steps.custom:  # only the extractor has a Learner's own steps, and it stores nothing of them
            model.extractor.features(batch, "Timing")
        else:
            list(model.batches(batch, lambda photo: read_view(photo.path, side, photo.trim)))
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds) / len(batch)


def judge(correct: Mapping[str, pd.Series], units: pd.Series) -> pd.DataFrame:
    """For each run, by name: its accuracy, its paired difference from the most accurate one, and a verdict.

    The leader is known only afterwards, so the p-values allow for every pair of runs (Bonferroni).
    """
    table = pd.DataFrame([share_of("accuracy", hits, units) for hits in correct.values()], list(correct))
    best, pairs = max(correct, key=lambda name: correct[name].sum()), math.comb(len(correct), 2)
    hits = {name: torch.tensor(column.to_numpy()) for name, column in correct.items()}
    tests = {name: paired_test(hits[name], hits[best], torch.tensor(units.to_numpy())) for name in hits if name != best}
    table = table.join(pd.DataFrame(list(tests.values()), list(tests), _PAIRED))
    table["p_value"] = (table.p_value * pairs).clip(upper=1)
    close = table.index[table.p_value >= SIGNIFICANCE].tolist()
    verdicts = {name: f"within noise of {best}" if name in close else f"worse than {best}" for name in tests}
    verdicts[best] = f"within noise of {', '.join(close)}" if close else f"better than {', '.join(tests)}"
    return table.assign(verdict=pd.Series(verdicts))


@takes(LabelOptions, ComputeOptions)
def compare(
    runs: Sequence[Run] | Mapping[str, Run],
    data: Data,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Unpack[ScoringKeywords],
) -> pd.DataFrame:
    """Score runs on the same photos, those of `evaluate` that none was fitted on, and test the differences.

    One row a run: run, images, ms_per_photo (timed now), accuracy, its difference from the most accurate run, each
    with a 95% interval (_low and _high), the p_value of an exact paired test, and a verdict in words. If box hints
    taught any run, box_hints marks which.

    Args:
        runs: two or more run folders, loaded `Model`s or trained Learners, in a list or by name
        data: labelled photos, as for `fine_tune`
        out: a .csv, .tsv or .xlsx to write
        overwrite: replace a file that a comparison of these runs did not write

    Example:
        compare(["runs/birds", "runs/mended"], "photos/").verdict
    """
    reading, compute = sort_options(options, LabelOptions, ComputeOptions)
    check_overwrite(out, overwrite)
    named = _named(runs)
    models = {name: as_model(run, compute) for name, run in named.items()}
    source = read_source(data, DataOptions(**reading))
    maker = " ".join(sorted(maker_of("compare", named[name], model) for name, model in models.items()))
    with sheet_writer(out, inputs=source.files, overwrite=overwrite, maker=maker) as write:
        photos, _ = held_out_photos(source, *models.values())
        table = judge({name: score(model, photos).correct for name, model in models.items()}, photos.unit)
        table.insert(0, "ms_per_photo", [_milliseconds_a_photo(model, as_photos(photos)) for model in models.values()])
        table.insert(0, "images", len(photos))
        if any(hinted := [model.recipe.box_hints for model in models.values()]):
            table["box_hints"] = hinted
        write(table := table.rename_axis("run").reset_index())
    return table


def as_text(table: pd.DataFrame) -> str:
    """The result of `compare`, in a few lines for each run."""
    lines = []
    for row in table.to_dict("records"):
        lines += [
            f"{row['run']}{' (with box hints)' * row.get('box_hints', False)}: {row['verdict']}",
            "  accuracy    {accuracy:.1%} (95% interval {accuracy_low:.1%} to {accuracy_high:.1%})".format(**row),
        ]
        if pd.notna(row["p_value"]):
            middle, low, high = (f"{100 * row[name]:+.1f}" for name in _PAIRED[:3])
            lines.append(f"  difference  {middle} points (95% interval {low} to {high}), p = {row['p_value']:.2g}")
        lines.append(f"  time        {row['ms_per_photo']:,.1f} ms a photo")
    return "\n".join(lines)
