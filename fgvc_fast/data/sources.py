"""Any source (a folder, a table, a DataFrame, a benchmark's layout or its name) becomes one table."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fgvc_fast.data.folders import read_folder, walk
from fgvc_fast.data.layouts import read_layout
from fgvc_fast.data.rows import make_table
from fgvc_fast.options import DataOptions

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx"})
Data = str | Path | pd.DataFrame


@dataclass(frozen=True)
class Source:
    """A source as read, before any photo is opened."""

    name: str
    folder: Path | None
    table: pd.DataFrame


def read_source(data: Data, options: DataOptions) -> Source:
    """Read a source of labelled photos."""
    if isinstance(data, pd.DataFrame):
        return Source("table", None, make_table(map(os.path.abspath, data.iloc[:, 0]), data.iloc[:, 1].astype(str)))
    path = Path(os.path.abspath(data))
    if path.is_dir():
        table = read_layout(path)
        return Source(path.name, path, read_folder(path) if table is None else table)
    cells = pd.read_csv(path, dtype=str, keep_default_na=False)
    return Source(path.stem, None, make_table((str(path.parent / p) for p in cells.iloc[:, 0]), cells.iloc[:, 1]))


def photo_paths(data: Data, options: DataOptions) -> Iterator[str]:
    """The photos of a folder or a table."""
    if isinstance(data, pd.DataFrame) or not os.path.isdir(data):
        return iter(read_source(data, options).table.path)
    return walk(data)
