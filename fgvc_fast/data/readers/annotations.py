"""From an annotation tool's objects and tags to one label a photo."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from fgvc_fast.data.rows import BOX
from fgvc_fast.errors import InputError


class Annotation(NamedTuple):
    """One object or tag. `box` is left, top, right and bottom; `more` are further columns."""

    label: str
    box: Sequence[float] = ()
    more: Mapping[str, object] = {}


def one_label_each(kind: str, photos: Sequence[tuple[dict, list[Annotation]]]) -> pd.DataFrame:
    """A row for each photo's columns, `path` among them. `attrs["note"]` says what was read.

    A photo of several classes gets no label, and one of several boxes no box.
    """
    rows, mixed = [], []
    for columns, annotations in photos:
        labels = {annotation.label for annotation in annotations}
        boxes = [annotation.box for annotation in annotations if annotation.box]
        row = {"label": ""}
        if len(labels) > 1:
            mixed.append(columns["path"])
        elif labels:
            row = {**annotations[0].more, "label": labels.pop()}  # type: ignore[dict-item]
        rows.append(columns | row | (dict(zip(BOX, boxes[0], strict=True)) if len(boxes) == 1 else {}))
    frame = pd.DataFrame(rows, dtype=object)
    frame.attrs["note"] = f"Read as {kind}."
    if mixed:
        found = f"{len(mixed):,} of {len(rows):,} photos, such as {mixed[0]:.200}, show more than one class"
        if 2 * len(mixed) > len(rows):
            raise InputError(
                f"is {kind} in which {found}. A photo needs one label: crop each object into its class's folder."
            )
        frame.attrs["note"] += f" {found}, and get no label."
    return frame
