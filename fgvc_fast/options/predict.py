"""Options for predicting."""

from dataclasses import dataclass, field, fields, make_dataclass
from os import PathLike
from pathlib import Path
from typing import TypedDict

from fgvc_fast.errors import InputError
from fgvc_fast.options.data import DataOptions
from fgvc_fast.options.fields import check_values, flag, option


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """What a prediction holds beyond the first label, and where it goes."""

    top_k: int = option(1, "add the next likeliest classes as label_2, confidence_2 and so on", least=1)
    embeddings: bool = option(False, "add each photo's feature vector")
    equal_shares: bool = option(False, "take all classes to be equally common, not as common as in the training data")
    pool_by: str | None = option(None, "a table's column that names observations: an observation's rows get one answer")
    out: str | None = option(None, "a .csv, .tsv or .xlsx to write; if stopped, the same call goes on where it was")
    overwrite: bool = option(False, "replace a table that this run did not write, or that was edited since")
    sort_into: str | None = option(None, "copy the photos into this folder: a subfolder a label, _unsure and _unknown")
    batch_size: int | None = option(None, "photos in a batch; 32 on a GPU and 4 on a CPU by default", least=1)

    def __post_init__(self) -> None:
        check_values(self)
        for name, place in (("out", self.out), ("sort_into", self.sort_into)):
            if place is not None and not (place and isinstance(place, str | PathLike)):
                raise InputError(f"{flag(name)} ({name}=) is {place!r:.60}. Set it to a path.")
        if self.overwrite and self.out is None:
            raise InputError("--overwrite (overwrite=True) is for the table of --out (out=), and none is named.")


# The part of `DataOptions` that a table without labels has a use for.
PathOptions = make_dataclass(
    "PathOptions",
    [
        (spec.name, spec.type, field(default=spec.default, metadata=spec.metadata))
        for spec in fields(DataOptions)
        if spec.name in ("path_col", "root", "sheet")
    ],
    namespace={"__doc__": "How to read a table of paths."},
)


class PredictKeywords(TypedDict, total=False):
    """`PredictOptions` and `PathOptions` as keywords, for type checkers."""

    top_k: int
    embeddings: bool
    equal_shares: bool
    pool_by: str | None
    out: str | Path | None
    overwrite: bool
    sort_into: str | Path | None
    batch_size: int | None
    path_col: str | None
    root: str | Path | None
    sheet: str | None
