"""What a set of scored photos can and cannot show: a difference between two runs, and a safe confidence."""

import math

import numpy as np
import torch
from scipy.stats import binom, t
from torch import Tensor

from fgvc_fast.heads.calibration import wilson_interval

_ONE_SIDED_95 = 1.644854


def paired_test(first_correct: Tensor, second_correct: Tensor, units: Tensor) -> tuple[float, float, float, float]:
    """The first's accuracy less the second's, the ends of its 95% interval, and a two-sided p-value.

    The test is exact: it swaps the two runs' answers a whole unit at a time, which for single photos is McNemar's
    test. The interval is cluster-robust, with half a unit added to each kind of outcome as in Agresti and Min (2005).
    """
    if not len(units):
        return 0.0, -1.0, 1.0, 1.0
    unit = units.cpu().unique(return_inverse=True)[1].numpy()
    gains = np.bincount(unit, (first_correct.cpu().int() - second_correct.cpu().int()).numpy()).astype(int)
    sizes, difference = np.bincount(unit), float(gains.sum() / len(unit))

    null = np.ones(1)  # the distribution of the photos won, if each unit's gain took its sign from a coin
    for gain, count in zip(*np.unique(abs(gains[gains != 0]), return_counts=True), strict=True):
        wins = np.zeros(gain * count + 1)
        wins[::gain] = binom.pmf(np.arange(count + 1), count, 0.5)
        null = np.convolve(null, wins)
    p_value = min(1.0, 2 * float(null[: min(gains[gains > 0].sum(), -gains[gains < 0].sum()) + 1].sum()))

    photos = len(unit) + 2 * sizes.mean()
    middle = gains.sum() / photos
    error = math.sqrt(np.square(gains - middle * sizes).sum() + sizes.mean() ** 2 * (1 + 2 * middle**2)) / photos
    half = error * t.ppf(0.975, len(sizes) + 1)
    return (
        difference,
        max(-1.0, min(difference, float(middle - half))),
        min(1.0, max(difference, float(middle + half))),
        p_value,
    )


def accept_threshold(confidence: Tensor, correct: Tensor, error_rate: float) -> tuple[float, float, float] | None:
    """The least confidence to accept (`>=`), the share of photos that reach it, and the error observed among them.

    The threshold is picked on these very photos, so it is the error's upper confidence bound that must be within
    `error_rate`: quote that rate, not the observed one. None if no threshold can be trusted to keep to it.
    """
    confidence, order = confidence.cpu().sort(descending=True)
    levels, counts = confidence.unique_consecutive(return_counts=True)
    accepted = counts.cumsum(0)
    errors = torch.logical_not(correct.cpu()[order]).cumsum(0)[accepted - 1]
    for level, photos, wrong in reversed(list(zip(levels.tolist(), accepted.tolist(), errors.tolist(), strict=True))):
        if wilson_interval(wrong, photos, _ONE_SIDED_95)[1] <= error_rate:
            return level, photos / len(confidence), wrong / photos
    return None
