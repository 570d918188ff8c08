"""Drawing what a Learner makes of some photos."""

import math
from collections.abc import Sequence

import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from matplotlib import pyplot
from matplotlib.figure import Figure
from torch import Tensor

from fgvc_fast.callbacks.crops import PartCrops
from fgvc_fast.data.images import read_view
from fgvc_fast.drawing.pictures import RIGHT_COLOUR, SHOWN_PARTS, SHOWN_SIDE, WRONG_COLOUR, Look, draw_photo, looks
from fgvc_fast.errors import InputError


def _watch(learn: Learner, items: Sequence, most_parts: int) -> tuple[Tensor, list[Look]]:
    """The learner's probabilities for `items`, and where its callbacks made it look."""
    seen: list[Look] = []
    fitting, all_parts = learn.fitting, any(type(cb) is PartCrops for cb in learn.cbs)

    def before_batch(_: Callback) -> None:
        learn.fitting = not all_parts  # a user's own part step may run only in a fit; ours would draw a random few

    def after_batch(_: Callback) -> None:
        learn.fitting = fitting
        parts = learn.network.propose_parts(learn.views) if all_parts else learn.views.part_boxes
        seen.extend(looks(learn.views.saliency(), learn.views.object_box, parts, most_parts))

    try:
        with torch.no_grad(), learn.no_bar():
            watcher = Callback(before_batch=before_batch, after_batch=after_batch)
            return learn.get_preds(dl=learn.dls.test_dl(items), cbs=[watcher])[0], seen
    finally:
        learn.fitting = fitting


def draw_results(
    learn: Learner,
    items: Sequence,
    *,
    saliency: bool = False,
    parts: int = SHOWN_PARTS,
    ncols: int | None = None,
    figsize: tuple[float, float] | None = None,
) -> Figure:
    """Draw each item with its true and predicted label, and the boxes that the learner's callbacks cut.

    `items` are rows of a loader, or paths, PIL images and arrays. `saliency` lays the localiser's map over each photo,
    and `parts` is how many part boxes to draw.
    """
    if not len(items):
        raise InputError(
            "There are no photos to show. Give a loader that has some, such as dl=learn.dls.test_dl(paths)."
        )
    probabilities, seen = _watch(learn, items, parts)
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
