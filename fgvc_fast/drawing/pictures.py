"""Photos with their saliency map, object box and part boxes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from matplotlib import patheffects, pyplot
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from fgvc_fast.data.images import Item, View, read_view
from fgvc_fast.drawing.text import literal

SHOWN_SIDE = 448
SHOWN_PARTS = 2  # unless more are asked for
OBJECT_COLOUR, PART_COLOUR, TRUE_BOX_COLOUR = "#ffd60a", "#4cc9f0", "#ffffff"
RIGHT_COLOUR, WRONG_COLOUR = "#1b7a3d", "#c22f2f"

Array: TypeAlias = Tensor | np.ndarray | pd.Series | pd.DataFrame | Sequence


class Look(NamedTuple):
    """Where a network looked in one photo. A box is None if no step proposes it."""

    saliency: Tensor  # H, W
    box: Tensor | None  # 4
    parts: Tensor | None  # P, 4


def looks(maps: Tensor, boxes: Tensor | None, parts: Tensor | None, most_parts: int = SHOWN_PARTS) -> list[Look]:
    """A batch, one photo at a time. Of `parts` (B, P, 4) the first are kept: APPM's most salient small windows."""
    parts = None if parts is None else parts[:, :most_parts]
    return list(map(Look, *([None] * len(maps) if column is None else column.cpu() for column in (maps, boxes, parts))))


def _numbers(values: Array) -> np.ndarray:
    if isinstance(values, pd.Series | pd.DataFrame):
        return values.astype("Float64").to_numpy(float, na_value=np.nan)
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
    dashed white; all are (x0, y0, x1, y1) in fractions of the photo or, as `predict` gives them, in its pixels.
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
        for corners in () if boxes is None else _numbers(boxes).reshape(-1, 4):
            x0, y0, x1, y1 = corners / ((view.width, view.height) * 2) if corners.max() >= 2 else corners
            shape = Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, ec=colour, lw=width, ls=style)
            ax.add_patch(shape).set_path_effects(outline)
    if title:
        text, keywords = literal(title.splitlines(), 36)
        ax.set_title(text, fontsize=9, **keywords)
    ax.set_axis_off()
    return ax
