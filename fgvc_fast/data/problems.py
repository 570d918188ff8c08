"""What can be wrong with a table of usable photos, each finding named by file or row."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Problem:
    """Something to know about one file."""

    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def named(rows: pd.DataFrame, reasons: str | pd.Series) -> list[Problem]:
    """A problem for each row, with its row number where it came from a table."""
    rows = rows.assign(reason=reasons if isinstance(reasons, str) else reasons.reindex(rows.index))
    return [
        Problem(path, f"{reason} (row {row})" if row else reason)
        for path, reason, row in zip(rows.path, rows.reason, rows.row, strict=True)
    ]


def two_labels(table: pd.DataFrame) -> list[Problem]:
    """Photos whose content appears earlier under another label."""
    rows = _beside_first(table, "picture")
    rows = rows[rows.label != rows.label_first]
    return named(rows, "two labels: '" + rows.label + "' here, '" + rows.label_first + "' as " + rows.path_first)


def across_splits(table: pd.DataFrame) -> list[Problem]:
    """Photos, and groups, that a given split puts on two sides."""
    table = table.sort_values("split", key=lambda split: split.map({"train": 0, "valid": 1, "test": 2}), kind="stable")
    copies = _beside_first(table, "picture")
    copies = copies[copies.split != copies.split_first]
    groups = _beside_first(table[table.group != ""], "group")
    groups = groups[groups.split != groups.split_first].drop_duplicates("group")
    likeness = (copies.digest == copies.digest_first).map({True: "identical to", False: "a near copy of"}).astype(str)
    original = " the " + copies.split_first + " photo " + copies.path_first
    return [
        *named(copies, "duplicate: this " + copies.split + " photo is " + likeness + original),
        *named(groups, "group '" + groups.group + "' is in both " + groups.split_first + " and " + groups.split),
    ]


def rare_classes(table: pd.DataFrame) -> list[Problem]:
    """Classes with a single photo, and classes that training never sees."""
    trained = table.split.isin(["train", ""])
    known = table.label.isin(table.label[trained].unique())
    fitted = table[known & (table.split != "test")]
    single = fitted[~fitted.label.duplicated(keep=False)]
    unseen = table[~known]
    fates = unseen.split.map({"valid": "it is left out of valid", "test": "this test photo cannot be got right"})
    return [
        *named(single, "class '" + single.label + "' has only one photo: it is trained on, but not validated"),
        *named(unseen, "class '" + unseen.label + "' has no training photo: " + fates.astype(str)),
    ]


def doubtful_labels(table: pd.DataFrame) -> list[Problem]:
    """Labels that look like a list of other labels, or differ from another only in letter case."""
    firsts = table.drop_duplicates("label")
    labels = set(firsts.label)
    words = firsts.label.map(re.compile(r"[ ,;|]+").split)
    lists = firsts[np.array([len(parts) > 1 and labels.issuperset(parts) for parts in words], bool)]
    twins = _beside_first(firsts.assign(folded=firsts.label.str.casefold()), "folded")
    return [
        *named(lists, "'" + lists.label + "' looks like several labels, and is taken as one class of its own"),
        *named(twins, "'" + twins.label + "' and '" + twins.label_first + "' are taken as two classes"),
    ]


def _beside_first(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """The rows that repeat a value of `column`, joined to the first row that had it."""
    repeats = table.duplicated(column)
    firsts = table.loc[~repeats, [column, "path", "label", "split", "digest"]].set_index(column, drop=False)
    return table[repeats].join(firsts.add_suffix("_first"), on=column)
