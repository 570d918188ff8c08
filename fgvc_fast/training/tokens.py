"""Tuning the last blocks on stored tokens: the Learner's own loop, with the lower blocks' work done once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from fastai.learner import Learner
from torch import Tensor, nn

from fgvc_fast.callbacks.crops import ObjectCrop, PartCrops
from fgvc_fast.callbacks.hold import HoldLocaliser
from fgvc_fast.callbacks.metrics import PCP
from fgvc_fast.data.loaders import PhotoLoader, PhotoLoaders
from fgvc_fast.data.photo import Photo
from fgvc_fast.features.extractor import Extracted, Extractor
from fgvc_fast.nn.backbone import Features
from fgvc_fast.nn.network import Views
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.progress import progress
from fgvc_fast.runtime.execution import executing

MOST_PHOTOS, MOST_VALID = 4000, 1000  # are tuned and judged on, since their tokens stay in memory: 2.7 GB for `cpu`


class Stored(NamedTuple):
    """Some photos, with their features and tokens."""

    photos: Sequence[Photo]
    extracted: Extracted


def _packed(extracted: Extracted, rows: list[int] | slice) -> Tensor:
    """The raw view's pooled features, then the object's tokens (B, L, 1 + T, D), for each tuned block."""
    tokens = extracted.tokens[rows]
    raw = extracted.features[rows, None, None, : tokens.shape[3]]
    return torch.cat([raw.to(tokens.dtype).expand(-1, tokens.shape[1], -1, -1), tokens], 2)


class _OnTokens(nn.Module):
    """The network from its tuned blocks on. It holds it as `module`, as DDP's wrapper does."""

    def __init__(self, network: ThreeBranch) -> None:
        super().__init__()
        self.module = network

    def forward(self, packed: Tensor) -> Views:
        nothing = packed.new_empty(0)
        views = self.module(nothing, Features(packed[:, 0, 0].float(), nothing, nothing, nothing))
        self.module.see_tokens(views, packed[:, :, 1:])
        if self.training:
            del views.logits["raw"]  # nothing in it learns
        return views


class _TokenLoader(PhotoLoader):
    stored: Extracted

    def _inputs(self, rows: list[int], epoch: int, device: torch.device) -> Iterator[tuple[list[int], Tensor]]:
        for start in range(0, len(rows), self.bs):
            chosen = rows[start : start + self.bs]
            yield chosen, _packed(self.stored, chosen).to(device)


@contextmanager
def on_tokens(learn: Learner, train: Stored, valid: Stored) -> Iterator[None]:
    """Within this block the Learner's batches are these photos' stored tokens."""
    dls, model, metrics = learn.dls, learn.model, learn.metrics
    shuffled = _TokenLoader(
        dls.train_ds.with_items(train.photos), dls.train.bs, shuffle=True, drop_last=True, num_workers=0
    )
    plain = _TokenLoader(dls.valid_ds.with_items(valid.photos), dls.valid.bs, num_workers=0)
    shuffled.stored, plain.stored = train.extracted, valid.extracted
    learn.dls, learn.model = PhotoLoaders(shuffled, plain, device=dls.device), _OnTokens(model)
    learn.metrics = [metric for metric in metrics if not isinstance(metric, PCP)]
    try:
        with learn.removed_cbs([cb for cb in learn.cbs if isinstance(cb, ObjectCrop | PartCrops | HoldLocaliser)]):
            yield
    finally:
        dls.set_batch_size(shuffled.bs)
        learn.dls, learn.model, learn.metrics = dls, model, metrics


@torch.no_grad()
def finish_tokens(extractor: Extractor, stored: Stored) -> Stored:
    """The features of stored tokens, through the tuned blocks as they are now."""
    network = extractor.network
    assert isinstance(network, ThreeBranch)
    model, features = _OnTokens(network).eval(), stored.extracted.features.clone()
    with executing(extractor.execution), progress("Finishing the features", len(features)) as bar:
        for start in range(0, len(features), 16):
            rows = slice(start, start + 16)
            features[rows] = network.features(model(_packed(stored.extracted, rows).to(extractor.device)))
            bar.update(len(features[rows]))
    return Stored(stored.photos, stored.extracted._replace(features=features))
