"""Writing tables that will be opened in a spreadsheet."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from fgvc_fast.files import replacing

# Text that a spreadsheet would run or rewrite. A plain whole number shows as itself, so it is left alone.
_REWRITTEN = "|".join(
    [
        r"[\s=+\-@].*",  # formulas
        r"0\d+|\d{12,}|\d*[.,]\d*0|0\d+[.,]\d+|[.,]\d+|[\d.]+e[+-]?\d+",  # numbers that lose digits
        r"\d{1,2}[-/:]\d{1,2}(?:[-/:]\d{1,4})?|\d{4}[-/]\d{1,2}(?:[-/]\d{1,2})?",  # dates and times
        r"(?:jan|feb|mar|march|apr|may|jun|jul|aug|sep|sept|oct|nov|dec)[- ]?\d{1,2}",
    ]
)


def write_csv(frames: Iterable[pd.DataFrame], file: str | Path) -> int:
    """Write frames as one UTF-8 CSV and count its rows. Text a spreadsheet would alter gets an apostrophe."""
    rows = 0
    with (
        replacing(file) as partial,
        open(partial, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream,
    ):
        for frame in frames:
            for name in frame.select_dtypes(["object", "str"]):
                frame = frame.assign(
                    **{name: frame[name].astype(object).replace(rf"(?is)^({_REWRITTEN})$", r"'\1", regex=True)}
                )
            frame.to_csv(stream, header=not rows, index=False, float_format="%.6g")
            rows += len(frame)
    return rows


def embeddings_as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """A frame of predictions with each embedding, if it has them, as one cell holding a JSON list."""
    if "embedding" not in frame:
        return frame
    cells = frame.embedding.map(lambda vector: f"[{','.join(f'{value:.5g}' for value in vector)}]", na_action="ignore")
    return frame.assign(embedding=cells)
