"""Splitting and sampling rows by what they hold, so that no result depends on their order.

`units` (N,) is equal for the copies of a photo and the members of a group.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

FOLDS = 5


def canonical_order(features: Tensor, *keys: Tensor) -> Tensor:
    """The rows by `keys` (label, then unit), then by content."""
    order = features.sum(1).argsort(stable=True)
    for key in reversed(keys):
        order = order[key[order].argsort(stable=True)]
    return order


def split(rows: Tensor, labels: Tensor, units: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each stratified fold of `rows`, given in canonical order: the other rows, and its own. Units stay whole."""
    _, unit = units[rows].cpu().unique(return_inverse=True)
    size = unit.bincount()
    label = torch.zeros_like(size).scatter_reduce(0, unit, labels[rows].cpu(), "amin", include_self=False)
    order = size.argsort(descending=True, stable=True)
    order = order[label[order].argsort(stable=True)]
    fold = (order.argsort() % FOLDS)[unit].to(rows.device)
    if len(size) > 1:
        for index in range(min(FOLDS, len(size))):
            yield rows[fold != index], rows[fold == index]


def evenly(rows: Tensor, count: int) -> Tensor:
    """At most `count` of `rows`, evenly spaced: a stratified sample, if they are in canonical order."""
    return rows if len(rows) <= count else rows[torch.arange(count, device=rows.device) * len(rows) // count]
