"""Every table becomes a grid of text, with nothing taken for a number or a missing value."""

import re
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pandas as pd

from fgvc_fast.data.limits import MAX_CELLS, MAX_ROWS, MAX_TABLE_BYTES
from fgvc_fast.errors import InputError

Rows: TypeAlias = Iterable[tuple[int, list[str]]]  # each with its number, as a spreadsheet shows it
_FIXED_FORMAT = re.compile(r"0+(?:\.(0+))?")


def check_size(size: int) -> None:
    """Refuse a file of too many bytes."""
    if size > MAX_TABLE_BYTES:
        raise InputError(f"holds {size / 1e6:,.0f} MB, and the limit is {MAX_TABLE_BYTES / 1e6:,.0f} MB. Use a part.")


def check_shape(rows: int, columns: int = 1) -> None:
    """Refuse a table of too many rows or cells."""
    if rows > MAX_ROWS or rows * columns > MAX_CELLS:
        raise InputError(f"is over the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells. Use a part of it.")


def grid(rows: Rows) -> pd.DataFrame:
    """Every row that is not empty, header and titles too, indexed by row number. Short rows end in NaN."""
    kept, width = {}, 0
    for number, row in rows:
        width = max(width, len(row))
        check_shape(number, width)
        cells = tuple(map(str.strip, row))
        if any(cells):
            kept[number] = cells
    padded = [cells + (None,) * (width - len(cells)) for cells in kept.values()]
    return pd.DataFrame(padded, index=list(kept), dtype=str)


def as_text(value: object, number_format: str | None = None) -> str:
    """A value as it was shown: 7 in the format `000` is 007, and 3.0 is 3."""
    if isinstance(value, list | np.ndarray):  # a label is often a list of one; a long list is an embedding
        return "; ".join(map(as_text, value)) if np.iterable(value) and len(value) < 10 else ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if fixed := _FIXED_FORMAT.fullmatch(number_format or ""):
            shown = f"{value:0{len(fixed[0])}.{len(fixed[1] or '')}f}"
            if float(shown) == value:
                return shown
        return str(value).removesuffix(".0")
    return "" if value is None else str(value)
