"""A table of photos, from a file of any format or from a DataFrame."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fgvc_fast.data.cells import grid
from fgvc_fast.data.columns import LABEL, Columns, NoLabelsError
from fgvc_fast.data.finder import Finder
from fgvc_fast.data.folders import absolute, is_photo
from fgvc_fast.data.headers import NoPhotosError, Sheet, locate, word
from fgvc_fast.data.missing import mend_for, nearest, other_root
from fgvc_fast.data.readers.archive import is_archive, unpacked
from fgvc_fast.data.readers.file_names import labels_by_pattern
from fgvc_fast.data.readers.formats import parse, rows_of
from fgvc_fast.data.reading import Source
from fgvc_fast.data.rows import RANK, make_table, splits_named
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

_HALF = re.compile(r"(.*)(features|values|labels)(\.\w+)")


def other_half(file: Path) -> Path | None:
    """Competitions keep `train_labels.csv` beside `train_features.csv`, for the same ids. This is the other of them."""
    match = _HALF.fullmatch(file.name)
    halves = () if not match else ("features", "values") if match[2] == "labels" else ("labels",)
    others = (file.with_name(_HALF.sub(rf"\g<1>{half}\3", file.name)) for half in halves)
    return next((other for other in others if other.is_file()), None)


def finder_for(data: Path | pd.DataFrame, options: DataOptions) -> Finder:
    """Photos are looked for under `root`, else under the table's folder, or the working folder for a DataFrame."""
    if options.root is None:
        return Finder(data.parent, [data.parent.parent, Path.cwd()]) if isinstance(data, Path) else Finder(Path.cwd())
    root = absolute(options.root)
    if root.is_file() and is_archive(root):
        return Finder(unpacked(root))
    if not root.is_dir():
        raise InputError(f"--root (root=) is {root}, which is not a folder.")
    return Finder(root)


class Table:
    """A table whose column of photos has been found. Its messages begin with its name."""

    def __init__(self, data: Path | pd.DataFrame, options: DataOptions, finder: Finder | None = None) -> None:
        self.file = data if isinstance(data, Path) else None
        self.finder, self._options = finder or finder_for(data, options), options
        self.guessed = False  # whether `read` took the labels from a column only because no other was left
        with self._named():
            content = parse(data, options.sheet) if isinstance(data, Path) else data
            self._frame = content if isinstance(content, pd.DataFrame) else None
            self._rows = dict(rows_of(content))
            cells = grid(self._rows.items())
            try:
                headed = self._frame is not None
                self._sheet, self._path = locate(cells, options.path_col, self.finder.is_id, headed=headed)
            except NoPhotosError as error:
                mend = other_root(cells.head(50), self.finder) if finder is None else ""
                raise NoPhotosError(f"{error}\n{mend}".strip()) from error
        self._words = [word(name) for name in self._sheet.names]
        words = set(self._words) - {""}
        self.is_sheet = {"suggested", "correction"} <= words or words == {"path", "correction"}
        self.is_output = self.is_sheet or {"confidence", "unknown", "error"} <= words or words == {"path", "reason"}

    def read(self, *, unlabelled: bool = False) -> Source:
        """The photos with their labels, and with any split, groups, boxes and ranks.

        A table with no column of labels is refused, unless `unlabelled`.
        """
        source = Source("table", None, pd.DataFrame(), files=[self.file] if self.file else [])
        if self.file and self._frame is not None and "note" in self._frame.attrs:
            source.notes.append(self._frame.attrs["note"])
        with self._named():
            sheet, columns = self._columns(source, unlabelled)
            labels, self.guessed = columns.labels.tolist(), columns.guessed
            splits = self._split_hints(sheet) if isinstance(columns.splits, str) else columns.splits.tolist()
            paths = self.finder.find(sheet.rows[self._path].tolist(), labels, splits)
            table = make_table(
                paths, labels, split=columns.splits, group=columns.groups, boxes=columns.boxes, row=sheet.rows.index
            ).assign(**{RANK + rank: taxa.to_numpy() for rank, taxa in columns.ranks.items()})
            blank = table.path[table.label == ""]
            remarks = [row for row, path in blank.items() if not (is_photo(path) or os.path.isfile(path))]
            if len(remarks) < len(table):  # totals, units and footnotes: neither a photo nor a label
                table = table.drop(remarks).reset_index(drop=True)
            self._refuse_missing(table.path.tolist(), always=True)
        if self._options.label_pattern is not None and not self.is_sheet:
            labels = labels_by_pattern(table.path.tolist(), self._options.label_pattern, self.finder.root)
            table["label"] = make_table(table.path, labels).label
        return replace(source, table=table, notes=source.notes + columns.notes)

    def names_photos(self) -> bool:
        """Whether most of the first rows name a photo that is there."""
        return self._sheet.rows[self._path].head(50).map(self.finder.is_id).mean() > 0.5

    def label_columns(self) -> list[set[str]]:
        """The values of each column whose header speaks of labels, if the table names photos by their file names."""
        rows = self._sheet.rows
        named = [c for c, header in enumerate(self._words) if LABEL.search(header)]
        return [set(rows[c].unique()) for c in named] if rows[self._path].head().map(is_photo).any() else []

    def photos(self) -> pd.DataFrame:
        """The table as the user has it, row for row, with each row's photo or "" in the column `__photo__`."""
        sheet = self._sheet
        with self._named():
            paths = self.finder.find(sheet.rows[self._path].tolist(), [""] * len(sheet.rows), self._split_hints(sheet))
            self._refuse_missing(paths, always=False)
        found, width = dict(zip(sheet.rows.index, paths, strict=True)), len(sheet.names)
        if self._frame is not None:
            return self._frame.assign(__photo__=[found.get(n + 1, "") for n in range(len(self._frame))])
        # An empty line is a row only in a table of one column, and there only between others.
        last = sheet.rows.index[-1]
        rows = {
            number: (row + [""] * width)[:width]
            for number, row in self._rows.items()
            if number >= sheet.start
            and (number in found or len(row) >= min(width, 2) or (width == 1 and number < last))
        }
        names = [name or ("path" if c == self._path else f"column_{c + 1}") for c, name in enumerate(sheet.names)]
        names = [f"{name}_{c + 1}" if name in names[:c] else name for c, name in enumerate(names)]
        frame = pd.DataFrame(list(rows.values()), columns=names, dtype=str)
        return frame.assign(__photo__=[found.get(number, "") for number in rows])

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise type(error)(f"{self.file or 'The DataFrame'} {error}") from error

    def _columns(self, source: Source, unlabelled: bool) -> tuple[Sheet, Columns]:
        if self.is_sheet and (self._options.label_col is None or word(str(self._options.label_col)) not in self._words):
            sheet, labels = self._filled_in(source)
            return sheet, Columns(sheet, self._path, DataOptions(), labels)
        sheet = self._with_other_half(source)
        none = pd.Series("", sheet.rows.index)
        try:
            return sheet, Columns(sheet, self._path, self._options, none if self._options.label_pattern else None)
        except NoLabelsError:
            if not unlabelled:
                raise
            return sheet, Columns(sheet, self._path, self._options, none)

    def _filled_in(self, source: Source) -> tuple[Sheet, pd.Series]:
        """The rows of a sheet of `next` or `review` that have a label: their correction, or else their own."""
        rows = self._sheet.rows
        labels = rows[self._words.index("correction")]
        if "label" in self._words:
            labels = labels.mask(labels == "", rows[self._words.index("label")])
        kept = ~labels.str.lower().isin(["", "drop"])
        if not kept.any():
            raise InputError("has no label in its column 'correction'. Write each photo's label there.")
        source.notes.append(f"The column 'correction' labels {kept.sum():,} of the sheet's {len(kept):,} photos.")
        return replace(self._sheet, rows=rows[kept]), labels[kept]

    def _with_other_half(self, source: Source) -> Sheet:
        sheet, file = self._sheet, self.file and other_half(self.file)
        other = grid(rows_of(parse(file)) if file else ()).fillna("")
        if not file or other.empty or other.iat[0, 0] != sheet.names[0] or not other[0].is_unique:
            return sheet
        new = [c for c in other if other.iat[0, c] not in sheet.names]
        added = other.set_index(0)[new].reindex(sheet.rows[0], fill_value="").set_axis(sheet.rows.index)
        source.files.append(file)
        source.notes.append(f"{source.files[0].name} is joined to {file.name} by {sheet.names[0]!r:.60}.")
        rows = pd.concat([sheet.rows, added], axis=1, ignore_index=True)
        paths = [c for c in rows if c >= len(sheet.names) and is_photo(rows[c].iloc[0])]
        self._path = paths[0] if paths and self._options.path_col is None else self._path
        self._sheet = replace(sheet, names=sheet.names + other.iloc[0][new].tolist(), rows=rows)
        return self._sheet

    def _split_hints(self, sheet: Sheet) -> list[str]:
        """`test.csv` means the photos in `test/`, where `train/` has some of the same names."""
        return list(splits_named([self.file.stem if self.file else ""]).values()) * len(sheet.rows)

    def _refuse_missing(self, paths: list[str], *, always: bool) -> None:
        """Stop if most photos are missing. Unless `always`, only if none is there and the cause can be told."""
        paths = [path for path in paths if path]
        if sum(map(os.path.isfile, sample := paths[:: len(paths) // 200 + 1])) >= (0.7 * len(sample) if always else 1):
            return
        lost = [path for path in paths if not os.path.isfile(path)]
        if 2 * len(lost) <= len(paths) or (not always and len(lost) < len(paths)):
            return
        mend = mend_for(self._sheet, self._path, self.finder)
        if always or mend:
            raise InputError(
                f"names {len(paths):,} photos, and {len(lost):,} of them were not found, such as {lost[0]:.250}. "
                f"{nearest(lost[0], self.finder)} "
                + (mend or "Mend the names, or give the photos' folder with --root (root=).")
            )
