"""Choosing the photos most worth labelling next."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.heads.folds import canonical_order

CANDIDATES = 2000
NOISE = 0.5  # of one label, in prior variances: how much is left to learn beside a labelled photo
_COPY = 0.99  # the cosine above which two photos show the same thing
_CHUNK = 4096


def pick_next(pool_features: Tensor, pool_probabilities: Tensor, labelled_features: Tensor, count: int) -> Tensor:
    """The indices of at most `count` rows of the pool, in order of worth.

    Each pick is the photo whose label would most reduce a Gaussian process's variance over the pool, given the
    labelled photos and the picks before it, times the classifier's doubt of it. Doubt alone would pick outliers.
    Past `CANDIDATES` picks, the rest follow in order of doubt.
    """
    rows = canonical_order(pool_features)
    if count < 1 or not len(rows):
        return rows[:0]
    best, second = F.pad(pool_probabilities.topk(min(2, pool_probabilities.shape[1])).values, (0, 1))[rows, :2].T
    doubt = (1 - best + second).clamp(min=0).to(pool_features) + 1e-6
    doubt = 1 + doubt / doubt.mean()
    sample = _sample(doubt, CANDIDATES)
    centre = pool_features.mean(0)
    points = F.normalize(pool_features[rows[sample]] - centre)
    picked = sample[_greedy(points, doubt[sample], _nearest(points, labelled_features, centre), count)]
    rest = doubt.argsort(descending=True, stable=True)
    return rows[torch.cat([picked, rest[~torch.isin(rest, picked)]])[:count]]


def _sample(weights: Tensor, count: int) -> Tensor:
    """At most `count` indices, by systematic sampling in proportion to `weights`."""
    if len(weights) <= count:
        return torch.arange(len(weights), device=weights.device)
    ends = weights.cpu().cumsum(0)
    return torch.searchsorted(ends, (torch.arange(count) + 0.5) * ends[-1] / count).unique().to(weights.device)


def _nearest(points: Tensor, labelled: Tensor, centre: Tensor) -> Tensor:
    """The directions of the labelled photos; if they are many, of those nearest to some point."""
    labelled = labelled.to(points).reshape(-1, len(centre))
    if len(labelled) > CANDIDATES:
        found = [(points @ F.normalize(chunk - centre).T).max(1) for chunk in labelled.split(_CHUNK)]
        chunk = torch.stack([each.values for each in found]).argmax(0, keepdim=True)
        labelled = labelled[(chunk * _CHUNK + torch.stack([each.indices for each in found]).gather(0, chunk)).unique()]
    return F.normalize(labelled - centre)


def _greedy(points: Tensor, doubt: Tensor, labelled: Tensor, count: int) -> Tensor:
    """Indices of `points`, best first. A copy of a labelled or picked photo is left out."""
    alike, known = points @ points.T, labelled @ points.T
    prior = (labelled @ labelled.T - 1).exp() + NOISE * torch.eye(len(labelled), device=points.device)
    explained = torch.linalg.solve_triangular(torch.linalg.cholesky(prior), (known - 1).exp(), upper=False)
    covariance = (alike - 1).exp() - explained.T @ explained
    free = ~(known > _COPY).any(0)
    picked: list[int] = []
    while len(picked) < count and free.any():
        worth = doubt * covariance.norm(dim=1).square() / (covariance.diagonal() + NOISE)
        index = int(worth.masked_fill(~free, -1).argmax())
        picked.append(index)
        free &= alike[index] <= _COPY
        free[index] = False
        column = covariance[index] / (covariance[index, index] + NOISE).sqrt()
        covariance.addr_(column, column, alpha=-1)
    return torch.tensor(picked, dtype=torch.long, device=points.device)
