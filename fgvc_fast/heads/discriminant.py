"""The frozen stage's classifier: linear discriminant analysis with shrinkage, tuned out of fold.

It needs only class means and one covariance, so it takes no gradient steps, and its memory does not grow with
photos times classes.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.heads.calibration import fit_log_temperature, fit_offsets
from fgvc_fast.heads.folds import FOLDS, canonical_order, evenly, split
from fgvc_fast.heads.moments import Moments, Span

SHRINKAGES = (0.03, 0.1, 0.3, 1.0, 3.0)  # added to the covariance, in mean variances
TUNING_ROWS = 4000
TUNING_LOGITS = 10_000_000
DOUBT = 0.4  # how far the error of a class's mean discounts its evidence
OFFSET_SPREAD = 0.5
_NEVER = -1e9


class Classifier(NamedTuple):
    """`features @ weight.T + bias` are logits for equal class shares; adding `log_prior`, for those of the data."""

    weight: Tensor
    bias: Tensor
    log_prior: Tensor
    out_of_fold_accuracy: float  # of a few thousand rows at most; NaN if none can be judged
    shrinkage: float


class OutOfFold(NamedTuple):
    """Each row's answer from a classifier that saw nothing of its unit. A row not `judged` keeps its label."""

    predicted: Tensor
    confidence: Tensor
    label_log_probability: Tensor
    judged: Tensor


def discriminant(moments: Moments, factor: Tensor, noise: float = 0.0) -> tuple[Tensor, Tensor]:
    """Weight (classes, D) and bias for equal shares, given the Cholesky `factor` of the covariance.

    `noise` is a new photo's squared Mahalanobis distance from its class's true mean. The mean of n photos is off by
    `noise / n`, which puts a rare class further from every photo, its own included, and now and then much too near
    one. So that distance is taken off, and the class's evidence is discounted as its mean is in doubt.
    """
    weight = torch.cholesky_solve(moments.means.T, factor).T
    counts, seen = moments.counts.clamp(min=1), moments.seen
    squares = (weight * moments.means).sum(1) - noise / counts
    signal = squares[seen].mean().clamp(min=0) + 0.01 * noise + 1e-12
    trust = counts / (counts + DOUBT * noise / signal)
    trust /= trust.max()
    bias = -squares / 2 - weight @ moments.centre
    return weight * trust[:, None], (bias * trust).masked_fill(~seen, _NEVER)


class Tuning(NamedTuple):
    """The discriminant's settings, and what they score out of fold."""

    shrinkage: float
    noise: float
    temperature: float
    loss: float
    logits: Tensor  # of the sampled rows, for the data's class shares
    labels: Tensor

    def classifier(self, moments: Moments) -> tuple[Tensor, Tensor]:
        weight, bias = discriminant(moments, moments.factor(self.shrinkage), self.noise)
        return weight / self.temperature, (bias / self.temperature).masked_fill(~moments.seen, _NEVER)


Fold = tuple[Moments, Tensor]


def folds_of(span: Span, labels: Tensor, num_classes: int, units: Tensor, rows: Tensor) -> list[Fold]:
    """For each fold of `rows`: the moments of the other rows, and its own rows whose class those have."""
    folds = []
    for others, held in split(rows, labels, units):
        if (judged := torch.isin(labels[held], labels[others].unique())).any():
            folds.append((Moments(span.coordinates, labels, num_classes, others, span.width), held[judged]))
    return folds


def log_shares(labels: Tensor, num_classes: int) -> Tensor:
    return (labels.bincount(minlength=num_classes).clamp(min=1) / len(labels)).log()


def _trial(features: Tensor, labels: Tensor, log_prior: Tensor, folds: list[Fold], shrinkage: float) -> Tuning:
    factors, squares, parts = [moments.factor(shrinkage) for moments, _ in folds], [], []
    for (moments, held), factor in zip(folds, factors, strict=True):
        rows = evenly(held, 100)
        residuals = features[rows] - moments.centre - moments.means[labels[rows]]
        whitened = torch.linalg.solve_triangular(factor, residuals.T, upper=False)
        squares.append(whitened.square().sum(0) / (1 + 1 / moments.counts[labels[rows]]))
    noise = float(torch.cat(squares).mean())
    for (moments, held), factor in zip(folds, factors, strict=True):
        parts.append(F.linear(features[held], *discriminant(moments, factor, noise)))
    logits, truth = torch.cat(parts), torch.cat([labels[held] for _, held in folds])
    best, second = logits.topk(2).values.T
    unit = float((best - second).median().clamp(1e-3, 1e6)) / 5  # the prior's centre: a typical lead of 5
    log_temperature, loss = fit_log_temperature(logits / unit, truth, spread=1, log_prior=log_prior)
    temperature = unit * math.exp(log_temperature)
    return Tuning(shrinkage, noise, temperature, loss, logits / temperature + log_prior, truth)


def tune(span: Span, labels: Tensor, log_prior: Tensor, folds: list[Fold], least_shrinkage: float = 0) -> Tuning:
    """The settings of least out-of-fold Brier score, on a sample of the folds' rows."""
    # A fold with one class has nothing to decide, and one with no spread within a class has logits of another scale.
    folds = [(moments, held) for moments, held in folds if moments.counts.sum() > moments.seen.sum() > 1]
    if not folds:
        return Tuning(SHRINKAGES[-1], 0, span.width**0.5, 0, log_prior.expand(0, -1), labels[:0])
    count = max(500, min(TUNING_ROWS, TUNING_LOGITS // len(log_prior))) // FOLDS
    samples = [(moments, evenly(held, count)) for moments, held in folds]
    shrinkages = sorted({max(each, least_shrinkage) for each in SHRINKAGES})
    trials = (_trial(span.coordinates, labels, log_prior, samples, each) for each in shrinkages)
    return min(trials, key=lambda trial: trial.loss)


def fit_classifier(
    features: Tensor, labels: Tensor, num_classes: int, units: Tensor, least_shrinkage: float = 0
) -> Classifier:
    """A linear classifier for `features` (N, D), calibrated out of fold. A class without rows is never predicted.

    Features that were tuned on these rows look clean even out of fold, and would be given too little shrinkage for new
    photos. For them, `least_shrinkage` is what they took before the tuning.
    """
    rows, log_prior = canonical_order(features, labels, units), log_shares(labels, num_classes)
    span = Span(features, rows)
    tuning = tune(span, labels, log_prior, folds_of(span, labels, num_classes, units, rows), least_shrinkage)
    weight, bias = tuning.classifier(Moments(span.coordinates, labels, num_classes, rows, span.width))
    if len(tuning.labels):  # a small sample of the rows must not be mistaken for the class shares
        bias += fit_offsets(tuning.logits, tuning.labels, OFFSET_SPREAD * (len(tuning.labels) / len(labels)) ** 0.5)
    accuracy = float((tuning.logits.argmax(1) == tuning.labels).float().mean())
    return Classifier(span.lifted(weight), bias, log_prior, accuracy, tuning.shrinkage)


def fit_smoothed(features: Tensor, labels: Tensor, classes: int, smoothing: float) -> tuple[Tensor, Tensor]:
    """Weight and bias from which training with label smoothing can start: a ridge regression on its ideal logits.

    Smoothing wants all wrong classes equally unlikely. The discriminant rules most of them out by far, and the first
    steps would bend the backbone to undo that.
    """
    span = Span(features, rows := canonical_order(features, labels))
    moments = Moments(span.coordinates, labels, classes, rows, span.width)
    factor = moments.factor(0.3)
    weight = torch.linalg.solve(factor @ factor.T + moments.means.T @ moments.means / classes, moments.means.T).T
    lead = (weight * moments.means).sum(1).mean() * classes / (classes - 1)  # of a class mean's own logit
    weight *= math.log(1 + classes * (1 - smoothing) / smoothing) / lead.clamp(min=1e-3)
    return span.lifted(weight), -weight @ moments.centre


def out_of_fold(features: Tensor, labels: Tensor, num_classes: int, units: Tensor) -> OutOfFold:
    """Classify each row without its fold, for the data's class shares."""
    log_prior = log_shares(labels, num_classes)
    span = Span(features, order := canonical_order(features, labels, units))
    folds = folds_of(span, labels, num_classes, units, order)
    tuning = tune(span, labels, log_prior, folds)
    found = OutOfFold(labels.clone(), features.new_ones(len(labels)), features.new_zeros(len(labels)), labels < 0)
    for moments, held in folds:
        weight, bias = tuning.classifier(moments)
        for rows in held.split(max(1, 2**22 // num_classes)):
            logs = F.linear(span.coordinates[rows], weight, bias + log_prior).log_softmax(1)
            best, found.predicted[rows] = logs.max(1)
            found.confidence[rows], found.judged[rows] = best.exp(), True
            found.label_log_probability[rows] = logs.gather(1, labels[rows, None])[:, 0]
    return found
