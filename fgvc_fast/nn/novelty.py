"""Telling a photo of a known class from one unlike any."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.nn.discriminant import Moments

PASS_SHARE = 0.95
RUNNER_UP_WEIGHT = 0.5


class Familiarity(nn.Module):
    """The cosine to the nearest class mean, in whitened features, less half the cosine to the second nearest.

    A new species is far from every class or falls between two, and either lowers the score.
    """

    centre: Tensor
    whitening: Tensor
    means: Tensor
    threshold: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("means", torch.zeros(classes, width))
        self.register_buffer("threshold", torch.zeros(()))

    def fit(self, embeddings: Tensor, labels: Tensor, held_out: Tensor) -> None:
        """Learn the classes from training photos, and a threshold that passes 95% of photos like `held_out`."""
        moments = Moments(embeddings, labels, len(self.means), torch.arange(len(labels), device=labels.device))
        self.centre, self.whitening = moments.centre, torch.linalg.inv(moments.factor(1)).contiguous()
        self.means = F.normalize(moments.means @ self.whitening.T)
        rank = max(1, math.floor((1 - PASS_SHARE) * (len(held_out) + 1)))  # the conformal rank
        self.threshold = self(held_out).kthvalue(rank).values - 1e-4

    def forward(self, embeddings: Tensor) -> Tensor:
        cosines = F.normalize((embeddings - self.centre) @ self.whitening.T) @ self.means.T
        nearest, second = cosines.topk(2).values.unbind(1)
        return nearest - RUNNER_UP_WEIGHT * second
