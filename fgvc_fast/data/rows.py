"""The table that every source becomes, and the spelling of its labels and splits."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

BOX = ["x0", "y0", "x1", "y1"]
SPLITS = ("train", "valid", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval", "trn"], "train"),
    **dict.fromkeys(["valid", "val", "validation", "validate", "dev"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_SPLIT_NAME = re.compile(r"(?:images?|seg)?[ _-]?([a-z]+?)[ _-]?(?:set|data|images?|imgs?|photos)?")


def clean(text: str) -> str:
    """One spelling for text that looks the same: composed accents, single spaces, none at the ends."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").split())


def split_named(name: str) -> str:
    """The split that a folder's name or a cell means (`Val`, `train_images`), or "" if it means none."""
    match = _SPLIT_NAME.fullmatch(clean(name).lower())
    return _SPLIT_WORDS.get(match[1], "") if match else ""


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

    An empty label, split or group means that none is given. `boxes` is N x 4: left, top, right and bottom in the
    stored pixels. `row` is the row of the user's table, for messages, or 0.
    """
    table = pd.DataFrame({"path": list(paths), "label": [clean(label) for label in labels]}, dtype=str)
    for name, values in (("split", split), ("group", group)):
        table[name] = pd.Series(values if isinstance(values, str) else list(values), index=table.index, dtype=str)
    table[BOX] = np.broadcast_to(np.asarray(boxes, float), (len(table), 4))
    return table.assign(trim=trim, row=np.broadcast_to(np.asarray(row), len(table)))
