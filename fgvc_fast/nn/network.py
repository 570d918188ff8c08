"""What every network here offers to the callbacks, to prediction and to ONNX."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fgvc_fast.nn.backbone import Backbone, Features
from fgvc_fast.options import ComputeOptions


@dataclass
class Views:
    """One batch on its way through the steps. Each step fills in its part."""

    source: Tensor  # B, 3, S, S in 0..1
    raw: Features
    embedding: Tensor  # B, D: what the deciding classifier reads
    logits: dict[str, Tensor]  # by branch: B, classes, or B, P, classes for parts
    deciding: str = "raw"  # the branch whose logits are the prediction
    penalties: dict[str, Tensor] = field(default_factory=dict)  # losses that need no label
    scores: Tensor | None = None  # B, K, H, W: the localiser's maps, positive on the object
    object_box: Tensor | None = None  # B, 4
    object: Features | None = None
    part_boxes: Tensor | None = None  # B, P, 4, in fractions of the source view

    def box(self) -> Tensor:
        """The object's box, or the whole view where no step has looked for one."""
        if self.object_box is not None:
            return self.object_box
        zeros = torch.zeros_like(self.embedding[:, :2])
        return torch.cat([zeros, zeros + 1], 1)


Probe = tuple[nn.Linear, Callable[[Tensor], list[Tensor]]]  # a classifier, and the way from source views to its input


class Network(nn.Module, ABC):
    """Calling it runs the raw view. `find_object` and `see_object` are the second step, which decides the class."""

    temperature: Tensor
    log_prior: Tensor
    branch_weights: dict[str, float]  # every branch, with its loss's weight when it is not the deciding one
    raw_side: int

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("log_prior", torch.zeros(classes), persistent=False)

    @abstractmethod
    def forward(self, source: Tensor) -> Views:
        """Classify the whole of each source view (B, 3, S, S)."""

    @abstractmethod
    def find_object(self, views: Views) -> Tensor:
        """The object's box (B, 4)."""

    @abstractmethod
    def see_object(self, views: Views, boxes: Tensor) -> None:
        """Look inside the boxes, and make the result the prediction."""

    @abstractmethod
    def probes(self, crops: bool) -> list[Probe]:
        """The classifiers that the frozen stage fits, in order."""

    @abstractmethod
    def classifiers(self) -> list[nn.Linear]:
        """The layers that have a row for each class."""

    def place(self, device: torch.device, compute: ComputeOptions) -> None:
        """Move to a device, channels-last."""
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def infer(self, source: Tensor, crops: bool) -> Views:
        """The steps of a prediction: the raw view and, with `crops`, the object."""
        views = self(source)
        if crops:
            self.see_object(views, self.find_object(views))
        return views

    def output(self, views: Views, branch: str | None = None) -> Tensor:
        """A branch's logits; the deciding one's by default.

        Training adds the classes' log frequencies, so that the network itself does not learn to favour common
        classes (logit adjustment). Prediction divides by the calibrated temperature.
        """
        logits = views.logits[branch or views.deciding].float()
        return logits + self.log_prior if self.training else logits / self.temperature
