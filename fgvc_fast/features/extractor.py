"""A network's features of labelled photos, computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fgvc_fast.data.batches import Batch, cached_view, read_batches
from fgvc_fast.data.cache import ViewCache
from fgvc_fast.data.photo import Photo
from fgvc_fast.features.loop import Step, pass_batch_size, run_batches
from fgvc_fast.features.store import FeatureStore, checksum
from fgvc_fast.nn.backbone import Features
from fgvc_fast.nn.boxes import to_source
from fgvc_fast.nn.network import Network, Views
from fgvc_fast.progress import progress
from fgvc_fast.runtime.execution import Execution, executing


class Extracted(NamedTuple):
    """One row a photo, on the CPU."""

    features: Tensor  # what `Network.embed` takes
    box: Tensor  # N, 4
    found: Tensor  # N
    several: Tensor  # N
    tokens: Tensor  # N, L, T, D in fp16 if they were asked for, else N, 0

    def rows(self, chosen: Tensor | slice) -> "Extracted":
        """Some of the photos."""
        return Extracted(*(column[chosen] for column in self))


class Steps:
    """The way from source views to a prediction. A Learner's version goes through its callbacks."""

    custom = False  # whether a user's code takes part, whose results no key can name

    def __init__(self, network: Network, crops: bool) -> None:
        self.network, self.crops = network, crops

    def __call__(self, batch: Batch, raw: Features | None = None, *, raw_only: bool = False) -> Views:
        """A batch after the steps. `raw` spares the raw view's pass, and `raw_only` those after it."""
        return self.network.infer(to_source(batch.pixels), self.crops and not raw_only, batch.closeups(), raw)


def features_key(network: Network, crops: bool, side: int) -> str:
    """A name for all in a network that decides its features of source views of `side`."""
    later = {id(value) for layer in network.head(crops) for value in layer.state_dict(keep_vars=True).values()}
    later |= {id(network.temperature), id(network.log_prior), id(network.shrinkage)}
    state = (network if crops else network.backbone).state_dict(keep_vars=True)
    settings = network.backbone.public_name, network.backbone.config, network.settings(crops), crops, side
    return checksum((value for value in state.values() if id(value) not in later), settings)


@dataclass(frozen=True)
class Extractor:
    """Runs `steps` over photos whose features the store lacks. The network is taken as it is at each call."""

    steps: Steps
    side: int  # of the source views
    execution: Execution
    keep_tokens: bool = False
    stored: bool = True

    @property
    def network(self) -> Network:
        """The steps' network."""
        return self.steps.network

    @property
    def device(self) -> torch.device:
        """Where it runs."""
        return self.network.temperature.device

    @property
    def batch_size(self) -> int:
        """Photos in a pass."""
        return pass_batch_size(self.device, self.network.raw_side)

    def store(self, kind: str, *, crops: bool) -> FeatureStore:
        """The store of one kind of result of the raw view or, with `crops`, of all the steps."""
        if self.steps.custom or not self.stored:
            return FeatureStore(None)
        key = features_key(self.network, crops, self.side)
        return FeatureStore(f"{kind} {key} {self.execution.half} {self.device.type}")

    def _features_store(self) -> FeatureStore:
        return self.store("tokens" if self.keep_tokens else "features", crops=self.steps.crops)

    def raw_maps(self, photos: Sequence[Photo], title: str) -> Features:
        """The backbone's features of the raw views, maps included."""

        def step(batch: Batch) -> list[Tensor]:
            raw = self.steps(batch, raw_only=True).raw
            return [part.float() if part.numel() else part.new_empty(len(batch), 0) for part in raw]

        return Features(*self.collect(photos, step, title, self.store("maps", crops=False)))

    def features(self, photos: Sequence[Photo], title: str, raw: Features | None = None) -> Extracted:
        """The features of `photos`. `raw` is their `raw_maps`, which then need no second pass."""
        rows = {id(photo): row for row, photo in enumerate(photos)} if raw else {}

        def step(batch: Batch) -> list[Tensor]:
            known = raw and Features(*(part[[rows[id(item)] for item in batch.items]].to(self.device) for part in raw))
            views = self.steps(batch, known)
            tokens = views.tokens if self.keep_tokens and views.tokens is not None else torch.empty(len(batch), 0)
            return [self.network.features(views), views.box(), *views.flags(), tokens.half()]

        columns = self.collect(photos, step, title, self._features_store())
        return Extracted(*columns or [torch.empty(0)] * len(Extracted._fields))

    def missing(self, photos: Sequence[Photo]) -> list[Photo]:
        """The photos that `features` would have to compute."""
        store = self._features_store()
        return [photo for photo in photos if not store.has(photo)]

    def remember(self, photos: Sequence[Photo], extracted: Extracted) -> None:
        """Store features that were finished elsewhere, from stored tokens."""
        store, tokens = self._features_store(), extracted.tokens if self.keep_tokens else torch.empty(len(photos), 0)
        for photo, *row in zip(photos, *extracted._replace(tokens=tokens), strict=True):
            store.put(photo, row)

    @torch.no_grad()
    def embed(self, extracted: Extracted) -> Tensor:
        """What the classifier reads (N, D), on the network's device."""
        if not len(extracted.features):
            return torch.empty(0, self.network.deciding_classifier(self.steps.crops).in_features, device=self.device)
        embed = self.network.eval().embed
        return torch.cat([embed(chunk.to(self.device)) for chunk in extracted.features.split(4096)])

    def collect(self, photos: Sequence[Photo], step: Step, title: str, store: FeatureStore) -> list[Tensor]:
        """Each output of `step` for all `photos`. What is computed is stored at once, so a stop loses none of it."""
        columns: list[Tensor] = []

        def keep(row: int, values: Sequence[Tensor]) -> None:
            if not columns:
                columns.extend(value.new_empty(len(photos), *value.shape) for value in values)
            for column, value in zip(columns, values, strict=True):
                column[row] = value

        todo = []
        for row, photo in enumerate(photos):
            if values := store.get(photo):
                keep(row, values)
            else:
                todo.append(row)

        self.network.eval()
        view_of, places = partial(cached_view, ViewCache(self.side)), iter(todo)
        batches = read_batches((photos[row] for row in todo), view_of, self.side, self.batch_size, self.device)
        with executing(replace(self.execution, packed={})), progress(title, len(todo)) as bar:
            for batch, outputs in run_batches(step, batches):
                for photo, *values in zip(batch.items, *outputs, strict=True):
                    store.put(photo, values)
                    keep(next(places), values)
                bar.update(len(batch))
        return columns
