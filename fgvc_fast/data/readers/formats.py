"""Which reader takes which file."""

from pathlib import Path

import pandas as pd

from fgvc_fast.data.cells import Rows, check_shape
from fgvc_fast.data.readers.cvat import read_cvat
from fgvc_fast.data.readers.frame import frame_rows
from fgvc_fast.data.readers.json_files import read_json, read_json_lines
from fgvc_fast.data.readers.parquet import read_parquet
from fgvc_fast.data.readers.text import read_text
from fgvc_fast.data.readers.workbook import read_workbook
from fgvc_fast.errors import InputError

_WORKBOOKS = (".xlsx", ".xlsm")
_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], read_text),
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
    ".json": read_json,
    ".parquet": read_parquet,
    ".xml": read_cvat,
}
TABLE_SUFFIXES = frozenset([*_READERS, *_WORKBOOKS])
UNREAD_TABLES = {
    **dict.fromkeys([".xls", ".xlsb", ".ods", ".numbers"], "Save it as xlsx or CSV."),
    **dict.fromkeys([".pkl", ".pickle"], "A pickle can run code; if you trust it, give pandas.read_pickle of it."),
    **dict.fromkeys([".arrow", ".feather", ".tfrecord", ".mat"], "Save it as parquet or CSV."),
}


def is_table(path: str | Path) -> bool:
    """Whether a name is that of a table or a label file."""
    return Path(path).suffix.lower() in TABLE_SUFFIXES


def parse(path: Path, sheet: str | None = None) -> Rows | pd.DataFrame:
    """A DataFrame where the format says which the columns are, and otherwise rows of text."""
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise InputError(
            "is not a folder, a zip or tar, or a table (CSV, TSV, txt, xlsx, parquet, JSON, CVAT XML). "
            + UNREAD_TABLES.get(suffix, "Unpack any other archive first; save any other table as xlsx or CSV.")
        )
    try:
        return read_workbook(path, sheet) if suffix in _WORKBOOKS else _READERS[suffix](path)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error!s:.200}.") from error


def rows_of(content: Rows | pd.DataFrame) -> Rows:
    """What `parse` gives as rows of text, within the limits."""
    for number, row in frame_rows(content) if isinstance(content, pd.DataFrame) else content:
        check_shape(number, len(row))
        yield number, row
