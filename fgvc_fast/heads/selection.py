"""Choosing between features by how well they classify out of fold."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.heads.discriminant import OutOfFold, folds_of, log_shares, tune
from fgvc_fast.heads.folds import canonical_order, evenly
from fgvc_fast.heads.moments import Span

MARGIN = 0.03
RAW_WEIGHTS = (0.0, 0.25, 0.5, 1.0)
SAMPLE_CLASSES, SAMPLE_ROWS = 200, 3000
_TIE = 1e-3


def clearly_better(challenger: OutOfFold, incumbent: OutOfFold, labels: Tensor) -> bool:
    """Whether the challenger wins on the same rows by three points or more, and by two standard errors."""
    judged = challenger.judged & incumbent.judged
    gains = ((challenger.predicted == labels).int() - (incumbent.predicted == labels).int())[judged]
    lead = int(gains.sum())
    return lead > 0 and lead >= max(MARGIN * len(gains), 2 * math.sqrt(int(gains.abs().sum())))


def fit_raw_weight(raw: Tensor, crop: Tensor, labels: Tensor, num_classes: int, units: Tensor) -> float:
    """The w for which `w * raw + (1 - w) * crop` has the least Brier score out of fold.

    The crop alone (0) wins unless it is behind by more than one standard error.
    """
    rows = canonical_order(crop, labels, units)
    repeated = (labels.bincount(minlength=num_classes) > 1).nonzero()[:, 0]
    rows = evenly(rows[torch.isin(labels[rows], evenly(repeated, SAMPLE_CLASSES))], SAMPLE_ROWS)
    classes, labels = labels[rows].unique(return_inverse=True)
    if len(classes) < 2:
        return 0.0
    raw, crop, units, rows = raw[rows], crop[rows], units[rows], torch.arange(len(rows), device=rows.device)

    def brier(weight: float) -> Tensor:
        span = Span(crop.lerp(raw, weight), rows)
        folds = folds_of(span, labels, len(classes), units, rows)
        tuning = tune(span, labels, log_shares(labels, len(classes)), folds)
        return (tuning.logits.softmax(1) - F.one_hot(tuning.labels, len(classes))).square().sum(1)

    losses = {weight: brier(weight) for weight in RAW_WEIGHTS}
    best = min(losses, key=lambda weight: float(losses[weight].sum()))
    gains = losses[0.0] - losses[best]
    return best if gains.sum() > gains.norm() + _TIE * len(gains) else 0.0
