"""A whole prediction as one module: what `load` runs and what ONNX holds."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fgvc_fast.heads.novelty import Familiarity
from fgvc_fast.nn.boxes import to_source
from fgvc_fast.nn.network import Network


class Prediction(NamedTuple):
    """One row a photo."""

    probabilities: Tensor  # B, classes
    box: Tensor  # B, 4, in fractions of the photo
    unknown: Tensor  # B, boolean
    familiarity: Tensor  # B: the score that `unknown` thresholds
    embedding: Tensor  # B, D
    found: Tensor  # B, boolean: False where no object was found, and the whole photo was used
    several: Tensor  # B, boolean: a second object of comparable size stands apart


class Predictor(nn.Module):
    """From source views as bytes (B, S, S, 3) to a `Prediction`. `crops` says whether the object step is active."""

    def __init__(self, network: Network, crops: bool) -> None:
        super().__init__()
        self.network, self.crops = network, crops
        classifier = network.probes(crops)[-1][0]
        self.familiarity = Familiarity(classifier.in_features, classifier.out_features)

    def forward(self, pixels: Tensor) -> Prediction:
        views = self.network.infer(to_source(pixels), self.crops)
        score = self.familiarity(views.embedding)
        probabilities = self.network.output(views).softmax(1)
        unknown = score < self.familiarity.threshold
        found, several = torch.ones_like(unknown), torch.zeros_like(unknown)
        return Prediction(probabilities, views.box(), unknown, score, views.embedding, found, several)
