"""Pictures as data URIs, so that the page needs no other file."""

import base64
import io
from typing import Any

from matplotlib.figure import Figure

from fgvc_fast.data.images import read_view
from fgvc_fast.drawing.pictures import draw_photo
from fgvc_fast.errors import InputError

TILE_PIXELS, TILE_DPI = 360, 130


def figure_uri(figure: Figure, kind: str = "png", **pil_kwargs: Any) -> str:
    """A figure as a PNG or JPEG."""
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=figure.dpi, bbox_inches=None, pil_kwargs=pil_kwargs)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def photo_uri(row: Any, **marks: Any) -> str:
    """A table row's photo in its own aspect, with what `draw_photo` lays over it."""
    try:
        view = read_view(row.path, TILE_PIXELS, row.trim)
    except InputError as error:
        raise InputError(f"{row.path}: {error}") from None
    scale = TILE_PIXELS / max(view.width, view.height)
    width, height = (max(2, round(side * scale)) / TILE_DPI for side in (view.width, view.height))
    figure = Figure(figsize=(width, height), dpi=TILE_DPI)
    draw_photo(view, ax=figure.add_axes((0, 0, 1, 1)), **marks).set_aspect("auto")
    return figure_uri(figure, "jpeg", quality=80, optimize=True)
