"""Passes without gradients over a learner's photos: the readout, the frozen stage and calibration."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.data.loaders import Photo
from fgvc_fast.heads.calibration import fit_log_temperature
from fgvc_fast.heads.discriminant import fit_discriminant, fit_smoothed
from fgvc_fast.nn.localisers import CAOLM
from fgvc_fast.nn.network import Probe
from fgvc_fast.progress import progress
from fgvc_fast.runtime.execution import executing

READOUT_PHOTOS = 128


def sample(items: Sequence[Photo], most: int) -> Sequence[Photo]:
    """At most `most` rows, the same ones every time, spread as evenly over the classes as they allow."""
    if len(items) <= most:
        return items
    taken: dict[str, int] = {}
    ranked: list[tuple[int, int, int]] = []
    for row in np.random.default_rng(0).permutation(len(items)):
        taken[items[row].label] = taken.get(items[row].label, 0) + 1
        ranked.append((taken[items[row].label], len(ranked), row))
    return [items[row] for _, _, row in sorted(ranked)[:most]]


def pass_batch_size(learn: Any) -> int:
    """Photos in a batch of `collect`."""
    return learn.dls.valid.bs * 2 if learn.dls.device.type == "cuda" else 4


@torch.no_grad()
def collect(
    learn: Any, items: Sequence[Photo], work: Callable[[Tensor], Sequence[Tensor]], title: str, *, quick: bool
) -> list[Tensor]:
    """The outputs of `work` for the plain source views of `items`, then their labels.

    `quick` allows the training precision.
    """
    learn.network.eval()
    start = 0
    columns: list[Tensor] = []
    with executing(learn.execution(quick)), progress(title, len(items)) as bar:
        for source, labels in learn.dls.test_dl(items, with_labels=True, bs=pass_batch_size(learn)):
            outputs = [*work(source.as_subclass(Tensor)), labels.as_subclass(Tensor)]
            columns = columns or [output.new_empty(len(items), *output.shape[1:]) for output in outputs]
            for column, output in zip(columns, outputs, strict=True):
                column[start : start + len(labels)] = output
            start += len(labels)
            bar.update(len(labels))
    return columns


def fit_readout(learn: Any) -> None:
    """Fit CAOLM's readout to a sample of the training photos, unless that has been done."""
    localiser = getattr(learn.network, "localiser", None)
    if isinstance(localiser, CAOLM) and not localiser.readout.fitted:

        def maps(source: Tensor) -> tuple[Tensor, Tensor]:
            raw = learn.network(source).raw
            return raw.grid, raw.saliency

        grids, saliency, _ = collect(
            learn, sample(learn.dls.train.items, READOUT_PHOTOS), maps, "Finding the objects", quick=True
        )
        if learn.network.backbone.kind == "norm":  # single cells' lengths are noisy, a Swin's most of all
            saliency = F.avg_pool2d(saliency, 3, stride=1, padding=1, count_include_pad=False)
        localiser.readout.fit(grids, saliency)


@torch.no_grad()
def fit_classifiers(learn: Any, probes: list[Probe], smoothing: float = 0) -> tuple[Tensor, Tensor]:
    """The frozen stage: fit each classifier to its features. Gives the last one's features and labels.

    `smoothing` is the label smoothing of the training that is to follow, if any.
    """
    for layer, features_of in probes:
        features, labels = collect(learn, learn.dls.train.items, features_of, "Frozen features", quick=True)
        if smoothing:
            weight, bias = fit_smoothed(features, labels, layer.out_features, smoothing)
        else:
            weight, bias = fit_discriminant(features, labels, layer.out_features)
        layer.weight.copy_(weight)
        layer.bias.copy_(bias)
    return features, labels


def calibrate(learn: Any) -> tuple[Tensor, float]:
    """Set the temperature from the validation photos, and give their embeddings and accuracy.

    A classifier on frozen features was calibrated out of fold, on more photos, so only strong evidence moves it.
    """
    network = learn.network

    def outputs(source: Tensor) -> tuple[Tensor, Tensor]:
        views = network.infer(source, learn.crops)
        return views.logits[views.deciding], views.embedding

    logits, embeddings, labels = collect(learn, learn.dls.valid.items, outputs, "Calibrating", quick=False)
    log_temperature, _ = fit_log_temperature(logits, labels, spread=0.7 if learn.tuned else 0.08)
    network.temperature.fill_(np.exp(log_temperature))
    return embeddings, (logits.argmax(1) == labels).float().mean().item()
