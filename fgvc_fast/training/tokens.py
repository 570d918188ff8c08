"""Tuning the last blocks on stored tokens: the Learner's own loop, with the lower blocks' work done once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from fastai.learner import Learner
from torch import Tensor, nn

from fgvc_fast.callbacks.crops import ObjectCrop, PartCrops
from fgvc_fast.callbacks.hold import HoldLocaliser
from fgvc_fast.data.loaders import PhotoLoader, PhotoLoaders
from fgvc_fast.data.photo import Photo
from fgvc_fast.features.extractor import Extracted, Extractor
from fgvc_fast.nn.backbone import Features
from fgvc_fast.nn.network import Views
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.nn.tokens import TRAINED_SHARE
from fgvc_fast.progress import progress
from fgvc_fast.runtime.execution import executing

MOST_PHOTOS = 10_000  # are tuned on, since their tokens stay in memory


def _packed(extracted: Extracted, rows: list[int] | slice) -> Tensor:
    """The raw view's pooled features, then the object's tokens (B, 1 + T, D)."""
    return torch.cat([extracted.features[rows, :1], extracted.tokens[rows].float()], 1)


class _OnTokens(nn.Module):
    """The network from its tuned blocks on. It holds it as `module`, as DDP's wrapper does."""

    def __init__(self, network: ThreeBranch) -> None:
        super().__init__()
        self.module = network

    def forward(self, packed: Tensor) -> Views:
        nothing = packed.new_empty(0)
        views = self.module(nothing, Features(packed[:, 0], nothing, nothing, nothing))
        self.module.see_tokens(views, packed[:, 1:])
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
def on_tokens(learn: Learner, photos: Sequence[Photo], train: Extracted, valid: Extracted) -> Iterator[None]:
    """Within this block the Learner's batches are the stored tokens of `photos` and of its validation photos."""
    dls, model = learn.dls, learn.model
    shuffled = _TokenLoader(dls.train_ds.with_items(photos), dls.train.bs, shuffle=True, drop_last=True, num_workers=0)
    plain = _TokenLoader(dls.valid_ds, dls.valid.bs, num_workers=0)
    shuffled.stored, plain.stored = train, valid
    learn.dls, learn.model = PhotoLoaders(shuffled, plain, device=dls.device), _OnTokens(model)
    try:
        with learn.removed_cbs([cb for cb in learn.cbs if isinstance(cb, ObjectCrop | PartCrops | HoldLocaliser)]):
            yield
    finally:
        dls.set_batch_size(shuffled.bs)
        learn.dls, learn.model = dls, model


@torch.no_grad()
def finish_tokens(extractor: Extractor, stored: Extracted) -> Extracted:
    """The features of stored tokens, through the tuned blocks as they are now."""
    network = extractor.network
    assert isinstance(network, ThreeBranch)
    model, features = _OnTokens(network).eval(), stored.features.clone()
    with executing(extractor.execution), progress("Tuned features", len(features)) as bar:
        for start in range(0, len(features), 8):
            rows = slice(start, start + 8)
            features[rows] = network.features(model(_packed(stored, rows).to(extractor.device)))
            bar.update(len(features[rows]))
    return stored._replace(features=features)


def token_costs(network: ThreeBranch) -> tuple[float, float]:
    """What a photo costs in a training step and in `finish_tokens`, as shares of its whole pass."""
    assert network.token_pass is not None
    stride, depth = network.backbone.stride, len(network.backbone.net.blocks)
    raw, kept = (network.raw_side / stride) ** 2, network.token_pass.share * (network.object_side / stride) ** 2
    finishing = kept * (len(network.token_pass.blocks) - 0.7) / (raw * depth + kept * (depth - 0.7))
    return 3.6 * TRAINED_SHARE * finishing, finishing  # forward, backward, and the optimiser's step
