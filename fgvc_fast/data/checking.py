"""What `fgvc check` says of a source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.problems import Problem
from fgvc_fast.data.rows import SPLITS
from fgvc_fast.data.sources import Data
from fgvc_fast.options import DataKeywords, DataOptions, sort_options, takes


@dataclass(frozen=True)
class Findings:
    """The usable photos of a source, counted by class and by split, and its problems. It prints as `text`."""

    images: int
    classes: dict[str, int]
    splits: dict[str, int]
    problems: list[Problem]
    trainable: bool
    text: str

    def __repr__(self) -> str:
        return self.text


@takes(DataOptions)
def check(data: Data | Sequence[Data], **options: Unpack[DataKeywords]) -> Findings:
    """Read and verify a source as training would, and say what is in it and what is wrong with it.

    Args:
        data: a folder, a table, a DataFrame, an archive or the name of a data set, or a list of them

    Example:
        found = check("labels.csv")
        assert found.trainable, found.problems
    """
    (reading,) = sort_options(options, DataOptions)
    photos = prepare(data, DataOptions(**reading), strict=False)
    table, problems = photos.table, photos.problems
    counts = table.groupby(["label", "split"]).size().unstack(fill_value=0).rename_axis(index=None, columns=None)
    lines = [counts.to_string()] if len(table) else []
    lines += [f"{photos.summary()}. Problems: {len(problems) or 'none'}.", *map(str, problems)]
    return Findings(
        images=len(table),
        classes={str(label): int(count) for label, count in counts.sum(axis=1).items()},
        splits={split: int((table.split == split).sum()) for split in SPLITS},
        problems=problems,
        trainable=photos.trainable,
        text="\n".join(lines if photos.trainable else [*lines, "This data cannot be trained on as it is."]),
    )
