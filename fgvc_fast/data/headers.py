"""Where a grid of text has its header and its column of photos."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from fgvc_fast.data.folders import is_photo
from fgvc_fast.data.rows import clean, some
from fgvc_fast.errors import InputError

# In order of preference.
_PATH_WORDS = (
    *("path", "filepath", "filepaths", "imagepath", "imgpath", "filename", "fname", "file", "image", "img", "photo"),
    *("picture", "imagename", "imagefile", "imageid", "imgid", "photoid", "id"),
)
_HEAD = 300  # rows looked at
_LISTED = 12  # columns shown in a message with an example
WEB_ADDRESS = re.compile(r"(https?|ftp|s3|gs)://", re.IGNORECASE)


class NoPhotosError(InputError):
    """No column names photos."""


def word(header: str) -> str:
    """A header without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", clean(header).casefold())


@dataclass(frozen=True)
class Sheet:
    """The rows below a header. Columns go by position from 0; a column without a header has the name ""."""

    names: list[str]
    rows: pd.DataFrame
    start: int  # the number of the first row after the header, even if it is empty

    def find(self, given: str | int, option: str) -> int:
        """The column that an option names, by its header or by its position from 1."""
        given = clean(str(given))
        found = [c for c, name in enumerate(self.names) if name == given]
        found = found or [c for c, name in enumerate(self.names) if name and word(name) == word(given)]
        if not found and given.isdecimal() and 1 <= int(given) <= len(self.names):
            found = [int(given) - 1]
        if len(found) != 1:
            raise self.ask(f"has {'more than one' if found else 'no'} column {given!r:.60}", option)
        return found[0]

    def ask(self, trouble: str, option: str, among: Sequence[int] = ()) -> InputError:
        """An error that lists the columns, those `among` first, and names the option that settles it."""
        first = self.rows.iloc[0].tolist()
        columns = list(dict.fromkeys([*among, *range(len(self.names))]))
        listed = (
            f"\n  {c + 1}: {self.names[c] or '(no header)':.30}, such as {first[c][:30]!r}"
            for c in sorted(columns[:_LISTED])
        )
        rest = some((f"{self.names[c]:.20}" or c + 1 for c in columns[_LISTED:]), 20)
        return InputError(
            f"{trouble}. Set --{option.replace('_', '-')} ({option}=) to a header or a position among these:"
            + "".join(listed)
            + f"\n  {rest}" * bool(rest)
        )


def locate(
    cells: pd.DataFrame, path_col: str | None, is_id: Callable[[str], bool], *, headed: bool
) -> tuple[Sheet, int]:
    """The sheet below any titles, and its column of photos. `headed` says that the first row is the header."""
    if cells.empty:
        raise InputError("is empty.")
    head = cells.head(_HEAD).fillna("")
    on_the_web = head.map(lambda cell: bool(WEB_ADDRESS.match(cell)))
    photos = head.map(is_photo) & ~on_the_web
    if 3 * photos.sum().max() < len(head) - 10 or not photos.to_numpy().any():
        photos = head.map(is_id)
    if not photos.to_numpy().any():
        photos = next((named for named in (head.map(is_photo), on_the_web) if named.to_numpy().any()), photos)
    header, first = (0, 1) if headed else _find_header(head, photos, path_col)
    sheet = _below(cells, header, first)
    if path_col is not None:
        return sheet, sheet.find(path_col, "path_col")

    distinct = head[photos].nunique()
    columns = [c for c in head if distinct[c] >= 0.8 * distinct.max()]
    for name in _PATH_WORDS:
        if len(named := [c for c in columns if word(sheet.names[c]) == name]) == 1:
            return sheet, named[0]
    columns = [c for c in columns if sheet.names[c]] or columns
    if len(columns) == 1:
        return sheet, columns[0]
    if distinct.max():
        raise sheet.ask("has more than one column that could name the photos", "path_col", columns)
    trouble = "has no column of photo names, or the photos are elsewhere (see --root, root=)"
    raise NoPhotosError(sheet.ask(trouble, "path_col"))


def _find_header(head: pd.DataFrame, photos: pd.DataFrame, path_col: str | None) -> tuple[int | None, int]:
    """The positions of the header, if there is one, and of the first row of data."""
    rows = head.to_numpy().tolist()
    column = head[photos].nunique().idxmax()
    first = int(photos[column].argmax()) if photos[column].any() else len(rows)
    data = head[photos[column]] if first < len(rows) else head.tail(len(rows) // 2 + 1)
    width = int((data != "").sum(axis=1).median())
    words = {*_PATH_WORDS, *([] if path_col is None or str(path_col).isdecimal() else [word(str(path_col))])}
    for at in reversed(range(first)):
        if words & set(map(word, rows[at])) and sum(map(bool, rows[at])) >= min(2, width):
            return at, at + 1
    if first == len(rows):  # no photo was recognised, so the first full row has to be the header
        at = next(at for at, row in enumerate(rows) if sum(map(bool, row)) >= width)
        return at, at + 1
    # A row that shares a value with the data is data, whose photo is missing or not named.
    while first and (data == rows[first - 1]).where(data != "", False).to_numpy().any():
        first -= 1
    for at in reversed(range(first)):
        filled = sum(map(bool, rows[at]))
        if filled >= min(width, max(2, width / 2)) or (filled == width - 1 and not rows[at][0]):
            return at, at + 1
    return None, first


def _below(cells: pd.DataFrame, header: int | None, first: int) -> Sheet:
    rows = cells.iloc[first:]
    names = [""] * cells.shape[1]
    if header is not None:
        top = cells.iloc[header]
        names = [clean(name) for name in top.fillna("")]
        last = max(c for c, name in enumerate(names) if name)
        longer = rows.loc[:, top.isna()].notna().any(axis=1)
        spilt = longer & (rows.iloc[:, last + 1 :].fillna("") != "").any(axis=1)
        if spilt.any():
            raise InputError(
                f"row {spilt.idxmax()} has more cells than the header in row {cells.index[header]}. "
                "Put quotes around any value that holds the separator, and give every column a header."
            )
        rows = rows[(rows.fillna("") != top.fillna("")).any(axis=1)]  # joined files repeat their header
    if rows.empty:
        raise InputError("has no rows below its header.")
    return Sheet(names, rows.fillna(""), cells.index[first] if header is None else cells.index[header] + 1)
