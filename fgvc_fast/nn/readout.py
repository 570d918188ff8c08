"""A linear map from one cell's features to "object or background", fitted without box labels."""

import torch
from torch import Tensor, nn

SEED_LEVEL = 0.25  # cells this many deviations above their photo's mean saliency count as object
RIDGE = 0.05  # as a share of the features' largest variance
THRESHOLD = 0.3  # as a share of a map's peak


class Readout(nn.Module):
    """Regresses the backbone's own saliency on its features, over many photos at once.

    One direction has to serve every photo, so it keeps what the salient cells share, the kind of object, and drops
    what drew the backbone's eye in a single photo. Until it is fitted every map is empty.
    """

    centre: Tensor
    spread: Tensor
    direction: Tensor
    offset: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("direction", torch.zeros(channels))
        self.register_buffer("offset", torch.zeros(()))

    @property
    def fitted(self) -> bool:
        """Whether `fit` has run."""
        return bool(self.direction.any())

    def fit(self, grids: Tensor, saliency: Tensor) -> None:
        """Fit to feature maps (N, C, H, W) and their saliency (N, H, W). Background then averages 0 and object 1."""
        level = saliency.mean((1, 2), keepdim=True) + SEED_LEVEL * saliency.std((1, 2), keepdim=True)
        salient = (saliency > level).flatten()
        if not salient.any():
            return
        self.centre.copy_(grids.mean((0, 2, 3)))
        self.spread.copy_(grids.var((0, 2, 3)).mean().sqrt() + 1e-12)
        cells = self.standardise(grids).movedim(1, -1).flatten(0, 2)
        covariance = (cells.T @ cells / len(cells)).double()
        leading = covariance.diagonal()
        for _ in range(20):  # power iteration: a full decomposition takes seconds at 2048 channels
            leading = covariance @ leading / leading.norm()
        covariance.diagonal().add_(RIDGE * leading.norm())
        inside, outside = cells[salient].mean(0), cells[~salient].mean(0)
        direction = torch.linalg.solve(covariance, (inside - outside).double()).float()
        self.direction.copy_(direction / (direction @ (inside - outside)))
        self.offset.copy_(self.direction @ outside)

    def standardise(self, grid: Tensor) -> Tensor:
        """Features (B, C, H, W) at zero mean and unit scale, so that one learning rate suits every backbone."""
        return (grid - self.centre[:, None, None]) / self.spread

    def forward(self, standardised: Tensor) -> Tensor:
        """Scores (B, 1, H, W), positive on the object."""
        objectness = (standardised * self.direction[:, None, None]).sum(1, keepdim=True) - self.offset
        return objectness - THRESHOLD * objectness.amax((2, 3), keepdim=True)
