"""One labelled photo, and samples of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fgvc_fast.data.rows import BOX


@dataclass(frozen=True)
class Photo:
    """A row of the verified table. It also serves as its file's path, which fastai's cleaner expects of an item."""

    path: str
    label: str
    trim: int
    box: tuple[float, ...]  # in fractions of the upright photo; NaN when unknown
    digest: str
    unit: int  # shared by copies, and by the photos of a group

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "path":
            raise AttributeError(name)
        return getattr(Path(self.path), name)

    @property
    def has_box(self) -> bool:
        """Whether the source gave the object's box."""
        return not pd.isna(self.box[0])


def as_photos(table: pd.DataFrame) -> list[Photo]:
    """The rows of a verified table."""
    boxes = table[BOX].itertuples(index=False, name=None)
    return list(map(Photo, table.path, table.label, table.trim, boxes, table.digest, table.unit))


def sample(items: Sequence[Photo], most: int) -> Sequence[Photo]:
    """At most `most` photos, spread as evenly over the classes as they allow. They go by content, not by order."""
    if len(items) <= most:
        return items
    taken: Counter[str] = Counter()
    ranked = []
    for photo in sorted(items, key=lambda photo: photo.digest):
        taken[photo.label] += 1
        ranked.append((taken[photo.label], photo))
    return [photo for _, photo in sorted(ranked, key=lambda pair: pair[0])[:most]]
