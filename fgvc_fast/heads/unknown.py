"""Telling a photo of a known class from one unlike any."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.heads.folds import canonical_order, evenly, split
from fgvc_fast.heads.moments import Moments

FLAGGED_SHARE = 0.05
RUNNER_UP_WEIGHT = 0.25
SHRINKAGE = 10.0  # only the strongest directions within a class are evened out; more blurs close relatives
NEIGHBOURS, PER_CLASS = 4096, 128  # the most that are kept, though every class has one
PRIOR_PHOTOS = 10  # how many held-out photos the scores of a memorised training set count as
SAMPLE = 4000  # photos scored to set the threshold
_NOTHING = -1e9
_Z_85, _Z_SURE = 1.0364, 2.5758


class Unknown(nn.Module):
    """Gives each embedding a familiarity; below `threshold`, its photo is unknown.

    Familiarity falls with the log of the cosine distance to the nearest known photo, in whitened features, and rises
    a little with that to the nearest of another class: a new species is far from every class, or falls between two.
    The features are not centred first, which keeps an unrelated photo far away however alike the classes are.
    """

    whitening: Tensor
    origin: Tensor
    neighbours: Tensor  # classes, photos, D
    threshold: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.register_buffer("whitening", torch.eye(num_features))
        self.register_buffer("origin", torch.zeros(num_features))
        self.register_buffer("neighbours", torch.zeros(1, 1, num_features))
        self.register_buffer("threshold", torch.tensor(_NOTHING))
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
        right_angle = 1 + (self.neighbours + self.origin).square().sum(2).mean()
        known, unrelated = torch.cat(scores), (RUNNER_UP_WEIGHT - 1) * right_angle.log()
        independent = len(units[torch.cat(scored)].unique())
        if memorised:  # until held-out photos say otherwise, new ones lie a quarter of the way to unrelated ones
            known = evenly(known.lerp(unrelated, 0.25).sort().values, 2 * PRIOR_PHOTOS)[1::2]
            independent = min(independent, len(known))
        if held_out is not None:
            unseen = self(held_out[evenly(canonical_order(held_out), SAMPLE)])
            known, independent = torch.cat([known, unseen]), independent + len(unseen)
        self.threshold = _lower_limit(known, independent, unrelated)

    def _learn(self, directions: Tensor, labels: Tensor, rows: Tensor) -> None:
        moments = Moments(directions, labels, int(labels.max()) + 1, rows)
        self.whitening = torch.linalg.inv(moments.factor(SHRINKAGE)).T.contiguous()
        self.whitening /= self.whitening.diagonal().mean()
        means = F.normalize((moments.means[moments.seen] + moments.centre) @ self.whitening)

        counts, room = moments.counts[moments.seen, None], min(PER_CLASS, max(1, NEIGHBOURS // len(means)))
        slots = torch.arange(min(room, int(counts.max())), device=counts.device)
        kept = rows[counts.cumsum(0) - counts + slots * counts // len(slots)]
        own_share = 0.75 * min(1, (room - 1) / 16)  # the fewer photos stand for a class, the nearer to its mean
        own = F.normalize(directions[kept] @ self.whitening, dim=2)
        points = F.normalize(means[:, None].lerp(own, own_share), dim=2)
        self.origin = points.mean((0, 1))
        self.neighbours = points - self.origin  # the shift only spares float32 its precision

    def forward(self, embeddings: Tensor) -> Tensor:
        classes, photos, width = self.neighbours.shape
        points, known = F.normalize(embeddings @ self.whitening) - self.origin, self.neighbours.reshape(-1, width)
        squares = points.square().sum(1, keepdim=True) - 2 * points @ known.T + known.square().sum(1)
        by_class = squares.reshape(-1, classes, photos).amin(2).clamp(min=1e-10)
        nearest = by_class.topk(min(2, classes), largest=False).values.log()
        return RUNNER_UP_WEIGHT * nearest[:, -1] - nearest[:, 0]


def _lower_limit(scores: Tensor, independent: int, unrelated: Tensor) -> Tensor:
    """The score under which 5% of known photos fall, lowered until it is 99.5% sure that no more than 15% do.

    The first is the conformal quantile; the second is the normal tolerance limit, in Natrella's approximation.
    However few the scores, the limit stops well short of the score of an `unrelated` photo.
    """
    if len(scores) < 2:
        return scores.new_tensor(_NOTHING)
    count = max(independent, 7)
    a, b = 1 - _Z_SURE**2 / (2 * count - 2), _Z_85**2 - _Z_SURE**2 / count
    distances = (-scores / 2).exp()  # these are nearer to normal than their logs
    tolerated = -2 * (distances.mean() + distances.std() * (_Z_85 + math.sqrt(_Z_85**2 - a * b)) / a).log()
    quantile = scores.sort().values[max(0, int(FLAGGED_SHARE * (len(scores) + 1)) - 1)]
    return quantile.minimum(tolerated.maximum((quantile + unrelated) / 2)) - 1e-3


def _adopt_shapes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, buffer in module.named_buffers():
        if prefix + name in state:
            setattr(module, name, buffer.new_empty(state[prefix + name].shape))
