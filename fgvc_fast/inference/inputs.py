"""Whatever `predict` is given becomes a stream of single photos, and the columns that their rows carry along."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from fgvc_fast.data.sources import is_archive, is_table, photo_paths, photo_table
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions, flag

_PHOTO = "__photo__"


@dataclass(frozen=True)
class Photo:
    """`item` is a path ("" where none is named) or a photo in memory; `row` is its place in `carried`."""

    item: Any
    name: str
    row: int = -1


class Inputs:
    """The photos of `given`, in order. Its tables are read at once, so that a bad one is refused before any work.

    Folders and iterators are read as they are reached. `carried` holds the rows of all tables, and `index` is that of
    a lone table or Series. Photos under `skip` are left out of a folder that holds it.
    """

    def __init__(self, given: Any, reading: dict[str, Any], skip: Path | None = None) -> None:
        self.given, self._options, self._skip = given, DataOptions(**reading), skip
        self._parts = list(_opened(given))
        self._tables = {
            place: photo_table(part, self._options) for place, part in enumerate(self._parts) if _is_table(part)
        }
        for name in () if self._tables else (name for name, value in reading.items() if value is not None):
            raise InputError(f"{flag(name)} ({name}=) is for a table, and no input is one. Leave it out.")
        tables = [_distinct(table.drop(columns=_PHOTO)) for table in self._tables.values()]
        self.carried = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
        self.index: pd.Index | None = None
        if tables and len(self._parts) == 1:
            self.index = tables[0].index
        elif isinstance(given, pd.Series) and all(_is_file(part) or _is_blank(part) for part in given):
            self.index = given.index

    def files(self) -> Iterator[object]:
        """What is named outright, for an output to be checked against."""
        yield from self._parts
        for table in self._tables.values():
            yield from table[_PHOTO]

    def paths(self) -> list[str]:
        """The path of each row of `carried`."""
        return [path for table in self._tables.values() for path in table[_PHOTO]]

    def __iter__(self) -> Iterator[Photo]:
        count = 0
        for count, (item, row) in enumerate(self._items(), 1):
            name = item if isinstance(item, str) else getattr(item, "name", None)
            yield Photo(item, name if isinstance(name, str) else f"<image {count - 1}>", row)
        if not count:
            shown = "the DataFrame" if isinstance(self.given, pd.DataFrame) else f"{self.given!s:.200}"
            raise InputError(f"No photos were found in {shown}.")

    def _items(self) -> Iterator[tuple[Any, int]]:
        start = 0
        for place, part in enumerate(self._parts):
            if place in self._tables:
                yield from ((path, row) for row, path in enumerate(self._tables[place][_PHOTO], start))
                start += len(self._tables[place])
            else:
                yield from ((item, -1) for item in self._singles(part))

    def _singles(self, part: Any) -> Iterator[Any]:
        if _is_blank(part) and part is not self.given:
            yield ""
        elif _is_file(part) and part is not self.given:  # in a list, what is no photo still gets its row
            yield os.path.expanduser(part)
        elif _is_table(part):
            yield from photo_table(part, self._options)[_PHOTO]
        elif isinstance(part, str | os.PathLike):
            yield from self._listed(os.path.expanduser(part))
        elif _is_image(part):
            yield part
        elif isinstance(part, Iterable) and not isinstance(part, torch.Tensor):
            for item in part:
                yield from self._singles(item)
        else:
            raise InputError(
                f"Cannot predict on {type(part).__name__}. "
                "Give a path, a folder, a table, a file object, a PIL image or an array."
            )

    def _listed(self, source: str) -> Iterator[str]:
        paths = photo_paths(source, DataOptions())
        folder = Path(source).resolve()
        if self._skip is None or not self._skip.resolve().is_relative_to(folder):
            return paths
        if (skipped := self._skip.resolve()) == folder:
            raise InputError(f"--sort-into (sort_into=) {self._skip} is also an input. Choose another folder.")
        return (path for path in paths if not Path(path).parent.resolve().is_relative_to(skipped))


def _opened(given: Any) -> Iterator[Any]:
    """The members of lists, to any depth. An iterator stays closed."""
    if isinstance(given, Collection) and not (isinstance(given, str | pd.DataFrame | torch.Tensor) or _is_image(given)):
        for part in given:
            yield from _opened(part)
    else:
        yield given


def _is_image(part: Any) -> bool:
    is_array = isinstance(part, np.ndarray) and part.dtype.kind not in "OU" and part.ndim != 4
    is_stream = hasattr(part, "read") and not isinstance(part, pd.DataFrame | pd.Series)
    return is_array or is_stream or isinstance(part, Image.Image | bytes)


def _is_table(part: Any) -> bool:
    return isinstance(part, pd.DataFrame) or (isinstance(part, str | os.PathLike) and is_table(Path(part)))


def _is_file(part: Any) -> bool:
    """Whether this is the path of what can only be one photo."""
    return isinstance(part, str | os.PathLike) and not (
        _is_table(part) or is_archive(Path(part)) or os.path.isdir(os.path.expanduser(part))
    )


def _is_blank(part: Any) -> bool:
    return not part.strip() if isinstance(part, str) else pd.api.types.is_scalar(part) and pd.isna(part)


def _distinct(table: pd.DataFrame) -> pd.DataFrame:
    """The table with its repeated headers numbered."""
    names: list[object] = []
    for name in table.columns:
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return table.set_axis(pd.Index(names, tupleize_cols=False), axis=1)
