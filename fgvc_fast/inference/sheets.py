"""Writing tables that will be opened in a spreadsheet. Text stays text, and reads back as it was written."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import date, time, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

from fgvc_fast.errors import InputError
from fgvc_fast.files import claim, replacing

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_RUNNABLE = re.compile(r"(?![+-]\d+(\.\d+)?([eE][+-]?\d+)?\Z)'*[=+\-@\t\r]")  # a signed number is no formula
_WORKBOOK_ROWS, _WORKBOOK_CELL = 1_048_575, 32_767  # Excel's limits, less the header

Add = Callable[[pd.DataFrame], None]


@contextmanager
def claim_sheet(path: str | Path, *, inputs: Iterable[object], overwrite: bool, maker: str) -> Iterator[Path]:
    """`files.claim` for a table, which also refuses a suffix that cannot be written."""
    with claim(path, inputs=inputs, overwrite=overwrite, maker=maker) as file:
        _suffix(file)
        yield file


def write_sheet(frames: Iterable[pd.DataFrame], path: str | Path) -> int:
    """Write frames that have the same columns as one CSV, TSV or workbook, by the suffix, and count its rows."""
    rows = 0
    with open_sheet(Path(path)) as add:
        for frame in frames:
            add(frame)
            rows += len(frame)
    return rows


def open_sheet(path: Path) -> AbstractContextManager[Add]:
    """Gives a function that adds a frame's rows. The file appears, whole, when the block ends well."""
    return _workbook(path) if _suffix(path) == ".xlsx" else _text_table(path)


def guarded(value: object) -> object:
    """A cell of a text table: text that a spreadsheet would run gets an apostrophe, which the reader takes off."""
    return f"'{value}" if isinstance(value, str) and _RUNNABLE.match(value) else value


def _suffix(path: Path) -> str:
    if path.suffix.lower() not in (*_SEPARATORS, ".xlsx"):
        raise InputError(f"{path} is no name for a table. End it in .csv, .tsv or .xlsx.")
    return path.suffix.lower()


def _plain(value: object) -> object:
    """A value as a number, a date or text; a vector becomes a JSON list."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f":
        return f"[{','.join(f'{number:.5g}' for number in value.tolist())}]"
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | date | time | timedelta):
        return value
    return str(value).encode(errors="backslashreplace").decode()  # a file's name need not be valid text


def _rows(frame: pd.DataFrame, header: bool) -> list[list[object]]:
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    return [[_plain(value) for value in row] for row in ([frame.columns, *rows] if header else rows)]


@contextmanager
def _text_table(path: Path) -> Iterator[Add]:
    with replacing(path) as partial, open(partial, "w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.writer(stream, delimiter=_SEPARATORS[_suffix(path)])
        yield lambda frame: writer.writerows(map(guarded, row) for row in _rows(frame, header=not stream.tell()))


@contextmanager
def _workbook(path: Path) -> Iterator[Add]:
    from openpyxl import Workbook  # slow to import, and rarely needed
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, Cell, WriteOnlyCell

    book, written = Workbook(write_only=True), list[int]()
    sheet = book.create_sheet()

    def cell(value: object) -> Cell | object:
        if not isinstance(value, str) and getattr(value, "tzinfo", None) is None:  # a workbook has no time zones
            return value
        text = ILLEGAL_CHARACTERS_RE.sub(lambda found: ascii(found[0])[1:-1], str(value))
        if len(text) > _WORKBOOK_CELL:
            raise InputError(f"{path} cannot hold a cell of {len(text):,} characters. Write a .csv instead.")
        made = WriteOnlyCell(sheet, text)
        made.data_type = "s"
        return made

    def add(frame: pd.DataFrame) -> None:
        if sum(written) + len(frame) > _WORKBOOK_ROWS:
            raise InputError(f"{path} cannot hold more than {_WORKBOOK_ROWS:,} rows. Write a .csv instead.")
        for row in _rows(frame, header=not written):
            sheet.append([cell(value) for value in row])
        written.append(len(frame))

    with replacing(path) as partial:
        try:
            yield add
        finally:
            sheet.close()
        book.save(partial)
