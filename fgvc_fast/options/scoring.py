"""Options for the commands that read labelled photos and train nothing."""

from dataclasses import field, fields, make_dataclass
from pathlib import Path

from fgvc_fast.options.data import DataOptions
from fgvc_fast.options.run import ComputeKeywords

# `DataOptions`, less what only training has a use for.
LabelOptions = make_dataclass(
    "LabelOptions",
    [
        (spec.name, spec.type, field(default=spec.default, metadata=spec.metadata))
        for spec in fields(DataOptions)
        if spec.name not in ("valid_pct", "ranks")
    ],
    namespace={"__doc__": DataOptions.__doc__},
)


class PickingKeywords(ComputeKeywords, total=False):
    """`PathOptions` and `ComputeOptions` as keywords, for type checkers."""

    path_col: str | None
    root: str | Path | None
    sheet: str | None


class ScoringKeywords(PickingKeywords, total=False):
    """`LabelOptions` and `ComputeOptions` as keywords, for type checkers."""

    label_col: str | None
    split_col: str | None
    group_col: str | None
    box_cols: str | None
    label_pattern: str | None
    corrections: str | Path | None
