"""The higher ranks of each label, such as its genus and family."""

import pandas as pd

from fgvc_fast.data.rows import RANK
from fgvc_fast.errors import InputError


def take_ranks(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, dict[str, str]]]:
    """The table without its columns of taxa, and for each of them every label's taxon. Empty cells say nothing."""
    ranks = {}
    for column in [name for name in table if name.startswith(RANK)]:
        rank = column.removeprefix(RANK)
        rows = table[(table.label != "") & (table[column].fillna("") != "")].drop_duplicates(["label", column])
        for _, second in rows[rows.label.duplicated()].head(1).iterrows():
            first = rows[rows.label == second.label].iloc[0]
            raise InputError(
                f"Row {second.row} ({second.path}) puts {second.label!r:.60} in the {rank} {second[column]!r:.60}, "
                f"but row {first.row} in {first[column]!r:.60}. For --ranks (ranks=), give each label one {rank}."
            )
        ranks[rank] = dict(zip(rows.label, rows[column], strict=True))
    return table.drop(columns=[RANK + rank for rank in ranks]), ranks
