"""The deep multi-feature fusion network: one coarse network, three fine ones, and their fusion.

"Multi-feature fusion of convolutional neural networks for Fine-Grained ship classification",
doi:10.3233/JIFS-179071.

The paper's tables of sizes are not in its text, so the widths, scales and pooled size here are this project's.
"""

import torch
from torch import Tensor, nn
from torchvision.ops import roi_pool

from fgvc_fast.nn.backbone import Backbone, Features
from fgvc_fast.nn.boxes import resize, scale_boxes
from fgvc_fast.nn.fusion import RegularisedFusion
from fgvc_fast.nn.locating import locate_in
from fgvc_fast.nn.network import Network, Views
from fgvc_fast.nn.sbblock import AnyBatchNorm
from fgvc_fast.recipes import Recipe

WIDTH = 512
SCALES = {"small": 0.7, "medium": 1.0, "large": 1.5}
BINS = 2  # a side, of RoI pooling
CAM_THRESHOLD = 0.4  # of the way from a map's lowest value to its highest
PENALTY_WEIGHT = 1e-4  # lambda 2


def pool_boxes(maps: Tensor, boxes: Tensor, bins: int) -> Tensor:
    """RoI pooling (B, C, bins, bins) over every cell of `maps` (B, C, H, H) that its box (B, 4) touches."""
    start, end = (boxes * maps.shape[-1]).chunk(2, 1)
    photo = torch.arange(boxes.shape[0], device=boxes.device)[:, None]
    cells = torch.cat([photo, (start + 1e-3).floor(), (end - 1e-3).floor()], 1)  # the last cell is inclusive
    return roi_pool(maps.float(), cells, [bins, bins])


def average_boxes(maps: Tensor, boxes: Tensor) -> Tensor:
    """The mean (B, C) of `maps` (B, C, H, H) in each box (B, 4). A cell counts by the share of it that is inside."""
    cells = torch.arange(maps.shape[-1], device=maps.device)
    start, end = (boxes * maps.shape[-1])[..., None].chunk(2, 1)
    inside = (end.minimum(cells + 1) - start.maximum(cells)).clamp(min=0)  # B, 2, H
    across, down = (inside / inside.sum(2, keepdim=True).clamp(min=1e-6)).unbind(1)
    return (maps.float() * (down[:, None, :, None] * across[:, None, None])).sum((2, 3))


class Coarse(nn.Module):
    """Three convolutions and a linear layer, trained from scratch on the whole view.

    The linear layer reads a 4 x 4 grid of the last map or, with `pooling="mean"`, each channel's mean and maximum.
    """

    def __init__(self, pooling: str = "grid") -> None:
        super().__init__()
        self.pooling = pooling

        def block(channels: int, kernel: int, stride: int = 1) -> list[nn.Module]:
            return [nn.Conv2d(channels, 64, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(64), nn.ReLU()]

        self.convolutions = nn.Sequential(
            *block(3, 7, 2), nn.MaxPool2d(2), *block(64, 5), nn.MaxPool2d(2), *block(64, 5)
        )
        entry, inputs = (nn.Flatten(), 64 * 4 * 4) if pooling == "grid" else (AnyBatchNorm(64 * 2), 64 * 2)
        self.feature = nn.Sequential(entry, nn.Linear(inputs, WIDTH), nn.ReLU())
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.normal_(layer.weight, std=0.01)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.convolutions(images * 2 - 1).float()
        if self.pooling == "grid":
            return self.feature(resize(maps, 4))
        return self.feature(torch.cat([maps.mean((2, 3)), maps.amax((2, 3))], 1))


class DMCFN(Network):
    """One trunk pass gives the class activation map and the layer that all three fine networks pool.

    While `joint` is off each network learns from its own loss alone, and the fusion from their detached features.

    The paper's fine networks pool only a lower layer, and so never see what the trunk's last stage makes of it. With
    `pooling="mean"` they read both.
    """

    def __init__(self, recipe: Recipe, classes: int, backbone: Backbone) -> None:
        super().__init__(backbone, classes)
        self.raw_side, self.joint, self.layer = backbone.fit_side(recipe.size), True, recipe.layer
        self.pooling, channels = recipe.pooling, backbone.tap(recipe.layer or 16, learns=True)
        pooled = channels * BINS * BINS if self.pooling == "grid" else channels + backbone.num_channels
        self.map_classifier = nn.Linear(backbone.num_features, classes)
        self.coarse = Coarse(self.pooling)
        self.fine = nn.ModuleDict(
            {
                name: nn.Sequential(nn.Flatten(), AnyBatchNorm(pooled), nn.Linear(pooled, WIDTH), nn.ReLU())
                for name in SCALES
            }
        )
        self.dropout = nn.Dropout(recipe.dropout)
        self.alone = nn.ModuleDict({name: nn.Linear(WIDTH, classes) for name in ("coarse", *SCALES)})
        self.fusion = RegularisedFusion(len(self.alone), WIDTH) if recipe.fusion == "regularised" else None
        self.classifier = nn.Linear(WIDTH if self.fusion else len(self.alone) * WIDTH, classes)
        self.branch_weights = dict.fromkeys(("raw", *self.alone, "fused"), 1)

    def forward(self, source: Tensor, raw: Features | None = None) -> Views:
        raw = raw or self.backbone(resize(source, self.raw_side))
        return Views(source, raw, raw.pooled, {"raw": self.map_classifier(raw.pooled)})

    def find_object(self, views: Views) -> Tensor:
        """The box of the predicted class's activation map. No label is used, in training either."""
        weights = self.map_classifier.weight.detach()
        evidence = (weights - weights.mean(0))[views.logits["raw"].argmax(1)]
        activation = (self.backbone.by_cell(views.raw.grid) * evidence[..., None, None]).sum(1, keepdim=True)
        lowest, highest = activation.amin((2, 3), keepdim=True), activation.amax((2, 3), keepdim=True)
        return locate_in(views, activation - torch.lerp(lowest, highest, CAM_THRESHOLD))

    def _pool(self, raw: Features, boxes: Tensor) -> Tensor:
        if self.pooling == "grid":
            return pool_boxes(raw.tapped, boxes, BINS)
        return torch.cat([average_boxes(raw.tapped, boxes), average_boxes(raw.grid, boxes)], 1)

    def see_object(self, views: Views, boxes: Tensor) -> None:
        features = {"coarse": self.coarse(resize(views.source, self.raw_side))}
        for name, scale in SCALES.items():
            features[name] = self.fine[name](self._pool(views.raw, scale_boxes(boxes, scale)))
        features = {name: self.dropout(feature) for name, feature in features.items()}
        views.logits |= {name: self.alone[name](feature) for name, feature in features.items()}
        joined = torch.cat(list(features.values()), 1)
        joined = joined if self.joint else joined.detach()
        views.object_box, views.embedding = boxes, self.fusion(joined) if self.fusion else joined
        views.logits["fused"], views.deciding = self.classifier(views.embedding), "fused"
        if self.training and self.joint and self.fusion:
            views.penalties["correlation"] = PENALTY_WEIGHT * self.fusion.penalty()

    def settings(self, crops: bool) -> tuple:
        return self.raw_side, self.layer

    def head(self, crops: bool) -> list[nn.Module]:
        return [*self.alone.values(), self.classifier] if crops else [self.map_classifier]

    def classifiers(self) -> list[nn.Linear]:
        return [self.map_classifier, self.classifier, *self.alone.values()]  # type: ignore[list-item]
