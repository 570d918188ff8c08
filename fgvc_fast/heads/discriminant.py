"""The frozen stage's classifier: linear discriminant analysis with shrinkage, tuned out of fold.

It needs only class means and one covariance, so it takes no gradient steps, and its memory does not grow with
photos times classes.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

FOLDS = 5
SHRINKAGES = (0.03, 0.1, 0.3, 1.0, 3.0)  # added to the covariance, in mean variances
TUNING_ROWS = 4000
_CHUNK = 4096


def fit_log_temperature(logits: Tensor, labels: Tensor, spread: float) -> tuple[float, float]:
    """The log temperature of least Brier score under a N(0, spread^2) prior, and that score.

    Log loss would let a few gross errors make every other answer timid. The prior keeps the temperature finite when
    every photo is classified right.
    """
    logits = logits.detach().float()

    def loss(log_temperature: float) -> float:
        chances = (logits * math.exp(-log_temperature)).softmax(1)
        brier = chances.square().sum() - 2 * chances.gather(1, labels[:, None]).sum() + len(labels)
        return 2 * brier.item() + (log_temperature / spread) ** 2 / 2

    best = minimize_scalar(loss, bounds=(-3, 3), method="bounded", options={"xatol": 5e-3})
    return float(best.x), float(best.fun)


class Moments:
    """The class means and pooled within-class covariance of some rows of `features` (N, D)."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int, rows: Tensor) -> None:
        counts = labels[rows].bincount(minlength=classes)
        sums = features.new_zeros(classes, features.shape[1])
        for chunk in rows.split(_CHUNK):
            sums.index_add_(0, labels[chunk], features[chunk])
        self.seen, self.centre = counts > 0, sums.sum(0) / len(rows)
        means = sums / counts.clamp(min=1)[:, None]
        self.means = (means - self.centre) * self.seen[:, None]
        self.covariance = features.new_zeros(features.shape[1], features.shape[1])
        for chunk in rows.split(_CHUNK):
            residuals = features[chunk] - means[labels[chunk]]
            self.covariance.addmm_(residuals.T, residuals, alpha=1 / len(rows))

    def factor(self, shrinkage: float) -> Tensor:
        """The Cholesky factor of the shrunk covariance. The means' spread keeps it positive at one photo a class."""
        variance = self.covariance.diagonal().mean() + 0.01 * self.means.square().mean() + 1e-12
        shrunk = self.covariance.clone()
        shrunk.diagonal().add_(shrinkage * variance)
        return torch.linalg.cholesky(shrunk)

    def classifier(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """Weight (classes, D) and bias, with every class equally likely beforehand."""
        weight = torch.cholesky_solve(self.means.T, self.factor(shrinkage)).T
        bias = -(weight * self.means).sum(1) / 2 - weight @ self.centre
        return weight, bias.masked_fill(~self.seen, -1e9)


def _folds(features: Tensor, labels: Tensor, classes: int) -> Iterator[tuple[Moments, Tensor]]:
    """For each stratified fold, the moments of the other rows, and its own rows whose class those have seen."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).to(labels.device)
    fold = torch.empty_like(order)
    fold[order[labels[order].argsort(stable=True)]] = torch.arange(len(labels), device=labels.device) % FOLDS
    for index in range(min(FOLDS, len(labels))):
        moments, held = Moments(features, labels, classes, order[fold[order] != index]), order[fold[order] == index]
        yield moments, held[moments.seen[labels[held]]]


def _tune(features: Tensor, labels: Tensor, folds: list[tuple[Moments, Tensor]]) -> tuple[float, float]:
    """The shrinkage and temperature of least out-of-fold loss."""
    samples = [(moments, held[: TUNING_ROWS // FOLDS]) for moments, held in folds]
    truth = torch.cat([labels[rows] for _, rows in samples])
    if not len(truth):
        return SHRINKAGES[-1], features.shape[1] ** 0.5
    trials = []
    for shrinkage in SHRINKAGES:
        logits = torch.cat([F.linear(features[rows], *moments.classifier(shrinkage)) for moments, rows in samples])
        best, second = logits.topk(2).values.T
        unit = float((best - second).median().clamp(1e-6, 1e6)) / 5  # the prior's centre: a typical lead of 5
        log_temperature, loss = fit_log_temperature(logits / unit, truth, spread=1)
        trials.append((loss, shrinkage, unit * math.exp(log_temperature)))
    return min(trials)[1:]


def fit_discriminant(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Weight and bias of a calibrated linear classifier for `features` (N, D)."""
    shrinkage, temperature = _tune(features, labels, list(_folds(features, labels, classes)))
    everything = Moments(features, labels, classes, torch.arange(len(labels), device=labels.device))
    weight, bias = everything.classifier(shrinkage)
    return weight / temperature, bias / temperature


def fit_smoothed(features: Tensor, labels: Tensor, classes: int, smoothing: float) -> tuple[Tensor, Tensor]:
    """Weight and bias from which training with label smoothing can start: a ridge regression on its ideal logits.

    Smoothing wants all wrong classes equally unlikely. The discriminant rules most of them out by far, and the first
    steps would bend the backbone to undo that.
    """
    moments = Moments(features, labels, classes, torch.arange(len(labels), device=labels.device))
    factor = moments.factor(0.3)
    weight = torch.linalg.solve(factor @ factor.T + moments.means.T @ moments.means / classes, moments.means.T).T
    lead = (weight * moments.means).sum(1).mean() * classes / (classes - 1)  # of a class mean's own logit
    weight *= math.log(1 + classes * (1 - smoothing) / smoothing) / lead.clamp(min=1e-3)
    return weight, -weight @ moments.centre


def out_of_fold(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """For each row, from a classifier that did not see it: the likeliest class, and its own label's log probability.

    The only photo of its class keeps its label, with log probability 0.
    """
    folds = list(_folds(features, labels, classes))
    shrinkage, temperature = _tune(features, labels, folds)
    likeliest, own = labels.clone(), features.new_zeros(len(labels))
    for moments, held in folds:
        weight, bias = moments.classifier(shrinkage)
        for rows in held.split(_CHUNK):
            logits = F.linear(features[rows], weight, bias) / temperature
            likeliest[rows], own[rows] = logits.argmax(1), -F.cross_entropy(logits, labels[rows], reduction="none")
    return likeliest, own
