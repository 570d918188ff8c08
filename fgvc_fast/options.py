"""Options outside the recipe. Each field is both a keyword argument and a command-line flag."""

from dataclasses import dataclass, field
from typing import Any


def option(default: Any, about: str, *, choices: tuple[str, ...] | None = None) -> Any:
    """A dataclass field that carries its own help text."""
    return field(default=default, metadata={"about": about, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read a label table. Each column is found by itself unless it is ambiguous."""

    path_col: str | None = option(None, "the column of photo paths: its header, or its position from 1")
    label_col: str | None = option(None, "the column of labels")
    split_col: str | None = option(None, "the column that says train, valid or test")
    group_col: str | None = option(None, "a column (one animal, one camera) whose rows stay on one side of the split")
    box_cols: str | None = option(None, "four comma-separated columns: left, top, right, bottom; used only to score boxes")
    root: str | None = option(None, "the folder that holds the photos, when it is not the table's own")
    sheet: str | None = option(None, "the sheet of a workbook, when several hold tables")
