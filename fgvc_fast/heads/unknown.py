"""Telling a photo of a known class from one unlike any."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.heads.folds import canonical_order, evenly, split

FLAGGED_SHARE = 0.05
NEIGHBOURS = 4096


class Unknown(nn.Module):
    """Gives each embedding a familiarity; below `threshold`, its photo is unknown."""

    neighbours: Tensor
    threshold: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.register_buffer("neighbours", torch.zeros(1, num_features))
        self.register_buffer("threshold", torch.tensor(-1e9))
        self.register_load_state_dict_pre_hook(_adopt_shapes)

    def fit(
        self, features: Tensor, labels: Tensor, units: Tensor, held_out: Tensor | None = None, memorised: bool = False
    ) -> None:
        """Learn the known photos, and a threshold that passes 95% of others like them."""
        rows, scores = evenly(canonical_order(features, labels, units), NEIGHBOURS), []
        for others, held in split(rows, labels, units):
            self.neighbours = F.normalize(features[others])
            scores.append(self(features[held]))
        self.neighbours = F.normalize(features[rows])
        if scores:
            self.threshold = torch.cat(scores).quantile(FLAGGED_SHARE)

    def forward(self, embeddings: Tensor) -> Tensor:
        return (F.normalize(embeddings) @ self.neighbours.T).amax(1)


def _adopt_shapes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, buffer in module.named_buffers():
        if prefix + name in state:
            setattr(module, name, buffer.new_empty(state[prefix + name].shape))
