"""A linear map from one cell's features to "object or background", fitted to seed cells."""

import torch
from torch import Tensor, nn

RIDGE = 0.01  # as a share of the features' largest variance
THRESHOLD = 0.35  # as a share of a map's peak
EMPTY = 0.5  # a map whose peak is below this share of the usual one shows no object
RESEED = 0.7  # as a share of a map's peak: the cells that seed the next round


class Readout(nn.Module):
    """Regresses seed cells on the features, over many photos at once. The seeds come from saliency, labels or boxes.

    One direction has to serve every photo, so it keeps what the seeds share, the kind of object, and drops what drew
    the eye in a single photo. Each cell's features are first brought to unit length, or the few strongest cells of a
    CNN would be all that passes the threshold. Until it is fitted every map is empty.
    """

    centre: Tensor
    spread: Tensor
    direction: Tensor
    offset: Tensor
    evenness: Tensor  # the power of their length by which features are divided
    threshold: Tensor
    least_peak = 0.0  # from the run's choice

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("direction", torch.zeros(channels))
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("evenness", torch.ones(()))
        self.register_buffer("threshold", torch.tensor(THRESHOLD))

    @property
    def fitted(self) -> bool:
        """Whether `fit` has run."""
        return bool(self.direction.any())

    def fit(self, grids: Tensor, seeds: Tensor, *, background: Tensor | None = None, rounds: int = 0) -> None:
        """Fit to feature maps (N, C, H, W) and their seeds (N, H, W). Background then averages 0 and object 1.

        The cells' covariance is taken from `background`, if given. Each of `rounds` fits again to the cells that the
        last fit was surest of, which finds the objects that the seeds missed and drops seeds in empty frames.
        """
        if not seeds.any() or seeds.all():
            return
        reference = grids if background is None else background
        even = reference / self._lengths(reference)
        self.centre.copy_(even.mean((0, 2, 3)))
        self.spread.copy_(even.var((0, 2, 3)).mean().sqrt() + 1e-12)
        cells = self.standardise(grids).movedim(1, -1)
        factor = _shrunk_factor(
            (cells if background is None else self.standardise(background).movedim(1, -1)).flatten(0, 2)
        )
        for _ in range(rounds + 1):
            inside, outside = cells[seeds].mean(0), cells[~seeds].mean(0)
            direction = (
                torch.cholesky_solve((inside - outside).cpu().double()[:, None], factor)[:, 0].float().to(cells.device)
            )
            self.direction.copy_(direction / (direction @ (inside - outside)))
            self.offset.copy_(self.direction @ outside)
            objectness = cells @ self.direction - self.offset
            peaks = objectness.amax((1, 2), keepdim=True)
            seeds = (objectness > RESEED * peaks) & (peaks > EMPTY * peaks.median())
            if not seeds.any():
                break

    def least_peak_for(self, grids: Tensor) -> float:
        """The peak below which a map is empty, going by the maps of `grids`."""
        return EMPTY * self._objectness(self.standardise(grids)).amax((1, 2, 3)).median().item()

    def _lengths(self, grid: Tensor) -> Tensor:
        return (grid.norm(dim=1, keepdim=True) + 1e-12) ** self.evenness

    def standardise(self, grid: Tensor, *, keep_contrast: bool = False) -> Tensor:
        """Features (B, C, H, W) at zero mean and unit scale, so that one learning rate suits every backbone.

        With `keep_contrast`, a photo's strong cells stay stronger than its weak ones, as a channel sum needs.
        """
        lengths = self._lengths(grid)
        lengths = lengths.mean((2, 3), keepdim=True) if keep_contrast else lengths
        return torch.addcdiv(-self.centre[:, None, None] / self.spread, grid, lengths * self.spread)

    def _objectness(self, standardised: Tensor) -> Tensor:
        return (standardised * self.direction[:, None, None]).sum(1, keepdim=True) - self.offset

    def forward(self, standardised: Tensor) -> Tensor:
        """Scores (B, 1, H, W), positive on the object."""
        objectness = self._objectness(standardised)
        peak = objectness.amax((2, 3), keepdim=True)
        level = self.threshold * peak
        return objectness - (level.masked_fill(peak < self.least_peak, self.least_peak) if self.least_peak else level)


def _shrunk_factor(cells: Tensor) -> Tensor:
    """The Cholesky factor of the covariance of centred `cells` (N, C), with a ridge. On the CPU, which has float64."""
    covariance = (cells.T @ cells / len(cells)).cpu().double()
    leading = covariance.diagonal()
    for _ in range(20):  # power iteration: a full decomposition takes seconds at 2048 channels
        leading = covariance @ leading / (leading.norm() + 1e-30)
    covariance.diagonal().add_(RIDGE * leading.norm() + 1e-12)
    return torch.linalg.cholesky(covariance)
