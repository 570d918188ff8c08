"""Answering at the lowest rank (species, genus, family) that is sure enough."""

from collections.abc import Sequence

import torch
from torch import Tensor

SURE = 0.9


def lowest_sure_taxon(probabilities: Tensor, parents: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """For each row of (B, classes), the first rank with a taxon that is `SURE`, and that taxon; -1 where none is.

    `parents` holds, for each rank from the lowest, the taxon of every class, or -1 for a class that has none there.
    """
    ranks, taxa = torch.full((2, len(probabilities)), -1)
    for rank, parent in enumerate(parents):
        sums = probabilities.new_zeros(len(probabilities), int(parent.max()) + 2)
        share, taxon = sums.index_add(1, parent + 1, probabilities).max(1)  # column 0 gathers those without a taxon
        sure = (ranks < 0) & (share >= SURE) & (taxon > 0)
        ranks[sure], taxa[sure] = rank, taxon[sure] - 1
    return ranks, taxa
