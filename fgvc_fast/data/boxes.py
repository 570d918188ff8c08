"""Boxes as annotated, in stored pixels, become fractions of the upright, trimmed photo."""

import numpy as np
import pandas as pd

from fgvc_fast.data.rows import BOX


def upright_boxes(table: pd.DataFrame) -> np.ndarray:
    """N x 4 clipped fractions for a verified table; NaN where there is no box, or none of it is in the photo."""
    boxes = table[BOX].to_numpy(float, copy=True)
    orientation = table.orientation.to_numpy()
    width, height, trim = (table[[name]].to_numpy(float) for name in ("width", "height", "trim"))
    swapped = orientation >= 5
    boxes[swapped] = boxes[swapped][:, [1, 0, 3, 2]]
    if not (boxes > 1).any():  # already fractions
        boxes *= np.hstack([width, height, width, height])
    x, y = boxes[:, 0::2], boxes[:, 1::2]  # N x 2 each: the low edge, then the high one
    x = np.where(np.isin(orientation, (2, 3, 6, 7))[:, None], width - x[:, ::-1], x) / width
    y = np.where(np.isin(orientation, (3, 4, 7, 8))[:, None], height - y[:, ::-1], y) / (height - trim)
    boxes = np.stack([x, y], axis=2).reshape(-1, 4).clip(0, 1)
    boxes[~(boxes[:, 2:] > boxes[:, :2]).all(axis=1)] = np.nan
    return boxes
