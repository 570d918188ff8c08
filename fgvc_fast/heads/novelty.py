"""Telling a photo of a known class from one unlike any."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.heads.discriminant import Moments

PASS_SHARE = 0.95
RUNNER_UP_WEIGHT = 0.5


class Familiarity(nn.Module):
    """The cosine to the nearest class mean, in whitened features, less half the cosine to the second nearest.

    A new species is far from every class or falls between two, and either lowers the score. So does lying further
    from the centre than nine in ten known photos, which exposes an unrelated photo however alike the classes are.
    """

    centre: Tensor
    whitening: Tensor
    means: Tensor
    reach: Tensor
    threshold: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("means", torch.zeros(classes, width))
        self.register_buffer("reach", torch.ones(()))
        self.register_buffer("threshold", torch.zeros(()))

    def fit(self, embeddings: Tensor, labels: Tensor, held_out: Tensor) -> None:
        """Learn the classes from training photos, and a threshold that passes 95% of photos like `held_out`."""
        moments = Moments(embeddings, labels, len(self.means), torch.arange(len(labels), device=labels.device))
        self.centre, self.whitening = moments.centre, torch.linalg.inv(moments.factor(1)).contiguous()
        self.means = F.normalize(moments.means @ self.whitening.T)
        self.reach = self._whiten(held_out).norm(dim=1).quantile(0.9) + 1e-6
        rank = max(1, math.floor((1 - PASS_SHARE) * (len(held_out) + 1)))  # the conformal rank
        self.threshold = self(held_out).kthvalue(rank).values - 1e-4

    def _whiten(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.centre) @ self.whitening.T

    def forward(self, embeddings: Tensor) -> Tensor:
        whitened = self._whiten(embeddings)
        nearest, second = (F.normalize(whitened) @ self.means.T).topk(2).values.unbind(1)
        return nearest - RUNNER_UP_WEIGHT * second - (whitened.norm(dim=1) / self.reach - 1).relu()
