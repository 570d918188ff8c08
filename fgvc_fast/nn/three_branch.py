"""The raw, object and part branches on one backbone and one classifier (CAOLM paper, section 3.4)."""

import torch
from torch import Tensor, nn

from fgvc_fast.nn.appm import APPM, PARTS
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.nn.boxes import crop, nest_boxes, resize, scale_boxes
from fgvc_fast.nn.localisers import AOLM, CAOLM, scores_to_boxes
from fgvc_fast.nn.network import Network, Probe, Views
from fgvc_fast.nn.sbblock import SBBlock
from fgvc_fast.recipes import Recipe

FUSION_SHARES = (1, 2)  # SBBlock's starting blend of raw and object features


class ThreeBranch(Network):
    """Every view is cut from the source view, so a crop has more pixels than the raw view showed."""

    def __init__(self, recipe: Recipe, classes: int) -> None:
        super().__init__(backbone := Backbone(recipe.backbone, recipe.batch_norm), classes)
        crops = recipe.localiser != "none"
        overview = min(recipe.size, 224) if crops and backbone.kind == "attention" else recipe.size
        self.raw_side = backbone.fit_side(recipe.raw_size or overview)
        self.object_side, self.part_side = backbone.fit_side(recipe.size), backbone.fit_side(recipe.size / 2)
        self.margin, self.parts = recipe.margin, recipe.parts

        self.localiser: AOLM | CAOLM | None = None
        if recipe.localiser == "aolm":
            backbone.tap(None, learns=False)
            self.localiser = AOLM()
        elif crops:
            self.localiser = CAOLM(
                backbone.num_channels,
                channel_sums=recipe.localiser == "caolm",
                sb_aspp=recipe.sb_aspp,
                attention=recipe.coordinate_attention,
            )
        self.fuse = SBBlock(backbone.num_features, FUSION_SHARES) if crops and recipe.sbblock else None
        self.appm = APPM()
        self.dropout, self.classifier = nn.Dropout(recipe.dropout), nn.Linear(backbone.num_features, classes)

        self.branch_weights = {"raw": recipe.raw_weight}
        if crops:
            self.branch_weights |= {"object": 1} | ({"parts": recipe.part_weight} if recipe.parts else {})

    def _classify(self, pooled: Tensor) -> Tensor:
        return self.classifier(self.dropout(pooled))

    def forward(self, source: Tensor) -> Views:
        raw = self.backbone(resize(source, self.raw_side))
        return Views(source, raw, raw.pooled, {"raw": self._classify(raw.pooled)})

    def find_object(self, views: Views) -> Tensor:
        assert self.localiser is not None, "this recipe has no localiser"
        views.scores = scores = self.localiser(views.raw)
        return scores_to_boxes(scores, self.localiser.refine)

    def see_object(self, views: Views, boxes: Tensor) -> None:
        pixels = crop(views.source, scale_boxes(boxes, self.margin)[:, None], self.object_side)
        views.object_box, views.object = boxes, (seen := self.backbone(pixels, "object"))
        views.embedding = self.fuse(views.raw.pooled, seen.pooled) if self.fuse else seen.pooled
        views.logits["object"], views.deciding = self._classify(views.embedding), "object"

    def propose_parts(self, views: Views) -> Tensor:
        """APPM's seven boxes (B, 7, 4) within the object view, or within the raw view if there is none."""
        within = scale_boxes(views.box(), self.margin)
        return nest_boxes(self.appm((views.object or views.raw).saliency), within)

    def see_parts(self, views: Views, boxes: Tensor) -> None:
        """Classify the parts in `boxes` (B, P, 4): all of them, or as many as the recipe asks, drawn at random."""
        if boxes.shape[1] > (count := self.parts or PARTS):
            drawn = torch.rand(boxes.shape[:2], device=boxes.device).topk(count).indices
            boxes = boxes.gather(1, drawn[..., None].expand(-1, -1, 4))
        seen = self.backbone(crop(views.source, boxes, self.part_side), "part")
        views.part_boxes, views.logits["parts"] = boxes, self._classify(seen.pooled).unflatten(0, boxes.shape[:2])

    def probes(self, crops: bool) -> list[Probe]:
        return [(self.classifier, lambda source: [self.infer(source, crops).embedding])]

    def classifiers(self) -> list[nn.Linear]:
        return [self.classifier]
