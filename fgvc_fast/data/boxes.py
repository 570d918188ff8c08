"""Boxes as annotated, in upright pixels, become fractions of the trimmed photo."""

import numpy as np
import pandas as pd

from fgvc_fast.data.rows import BOX


def box_fractions(table: pd.DataFrame) -> np.ndarray:
    """N x 4 clipped fractions for a verified table; NaN where there is no box, or none of it is in the photo."""
    boxes = table[BOX].to_numpy(float, copy=True)
    sizes = table[["width", "height", "width", "height"]].to_numpy(float)
    if not (boxes > 1).any():  # fractions of the photo before its trim
        boxes *= sizes + table[["trim"]].to_numpy(float) * [0, 1, 0, 1]
    boxes = (boxes / sizes).clip(0, 1)
    boxes[~(boxes[:, 2:] > boxes[:, :2]).all(axis=1)] = np.nan
    return boxes
