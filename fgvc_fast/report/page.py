"""What a model gets wrong and where it looks, as one HTML page."""

from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.rows import BOX
from fgvc_fast.data.sources import Data
from fgvc_fast.drawing import pictures
from fgvc_fast.errors import InputError
from fgvc_fast.files import replacing
from fgvc_fast.inference.evaluate import FOUND_BOX, held_out_photos, reliability, score, summarise
from fgvc_fast.inference.model import Run, as_model
from fgvc_fast.inference.untuned import untuned_extractor
from fgvc_fast.options import ComputeOptions, DataOptions, sort_options
from fgvc_fast.report import charts, tables
from fgvc_fast.report.data_uris import figure_uri, photo_uri
from fgvc_fast.report.passes import where_it_looks
from fgvc_fast.report.suspects import find_suspects

# How many of each the page shows. Only the table of classes grows with the data.
SHOWN = {"classes": 12, "pairs": 6, "mistakes": 15, "looks": 8, "suspects": 15, "listed": 500}


def _short_path(path: str) -> str:
    """A file and its folder: enough to find the photo, and nothing about the machine."""
    return f"{Path(path).parent.name}/{Path(path).name}".lstrip("/")


def _corners(row: Any, names: list[str]) -> list[float] | None:
    corners = [getattr(row, name) for name in names]
    return None if pd.isna(corners).any() else corners


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda share, digits=0: f"{share:.{digits}%}",
        "count_of": lambda count, noun, plural="s": f"{count:,} {noun}{plural * (count != 1)}",
        "short_path": _short_path,
        "figure_uri": figure_uri,
        "photo_uri": photo_uri,
    }
    html = environment.get_template(template).render(values)
    return html.encode(errors="replace").decode()  # a file's name need not be valid text


class Report:
    """Scores a run as `evaluate` does, and checks the labels of `data`'s other photos. A notebook shows it inline.

    Takes the table options and the compute options. The tables are whole, where the page shows only their first rows.

    - `summary`: the figures of `evaluate`. `left_out` counts the photos not scored because the run was fitted on them.
    - `scored`: one row a scored photo. `mistakes`: those it got wrong, the most confident first.
    - `per_class`: accuracy with its 95% interval, the worst class first.
    - `confused`: pairs of classes, the most confused first.
    - `suspects`: likely wrong labels among the `checked` photos outside the test split, the least believable first.
      `features_tuned` is true if the pretrained weights were not at hand, so that the run's own backbone judged them.
    - `figures`: the plots "classes", "reliability" and, if the run took steps, "training".
    """

    def __init__(self, run: Run, data: Data, **options: Any) -> None:
        reading, compute = sort_options(options, DataOptions, ComputeOptions)
        self.model = model = as_model(run, compute)
        table, self.left_out = held_out_photos(model, data, DataOptions(**reading))
        self.scored = scored = score(model, table)
        self.summary = summarise(scored)
        self.per_class = tables.per_class(scored)
        self.confused, self.mistakes = tables.confused(scored), tables.mistakes(scored)
        self.figures: dict[str, Figure] = {
            "classes": charts.class_accuracies(self.per_class),
            "reliability": charts.reliability_curve(reliability(scored)),
        }
        if model.history:
            self.figures["training"] = charts.training_curves(model.history)

        photos = prepare(data, DataOptions(**reading), side=model.saved.source_side, make_split=False, strict=False)
        labelled, untuned = photos.table[photos.table.split != "test"], untuned_extractor(model)
        self.name, self.checked, self.features_tuned = photos.name, len(labelled), untuned is None
        self.suspects = find_suspects(untuned or model.fitting_extractor, labelled)

    @cached_property
    def _html(self) -> str:
        """The report as one element with its own styles."""
        shown, crops = tables.spread(self.scored, SHOWN["looks"]), self.model.predictor.crops
        return _render(
            "report.html",
            report=self,
            shown=SHOWN,
            pictures=pictures,
            interval=tables.interval(self.scored.correct.sum(), len(self.scored)),
            new_classes=set(self.per_class.label) - set(self.model.classes),
            looks=list(zip(shown.itertuples(), where_it_looks(self.model, shown), strict=True)),
            examples=lambda label, other: tables.examples(self.scored, label, other),
            found_box=lambda row: _corners(row, FOUND_BOX) if crops else None,
            true_box=lambda row: _corners(row, BOX),
        )

    def _repr_html_(self) -> str:
        return self._html

    def save(self, path: str | Path) -> None:
        """Write one page that needs no other file, no script and no network."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a file name, such as {path / 'report.html'}.")
        document = _render("document.html", name=self.name, body=self._html)
        with replacing(path) as partial:
            partial.write_text(document, encoding="utf-8")
