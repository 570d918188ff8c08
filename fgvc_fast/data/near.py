"""Which fingerprints are of one picture.

Closeness alone cannot say: two ships before one fixed camera are closer than a bird and its cropped copy. So a pair
must also be several times closer than the photo is to its crowd: photos of other classes, and neighbours too many
to be one burst.
"""

import numpy as np

from fgvc_fast.data.fingerprints import busyness, colour_gaps, distances, have_edges, on_plain_backgrounds, outlines
from fgvc_fast.data.neighbours import members, nearest

# The largest distances in brightness between copies. The less there is around the subject, the closer they must be:
# two aircraft of one type in a clear sky differ by 0.03, and two specimens of one outline by 0.01.
NEAR_WHEN_BUSY, NEAR_WHEN_QUIET, NEAR_EXACT = 0.12, 0.02, 0.005
_BUSY = 0.4
SAME_RED, SAME_COLOUR = 0.03, 5  # what else makes a copy near exact, as one under another label must be
# How many times closer than the crowd: in brightness alone, as a recoloured copy can be, or with redness.
CLOSER, CLOSER_UNDER_TWO_LABELS = (8, 4), (np.inf, 20)
CROWD = 32  # neighbours, of which three quarters may be copies
_LEAST_CROWD = 8
_LEAST_LIKENESS = 0.4  # of two outlines that are worth aligning
_FAR = 2  # the distance of a crowd that is not there
_NOISE = 1e-4  # in a distance


def near_pairs(prints: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """K x 2 rows that are copies of each other, the first of each among the rows `asked`. Label 0 is unknown."""
    usable = np.flatnonzero(have_edges(prints))
    prints, labels, asked = prints[usable], labels[usable], np.flatnonzero(np.isin(usable, asked))
    if len(usable) < 2 or not len(asked):
        return np.empty((0, 2), int)
    vectors = outlines(prints)
    around = np.full((len(prints), CROWD), -1)
    around[asked] = nearest(vectors, asked, CROWD)

    pairs = _candidates(vectors, labels, around)
    gaps = distances(prints, pairs, limit=1.5 * NEAR_WHEN_BUSY)
    pairs, gaps = pairs[gaps[:, 0] < NEAR_WHEN_BUSY], gaps[gaps[:, 0] < NEAR_WHEN_BUSY]
    two_labels = _differ(*labels[pairs.T])
    close = np.where(two_labels, _near_exact(prints, pairs, gaps), gaps[:, 0] < _limits(prints)[pairs].max(1))
    pairs, gaps, two_labels = pairs[close], gaps[close], two_labels[close]

    rows, first, which = np.unique(pairs[:, 0], return_index=True, return_inverse=True)
    classes = np.where(labels[rows] != 0, labels[rows], labels[pairs[first, 1]])
    crowds = _crowd_distances(prints, rows, around[rows], _differ(classes[:, None], labels[around[rows]]))
    # Squared under two labels: in a dense crowd, what tells classes apart is as small as what compression changes.
    crowds = crowds[which]
    limits = np.where(two_labels[:, None], crowds**2 / CLOSER_UNDER_TWO_LABELS, crowds / CLOSER)
    return usable[pairs[(_measures(gaps) + _NOISE < limits).any(1)]]


def _limits(prints: np.ndarray) -> np.ndarray:
    """How far a copy of each photo can be."""
    busy = np.concatenate([busyness(part) for part in np.array_split(prints, 1 + len(prints) // 10_000)])
    limits = (NEAR_WHEN_BUSY * busy / _BUSY).clip(NEAR_WHEN_QUIET, NEAR_WHEN_BUSY)
    return np.where(on_plain_backgrounds(prints), NEAR_EXACT, limits)


def _candidates(vectors: np.ndarray, labels: np.ndarray, around: np.ndarray) -> np.ndarray:
    """Each asked row with its nearest few of all, and of its own class, where a shifted copy is easier to find."""
    asked = around[:, 0] >= 0
    found = around[:, :6].copy()
    for label, rows in members(labels):
        if label and asked[rows].any():
            own = nearest(vectors[rows], np.flatnonzero(asked[rows]), 4)
            found[rows[asked[rows]], 2:] = np.where(own >= 0, rows[own], -1)
    found.sort(1)
    fresh = np.diff(found, axis=1, prepend=-1) > 0
    for column, others in zip(fresh.T, found.T, strict=True):
        column &= np.einsum("nd,nd->n", vectors, vectors[others]) > _LEAST_LIKENESS
    return np.column_stack([np.nonzero(fresh)[0], found[fresh]])


def _crowd_distances(prints: np.ndarray, rows: np.ndarray, around: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """How close to each row photos come that are no copies of it: the second closest, since one may be mislabelled."""
    sizes = (around >= 0).sum(1, keepdims=True)
    far = (np.arange(CROWD) == sizes[:, :, None] * np.array([[2], [3], [4]]) // 4 - 1).any(1) & (sizes >= _LEAST_CROWD)
    rivals = rivals & (around >= 0)
    chosen = far | (rivals & (rivals.cumsum(1) <= 3))
    pairs = np.column_stack([rows[np.nonzero(chosen)[0]], around[chosen]])
    gaps = distances(prints, pairs)
    gaps[_near_exact(prints, pairs, gaps) & ~far[chosen]] = np.inf  # a copy under another label
    table = np.full((*around.shape, 2), _FAR, np.float32)
    table[chosen] = _measures(gaps).clip(max=_FAR)
    return np.sort(table, 1)[:, 1]


def _measures(gaps: np.ndarray) -> np.ndarray:
    """The distance in brightness, and that in brightness and redness together."""
    return gaps.cumsum(1)


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first != second) & (first != 0) & (second != 0)


def _near_exact(prints: np.ndarray, pairs: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    return (gaps < [NEAR_EXACT, SAME_RED]).all(1) & (colour_gaps(prints, pairs) <= SAME_COLOUR)
