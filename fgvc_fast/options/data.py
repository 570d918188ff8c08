"""Options for reading a source."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from fgvc_fast.errors import InputError
from fgvc_fast.options.fields import check_values, option


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read a source. Each column is found by itself unless it is ambiguous."""

    path_col: str | None = option(None, "the column of photo paths: its header, or its position from 1")
    label_col: str | None = option(None, "the column of labels, or comma-separated columns that each mark one class")
    split_col: str | None = option(None, "the column that says train, valid or test")
    group_col: str | None = option(None, "a column (one animal, one camera) whose rows stay on one side of the split")
    box_cols: str | None = option(
        None,
        "four comma-separated columns: left, top, right, bottom; for scoring, and for --box-hints",
    )
    root: str | None = option(None, "the folder or archive that holds the photos, when it is not the table's own")
    sheet: str | None = option(None, "the sheet of a workbook, when several hold tables")
    label_pattern: str | None = option(
        None, "a regular expression whose first group is the label, searched for in each photo's name or path"
    )
    corrections: str | None = option(
        None, "a sheet of path,correction to apply over the source, which is not edited: a label, or drop"
    )
    ranks: str | None = option(None, "comma-separated columns of higher ranks, lowest first, such as genus,family")
    valid_pct: float | None = option(
        None, "the share held out for validation where no valid split is given", least=0, most=1
    )

    def __post_init__(self) -> None:
        check_values(self)
        if self.label_pattern is not None and self.label_col is not None:
            raise InputError("Give either --label-pattern (label_pattern=) or --label-col (label_col=), not both.")
        if self.valid_pct in (0, 1):
            raise InputError(f"--valid-pct (valid_pct=) is {self.valid_pct:g}. Set it between 0 and 1, such as 0.2.")


class DataKeywords(TypedDict, total=False):
    """`DataOptions` as keywords, for type checkers."""

    path_col: str | None
    label_col: str | None
    split_col: str | None
    group_col: str | None
    box_cols: str | None
    root: str | Path | None
    sheet: str | None
    label_pattern: str | None
    corrections: str | Path | None
    ranks: str | Sequence[str] | None
    valid_pct: float | None
