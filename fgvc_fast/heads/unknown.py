"""Telling a photo of a known class from one unlike any."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.heads.folds import canonical_order, evenly, split
from fgvc_fast.heads.moments import Moments

FLAGGED_SHARE = 0.05
RUNNER_UP_WEIGHT = 0.25
SHRINKAGE = 1.0
PRIOR_PHOTOS = 10  # the weight of what is assumed of a class's spread, or of a tuned backbone's scores
SAMPLE = 4000  # photos scored to set the threshold
_UNRELATED = (RUNNER_UP_WEIGHT - 1) * math.log(2)  # the familiarity at right angles to every class
_Z_85, _Z_99 = 1.0364, 2.3263


class Unknown(nn.Module):
    """Gives each embedding a familiarity; below `threshold`, its photo is unknown.

    Familiarity falls with the log of the cosine distance to the nearest class mean, in whitened features, and rises
    a little with that to the second nearest: a new species is far from every class, or falls between two. The
    features are not centred first, which keeps an unrelated photo far away however alike the classes are.
    """

    whitening: Tensor
    origin: Tensor
    means: Tensor
    scales: Tensor
    threshold: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.register_buffer("whitening", torch.eye(num_features))
        self.register_buffer("origin", torch.zeros(num_features))
        self.register_buffer("means", torch.zeros(1, num_features))
        self.register_buffer("scales", torch.ones(1))
        self.register_buffer("threshold", torch.tensor(-1e9))
        self.register_load_state_dict_pre_hook(_adopt_shapes)

    @torch.no_grad()
    def fit(
        self, features: Tensor, labels: Tensor, units: Tensor, held_out: Tensor | None = None, memorised: bool = False
    ) -> None:
        """Learn the classes, and a threshold that passes 95% of other photos like these; more if they are few.

        `held_out` are embeddings of known photos outside `features`. `memorised` says that the backbone was tuned
        on the photos behind `features`.
        """
        rows, directions = canonical_order(features, labels, units), F.normalize(features)
        scores, scored = [features.new_empty(0)], [rows[:0]]
        for others, held in split(rows, labels, units):
            self._learn(directions, labels, others)
            scored.append(evenly(held[torch.isin(labels[held], labels[others].unique())], SAMPLE // 5))
            scores.append(self(features[scored[-1]]))
        self._learn(directions, labels, rows)
        known = torch.cat(scores)
        independent = len(units[torch.cat(scored)].unique())
        if memorised and len(known) > 1:
            known = evenly((2 * known - known.mean() - known.std()).sort().values, 2 * PRIOR_PHOTOS)[1::2]
            independent = min(independent, len(known))
        if held_out is not None:
            unseen = self(held_out[evenly(canonical_order(held_out), SAMPLE)])
            known, independent = torch.cat([known, unseen]), independent + len(unseen)
        self.threshold = _lower_limit(known, independent)

    def _learn(self, directions: Tensor, labels: Tensor, rows: Tensor) -> None:
        moments = Moments(directions, labels, int(labels.max()) + 1, rows)
        self.whitening = torch.linalg.inv(moments.factor(SHRINKAGE)).T.contiguous()
        self.whitening /= self.whitening.diagonal().mean()
        means = F.normalize((moments.means + moments.centre) @ self.whitening)
        self.origin = means[moments.seen].mean(0)
        self.means = means[moments.seen] - self.origin

        sample = evenly(rows, 25 * SAMPLE)
        squares = (F.normalize(directions[sample] @ self.whitening) - means[labels[sample]]).square().sum(1)
        counts = labels[sample].bincount(minlength=len(means))
        totals = labels[sample].cpu().bincount(squares.cpu(), len(means)).to(squares)
        freedom = (counts - 1).clamp(min=0)
        pooled = totals.sum() / freedom.sum().clamp(min=1) + 1e-12
        spreads = (totals / pooled + PRIOR_PHOTOS) / (freedom + PRIOR_PHOTOS)
        self.scales = spreads[moments.seen].rsqrt()

    def forward(self, embeddings: Tensor) -> Tensor:
        points = F.normalize(embeddings @ self.whitening) - self.origin  # the shift only spares float32 its precision
        squares = points.square().sum(1, keepdim=True) - 2 * points @ self.means.T + self.means.square().sum(1)
        nearest = (squares.clamp(min=1e-10) * self.scales).topk(min(2, len(self.scales)), largest=False).values.log()
        return RUNNER_UP_WEIGHT * nearest[:, -1] - nearest[:, 0]


def _lower_limit(scores: Tensor, independent: int) -> Tensor:
    """The score under which 5% of known photos fall, lowered until it is 99% sure that no more than 15% do.

    The first is the conformal quantile; the second is the normal tolerance limit, in Natrella's approximation.
    However few the scores, the limit stops well short of passing unrelated photos.
    """
    if len(scores) < 2:
        return scores.new_tensor(-1e9)
    count = max(independent, 6)
    a, b = 1 - _Z_99**2 / (2 * count - 2), _Z_85**2 - _Z_99**2 / count
    tolerated = scores.mean() - scores.std() * (_Z_85 + math.sqrt(_Z_85**2 - a * b)) / a
    quantile = scores.sort().values[max(0, int(FLAGGED_SHARE * (len(scores) + 1)) - 1)]
    return quantile.minimum(tolerated.maximum(_UNRELATED + (quantile - _UNRELATED) / 3)) - 1e-3


def _adopt_shapes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, buffer in module.named_buffers():
        if prefix + name in state:
            setattr(module, name, buffer.new_empty(state[prefix + name].shape))
