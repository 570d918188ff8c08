"""A linear map from one cell's features to "object or background", fitted without box labels."""

from typing import Any

import torch
from torch import Tensor, nn

SEED_LEVEL = 0.65  # cells this many deviations above their photo's mean saliency count as object
RIDGE = 0.01  # as a share of the features' largest variance
THRESHOLD = 0.35  # as a share of a map's peak
_FORMAT_1 = {"evenness": 0.0, "threshold": 0.3}  # what models saved without these two buffers were trained with


def salient_cells(saliency: Tensor) -> Tensor:
    """The cells of maps (N, H, W) that stand for the object. Edges, which padding makes salient, need more."""
    deviations = (saliency - saliency.mean((1, 2), keepdim=True)) / (saliency.std((1, 2), keepdim=True) + 1e-12)
    down, across = (torch.linspace(-1, 1, side, device=saliency.device).square() for side in saliency.shape[1:])
    outwards = down[:, None] + across
    return deviations - (outwards - outwards.mean()) > SEED_LEVEL


class Readout(nn.Module):
    """Regresses the backbone's own saliency on its features, over many photos at once.

    One direction has to serve every photo, so it keeps what the salient cells share, the kind of object, and drops
    what drew the backbone's eye in a single photo. Each cell's features are first brought to unit length, or the few
    strongest cells of a CNN would be all that passes the threshold. Until it is fitted every map is empty.
    """

    centre: Tensor
    spread: Tensor
    direction: Tensor
    offset: Tensor
    evenness: Tensor  # the power of their length by which features are divided
    threshold: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("direction", torch.zeros(channels))
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("evenness", torch.ones(()))
        self.register_buffer("threshold", torch.tensor(THRESHOLD))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, value in _FORMAT_1.items():
            state_dict.setdefault(prefix + name, torch.tensor(value))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in _FORMAT_1.items():
            state["_buffers"].setdefault(name, state["_buffers"]["offset"].new_full((), value))
        super().__setstate__(state)

    @property
    def fitted(self) -> bool:
        """Whether `fit` has run."""
        return bool(self.direction.any())

    def fit(self, grids: Tensor, saliency: Tensor) -> None:
        """Fit to feature maps (N, C, H, W) and their saliency (N, H, W). Background then averages 0 and object 1."""
        salient = salient_cells(saliency).flatten()
        if not salient.any():
            return
        even = grids / self._lengths(grids)
        self.centre.copy_(even.mean((0, 2, 3)))
        self.spread.copy_(even.var((0, 2, 3)).mean().sqrt() + 1e-12)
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

    def _lengths(self, grid: Tensor) -> Tensor:
        return (grid.norm(dim=1, keepdim=True) + 1e-12) ** self.evenness

    def standardise(self, grid: Tensor, *, keep_contrast: bool = False) -> Tensor:
        """Features (B, C, H, W) at zero mean and unit scale, so that one learning rate suits every backbone.

        With `keep_contrast`, a photo's strong cells stay stronger than its weak ones, as a channel sum needs.
        """
        lengths = self._lengths(grid)
        lengths = lengths.mean((2, 3), keepdim=True) if keep_contrast else lengths
        return torch.addcdiv(-self.centre[:, None, None] / self.spread, grid, lengths * self.spread)

    def forward(self, standardised: Tensor) -> Tensor:
        """Scores (B, 1, H, W), positive on the object."""
        objectness = (standardised * self.direction[:, None, None]).sum(1, keepdim=True) - self.offset
        return objectness - self.threshold * objectness.amax((2, 3), keepdim=True)
