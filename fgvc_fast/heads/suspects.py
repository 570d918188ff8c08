"""Finding the labels most likely to be wrong."""

from typing import NamedTuple

from torch import Tensor

from fgvc_fast.heads.discriminant import out_of_fold
from fgvc_fast.heads.folds import canonical_order


class Suspects(NamedTuple):
    """`order` lists the rows, likeliest mistakes first. The other three are by row, as the labels were given."""

    order: Tensor
    suggested: Tensor
    probability_of_suggested: Tensor
    probability_of_label: Tensor


def rank_suspects(features: Tensor, labels: Tensor, num_classes: int, units: Tensor) -> Suspects:
    """Rank rows by how unlikely their label is out of fold. Those that no other fold can judge come last."""
    answers = out_of_fold(features, labels, num_classes, units)
    own = answers.label_log_probability
    rows = canonical_order(features, labels, units)
    order = rows[own.masked_fill(~answers.judged, 1)[rows].argsort(stable=True)]
    return Suspects(order, answers.predicted, answers.confidence, own.exp())
