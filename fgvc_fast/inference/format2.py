"""What a model of format 2 needs in order to give the answers that it gave."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.data.copies import Seen


class ClassMeans(nn.Module):
    """Its familiarity: the cosine to the nearest whitened class mean, less half that to the second, less a penalty for
    lying far from the centre."""

    centre: Tensor
    whitening: Tensor
    means: Tensor
    reach: Tensor
    threshold: Tensor

    def __init__(self, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(num_features))
        self.register_buffer("whitening", torch.eye(num_features))
        self.register_buffer("means", torch.zeros(num_classes, num_features))
        self.register_buffer("reach", torch.ones(()))
        self.register_buffer("threshold", torch.zeros(()))

    def forward(self, embeddings: Tensor) -> Tensor:
        whitened = (embeddings - self.centre) @ self.whitening.T
        nearest, second = (F.normalize(whitened) @ self.means.T).topk(2).values.unbind(1)
        return nearest - 0.5 * second - (whitened.norm(dim=1) / self.reach - 1).relu()


def upgrade_settings(content: dict[str, Any]) -> dict[str, Any]:
    """Its `model.json` with what format 3 added."""
    return content | {"choice": None, "closeups": False, "backbone": None, "ranks": {}, "validation": None}


def added_buffers(num_classes: int) -> dict[str, Tensor]:
    """What its network's state lacks. It predicts for equal class shares."""
    return {"log_prior": torch.zeros(num_classes), "shrinkage": torch.zeros(())}


def upgrade_tensors(tensors: dict[str, Tensor], num_classes: int) -> dict[str, Tensor]:
    """Its tensors under format 3's names. It knows photos by checksum alone."""
    digests = tensors.pop("fitted").numpy().tobytes().hex(" ", 32).split()
    for name, seen in (("fitted", Seen.from_digests(digests)), ("calibrated", Seen())):
        tensors |= {f"{name}.{key}": torch.tensor(array) for key, array in seen.to_arrays().items()}
    return tensors | {f"network.{name}": value for name, value in added_buffers(num_classes).items()}
