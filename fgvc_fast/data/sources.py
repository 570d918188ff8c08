"""Any source (a folder, a table, a DataFrame, a benchmark's layout or its name) becomes one table."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from fgvc_fast.data.catalog import read_catalog
from fgvc_fast.data.download import fetch
from fgvc_fast.data.folders import entries, is_photo, read_folder, walk
from fgvc_fast.data.layouts import read_layout
from fgvc_fast.data.problems import Problem
from fgvc_fast.data.spreadsheets import TABLE_SUFFIXES
from fgvc_fast.data.tables import read_paths, read_photos, read_table
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

__all__ = ["TABLE_SUFFIXES", "Data", "Source", "is_archive", "is_table", "photo_paths", "photo_table", "read_source"]

Data: TypeAlias = str | Path | pd.DataFrame
_USUAL_TABLE = re.compile(r"(train(ing)?[ _-]?(set|labels)?|labels|metadata|annotations)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A source as read, before any photo is opened. `table` is laid out by `rows.make_table`."""

    name: str
    folder: Path | None
    table: pd.DataFrame
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ranks: dict[str, dict[str, str]] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)


def is_table(path: str | Path) -> bool:
    """Whether a name is that of a file of rows that `photo_table` reads."""
    return Path(path).suffix.lower() in TABLE_SUFFIXES


def is_archive(path: str | Path) -> bool:
    """Whether a name is that of a zip or tar."""
    return str(path).lower().endswith((".zip", ".tar", ".tgz", ".tar.gz"))


def photo_table(data: Data, options: DataOptions) -> pd.DataFrame:
    """The user's table row for row, with each photo's path in the added column `__photo__`."""
    return read_photos(data if isinstance(data, pd.DataFrame) else _table_file(_path(data)), options)


def read_source(data: Data, options: DataOptions) -> Source:
    """Read a source of labelled photos. A name from `datasets.csv` is downloaded, unless a local path has that name."""
    if isinstance(data, pd.DataFrame):
        return Source("table", None, read_table(data, options))
    path = _path(data)
    if not os.path.exists(path):
        catalog = read_catalog().set_index("name")
        if not isinstance(data, str) or (name := data.lower()) not in catalog.index:
            raise InputError(f"{data} does not exist. Give a folder, a table or one of: {', '.join(catalog.index)}.")
        path = fetch(name, catalog.url[name].split(), catalog.checksum[name].split())
    if path.is_dir():
        return Source(path.name, path, _read_any_folder(path, options))
    name = path.parent.name if _USUAL_TABLE.fullmatch(path.stem) else ""
    return Source(name or path.stem, None, read_table(_table_file(path), options))


def photo_paths(data: Data, options: DataOptions) -> Iterator[str]:
    """The photos of a folder, or of a table that needs no labels. A path that leads nowhere is yielded all the same."""
    if isinstance(data, pd.DataFrame):
        yield from read_paths(data, options)
    elif os.path.isdir(path := _path(data)):
        yield from walk(os.path.expanduser(data))
    elif is_photo(path.name):
        yield str(data)
    else:
        yield from read_paths(_table_file(path), options)


def _path(data: str | Path) -> Path:
    if not isinstance(data, str | os.PathLike) or data == "":
        raise InputError(f"The data must be a path, a DataFrame or the name of a data set, not {data!r:.60}.")
    return Path(os.path.abspath(os.path.expanduser(data)))


def _table_file(path: Path) -> Path:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{path} is not a folder or a CSV, TSV, txt or xlsx table. "
            "Unpack an archive first; save any other table as xlsx or CSV."
        )
    return path


def _read_any_folder(folder: Path, options: DataOptions) -> pd.DataFrame:
    """A benchmark's layout, else class folders, else the table that lies in the folder."""
    table = None
    if replace(options, valid_pct=None) == DataOptions():
        table = read_layout(folder)
        if table is not None:
            return table
        table = read_folder(folder)
        if table.label[table.label != ""].nunique() > 1:
            return table
    files = [Path(entry) for entry in entries(folder) if Path(entry).suffix.lower() in TABLE_SUFFIXES]
    files = [f for f in files if _USUAL_TABLE.fullmatch(f.stem)] or [f for f in files if f.suffix.lower() != ".txt"]
    if len(files) == 1:
        return read_table(files[0], options)
    if files:
        raise InputError(f"{folder} holds the tables {', '.join(file.name for file in files)}. Give the path of one.")
    if table is None:
        given = next(name for name, value in vars(options).items() if value is not None)
        raise InputError(
            f"--{given.replace('_', '-')} ({given}=) is for a table, and {folder} is a folder without one."
        )
    if (table.label == "").all():
        found = "no photos" if table.empty else "photos but no labels"
        raise InputError(f"{folder} holds {found}. Put each class's photos in a subfolder, or give a table of labels.")
    return table
