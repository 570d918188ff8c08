"""Excel workbooks."""

import warnings
import zipfile
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from fgvc_fast.data.cells import Rows, as_text, check_shape, check_size
from fgvc_fast.data.folders import is_photo
from fgvc_fast.errors import InputError


def read_workbook(path: Path, name: str | None) -> Rows:
    """The rows of one sheet down to the last that is filled, all of one length."""
    import openpyxl  # slow to import, and rarely needed

    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
            check_size(sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
            sheet = _choose_sheet(openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets, name)
            rows, width = [], 1
            for number, row in _sheet_rows(sheet):
                check_shape(number, width := max(width, len(row)))
                rows.append(row)
    except (zipfile.BadZipFile, KeyError, ParseError) as error:
        raise InputError("is damaged, locked by a password or not xlsx. Save it again as xlsx or CSV.") from error
    while rows and not any(rows[-1]):
        rows.pop()
    return enumerate((row + [""] * (width - len(row)) for row in rows), 1)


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
        raise InputError(f"has the sheets {titles:.500}. Name the one to read with --sheet (sheet=).")
    return found[0]


def _sheet_rows(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some programs record a wrong extent
    return enumerate(([as_text(cell.value, cell.number_format) for cell in row] for row in sheet.iter_rows()), 1)
