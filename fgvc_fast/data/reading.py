"""What reading a source gives, and joining several into one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fgvc_fast.data.problems import Problem


@dataclass
class Source:
    """A source as read, before any photo is opened.

    `table` is laid out by `rows.make_table`. `notes` say in a line each how it was read. `ranks` maps a rank to each
    label's taxon, lowest rank first. `files` are the label files and archives that were read.
    """

    name: str
    folder: Path | None
    table: pd.DataFrame
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ranks: dict[str, dict[str, str]] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)

    @property
    def labels(self) -> set[str]:
        """The labels that are given."""
        return set(self.table.label.unique()) - {""}


def join(parts: Sequence[Source], splits: Sequence[str]) -> Source:
    """The rows of all parts under the first one's name. A row that gives no split takes that of its part."""
    tables = [
        part.table.assign(split=part.table.split.replace("", split)) for part, split in zip(parts, splits, strict=True)
    ]
    return Source(
        parts[0].name,
        parts[0].folder,
        pd.concat([table for table in tables if len(table)] or tables, ignore_index=True),
        [problem for part in parts for problem in part.problems],
        list(dict.fromkeys(note for part in parts for note in part.notes)),
        files=[file for part in parts for file in part.files],
    )
