"""Which fingerprints are of one picture.

Closeness alone cannot say: two ships before one fixed camera are closer than a bird and its cropped copy. So a pair
must also be several times closer than the photo is to its crowd: photos of other classes, and neighbours too many
to be one burst.
"""

import numpy as np

from fgvc_fast.data.fingerprints import (
    TURNS,
    busyness,
    colour_gaps,
    distances,
    have_edges,
    on_plain_backgrounds,
    outlines,
    outlines_of_any_turn,
    turned,
)
from fgvc_fast.data.neighbours import members, nearest

# The largest distances in brightness between copies. The less there is around the subject, the closer they must be:
# two aircraft of one type in a clear sky differ by 0.03, and two specimens of one outline by 0.01.
NEAR_WHEN_BUSY, NEAR_WHEN_QUIET, NEAR_EXACT = 0.12, 0.02, 0.005
_BUSY = 0.4
SAME_RED, SAME_COLOUR = 0.015, 5  # what else makes a copy near exact, as one under another label must be
# How many times closer than the crowd: in brightness alone, as a recoloured copy can be, or with redness.
CLOSER, CLOSER_UNDER_TWO_LABELS = (8, 4), (np.inf, 20)
CROWD = 32  # neighbours, of which three quarters may be copies
_LEAST_CROWD = 8
_LEAST_LIKENESS = 0.4  # of two outlines that are worth aligning
_LEAST_TURNED_LIKENESS = 0.99  # a turned copy is otherwise unchanged; a look-alike that faces the other way is not
_SHARED_BACKGROUND = 0.4  # a crowd's distance in brightness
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

    pairs = _candidates(vectors, labels, asked, around[asked])
    gaps = distances(prints, pairs, limit=1.5 * NEAR_WHEN_BUSY)
    turned_pairs, turned_gaps = _turned_candidates(prints, vectors, labels, asked)
    pairs, gaps = np.vstack([pairs, turned_pairs]), np.vstack([gaps, turned_gaps])
    two_labels = _differ(*labels[pairs.T])
    close = np.where(two_labels, _near_exact(prints, pairs, gaps), gaps[:, 0] < _limits(prints)[pairs].max(1))
    pairs, gaps, two_labels = pairs[close], gaps[close], two_labels[close]

    def stand_out(crowds: np.ndarray) -> np.ndarray:
        # Squared under two labels: in a dense crowd, what tells classes apart is as small as what compression changes.
        limits = np.where(two_labels[:, None], crowds**2 / CLOSER_UNDER_TWO_LABELS, crowds / CLOSER)
        return (_measures(gaps) + _NOISE < limits).any(1)

    rows, first, which = np.unique(pairs[:, 0], return_index=True, return_inverse=True)
    labelled = np.where(labels[rows] != 0, rows, pairs[first, 1])  # an unlabelled photo borrows its match's class
    crowds = _crowd_distances(prints, rows, around[rows], _differ(labels[labelled, None], labels[around[rows]]))
    # On a shared background, a class can be a crowd of its own. Elsewhere, a class of look-alikes is one burst.
    shared = np.unique(which[stand_out(crowds[which]) & (crowds[which, 0] < _SHARED_BACKGROUND)])
    classmates = _classmates(vectors, labels, labelled[shared], CROWD)
    own = _crowd_distances(prints, rows[shared], classmates, np.zeros(classmates.shape, bool))
    crowds[shared] = np.minimum(crowds[shared], own)
    return usable[pairs[stand_out(crowds[which])]]


def _candidates(vectors: np.ndarray, labels: np.ndarray, asked: np.ndarray, around: np.ndarray) -> np.ndarray:
    """Each asked row with its nearest few of all, and of its own class, where a shifted copy is easier to find."""
    others = np.where(labels[asked, None] != 0, _classmates(vectors, labels, asked, 8), around[:, 2:10])
    found = np.sort(np.hstack([around[:, :2], others]), 1)
    worthy = (np.diff(found, axis=1, prepend=-1) > 0) & (_likeness(vectors[asked], vectors, found) > _LEAST_LIKENESS)
    return np.column_stack([asked[np.nonzero(worthy)[0]], found[worthy]])


def _turned_candidates(
    prints: np.ndarray, vectors: np.ndarray, labels: np.ndarray, asked: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs that may be one picture turned or mirrored, with their distances. Under two labels, a 6 is not a 9."""
    found = nearest(outlines_of_any_turn(prints), asked, TURNS)
    usable = (found >= 0) & ~_differ(labels[asked, None], labels[found])
    pairs, gaps = [], []
    for turn in range(1, TURNS):
        others = turned(prints, turn)
        worthy = usable & (_likeness(vectors[asked], outlines(others), found) > _LEAST_TURNED_LIKENESS)
        first, second = asked[np.nonzero(worthy)[0]], found[worthy]
        pairs.append(np.column_stack([first, second]))
        gaps.append(distances(np.vstack([prints[first], others[second]]), np.arange(2 * len(first)).reshape(2, -1).T))
    return np.vstack(pairs), np.vstack(gaps)


def _likeness(own: np.ndarray, vectors: np.ndarray, found: np.ndarray) -> np.ndarray:
    """The dot product of each of N outlines with the N x K rows `found` of `vectors`."""
    return np.column_stack([np.einsum("nd,nd->n", own, vectors[column]) for column in found.T])


def _classmates(vectors: np.ndarray, labels: np.ndarray, asked: np.ndarray, count: int) -> np.ndarray:
    """`nearest` within each asked row's class, if that is known."""
    found, classes = np.full((len(asked), count), -1), dict(members(labels))
    for label, places in members(labels[asked]):
        if label:
            rows = classes[label]
            own = nearest(vectors[rows], np.searchsorted(rows, asked[places]), count)
            found[places] = np.where(own >= 0, rows[own], -1)
    return found


def _limits(prints: np.ndarray) -> np.ndarray:
    """How far a copy of each photo can be."""
    busy = np.concatenate([busyness(part) for part in np.array_split(prints, 1 + len(prints) // 10_000)])
    limits = (NEAR_WHEN_BUSY * busy / _BUSY).clip(NEAR_WHEN_QUIET, NEAR_WHEN_BUSY)
    return np.where(on_plain_backgrounds(prints), NEAR_EXACT, limits)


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
