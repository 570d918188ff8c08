"""The frozen stage's classifier: linear discriminant analysis with shrinkage, tuned out of fold.

It needs only class means and one covariance, so it takes no gradient steps, and its memory does not grow with
photos times classes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.heads.calibration import fit_log_temperature
from fgvc_fast.heads.folds import FOLDS, canonical_order, evenly, split

SHRINKAGES = (0.03, 0.1, 0.3, 1.0, 3.0)  # added to the covariance, in mean variances
TUNING_ROWS = 4000
_CHUNK = 4096


class Classifier(NamedTuple):
    """`features @ weight.T + bias` are logits for equal class shares; adding `log_prior`, for those of the data."""

    weight: Tensor
    bias: Tensor
    log_prior: Tensor
    out_of_fold_accuracy: float  # NaN if no row could be judged


class OutOfFold(NamedTuple):
    """Each row's answer from a classifier that saw nothing of its unit. A row not `judged` keeps its label."""

    predicted: Tensor
    confidence: Tensor
    label_log_probability: Tensor
    judged: Tensor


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


def _folds(features: Tensor, labels: Tensor, classes: int, units: Tensor) -> Iterator[tuple[Moments, Tensor]]:
    """For each stratified fold, the moments of the other rows, and its own rows whose class those have seen."""
    for others, held in split(canonical_order(features, labels, units), labels, units):
        moments = Moments(features, labels, classes, others)
        yield moments, held[moments.seen[labels[held]]]


def _tune(features: Tensor, labels: Tensor, folds: list[tuple[Moments, Tensor]]) -> tuple[float, float]:
    """The shrinkage and temperature of least out-of-fold loss."""
    samples = [(moments, evenly(held, TUNING_ROWS // FOLDS)) for moments, held in folds]
    truth = torch.cat([labels[:0], *(labels[rows] for _, rows in samples)])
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
    return fit_classifier(features, labels, classes, torch.arange(len(labels), device=labels.device))[:2]


def fit_classifier(features: Tensor, labels: Tensor, num_classes: int, units: Tensor) -> Classifier:
    """A linear classifier for `features` (N, D), calibrated out of fold."""
    shrinkage, temperature = _tune(features, labels, list(_folds(features, labels, num_classes, units)))
    everything = Moments(features, labels, num_classes, torch.arange(len(labels), device=labels.device))
    weight, bias = everything.classifier(shrinkage)
    answers = out_of_fold(features, labels, num_classes, units)
    accuracy = float((answers.predicted == labels)[answers.judged].float().mean())
    shares = labels.bincount(minlength=num_classes).clamp(min=1) / len(labels)
    return Classifier(weight / temperature, bias / temperature, shares.log(), accuracy)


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


def out_of_fold(features: Tensor, labels: Tensor, num_classes: int, units: Tensor) -> OutOfFold:
    """Classify each row without its fold."""
    folds = list(_folds(features, labels, num_classes, units))
    shrinkage, temperature = _tune(features, labels, folds)
    found = OutOfFold(labels.clone(), features.new_ones(len(labels)), features.new_zeros(len(labels)), labels < 0)
    for moments, held in folds:
        weight, bias = moments.classifier(shrinkage)
        for rows in held.split(_CHUNK):
            logs = (F.linear(features[rows], weight, bias) / temperature).log_softmax(1)
            best, found.predicted[rows] = logs.max(1)
            found.confidence[rows], found.judged[rows] = best.exp(), True
            found.label_log_probability[rows] = logs.gather(1, labels[rows, None])[:, 0]
    return found
