"""The table that every source becomes, and the spelling of its labels and splits."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

BOX = ["x0", "y0", "x1", "y1"]
RANK = "rank "  # begins the name of a column of taxa, until `Source.ranks` is filled
SPLITS = ("train", "valid", "test")
NO_VALUE = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "unknown"]
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval", "trn"], "train"),
    **dict.fromkeys(["valid", "val", "validation", "validate", "dev"], "valid"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout", "unseen"], "test"),
    **dict.fromkeys(["eval", "evaluation"], "eval"),
}
_SPLIT_WORD = re.compile(rf"({'|'.join(_SPLIT_WORDS)})(?:set|data|images?|imgs?|photos|list)?")


def clean(text: str) -> str:
    """One spelling for text that looks the same: composed accents, single spaces, none at the ends."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").split())


def split_named(name: str) -> str:
    """The split that a name mentions (`Val`, `train_mini`, `val2017`, `TestImages`), or "" for none or several."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"(hold|held|train)[ _-](out|val\b)", r"\1\2", spaced))
    found = {_SPLIT_WORDS[match[1]] for word in words if (match := _SPLIT_WORD.fullmatch(word))}
    return found.pop() if len(found) == 1 else ""


def splits_named(names: Iterable[str]) -> dict[str, str]:
    """The split of each name. `eval` is the test split beside a valid one, and else the valid split."""
    splits = {name: split_named(name) for name in names}
    meant = "test" if "valid" in splits.values() else "valid"
    return {name: meant if split == "eval" else split for name, split in splits.items()}


def some(names: Iterable[object], count: int = 4) -> str:
    """The first few of many names, each cut short, for a message."""
    names = list(names)
    rest = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(f"{name!s:.60}" for name in names[:count]) + rest


def look_up(paths: pd.Series, table: pd.DataFrame, column: str) -> pd.Series:
    """What a column of another table says of each photo, or ""."""
    known = dict(zip(table.path, table[column], strict=True))
    return pd.Series([known.get(path, "") for path in paths], paths.index, dtype=str)


def make_table(
    paths: Iterable[str],
    labels: Iterable[str],
    *,
    split: Any = "",
    group: Any = "",
    boxes: Any = np.nan,
    trim: int = 0,
    row: Any = 0,
) -> pd.DataFrame:
    """One row a photo. Each keyword is one value for all rows, or one value a row.

    An empty label, split or group means that none is given. `boxes` is N x 4: left, top, right and bottom in
    upright pixels. `row` is the row of the user's table, for messages, or 0.
    """
    table = pd.DataFrame({"path": list(paths)}, dtype=str)
    for name, values in (("label", map(clean, labels)), ("split", split), ("group", group)):
        table[name] = pd.Series(values if isinstance(values, str) else list(values), index=table.index, dtype=str)
    table[BOX] = np.broadcast_to(np.asarray(boxes, float), (len(table), 4))
    return table.assign(trim=trim, row=np.broadcast_to(np.asarray(row), len(table)))
