"""The report's plots. They belong to no pyplot window, so they appear only where they are shown or saved."""

import io
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fgvc_fast.drawing.pictures import WRONG_COLOUR
from fgvc_fast.drawing.text import literal

LINE_COLOUR = "#2563a8"
NAMED_CLASSES = 30  # more have no room for their names
PANEL = (5.2, 3.6)  # inches


class Chart(Figure):
    """A figure that a notebook can show even if pyplot was never used."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png", dpi=self.dpi)
        return file.getvalue()


def _panels(count: int) -> tuple[Chart, list[Axes]]:
    chart = Chart(figsize=(PANEL[0] * count, PANEL[1]), dpi=130, layout="constrained")
    panels = [chart.add_subplot(1, count, place + 1) for place in range(count)]
    for ax in panels:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
    return chart, panels


def confusion_map(scored: pd.DataFrame, labels: list[str]) -> Chart:
    """The confusion matrix of any number of classes, in the order of `labels`. A square's area follows its share."""
    chart = Chart(figsize=(PANEL[0], PANEL[0]), dpi=150, layout="constrained")
    ax, place = chart.add_subplot(aspect="equal"), {label: number for number, label in enumerate(labels, 1)}
    cells = scored.groupby("label").predicted.value_counts(normalize=True).reset_index(name="share")
    area = max(4.0, (200 / len(labels)) ** 2)  # of a full cell, in square points
    for right, colour, name in ((True, LINE_COLOUR, "right"), (False, WRONG_COLOUR, "mistaken")):
        some = cells[(cells.label == cells.predicted) == right]
        areas = area * some.share + (0 if right else 1 + 4 * some.share)  # a single mistake stays visible
        ax.scatter(some.predicted.map(place), some.label.map(place), areas, colour, marker="s", lw=0, label=name)
    ends = 0.5, len(labels) + 0.5
    ax.set(xlabel="predicted class", ylabel="true class", xlim=ends, ylim=ends[::-1])
    for axis, turn in ((ax.xaxis, 90), (ax.yaxis, 0)) if len(labels) <= NAMED_CLASSES else ():
        text, keywords = literal([label if len(label) <= 18 else f"{label[:17]}…" for label in labels], 18)
        axis.set_ticks(list(place.values()), text.split("\n"), fontsize=7, rotation=turn, **keywords)
    return chart


def reliability_curve(curve: pd.DataFrame) -> Chart:
    """Accuracy against confidence, from `evaluate.reliability`. A dot's area follows its number of photos."""
    chart, (ax,) = _panels(1)
    ax.plot([0, 1], [0, 1], "--", color="grey", lw=1, label="perfect calibration")
    ax.plot(curve.confidence, curve.accuracy, color=LINE_COLOUR, lw=1, label="this model")
    areas = 8 + 240 * curve.photos / curve.photos.max()
    ax.scatter(curve.confidence, curve.accuracy, areas, color=LINE_COLOUR, clip_on=False, zorder=3)
    ax.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.02), ylim=(0, 1.02))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="best", frameon=False)
    return chart


def training_curves(history: list[dict[str, Any]]) -> Chart:
    """The losses, and beside them the validation metrics, by epoch."""
    table = pd.DataFrame(history, dtype=float).set_index("epoch").dropna(axis=1, how="all")
    chart, (losses, metrics) = _panels(2)
    for name, values in table.items():
        ax = losses if str(name).endswith("_loss") else metrics
        style = "k--o" if name == "accuracy" else "-o"  # it lies on the deciding branch's line
        ax.plot(table.index + 1, values, style, markersize=3, label=name)
    for ax, title in ((losses, "loss"), (metrics, "on the validation photos")):
        ax.set(xlabel="epoch", ylabel=title)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        for entry in ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts() if ax.lines else ():
            text, keywords = literal([entry.get_text()], 30)
            entry.set(text=text, **keywords)
    return chart
