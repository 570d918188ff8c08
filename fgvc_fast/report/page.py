"""What to do about a model, what it gets wrong and where it looks, as one HTML page."""

import re
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from fgvc_fast.data.copies import Seen
from fgvc_fast.data.prepare import Photos, prepare
from fgvc_fast.data.rows import BOX
from fgvc_fast.data.sources import Data, Source, read_source
from fgvc_fast.drawing import pictures
from fgvc_fast.files import claim, replacing
from fgvc_fast.inference.evaluate import FOUND_BOX, held_out_photos, reliability, score, summarise, unseen_photos
from fgvc_fast.inference.model import Model, Run
from fgvc_fast.inference.runs import check_overwrite, maker_of, scoring_model
from fgvc_fast.inference.untuned import untuned_extractor
from fgvc_fast.options import ComputeOptions, DataOptions, sort_options, takes
from fgvc_fast.options.scoring import LabelOptions, ScoringKeywords
from fgvc_fast.report import charts, tables
from fgvc_fast.report.data_uris import figure_uri, photo_uri
from fgvc_fast.report.passes import where_it_looks
from fgvc_fast.report.suspects import rank_labels
from fgvc_fast.training.choosing import tell

# How many of each the page shows. Only the table of classes grows with the data.
SHOWN = dict(classes=12, matrix=24, pairs=6, mistakes=15, looks=8, suspects=10, problems=5, listed=500)
_FOLDERS = re.compile(r"(?<=\s)(?:[A-Za-z]:)?[/\\](?=\S).*?(?=[^/\\]+[/\\][^/\\]*$)")  # of a path that ends a sentence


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
        "percent": lambda share, digits=0: "–" if pd.isna(share) else f"{share:.{digits}%}",
        "count_of": lambda count, noun, plural="s": f"{count:,} {noun}{plural * (count != 1)}",
        "short_path": _short_path,
        "short_paths": lambda text: _FOLDERS.sub("", text),
        "figure_uri": figure_uri,
        "photo_uri": photo_uri,
    }
    html = environment.get_template(template).render(values)
    return html.encode(errors="replace").decode()  # a file's name need not be valid text


def _verified(source: Source, model: Model) -> tuple[Photos, pd.DataFrame, int]:
    """All of a source's photos with their problems, then the rows that `evaluate` scores and how many it leaves out."""
    splits = None if source.table.split.isin(["train", ""]).any() else ()  # then no class lacks training photos
    photos = prepare(source, side=model.saved.source_side, make_split=False, strict=False, splits=splits, fitted=Seen())
    given = set(source.table.split[source.table.label != ""])
    split = "test" if "test" in given else "valid" if "valid" in given else None
    rows = photos.table[photos.table.split == split] if split else photos.table
    if rows.empty or (split == "valid" and photos.skipped):  # training's rules drop valid rows that a score counts
        return photos, *held_out_photos(replace(source, notes=[]), model)
    return photos, *unseen_photos(replace(photos, table=rows), model)


def _training_counts(model: Model, table: pd.DataFrame) -> dict[str, int]:
    """By class, from the run; if it kept no count, from those of its photos that are in the table."""
    if bank := model.saved.bank:
        counts = bank.training.labels.bincount(minlength=len(model.classes)).tolist()
        return dict(zip(model.classes, counts, strict=True))
    return dict(table.label[table.digest.isin(list(model.saved.fitted.digests))].value_counts())


def _way_of_finding(model: Model) -> str:
    if model.extractor.steps.custom:
        return "The learner's own steps take part in every prediction."
    if choice := model.predictor.network.choice:
        return tell(choice)
    if not model.predictor.crops:
        return "Using the whole photo, without crops."
    dmcfn = model.recipe.network == "dmcfn"
    return f"Finding the object with {'the coarse network' if dmcfn else f'the localiser {model.recipe.localiser!r}'}."


@takes(LabelOptions, ComputeOptions)
class Report:
    """Scores a run as `evaluate` does, and checks the labels of `data`'s other photos. A notebook shows it inline.

    The tables are whole, where the page shows only their first rows.

    - `summary`: the figures of `evaluate`. `left_out` counts the photos not scored because the run was fitted on them.
    - `suspects`: likely wrong labels among the `checked` photos outside the test split, the least believable first.
      `features_tuned` is true if the pretrained weights were not at hand, so that the run's own backbone judged them.
    - `problems`: what `check` finds in the data.
    - `thresholds`: for each error rate, the confidence to accept from and the share of photos that reach it.
    - `scored`: one row a scored photo. `mistakes`: those it got wrong, the most confident first.
    - `per_class`: accuracy with its 95% interval, precision and training photos, the worst class first.
    - `confusion`: true classes by predicted ones. `confused`: pairs of classes, the most confused first.
    - `figures`: the plots "classes" (the confusion matrix), "reliability" and, if the run took steps, "training".

    Args:
        run: a run folder, a loaded `Model` or a trained Learner
        data: labelled photos, as for `fine_tune`
        out: a page to write at once, as `save` does
        overwrite: replace a page that this run did not write, or that was edited since

    Example:
        Report("runs/birds", "photos/", out="report.html").per_class
    """

    def __init__(
        self,
        run: Run,
        data: Data,
        *,
        out: str | Path | None = None,
        overwrite: bool = False,
        **options: Unpack[ScoringKeywords],
    ) -> None:
        reading, compute = sort_options(options, LabelOptions, ComputeOptions)
        check_overwrite(out, overwrite)
        self.model = scoring_model(run, compute)
        source = read_source(data, DataOptions(**reading))
        self._inputs, self._maker = source.files, maker_of("report", run, self.model)
        with claim(out, inputs=self._inputs, overwrite=overwrite, maker=self._maker) if out else nullcontext():
            self._examine(source)
            if out:
                self.save(out, overwrite=overwrite)

    def _examine(self, source: Source) -> None:
        model = self.model
        photos, held_out, self.left_out = _verified(source, model)
        self.name, self.problems = photos.name, photos.problems
        self.scored = scored = score(model, held_out)
        self.summary, self.thresholds = summarise(scored, model.recipe.box_hints), tables.thresholds(scored)
        self.per_class = tables.per_class(scored, _training_counts(model, photos.table))
        self.confused, self.mistakes = tables.confused(scored), tables.mistakes(scored)
        self._order = tables.confusion_order(self.confused, self.per_class.label.tolist())
        self.figures: dict[str, Figure] = {
            "classes": charts.confusion_map(scored, self._order),
            "reliability": charts.reliability_curve(reliability(scored)),
        }
        if model.history:
            self.figures["training"] = charts.training_curves(model.history)

        labelled, untuned = photos.table[photos.table.split != "test"], untuned_extractor(model)
        self.checked, self.features_tuned = len(labelled), untuned is None
        ranked = rank_labels(model, untuned or model.fitting_extractor, labelled)
        columns = ["path", "label", "suggested", "label_probability", "split", "trim"]
        self.suspects = ranked.loc[ranked.suggested != ranked.label, columns].reset_index(drop=True)

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """How many photos of each class (a row) were taken for each (a column). Confused classes are side by side."""
        return tables.confusion(self.scored, self._order)

    @cached_property
    def _html(self) -> str:
        """The report as one element with its own styles."""
        shown, crops = tables.spread(self.scored, SHOWN["looks"]), self.model.predictor.crops
        return _render(
            "report.html",
            report=self,
            shown=SHOWN,
            pictures=pictures,
            way=_way_of_finding(self.model),
            matrix=tables.confusion(self.scored, tables.confusion_order(self.confused, self._order, SHOWN["matrix"])),
            by_label=self.per_class.set_index("label").to_dict("index"),
            new_classes=set(self.per_class.label) - set(self.model.classes),
            looks=list(zip(shown.itertuples(), where_it_looks(self.model, shown), strict=True)),
            examples=lambda label, other: tables.examples(self.scored, label, other),
            found_box=lambda row: _corners(row, FOUND_BOX) if crops else None,
            true_box=lambda row: _corners(row, BOX),
        )

    def _repr_html_(self) -> str:
        return self._html

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write one page that needs no other file, no script and no network.

        Args:
            path: the page
            overwrite: replace a file that this run did not write, or that was edited since

        Example:
            Report("runs/birds", "photos/").save("report.html")
        """
        with claim(path, inputs=self._inputs, overwrite=overwrite, maker=self._maker) as file:
            document = _render("document.html", name=self.name, body=self._html)
            with replacing(file) as partial:
                partial.write_text(document, encoding="utf-8")
