"""Options for reading a source."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from fgvc_fast.options.fields import option


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read a label table. Each column is found by itself unless it is ambiguous."""

    path_col: str | None = option(None, "the column of photo paths: its header, or its position from 1")
    label_col: str | None = option(None, "the column of labels")
    split_col: str | None = option(None, "the column that says train, valid or test")
    group_col: str | None = option(None, "a column (one animal, one camera) whose rows stay on one side of the split")
    box_cols: str | None = option(
        None, "four comma-separated columns: left, top, right, bottom; used only to score boxes"
    )
    root: str | None = option(None, "the folder that holds the photos, when it is not the table's own")
    sheet: str | None = option(None, "the sheet of a workbook, when several hold tables")


class DataKeywords(TypedDict, total=False):
    """`DataOptions` as keywords, for type checkers."""

    path_col: str | None
    label_col: str | None
    split_col: str | None
    group_col: str | None
    box_cols: str | None
    root: str | Path | None
    sheet: str | None
