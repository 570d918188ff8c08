"""Photos with their saliency map, object box and part boxes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import patheffects, pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from fgvc_fast.data.images import Item, View, read_view
from fgvc_fast.errors import InputError
from fgvc_fast.nn.network import Views
from fgvc_fast.report.text import literal

SHOWN_SIDE = 448
OBJECT_COLOUR, PART_COLOUR, TRUE_BOX_COLOUR = "#ffd60a", "#4cc9f0", "#ffffff"
RIGHT_COLOUR, WRONG_COLOUR = "#1b7a3d", "#c22f2f"

Array = Tensor | np.ndarray | Sequence


class Look(NamedTuple):
    """Where a network looked in one photo. A box is None if no step proposes it."""

    saliency: Tensor  # H, W
    box: Tensor | None  # 4
    parts: Tensor | None  # P, 4


def looks(views: Views, parts: Tensor | None) -> list[Look]:
    """A batch, one photo at a time. The map is the one that the box was drawn from, else the backbone's saliency."""
    maps = views.raw.saliency if views.scores is None else views.scores.amin(1)
    columns = [[None] * len(maps) if part is None else part.cpu() for part in (maps, views.object_box, parts)]
    return list(map(Look, *columns))


def _numbers(values: Array) -> np.ndarray:
    return np.asarray(values.detach().float().cpu() if isinstance(values, Tensor) else values, float)


def draw_photo(
    photo: Item | View,
    saliency: Array | None = None,
    box: Array | None = None,
    parts: Array | None = None,
    *,
    true_box: Array | None = None,
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a photo (a path, a PIL image or an RGB array) upright and in its own aspect, on `ax` or a new figure.

    `saliency` (H, W) is laid over the whole photo. `box` (4) is yellow, `parts` (P, 4) are blue and `true_box` (4) is
    dashed white; all are (x0, y0, x1, y1) in fractions of the photo.
    """
    view = photo if isinstance(photo, View) else read_view(photo, SHOWN_SIDE)
    ax = ax or pyplot.subplots(figsize=(4, 4))[1]
    frame: dict[str, Any] = {"extent": (0, 1, 1, 0), "aspect": view.height / view.width}
    ax.imshow(view.pixels, **frame)
    if saliency is not None:
        ax.imshow(_numbers(saliency).squeeze(), cmap="inferno", alpha=0.6, interpolation="bicubic", **frame)
    for boxes, colour, width, style in (
        (parts, PART_COLOUR, 1, "-"),
        (true_box, TRUE_BOX_COLOUR, 1.2, "--"),
        (box, OBJECT_COLOUR, 2, "-"),
    ):
        outline: list[Any] = [patheffects.withStroke(linewidth=width + 1, foreground="black", alpha=0.5)]
        for x0, y0, x1, y1 in () if boxes is None else _numbers(boxes).reshape(-1, 4):
            shape = Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, ec=colour, lw=width, ls=style)
            ax.add_patch(shape).set_path_effects(outline)
    if title:
        text, keywords = literal(title.splitlines(), 36)
        ax.set_title(text, fontsize=9, **keywords)
    ax.set_axis_off()
    return ax


def _watch(learn: Any, items: Sequence) -> tuple[Tensor, list[Look]]:
    """The learner's probabilities for `items`, and where its callbacks made it look."""
    from fastai.callback.core import Callback  # the report uses this module without fastai

    from fgvc_fast.callbacks.crops import PartCrops

    seen: list[Look] = []
    fitting, all_parts = learn.fitting, any(type(cb) is PartCrops for cb in learn.cbs)

    def before_batch(_: Callback) -> None:
        learn.fitting = not all_parts  # a user's own part step may run only in a fit; ours would draw a random few

    def after_batch(_: Callback) -> None:
        learn.fitting = fitting
        seen.extend(
            looks(learn.views, learn.network.propose_parts(learn.views) if all_parts else learn.views.part_boxes)
        )

    try:
        with torch.no_grad(), learn.no_bar():
            watcher = Callback(before_batch=before_batch, after_batch=after_batch)
            return learn.get_preds(dl=learn.dls.test_dl(items), cbs=[watcher])[0], seen
    finally:
        learn.fitting = fitting


def draw_results(
    learn: Any,
    items: Sequence,
    *,
    saliency: bool = False,
    ncols: int | None = None,
    figsize: tuple[float, float] | None = None,
) -> Figure:
    """Draw each item with its true and predicted label, and the boxes that the learner's callbacks cut.

    `items` are rows of a loader, or paths, PIL images and arrays. `saliency` lays the localiser's map over each photo.
    """
    if not len(items):
        raise InputError(
            "There are no photos to show. Give a loader that has some, such as dl=learn.dls.test_dl(paths)."
        )
    probabilities, seen = _watch(learn, items)
    ncols = min(len(items), ncols or (3 if len(items) in (5, 6, 9) else 4))
    nrows = math.ceil(len(items) / ncols)
    figure = pyplot.figure(figsize=figsize or (3 * ncols, 3 * nrows), layout="constrained")
    for place, (item, look, confidence, index) in enumerate(zip(items, seen, *probabilities.max(1), strict=True), 1):
        true, predicted = getattr(item, "label", None), learn.dls.vocab[int(index)]
        view = read_view(item, SHOWN_SIDE) if true is None else read_view(item.path, SHOWN_SIDE, item.trim)
        title = ("" if true is None else f"true: {true}\n") + f"predicted: {predicted} ({confidence:.0%})"
        ax = figure.add_subplot(nrows, ncols, place)
        draw_photo(view, look.saliency if saliency else None, look.box, look.parts, title=title, ax=ax)
        if true is not None:
            ax.title.set_color(RIGHT_COLOUR if true == predicted else WRONG_COLOUR)
    return figure
