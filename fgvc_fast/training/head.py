"""The stages that read features: the classifier, its temperature and `unknown`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fgvc_fast.data.photo import Photo
from fgvc_fast.data.split import hashed
from fgvc_fast.features.extractor import Extracted, Extractor
from fgvc_fast.heads.bank import HELD_OUT, Bank
from fgvc_fast.heads.calibration import fit_log_temperature
from fgvc_fast.heads.discriminant import fit_classifier, fit_smoothed
from fgvc_fast.heads.selection import fit_raw_weight
from fgvc_fast.heads.unknown import Unknown
from fgvc_fast.nn.network import Network
from fgvc_fast.nn.three_branch import ThreeBranch

TEMPERATURE_SPREAD = 0.7  # of the prior on a tuned model's log temperature


def class_indices(photos: Sequence[Photo], classes: list[str], device: torch.device) -> Tensor:
    """Each photo's place in `classes`."""
    index = {label: row for row, label in enumerate(classes)}
    return torch.tensor([index[photo.label] for photo in photos], dtype=torch.long, device=device)


def to_bank(embeddings: Tensor, photos: Sequence[Photo], classes: list[str] | None) -> Bank:
    """A bank of training photos, or without `classes` of held-out ones."""
    units, names = (
        torch.tensor(column, dtype=torch.long, device=embeddings.device)
        for column in ([photo.unit for photo in photos], [hashed(photo.digest) for photo in photos])
    )
    labels = torch.full_like(units, HELD_OUT) if classes is None else class_indices(photos, classes, units.device)
    return Bank(embeddings, labels, units, names)


def fit_raw_share(network: ThreeBranch, extracted: Extracted, photos: Sequence[Photo], classes: list[str]) -> None:
    """Start SBBlock from the blend of the two views that classifies best out of fold."""
    raw, crop = network.by_view(extracted.features.to(network.temperature.device))
    bank = to_bank(crop, photos, classes)
    network.set_raw_share(fit_raw_weight(raw, crop, bank.labels, len(classes), bank.units))


@torch.no_grad()
def fit_head(network: Network, crops: bool, bank: Bank, smoothing: float = 0, least_shrinkage: float = 0) -> float:
    """Fit the deciding classifier, calibrated out of fold, or as a start for training with label `smoothing`.

    Gives the shrinkage that it chose; 0 for such a start, which chooses none.
    """
    layer, bank, shrinkage = network.deciding_classifier(crops), bank.training, 0.0
    task = bank.embeddings, bank.labels, layer.out_features
    if smoothing:
        weight, bias = fit_smoothed(*task, smoothing)
    else:
        weight, bias, log_prior, _, shrinkage = fit_classifier(*task, bank.units, least_shrinkage)
        network.log_prior.copy_(log_prior)
    layer.weight.copy_(weight)
    layer.bias.copy_(bias)
    return shrinkage


def set_log_prior(network: Network, labels: Tensor) -> None:
    """Take the class shares from the training photos' labels."""
    counts = labels.bincount(minlength=len(network.log_prior)).clamp(min=1)
    network.log_prior.copy_(torch.log(counts / counts.max()))


@torch.no_grad()
def predict_logits(extractor: Extractor, extracted: Extracted) -> Tensor:
    """Calibrated logits (N, classes) from stored features."""
    network = extractor.network
    return network.calibrated(network.deciding_classifier(extractor.steps.crops)(extractor.embed(extracted)))


def fit_temperature(extractor: Extractor, extracted: Extracted, labels: Tensor) -> None:
    """Calibrate a tuned model, whose training photos look too easy even out of fold, on held-out ones."""
    if len(labels):
        temperature = extractor.network.temperature.fill_(1)
        log_temperature, _ = fit_log_temperature(predict_logits(extractor, extracted), labels, TEMPERATURE_SPREAD)
        temperature.fill_(math.exp(log_temperature))


def fit_unknown(bank: Bank, width: int, memorised: bool) -> Unknown:
    """What flags photos unlike those of the bank, by the first `width` columns of their embeddings."""
    bank = bank._replace(embeddings=bank.embeddings[:, :width])
    unknown, training = Unknown(width).to(bank.embeddings.device), bank.training
    unknown.fit(training.embeddings, training.labels, training.units, bank.held_out, memorised)
    return unknown


def calibration_half(valid: Sequence[Photo], has_test: bool) -> list[bool]:
    """Which validation photos may tune a model: all beside a test split, and else half, so that half can score it."""
    units = sorted({photo.unit: photo.label for photo in valid}.items(), key=lambda pair: pair[::-1])
    scoring = set() if has_test else {unit for unit, _ in units[::2]}
    return [photo.unit not in scoring for photo in valid]
