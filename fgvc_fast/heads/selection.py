"""Choosing between features by how well they classify out of fold."""

import math

from torch import Tensor

from fgvc_fast.heads.discriminant import OutOfFold, out_of_fold

MARGIN = 0.03
RAW_WEIGHTS = (0.0, 0.25, 0.5, 1.0)


def clearly_better(challenger: OutOfFold, incumbent: OutOfFold, labels: Tensor) -> bool:
    """Whether the challenger wins on the same rows by three points or more, and by two standard errors."""
    judged = challenger.judged & incumbent.judged
    gains = ((challenger.predicted == labels).int() - (incumbent.predicted == labels).int())[judged]
    lead = int(gains.sum())
    return lead > 0 and lead >= max(MARGIN * len(gains), 2 * math.sqrt(int(gains.abs().sum())))


def fit_raw_weight(raw: Tensor, crop: Tensor, labels: Tensor, num_classes: int, units: Tensor) -> float:
    """The w for which `w * raw + (1 - w) * crop` classifies best out of fold. Ties go to the crop."""

    def loss(weight: float) -> float:
        answers = out_of_fold(crop.lerp(raw, weight), labels, num_classes, units)
        return float((1 - answers.label_log_probability.exp()).square().sum())

    return min(RAW_WEIGHTS, key=loss)
