"""The predictor that meets every photo: in the lowest precision that suits the model and the device."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fgvc_fast.inference.predictor import Predictor
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.runtime.execution import Execution, executing
from fgvc_fast.runtime.graphs import Replayed
from fgvc_fast.runtime.int8 import int8_gains, quantise_blocks

CLOSE_CALL = 0.6  # a second class with this share of the first one's probability could be ahead in fp32
MOST_UPSETS = 0.01  # of the photos, and three more


@dataclass
class FirstTry:
    """`inexact` says that the model was asked for fp32, so that close calls are to be made again."""

    predictor: Predictor
    execution: Execution
    replayed: Callable[[Tensor], Sequence[Tensor]]
    inexact: bool = False
    photos: int = 0
    upsets: int = 0

    @staticmethod
    def close_calls(probabilities: Tensor) -> list[int]:
        """The rows whose label rounding could have decided."""
        first, second = probabilities.topk(2).values.T
        return (second > CLOSE_CALL * first).nonzero().flatten().tolist()

    def audit(self, tried: Tensor, settled: Tensor) -> None:
        """Count the close calls that fp32 decided clearly otherwise, given the probabilities before and after.

        Rounding errs both ways, so about as many photos looked clear and had the wrong label.
        """
        own = settled.gather(1, tried.argmax(1, keepdim=True))[:, 0]
        self.photos, self.upsets = self.photos + len(own), self.upsets + int((own < CLOSE_CALL * settled.amax(1)).sum())

    @property
    def trusted(self) -> bool:
        """Whether it seems to keep 99% of the labels of fp32."""
        return self.upsets <= 3 + MOST_UPSETS * self.photos


def as_asked(predictor: Predictor, execution: Execution, graphs: bool) -> FirstTry:
    """In the precision of `execution`. Weights are converted once, where autocast would do it at every pass."""
    if execution.half:
        predictor = copy.deepcopy(predictor)
        for layer in (layer for part in predictor.network.pretrained_parts() for layer in part.modules()):
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(execution.half)
    return FirstTry(predictor, execution, Replayed(predictor) if graphs else predictor)


def in_int8(predictor: Predictor, execution: Execution, half: torch.dtype | None) -> FirstTry | None:
    """With its ViT's blocks in 8 bits and the rest in `half`; None where that does not suit it or this CPU."""
    if not (isinstance(predictor.network, ThreeBranch) and predictor.network.token_pass and int8_gains()):
        return None
    predictor = copy.deepcopy(predictor)
    backbone, side = predictor.network.backbone, predictor.network.raw_side
    with executing(Execution(half)):
        if not quantise_blocks(
            backbone.net.blocks, lambda images: backbone(images).pooled, side, half or torch.float32
        ):
            return None
    return FirstTry(predictor, replace(execution, half=half), predictor, inexact=True)
