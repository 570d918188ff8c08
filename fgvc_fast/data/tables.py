"""A user's table of photos, from a file or a DataFrame."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from fgvc_fast.data.columns import Columns
from fgvc_fast.data.finder import Finder
from fgvc_fast.data.folders import is_photo
from fgvc_fast.data.headers import Sheet, locate
from fgvc_fast.data.rows import make_table, split_named
from fgvc_fast.data.spreadsheets import frame_cells, read_cells
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions


def read_table(data: Path | pd.DataFrame, options: DataOptions) -> pd.DataFrame:
    """The photos of a table with their labels, and with any split, groups and boxes."""
    with _opened(data, options) as (sheet, path, finder):
        columns = Columns(sheet, path, options)
        labels = columns.labels.tolist()
        splits = _split_hints(data, sheet) if isinstance(columns.splits, str) else columns.splits.tolist()
        paths = finder.find(sheet.rows[path].tolist(), labels, splits)
    table = make_table(
        paths, labels, split=columns.splits, group=columns.groups, boxes=columns.boxes, row=sheet.rows.index
    )
    unlabelled = table.path[table.label == ""]
    remarks = [row for row, path in unlabelled.items() if not (is_photo(path) or os.path.isfile(path))]
    return table.drop(remarks).reset_index(drop=True)  # totals, units and footnotes: neither a photo nor a label


def read_paths(data: Path | pd.DataFrame, options: DataOptions) -> list[str]:
    """The photos of a table that needs no labels, in its order."""
    with _opened(data, options) as (sheet, path, finder):
        paths = finder.find(sheet.rows[path].tolist(), [""] * len(sheet.rows), _split_hints(data, sheet))
    return [path for path in paths if path]


def read_photos(data: Path | pd.DataFrame, options: DataOptions) -> pd.DataFrame:
    """The rows of a table, with their photos."""
    with _opened(data, options) as (sheet, path, finder):
        paths = finder.find(sheet.rows[path].tolist(), [""] * len(sheet.rows), _split_hints(data, sheet))
    if isinstance(data, pd.DataFrame):
        found = pd.Series(paths, sheet.rows.index).reindex(range(1, len(data) + 1), fill_value="")
        return data.assign(__photo__=found.to_numpy())
    return sheet.rows.set_axis(sheet.names, axis=1).assign(__photo__=paths).reset_index(drop=True)


def _split_hints(data: Path | pd.DataFrame, sheet: Sheet) -> list[str]:
    """`test.csv` means the photos in `test/`, where `train/` has some of the same names."""
    return [split_named(data.stem) if isinstance(data, Path) else ""] * len(sheet.rows)


@contextmanager
def _opened(data: Path | pd.DataFrame, options: DataOptions) -> Iterator[tuple[Sheet, int, Finder]]:
    """The sheet, its column of photos and their finder. Messages raised meanwhile gain the table's name."""
    if options.root is not None:
        root = Path(os.path.abspath(os.path.expanduser(options.root)))
        if not root.is_dir():
            raise InputError(f"--root (root=) is {root}, which is not a folder.")
        finder = Finder(root)
    elif isinstance(data, Path):
        finder = Finder(data.parent, [data.parent.parent, Path.cwd()])
    else:
        finder = Finder(Path.cwd())
    try:
        cells = read_cells(data, options.sheet) if isinstance(data, Path) else frame_cells(data)
        yield *locate(cells, options.path_col, finder.is_id, headed=not isinstance(data, Path)), finder
    except InputError as error:
        raise InputError(f"{data if isinstance(data, Path) else 'The DataFrame'} {error}") from error
