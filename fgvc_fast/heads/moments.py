"""Class means and one pooled covariance: all that a linear discriminant needs of its rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 2048


class Span:
    """Features as `coordinates` in the space that they span, where they have fewer rows than columns.

    Shrinkage treats all directions alike, so a discriminant fitted there is the same one, for far less work on a CPU.
    """

    def __init__(self, features: Tensor, order: Tensor) -> None:
        self.width, narrows = features.shape[1], len(features) < features.shape[1] and features.is_cpu
        self.basis = torch.linalg.qr(features[order].T).Q if narrows else None
        self.coordinates = features if self.basis is None else features @ self.basis

    def lifted(self, weight: Tensor) -> Tensor:
        """A weight (classes, coordinates) as one for the features."""
        return weight if self.basis is None else weight @ self.basis.T


class Moments:
    """The class means, about their `centre`, and the pooled within-class covariance of some rows of `features`.

    If these are a `Span`'s coordinates, `width` is its width.
    """

    def __init__(self, features: Tensor, labels: Tensor, classes: int, rows: Tensor, width: int | None = None) -> None:
        self.width = width or features.shape[1]
        self.counts = labels[rows].bincount(minlength=classes)
        sums = features.new_zeros(classes, features.shape[1])
        for chunk in rows.split(_CHUNK):  # by a product, because `index_add_` is not deterministic on a GPU
            present, index = labels[chunk].unique(return_inverse=True)
            sums[present] += F.one_hot(index).to(sums).T @ features[chunk]
        self.seen, self.centre = self.counts > 0, sums.sum(0) / len(rows)
        means = sums / self.counts.clamp(min=1)[:, None]
        self.means = (means - self.centre) * self.seen[:, None]
        degrees_of_freedom = max(1, len(rows) - int(self.seen.sum()))
        self.covariance = features.new_zeros(features.shape[1], features.shape[1])
        for chunk in rows.split(_CHUNK):
            residuals = features[chunk] - means[labels[chunk]]
            self.covariance.addmm_(residuals.T, residuals, alpha=1 / degrees_of_freedom)

    def factor(self, shrinkage: float) -> Tensor:
        """The Cholesky factor of the shrunk covariance. The means' spread keeps it positive at one photo a class."""
        variance = (
            self.covariance.diagonal().sum() + 0.01 * self.means[self.seen].square().sum(1).mean()
        ) / self.width + 1e-12
        shrunk = self.covariance.clone()
        shrunk.diagonal().add_(shrinkage * variance)
        return torch.linalg.cholesky(shrunk)
