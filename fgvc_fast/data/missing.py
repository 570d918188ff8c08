"""Why a table's photos were not found, and which option would find them."""

import difflib
import os
from pathlib import Path

import pandas as pd

from fgvc_fast.data.finder import Finder, Index
from fgvc_fast.data.folders import entries, glance
from fgvc_fast.data.headers import WEB_ADDRESS, Sheet
from fgvc_fast.data.readers.archive import is_archive

_SAMPLE = 50


def mend_for(sheet: Sheet, path: int, finder: Finder) -> str:
    """The cause with its mend, where one can be told; else ""."""
    sample = sheet.rows.iloc[:: len(sheet.rows) // _SAMPLE + 1]
    for column in sample:
        if column != path and _names_most(sample[column], finder.index):
            name = sheet.names[column] or column + 1
            return f"Another column names photos that are there: add --path-col {name!r:.60} (path_col=)."
    elsewhere = other_root(sample[[path]], finder)
    if elsewhere or not sample[path].str.match(WEB_ADDRESS.pattern, case=False).any():
        return elsewhere
    ids = [c for c in sample if c != path and sample[c].is_unique and sample[c].str.fullmatch(r"[\w-]+").all()]
    by_id = (
        f"named by the column {sheet.names[ids[0]] or ids[0] + 1!r:.60}, as in {sample[ids[0]].iloc[0]:.60}.jpg"
        if ids
        else ""
    )
    return (
        f"They are web addresses (URLs), which are not downloaded. Save the photos under {finder.root}, "
        + (by_id or "and add a column of their file names")
        + "."
    )


def other_root(sample: pd.DataFrame, finder: Finder) -> str:
    """A sentence that gives the `--root` near by which holds the photos that a column names, or ""."""
    archives = [entry.path for entry in entries(finder.root) if is_archive(entry.name)]
    if archives and not finder.photos:
        return f"If the photos are packed, add --root '{archives[0]}' (root=)."
    for folder in (finder.root.parent, finder.root.parent.parent):
        if folder == folder.parent:
            break
        index = Index(glance(folder, 50_000), folder)
        for column in sample:
            if _names_most(cells := sample[column].dropna(), index):
                found = [next(iter(homes.values()))[0] for cell in cells if (homes := index.homes(cell))]
                root = os.path.commonpath([os.path.dirname(path) for path in found])
                if not Path(root).is_relative_to(finder.root):
                    return f"Photos of those names are elsewhere: add --root '{root}' (root=)."
    return ""


def nearest(path: str, finder: Finder) -> str:
    """A sentence that names the photo under the root whose name is most like that of `path`."""
    name = os.path.basename(path)[:100]
    by_name = {os.path.basename(photo): photo for photo in finder.photos}
    likely = sorted(by_name, key=lambda other: -len(os.path.commonprefix([name, other])))[:2000]
    for match in difflib.get_close_matches(name, likely, 1, 0):
        return f"The nearest file found is {by_name[match]}."
    return f"No photo was found under {finder.root}."


def _names_most(cells: pd.Series, index: Index) -> bool:
    found = {cell for cell in cells if index.homes(cell)}
    return len(found) > 0.6 * max(1, (cells != "").sum())
