"""Any source (a folder, an archive, a table, a DataFrame, a data set's name, or a list of them) becomes one table."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from fgvc_fast.data import unused
from fgvc_fast.data.catalog import read_catalog
from fgvc_fast.data.corrections import correct
from fgvc_fast.data.download import fetch
from fgvc_fast.data.folders import absolute, glance, is_photo, walk
from fgvc_fast.data.label_files import USUAL_NAME
from fgvc_fast.data.ranks import take_ranks
from fgvc_fast.data.readers.archive import is_archive, unpacked
from fgvc_fast.data.readers.formats import TABLE_SUFFIXES, is_table
from fgvc_fast.data.reading import Source, join
from fgvc_fast.data.rows import look_up, split_named, splits_named
from fgvc_fast.data.spelling import suspect_labels
from fgvc_fast.data.survey import TABLE_OPTIONS, NoTableError, read_folder
from fgvc_fast.data.tables import Table
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

__all__ = ["TABLE_SUFFIXES", "Data", "Source", "is_archive", "is_table", "photo_paths", "photo_table", "read_source"]

OneSource: TypeAlias = str | Path | pd.DataFrame
Data: TypeAlias = OneSource | Sequence[OneSource]


def read_source(data: Data, options: DataOptions) -> Source:
    """Read a source of labelled photos. A name from `datasets.csv` is downloaded, unless a local path has that name."""
    parts = list(data) if isinstance(data, list | tuple) and data else [data]
    source = _read_one(parts[0], options, alone=True) if len(parts) == 1 else _read_several(parts, options)
    if options.corrections is not None:
        source = correct(source, absolute(options.corrections))
    table, ranks = take_ranks(source.table)
    return replace(source, table=table, ranks=ranks, problems=source.problems + suspect_labels(table))


def photo_paths(data: OneSource, options: DataOptions) -> Iterator[str]:
    """The photos of a folder, an archive or a table, raw files too. A path that leads nowhere is yielded as well."""
    if not isinstance(data, pd.DataFrame):
        if os.path.isdir(path := _path(data)):
            yield from filter(is_photo, walk(os.path.expanduser(data)))
            return
        if is_archive(path) and os.path.isfile(path):
            yield from filter(is_photo, walk(unpacked(path)))
            return
        if is_photo(path.name):
            yield str(data)
            return
    yield from filter(None, photo_table(data, options)["__photo__"])


def photo_table(data: OneSource, options: DataOptions) -> pd.DataFrame:
    """A table that needs no labels, row for row, with each photo's path or "" in the added column `__photo__`."""
    if not isinstance(data, pd.DataFrame) and not os.path.exists(_path(data)):
        raise InputError(f"{data!s:.300} does not exist. Give a photo, a folder, an archive or a table.")
    return Table(data if isinstance(data, pd.DataFrame) else _path(data), options).photos()


def _path(data: object) -> Path:
    if not isinstance(data, str | os.PathLike) or data == "" or "\0" in str(data):
        raise InputError(f"The data must be a path, a DataFrame or the name of a data set, not {data!r:.60}.")
    return absolute(data)


def _read_one(data: object, options: DataOptions, *, alone: bool) -> Source:
    if isinstance(data, pd.DataFrame):
        return Table(data, options).read()
    path = _path(data)
    if not os.path.exists(path):
        catalog = read_catalog().set_index("name")
        names = catalog.index.tolist()
        if not isinstance(data, str) or data.lower() not in names:
            raise InputError(f"{data!s:.300} does not exist. Give a folder, a table or one of: {', '.join(names)}.")
        path = fetch(catalog.loc[data.lower()])
    if path.is_dir():
        source = read_folder(path, options)
    elif is_archive(path):
        source = read_folder(unpacked(path), options)
        source.files.insert(0, path)
    else:
        source = _read_file(path, options, alone=alone)
    if alone and not source.table.split.isin(["valid", "test"]).any():
        source.problems += unused.other_splits(path)
    return source


def _read_file(path: Path, options: DataOptions, *, alone: bool) -> Source:
    table = Table(path, options)
    source, root = table.read(), table.finder.root
    if alone and not table.is_output:
        source.problems += unused.split_folders(path, source)
        if any(photo.startswith(os.path.join(root, "")) for photo in source.table.path):
            source.problems += unused.photos(root, glance(root, 200_000 + 2 * len(source.table)), source)
    if options.root is not None and is_archive(options.root):
        source.files.append(absolute(options.root))
    return replace(source, name=path.parent.name if USUAL_NAME.fullmatch(path.stem) and path.parent.name else path.stem)


def _read_several(parts: list, options: DataOptions) -> Source:
    """Options for tables pass over the folders. Parts named for splits (`train.csv`, `test.csv`) are those splits."""
    sources, refusals = [], []
    for part in parts:
        try:
            sources.append(_read_one(part, options, alone=False))
        except NoTableError as error:
            refusals.append(error)
            sources.append(_read_one(part, replace(options, **dict.fromkeys(TABLE_OPTIONS)), alone=False))
    if len(refusals) == len(parts):
        raise refusals[0]
    paths = [Path() if isinstance(part, pd.DataFrame) else _path(part) for part in parts]
    names = [path.parent.name if path.is_file() and not split_named(path.stem) else path.stem for path in paths]
    splits = splits_named(names)
    telling = "train" in splits.values() and len(set(splits.values()) - {""}) > 1
    joined = join(sources, [splits[name] * telling for name in names])
    # A later part's label replaces an earlier one's, as a filled-in sheet's should.
    table = joined.table
    part = pd.Series(range(len(sources))).repeat([len(source.table) for source in sources]).reset_index(drop=True)
    last = part.where(table.label != "", -1).groupby(table.path).transform("max")
    twice = (last >= 0) & (part != last) & (table.path != "")
    for column in ("split", "group"):
        given = table[twice & (table[column] != "")]
        earlier = look_up(table.path, given, column)
        table[column] = table[column].mask(table[column] == "", earlier)
    if twice.any():
        joined.notes.append(f"{twice.sum():,} photos are in more than one source, and take the last label given.")
    return replace(joined, table=table[~twice].reset_index(drop=True))
