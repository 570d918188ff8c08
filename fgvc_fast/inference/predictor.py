"""A whole prediction as one module: what `load` runs and what ONNX holds."""

from typing import NamedTuple

from torch import Tensor, nn

from fgvc_fast.heads.unknown import Unknown
from fgvc_fast.inference.format2 import ClassMeans
from fgvc_fast.nn.boxes import to_source
from fgvc_fast.nn.network import Closeups, Network


class Prediction(NamedTuple):
    """One row a photo."""

    probabilities: Tensor  # B, classes
    box: Tensor  # B, 4, in fractions of the photo
    unknown: Tensor  # B, boolean
    familiarity: Tensor  # B: the score that `unknown` thresholds
    embedding: Tensor  # B, D
    found: Tensor  # B, boolean: False where no object was cut out, and the whole photo was used
    several: Tensor  # B, boolean: a second object of comparable size stands apart


class Predictor(nn.Module):
    """From source views as bytes (B, S, S, 3) to a `Prediction`. `crops` says whether the object step is active."""

    def __init__(self, network: Network, crops: bool, familiarity: Unknown | ClassMeans) -> None:
        super().__init__()
        self.network, self.crops, self.familiarity = network, crops, familiarity

    def forward(self, pixels: Tensor, closeups: Closeups | None = None) -> Prediction:
        views = self.network.infer(to_source(pixels), self.crops, closeups)
        return self.conclude(views.embedding, views.box(), *views.flags())

    def conclude(self, embedding: Tensor, box: Tensor, found: Tensor, several: Tensor) -> Prediction:
        """The prediction from what the passes gave."""
        logits = self.network.calibrated(self.network.deciding_classifier(self.crops)(embedding))
        score = self.familiarity(embedding[:, : self.network.pooled_width(self.crops)])
        return Prediction(logits.softmax(1), box, score < self.familiarity.threshold, score, embedding, found, several)
