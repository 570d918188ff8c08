"""The report's plots. They belong to no pyplot window, so they appear only where they are shown or saved."""

import io
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fgvc_fast.drawing.text import literal

LINE_COLOUR = "#2563a8"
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


def class_accuracies(per_class: pd.DataFrame) -> Chart:
    """Every class's accuracy and interval, in the table's order."""
    chart, (ax,) = _panels(1)
    edges = np.arange(len(per_class) + 1) + 0.5
    ax.stairs(per_class.high, edges, baseline=per_class.low, fill=True, fc=LINE_COLOUR, alpha=0.2, label="95% interval")
    ax.stairs(per_class.accuracy, edges, baseline=None, color=LINE_COLOUR, lw=2, label="accuracy")
    ax.set(xlabel="classes, from worst to best", ylabel="accuracy", xlim=edges[[0, -1]], ylim=(0, 1.02))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="lower right", frameon=False)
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
