"""What every network here offers to the callbacks, to prediction and to ONNX."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fgvc_fast.nn.backbone import Backbone, Features

Closeups = Callable[[Tensor, Tensor], Tensor]  # boxes (B, 4) and their crops, to crops from the photos' own pixels


@dataclass
class Views:
    """One batch on its way through the steps. Each step fills in its part."""

    source: Tensor  # B, 3, S, S in 0..1
    raw: Features
    embedding: Tensor  # B, D: what the deciding classifier reads
    logits: dict[str, Tensor]  # by branch: B, classes, or B, P, classes for parts
    deciding: str = "raw"  # the branch whose logits are the prediction
    penalties: dict[str, Tensor] = field(default_factory=dict)  # losses that need no label
    closeups: Closeups | None = None
    scores: Tensor | None = None  # B, K, H, W: the localiser's maps, positive on the object
    found: Tensor | None = None  # B: whether the maps show an object
    several: Tensor | None = None  # B: whether they show a second one, apart from it
    object_box: Tensor | None = None  # B, 4
    object_view: Tensor | None = None  # B, 3, side, side
    object: Features | None = None
    tokens: Tensor | None = None  # B, L, T, D: what enters the L tuned blocks, where a recipe has them
    code: Tensor | None = None  # B, P: those tokens pooled part by part, where a recipe has codewords
    part_boxes: Tensor | None = None  # B, P, 4, in fractions of the source view

    def box(self) -> Tensor:
        """The object's box, or the whole view where no step has looked for one."""
        if self.object_box is not None:
            return self.object_box
        zeros = torch.zeros_like(self.embedding[:, :2])
        return torch.cat([zeros, zeros + 1], 1)

    def saliency(self) -> Tensor:
        """The map (B, H, W) that the box was drawn from, else the backbone's own."""
        return self.raw.saliency if self.scores is None else self.scores.amin(1)

    def flags(self) -> tuple[Tensor, Tensor]:
        """For each photo, whether an object was cut out, and whether there is a second."""
        no = torch.zeros_like(self.embedding[:, 0], dtype=torch.bool)
        if self.object_box is None:
            return no, no
        return ~no if self.found is None else self.found, no if self.several is None else self.several


@dataclass(frozen=True, kw_only=True)
class Choice:
    """How a run finds the object, as it chose from training photos."""

    way: str  # "saliency", "labels", "boxes" (hints), or "whole": no crops
    raw_side: int
    least_peak: float = 0  # a map whose objectness stays below this shows no object
    small: bool = False  # the objects are small enough for a random crop of the photo to miss them
    photos: int = 0  # on which these two were measured, out of fold
    accuracy: float | None = None
    whole_accuracy: float | None = None


class Network(nn.Module, ABC):
    """Calling it runs the raw view. `find_object` and `see_object` are the second step, which decides the class."""

    temperature: Tensor
    log_prior: Tensor
    shrinkage: Tensor  # that the classifier took on features not yet tuned; 0 if unknown
    branch_weights: dict[str, float]  # every branch, with its loss's weight when it is not the deciding one
    raw_side: int
    choice: Choice | None = None
    code_width = 0  # how many of an embedding's last columns are `Views.code`
    takes_closeups = False  # whether a small object's view is cut from the photo's own pixels

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("log_prior", torch.zeros(classes))
        self.register_buffer("shrinkage", torch.zeros(()))

    @abstractmethod
    def forward(self, source: Tensor, raw: Features | None = None) -> Views:
        """Classify the whole of each source view (B, 3, S, S). `raw` spares the pass, if it has been made."""

    @abstractmethod
    def find_object(self, views: Views) -> Tensor:
        """The object's box (B, 4)."""

    @abstractmethod
    def see_object(self, views: Views, boxes: Tensor) -> None:
        """Look inside the boxes, and make the result the prediction."""

    @abstractmethod
    def head(self, crops: bool) -> list[nn.Module]:
        """The layers that `features` do not depend on, ending with the deciding classifier."""

    @abstractmethod
    def classifiers(self) -> list[nn.Linear]:
        """The layers that have a row for each class."""

    def deciding_classifier(self, crops: bool) -> nn.Linear:
        """The layer whose logits are the prediction."""
        layer = self.head(crops)[-1]
        assert isinstance(layer, nn.Linear)
        return layer

    def pooled_width(self, crops: bool) -> int:
        """How many of an embedding's first columns describe the object as a whole. `unknown` reads only those."""
        return self.deciding_classifier(crops).in_features - self.code_width

    def features(self, views: Views) -> Tensor:
        """What is worth storing of a batch: all that the head needs."""
        return views.embedding

    def embed(self, features: Tensor) -> Tensor:
        """From stored features to what the deciding classifier reads."""
        return features

    def settings(self, crops: bool) -> tuple:
        """What decides the features, apart from the weights."""
        return (self.raw_side,)

    def follow(self, choice: Choice) -> None:
        """Take up a choice."""
        self.choice, self.raw_side = choice, choice.raw_side

    def pretrained_parts(self) -> list[nn.Module]:
        """The backbone, and any copy of a part of it."""
        return [self.backbone]

    def backbone_loaded(self) -> None:
        """Renew whatever is a copy of the backbone's weights."""

    def place(self, device: torch.device) -> None:
        """Move to a device, channels-last."""
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def infer(
        self, source: Tensor, crops: bool, closeups: Closeups | None = None, raw: Features | None = None
    ) -> Views:
        """The steps of a prediction: the raw view and, with `crops`, the object."""
        views = self(source, raw)
        views.closeups = closeups
        if crops:
            self.see_object(views, self.find_object(views))
        return views

    def calibrated(self, logits: Tensor) -> Tensor:
        """Logits for the classes' shares in the training data, at the calibrated temperature."""
        return (logits.float() + self.log_prior) / self.temperature

    def output(self, views: Views, branch: str | None = None) -> Tensor:
        """A branch's logits; the deciding one's by default.

        The classes' log shares are added outside the layers, so that those do not learn to favour common classes
        (logit adjustment) and a prediction can be had for equal shares too. Training takes no temperature.
        """
        logits = views.logits[branch or views.deciding].float()
        return logits + self.log_prior if self.training else self.calibrated(logits)
