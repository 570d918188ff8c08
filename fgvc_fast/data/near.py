"""Which fingerprints are of one picture."""

import numpy as np


def near_pairs(prints: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """K x 2 rows that are copies of each other, the first of each among the rows `asked`."""
    return np.empty((0, 2), int)
