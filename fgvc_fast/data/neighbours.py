"""Nearest neighbours in about linear time: an inverted file over k-means cells.

Trees and hash tables of fixed shape degrade to comparing every pair when all photos share a background. Cells drawn
from the data are as fine as the data is dense.
"""

import numpy as np

_CELL = 256  # vectors in a cell, on average
_PROBES = 12  # cells that a vector is compared with
_BLOCK = 4_000_000  # distances held at a time


def nearest(vectors: np.ndarray, asked: np.ndarray, count: int) -> np.ndarray:
    """For each of the rows `asked`, up to `count` other rows, nearest first. -1 fills what is left."""
    if min(len(vectors), len(asked)) <= _CELL * _PROBES:
        found = _search(vectors[asked], vectors, count + 1)[0]
    else:
        found = _search_cells(vectors[asked], vectors, count + 1)
    found = np.pad(found, [(0, 0), (0, count + 1 - found.shape[1])], constant_values=-1)
    return np.take_along_axis(found, np.argsort(found == asked[:, None], axis=1, kind="stable"), 1)[:, :count]


def _search_cells(queries: np.ndarray, vectors: np.ndarray, count: int) -> np.ndarray:
    centres = vectors[::_CELL].copy()
    for _ in range(2):
        for cell, rows in members(_search(vectors, centres, 1)[0][:, 0]):
            centres[cell] = vectors[rows].mean(0)
    cells = dict(members(_search(vectors, centres, 1)[0][:, 0]))
    found, gaps = np.full((len(queries), count), -1), np.full((len(queries), count), np.inf, np.float32)
    for cell, probes in members(_search(queries, centres, _PROBES)[0].ravel()):
        if cell in cells:
            rows, inside = probes // _PROBES, cells[cell]
            more, more_gaps = _search(queries[rows], vectors[inside], count)
            best, gaps[rows] = _least(np.hstack([gaps[rows], more_gaps]), count)
            found[rows] = np.take_along_axis(np.hstack([found[rows], inside[more]]), best, 1)
    return found


def members(codes: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each value with the positions that hold it."""
    order = np.argsort(codes, kind="stable")
    values, starts = np.unique(codes[order], return_index=True)
    return list(zip(values.tolist(), np.split(order, starts)[1:], strict=True))


def _search(queries: np.ndarray, vectors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The exact nearest rows, and their squared distances."""
    mean = vectors.mean(0)  # taken off, or float32 could not tell close vectors apart
    vectors, step = vectors - mean, max(1, _BLOCK // len(vectors))
    lengths, parts = np.square(vectors).sum(1), []
    for block in np.split(queries - mean, range(step, len(queries), step)):
        rows, gaps = _least(lengths - 2 * block @ vectors.T, count)
        parts.append((rows, gaps + np.square(block).sum(1, keepdims=True)))
    return np.vstack([rows for rows, _ in parts]), np.vstack([gaps for _, gaps in parts])


def _least(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns of each row's least values in rising order, and those values."""
    columns = np.argpartition(values, min(count, values.shape[1]) - 1, axis=1)[:, :count]
    columns = np.take_along_axis(columns, np.take_along_axis(values, columns, 1).argsort(1), 1)
    return columns, np.take_along_axis(values, columns, 1)
