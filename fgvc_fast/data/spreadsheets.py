"""Text tables, workbooks and DataFrames become a grid of text, with nothing taken for a number or a missing value."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import charset_normalizer
import pandas as pd

from fgvc_fast.data.folders import is_photo
from fgvc_fast.data.limits import MAX_CELLS, MAX_ROWS, MAX_TABLE_BYTES
from fgvc_fast.errors import InputError

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm"})
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_FIXED_FORMAT = re.compile(r"0+(?:\.(0+))?")


def read_cells(path: Path, sheet: str | None = None) -> pd.DataFrame:
    """Every row that is not empty, header and titles too, indexed by row number. Short rows end in NaN."""
    try:
        _check_size(path.stat().st_size)
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return _read_workbook(path, sheet)
        return _read_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from error


def frame_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """The same grid for a DataFrame, with its column names as row 0."""
    if frame.index.name or not pd.api.types.is_numeric_dtype(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    _check_shape(*frame.shape)
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    return _grid(enumerate([_text(value) for value in row] for part in ([frame.columns], rows) for row in part))


def _check_size(size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(f"holds {size / 1e6:,.0f} MB, and the limit is {MAX_TABLE_BYTES / 1e6:,.0f} MB. Use a part.")


def _check_shape(rows: int, columns: int = 1) -> None:
    if rows > MAX_ROWS or rows * columns > MAX_CELLS:
        raise InputError(f"is over the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells. Use a part of it.")


def _grid(rows: Iterable[tuple[int, list[str]]]) -> pd.DataFrame:
    kept, width = {}, 0
    for number, row in rows:
        width = max(width, len(row))
        _check_shape(number, width)
        cells = tuple(map(str.strip, row))
        if any(cells):
            kept[number] = cells
    padded = [cells + (None,) * (width - len(cells)) for cells in kept.values()]
    return pd.DataFrame(padded, index=list(kept), dtype=str)


def _read_text(content: bytes) -> pd.DataFrame:
    _check_shape(max(content.count(b"\n"), content.count(b"\r")))
    match = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    text = "\0" if match is None else str(match).lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise InputError("is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8 or xlsx.")
    stated = _SEP_LINE.match(text)
    text = text[stated.end() :] if stated else text
    separator = stated[1] if stated else _separator(text[:100_000].splitlines()[:200])
    _check_shape(1, text.count(separator or " "))
    return _grid(_delimited(text, separator) if separator else _spaced(text.splitlines()))


def _separator(lines: list[str]) -> str | None:
    """The separator that sets photo names apart in most lines, then the one that gives the most even rows."""

    def score(separator: str) -> tuple[int, int]:
        rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines]
        rows = [row for row in rows if len(row) > 1]
        if 2 * len(rows) < len(lines):
            return 0, 0
        named = sum(any(is_photo(cell.strip()) for cell in row) for row in rows)
        return named, max(Counter(map(len, rows)).values(), default=0)

    lines = [line for line in lines if line.strip()]
    lines = [line for line in lines if re.search(r"\.\w{3,4}\b", line)] or lines
    best = max("\t;|,", key=score)
    return best if any(score(best)) else None


def _delimited(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    # Padding after a closing quote is harmless, but the strict reader, which catches unclosed quotes, refuses it.
    text = re.sub(rf'" +(?=[{re.escape(separator)}\r\n]|$)', '"', text)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    number = 0
    try:
        for number, row in enumerate(reader, 1):
            yield number, row
    except csv.Error as error:
        raise InputError(f"row {number + 1} has a stray or unclosed quote ({error}). Mend that row.") from error


def _spaced(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """A list of photo names, or lines such as `photo.jpg label`."""
    filled = [line for line in lines if line.strip()]
    if 2 * sum(is_photo(line.strip('" ')) for line in filled) >= len(filled):
        return enumerate(([line.strip('" ')] for line in lines), 1)
    even = len({len(line.split()) for line in filled}) == 1
    return enumerate((line.split(maxsplit=-1 if even else 1) for line in lines), 1)


def _read_workbook(path: Path, name: str | None) -> pd.DataFrame:
    import openpyxl  # slow to import, and rarely needed

    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
            _check_size(sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
            sheet = _choose_sheet(openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets, name)
            return _grid(_sheet_rows(sheet)).fillna("")
    except (zipfile.BadZipFile, KeyError, ParseError) as error:
        raise InputError("is damaged, locked by a password or not xlsx. Save it again as xlsx or CSV.") from error


def _choose_sheet(sheets: list[Any], name: str | None) -> Any:
    """The sheet asked for, else the only visible one that names photos, else the only one with a table."""
    if name is None:
        heads = {s: [row for _, row in islice(_sheet_rows(s), 100)] for s in sheets if s.sheet_state == "visible"}
        found = (
            [sheet for sheet, rows in heads.items() if any(is_photo(cell) for row in rows for cell in row)]
            or [sheet for sheet, rows in heads.items() if sum(sum(map(bool, row)) > 1 for row in rows) > 1]
            or sheets[:1]
        )
    else:
        found = [sheet for sheet in sheets if sheet.title.casefold() == name.casefold()]
    if len(found) != 1:
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise InputError(f"has the sheets {titles}. Name the one to read with --sheet (sheet=).")
    return found[0]


def _sheet_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs record a wrong extent
    return enumerate(([_text(cell.value, cell.number_format) for cell in row] for row in sheet.iter_rows()), 1)


def _text(value: object, number_format: str | None = None) -> str:
    """A value as it was shown: 7 in the format `000` is 007, and 3.0 is 3."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if fixed := _FIXED_FORMAT.fullmatch(number_format or ""):
            shown = f"{value:0{len(fixed[0])}.{len(fixed[1] or '')}f}"
            if float(shown) == value:
                return shown
        return str(value).removesuffix(".0")
    return "" if value is None else str(value)
