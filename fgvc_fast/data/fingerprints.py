"""A few hundred bytes that stay alike when a photo is resized, re-saved, lightly cropped or recoloured.

A fingerprint is the low frequencies of the edges in a photo's brightness and in its redness, and five mean colours.
Unlike the bits of a perceptual hash, two of them can be laid over each other, so a shift does not pass for a change.
"""

import cv2
import numpy as np

VERSION = 2  # raise it whenever `fingerprint` gives other bytes, or `near_pairs` other pairs
LENGTH = 432
_GREY, _RED, _COLOURS = slice(0, 241), slice(241, 417), slice(417, LENGTH)
_SIDE = 64  # no view is smaller, so every decoding has these pixels
_ROWS, _COLUMNS = np.unravel_index(
    np.argsort(np.square(np.indices((32, 32))).sum(0), axis=None, kind="stable")[1:], (32, 32)
)
_FREQUENCIES = np.hypot(_ROWS, _COLUMNS).astype(np.float32)
_TRANSPOSED = np.argsort(32 * _ROWS + _COLUMNS)[
    32 * _COLUMNS + _ROWS - 1
]  # each frequency's place in a transposed photo
TURNS = 8  # of a square, mirror images included
_OUTLINE = 96  # frequencies by which neighbours are found
_COARSE, _FINE = (16, 7.0), (28, 12.0)  # an edge map's side, and the frequency at which it fades
_MARGIN = 0.15  # of each side, where a crop has changed the edges
_STEPS = 5
_IDENTITY = np.eye(2, 3, dtype=np.float32)
_MOST_WARP = 0.45  # of half a side
_BATCH = 128  # pairs aligned at a time, which then fit the processor's cache
_FAINT_RED = 100  # the length of a map of redness that holds only noise


def fingerprint(pixels: np.ndarray) -> bytes:
    """The fingerprint of upright RGB pixels of any size."""
    shrunk = min(_SIDE, pixels.shape[1]), min(_SIDE, pixels.shape[0])
    small = cv2.resize(cv2.resize(pixels, shrunk, interpolation=cv2.INTER_AREA), (_SIDE, _SIDE))
    grey = cv2.cvtColor(small.astype(np.float32), cv2.COLOR_RGB2GRAY)
    edges = _blurred(grey, 1) - _blurred(grey, 3)
    energy = _blurred(edges**2, 4)  # evened out, so that a faint background counts beside a strong outline
    brightness = _spectrum(edges / np.sqrt(energy + 0.3 * energy.mean() + 0.25), _GREY, 1)
    red = small[..., 0] - grey
    redness = _spectrum(_blurred(red, 1) - _blurred(red, 4), _RED, 100)
    cells = cv2.resize(small, (4, 4), interpolation=cv2.INTER_AREA)
    return brightness + redness + cells[::3, ::3].tobytes() + cells[1:3, 1:3].mean((0, 1)).astype(np.uint8).tobytes()


def outlines(prints: np.ndarray) -> np.ndarray:
    """Short unit vectors whose dot product is high for copies, without any alignment."""
    return _unit(_faded(prints[:, :_OUTLINE], 6) / np.sqrt(_FREQUENCIES[:_OUTLINE]))


def outlines_of_any_turn(prints: np.ndarray) -> np.ndarray:
    """Like `outlines`, but the same for a photo however it is turned or mirrored, and so less telling."""
    return _unit(np.abs(outlines(prints)) + np.abs(outlines(turned(prints, 4))))


def turned(prints: np.ndarray, turn: int) -> np.ndarray:
    """The fingerprints of the photos mirrored (bit 1 of `turn`), flipped top to bottom (2), then transposed (4)."""
    mirrored, flipped, transposed = turn & 1, turn >> 1 & 1, turn >> 2
    signs, result = (1 - 2 * ((mirrored * _COLUMNS + flipped * _ROWS) % 2)).astype(np.int8), prints.copy()
    for part in (_GREY, _RED):
        count = part.stop - part.start
        spectra = np.pad(prints[:, part] * signs[:count], [(0, 0), (0, 1)])  # a zero for a frequency that was not kept
        result[:, part] = spectra[:, _TRANSPOSED[:count].clip(max=count)] if transposed else spectra[:, :count]
    corners = np.arange(4).reshape(2, 2)[:: 1 - 2 * flipped, :: 1 - 2 * mirrored]
    order = [*(corners.T if transposed else corners).flat, 4]
    result[:, _COLOURS] = prints[:, _COLOURS].reshape(-1, 5, 3)[:, order].reshape(-1, 15)
    return result


def have_edges(prints: np.ndarray) -> np.ndarray:
    """False for a photo of one colour, and for the zeros that stand for an unknown fingerprint."""
    return np.asarray(prints[:, _GREY].any(1))


def on_plain_backgrounds(prints: np.ndarray) -> np.ndarray:
    """Whether the four corners of each photo have one colour."""
    corners = prints[:, _COLOURS].view(np.uint8).reshape(-1, 5, 3)[:, :4]
    return np.ptp(corners, axis=1).max(1) <= 4


def busyness(prints: np.ndarray) -> np.ndarray:
    """The edge energy of each photo's quietest quarter, as a share of the mean: near 0 for a bird in a clear sky."""
    energy = (_edge_maps(prints[:, _GREY], 16, _FINE[1]) ** 2).reshape(-1, 4, 4, 4, 4).mean((2, 4)).reshape(-1, 16)
    return np.sort(energy, 1)[:, :4].mean(1) / energy.mean(1)


def colour_gaps(prints: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """For K x 2 rows, the largest difference of any mean colour, in levels of 255."""
    return np.ptp(prints[:, _COLOURS].view(np.uint8)[pairs], axis=1).max(1)


def distances(prints: np.ndarray, pairs: np.ndarray, limit: float = 2) -> np.ndarray:
    """K x 2 for K x 2 rows: one less the correlation of brightness, and of redness, under the best small affine warp.

    A pair that is beyond `limit` at the coarse scale is not refined, and is infinitely far.
    """
    pairs, which = np.unique(np.sort(pairs, 1), axis=0, return_inverse=True)
    found = np.full((len(pairs), 2), np.inf, np.float32)
    for start in range(0, len(pairs), _BATCH):
        both, part = prints[pairs[start : start + _BATCH].T], found[start : start + _BATCH]  # 2 x N x LENGTH
        gaps, warps = _align(_edge_maps(both[..., _GREY], *_COARSE), _unwarped(len(part)))
        if (near := gaps < limit).any():
            part[near] = _refined(both[:, near], warps[near])
    return found[which]


def _refined(both: np.ndarray, warps: np.ndarray) -> np.ndarray:
    maps = _edge_maps(both[..., _GREY], *_FINE)
    grey, warps = _align(maps, warps)
    red = _gaps(_errors(_edge_maps(both[..., _RED], *_FINE), warps, _FAINT_RED))
    # Where a warp hardly helps, the frames are the same, and a subject that stands in their margins counts too.
    still = _gaps(_errors(maps, _unwarped(len(warps)))) < 2 * grey
    for gaps, channel, faint in ((grey, _GREY, 0), (red, _RED, _FAINT_RED)):
        first, second = _faded(both[:, still, channel], _FINE[1])
        gaps[still] = _gaps(_unit(first, faint) - _unit(second, faint))
    return np.column_stack([grey, red])


def _unwarped(count: int) -> np.ndarray:
    return np.tile(_IDENTITY, (count, 1, 1))


def _align(maps: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lucas-Kanade on 2 x N maps, from N x 2 x 3 warps of coordinates in -1 to 1: the distances and the warps."""
    side = maps.shape[-1]
    slopes = np.stack([_inner(np.gradient(maps[0], 2 / side, axis=axis)) for axis in (2, 1)], 1)  # N x 2 x P
    jacobian = ((slopes / _norms(_inner(maps[0]))[..., None])[:, :, None] * _points(side)).reshape(len(warps), 6, -1)
    inverse = np.linalg.inv(jacobian @ jacobian.mT + 0.05 * np.eye(6, dtype=np.float32))
    for _ in range(_STEPS):
        change = (inverse @ (jacobian @ _errors(maps, warps)[..., None])).reshape(-1, 2, 3)
        warps = _IDENTITY + (warps + change - _IDENTITY).clip(-_MOST_WARP, _MOST_WARP)
    return _gaps(_errors(maps, warps)), warps


def _errors(maps: np.ndarray, warps: np.ndarray, faint: float = 0) -> np.ndarray:
    """N x P: the first maps less the warped second ones, each at unit length where they overlap."""
    count, side = maps.shape[1:3]
    places = (warps.reshape(-1, 3) @ _points(side)).reshape(count, 2, -1)
    inside = np.abs(places).max(1) < 1 - _MARGIN
    x, y = (places * (side / 2) + (side - 1) / 2).transpose(1, 0, 2)
    tops = side * np.arange(count, dtype=np.float32)[:, None]
    warped = cv2.remap(maps[1].reshape(-1, side), x, y + tops, cv2.INTER_LINEAR)
    return _unit(_inner(maps[0]) * inside, faint) - _unit(warped * inside, faint)


def _gaps(errors: np.ndarray) -> np.ndarray:
    return _norms(errors)[:, 0] ** 2 / 2


def _inner(maps: np.ndarray) -> np.ndarray:
    margin = round(_MARGIN * maps.shape[-1])
    return maps[:, margin:-margin, margin:-margin].reshape(len(maps), -1)


def _points(side: int) -> np.ndarray:
    """3 x P: x, y and 1 for the inner pixels of a map."""
    y, x = _inner((np.indices((side, side), np.float32) + 0.5) * (2 / side) - 1)
    return np.stack([x, y, np.ones_like(x)])


def _spectrum(edges: np.ndarray, part: slice, faint: float) -> bytes:
    count = part.stop - part.start
    spectrum = cv2.dct(edges)[_ROWS[:count], _COLUMNS[:count]]
    return (spectrum * (127 / max(np.abs(spectrum).max(), faint))).round().astype(np.int8).tobytes()


def _faded(spectra: np.ndarray, fade: float) -> np.ndarray:
    """A sharp cut of the frequencies would ring, and differently at another zoom."""
    return spectra * np.exp(-((_FREQUENCIES[: spectra.shape[-1]] / fade) ** 2))


def _edge_maps(spectra: np.ndarray, side: int, fade: float) -> np.ndarray:
    kept = np.flatnonzero(_FREQUENCIES[: spectra.shape[-1]] < side)
    full = np.zeros((*spectra.shape[:-1], side, side), np.float32)
    full[..., _ROWS[kept], _COLUMNS[kept]] = _faded(spectra, fade)[..., kept]
    basis = cv2.dct(np.eye(side, dtype=np.float32), flags=cv2.DCT_ROWS)
    return basis @ full @ basis.T


def _blurred(values: np.ndarray, std: float) -> np.ndarray:
    return cv2.GaussianBlur(values, (0, 0), std, borderType=cv2.BORDER_REFLECT)


def _norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("np,np->n", vectors, vectors))[:, None] + 1e-6


def _unit(vectors: np.ndarray, faint: float = 0) -> np.ndarray:
    return vectors / np.maximum(_norms(vectors), faint)
