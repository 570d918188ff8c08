"""Choosing the photos most worth labelling next."""

from torch import Tensor


def pick_next(pool_features: Tensor, pool_probabilities: Tensor, labelled_features: Tensor, count: int) -> Tensor:
    """The indices of at most `count` rows of the pool, in order of worth."""
    best, second = pool_probabilities.topk(2).values.T
    return (best - second).argsort(stable=True)[:count]
