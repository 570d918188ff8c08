"""The raw, object and part branches on one backbone and one classifier.

Zhang, Wang, Wu and Huang (2023), doi:10.3233/AIC-220187, section 3.4.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.nn.appm import APPM, PARTS
from fgvc_fast.nn.backbone import Backbone, Features
from fgvc_fast.nn.boxes import boxes_within, crop, nest_boxes, resize, scale_boxes
from fgvc_fast.nn.localisers import AOLM, CAOLM
from fgvc_fast.nn.locating import Localiser
from fgvc_fast.nn.network import Choice, Network, Views
from fgvc_fast.nn.readout import Readout
from fgvc_fast.nn.sbblock import SBBlock
from fgvc_fast.nn.tokens import TokenPass
from fgvc_fast.nn.vlad import VLAD
from fgvc_fast.recipes import Recipe

FUSION_SHARES = (1, 2)  # SBBlock's blend of raw and object features, until a run fits it
CHEAP_RAW_SIDE = 126  # still finds the object, where a recipe economises on tokens
CELL_WEIGHT = 0.1  # of the loss by which the labels teach the localiser


class ThreeBranch(Network):
    """Every view is cut from the source view, so a crop has more pixels than the raw view showed."""

    def __init__(self, recipe: Recipe, classes: int, backbone: Backbone, localiser: Localiser | None = None) -> None:
        super().__init__(backbone, classes)
        crops = self.takes_closeups = recipe.localiser != "none"
        overview = min(recipe.size, 224) if crops and backbone.kind == "attention" else recipe.size
        overview = min(overview, CHEAP_RAW_SIDE) if crops and recipe.object_tokens < 1 else overview
        self.raw_side = backbone.fit_side(recipe.raw_size or overview)
        self.object_side, self.part_side = backbone.fit_side(recipe.size), backbone.fit_side(recipe.size / 2)
        self.margin, self.parts = recipe.margin, recipe.parts

        self.localiser = localiser or _own_localiser(recipe, backbone)
        self.taps = not localiser and recipe.localiser in ("aolm", "caolm")
        self.fuse = SBBlock(backbone.num_features, FUSION_SHARES) if crops and recipe.sbblock else None
        self.appm = APPM()
        self.vlad = VLAD(backbone.num_features, recipe.codewords) if crops and recipe.codewords else None
        self.code_width, self.dropout = self.vlad.num_features if self.vlad else 0, nn.Dropout(recipe.dropout)
        self.classifier = nn.Linear(backbone.num_features + self.code_width, classes)
        self.cell_classifier: nn.Linear | None = None
        self.token_pass = None
        if crops and (recipe.object_tokens < 1 or recipe.tuned_blocks or recipe.codewords):
            self.token_pass = TokenPass(backbone, recipe.object_tokens, recipe.tuned_blocks)

        self.branch_weights = {"raw": recipe.raw_weight}
        if crops:
            self.branch_weights |= {"object": 1} | ({"parts": recipe.part_weight} if recipe.parts else {})

    @property
    def readout(self) -> Readout | None:
        """The localiser's readout, if it has one."""
        return self.localiser.readout if isinstance(self.localiser, CAOLM) else None

    def closed_form_parts(self) -> nn.ModuleDict:
        """What is fitted to the pretrained backbone's features, and takes no gradient step."""
        return nn.ModuleDict({name: part for name in ("readout", "vlad") if (part := getattr(self, name))})

    def follow(self, choice: Choice) -> None:
        super().follow(choice)
        if isinstance(self.localiser, CAOLM):
            self.localiser.keep_detail, self.localiser.readout.least_peak = True, choice.least_peak
        self.cell_classifier = None
        if choice.way == "labels":
            shape, device = (self.backbone.num_channels, self.classifier.out_features), self.temperature.device
            self.cell_classifier = layer = nn.utils.skip_init(nn.Linear, *shape, device=device)
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
            self.branch_weights["cells"] = CELL_WEIGHT
        else:
            self.branch_weights.pop("cells", None)

    def settings(self, crops: bool) -> tuple:
        if not crops:
            return (self.raw_side, self.taps)
        finding = (
            type(self.localiser).__name__,
            getattr(self.localiser, "refine", 1),
            self.choice and self.choice.least_peak,
        )
        cutting = self.object_side, self.margin, self.takes_closeups, self.token_pass and self.token_pass.share
        return self.raw_side, finding, cutting

    def pretrained_parts(self) -> list[nn.Module]:
        return [self.backbone, *filter(None, [self.token_pass])]

    def backbone_loaded(self) -> None:
        if self.token_pass:
            self.token_pass.reset(self.backbone)

    @torch.no_grad()
    def set_raw_share(self, share: float) -> None:
        """Make SBBlock's starting blend `share` of the raw view's features, and the rest of the object view's."""
        if self.fuse:
            shares = torch.tensor([share, 1 - share]).clamp(min=0.005)
            self.fuse.select.bias.copy_(shares.log().repeat_interleave(self.backbone.num_features))

    def _embedding(self, pooled: Tensor, code: Tensor | None = None) -> Tensor:
        """A view without a code has the usual one, which is zero."""
        if not self.vlad:
            return pooled
        return F.pad(pooled, (0, self.code_width)) if code is None else torch.cat([pooled, code], 1)

    def _classify(self, embedding: Tensor) -> Tensor:
        return self.classifier(self.dropout(embedding))

    def forward(self, source: Tensor, raw: Features | None = None) -> Views:
        raw = raw or self.backbone(resize(source, self.raw_side))
        embedding = self._embedding(raw.pooled)
        return Views(source, raw, embedding, {"raw": self._classify(embedding)})

    def find_object(self, views: Views) -> Tensor:
        assert self.localiser is not None, "this recipe has no localiser"
        boxes = self.localiser.locate(views)
        if self.training and self.cell_classifier and self.readout and views.scores is not None:
            # The class is read from the cells that the map points to, so its loss teaches all that made the map.
            cells = self.readout.standardise(views.raw.grid).flatten(2)
            views.logits["cells"] = self.cell_classifier((cells * views.scores.flatten(2).softmax(2)).sum(2))
        return boxes

    def see_object(self, views: Views, boxes: Tensor) -> None:
        window = scale_boxes(boxes, self.margin)
        pixels = crop(views.source, window[:, None], self.object_side)
        if views.closeups and self.takes_closeups:
            pixels = views.object_view = views.closeups(window, pixels)
        views.object_box = boxes
        if not self.token_pass:
            self._decide(views, self.backbone(pixels, "object"))
            return
        cells = self.object_side // self.backbone.stride
        scores = None if views.scores is None else crop(views.scores[:, :1].detach(), window[:, None], cells)[:, 0]
        # An augmented close-up no longer lies under its map.
        ranking = None if self.training and views.object_view is not None else scores
        self.see_tokens(views, self.token_pass.enter(self.backbone, pixels, ranking), scores)

    def see_tokens(self, views: Views, tokens: Tensor, saliency: Tensor | None = None) -> None:
        """The rest of `see_object`, from the tokens that enter the tuned blocks."""
        assert self.token_pass is not None
        pooled, patches, attention = self.token_pass.leave(self.backbone, tokens)
        views.tokens, views.code = tokens, self.vlad(patches, attention) if self.vlad else None
        nothing = pooled.new_empty(0)
        self._decide(views, Features(pooled, nothing, views.raw.saliency if saliency is None else saliency, nothing))

    def _fused(self, raw: Tensor, seen: Tensor, code: Tensor | None) -> Tensor:
        return self._embedding(self.fuse(raw, seen) if self.fuse else seen, code)

    def _decide(self, views: Views, seen: Features) -> None:
        views.object, views.embedding = seen, self._fused(views.raw.pooled, seen.pooled, views.code)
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
        if views.object_view is None:
            pixels = crop(views.source, boxes, self.part_side)
        else:  # a close-up has detail that the source view lacks
            pixels = crop(views.object_view, boxes_within(boxes, scale_boxes(views.box(), self.margin)), self.part_side)
        logits = self._classify(self._embedding(self.backbone(pixels, "part").pooled))
        views.part_boxes, views.logits["parts"] = boxes, logits.unflatten(0, boxes.shape[:2])

    def features(self, views: Views) -> Tensor:
        """Side by side: the pooled features of the raw view and, if it was seen, those of the object and its code."""
        pooled = [seen.pooled for seen in (views.raw, views.object) if seen]
        return torch.cat(pooled if views.code is None else [*pooled, views.code], 1)

    def by_view(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The raw view's and the object's pooled features. Where no object was seen, both are the raw view's."""
        pooled = features.split(self.backbone.num_features, 1)[:2]
        return pooled[0], pooled[-1]

    def embed(self, features: Tensor) -> Tensor:
        width = self.backbone.num_features
        if features.shape[1] == width:
            return self._embedding(features)
        return self._fused(*self.by_view(features), features[:, 2 * width :])

    def head(self, crops: bool) -> list[nn.Module]:
        return [*filter(None, (self.fuse, self.cell_classifier)), self.classifier]

    def classifiers(self) -> list[nn.Linear]:
        return [self.classifier, *filter(None, [self.cell_classifier])]


def _own_localiser(recipe: Recipe, backbone: Backbone) -> Localiser | None:
    if recipe.localiser == "none":
        return None
    if recipe.localiser == "aolm":
        backbone.tap(None, learns=False)
        return AOLM()
    if recipe.localiser == "caolm" and backbone.layout == "NCHW":  # its teacher reads AOLM's block
        backbone.tap(None, learns=False)
    return CAOLM(
        backbone.num_channels,
        channel_sums=recipe.localiser == "caolm",
        sb_aspp=recipe.sb_aspp,
        attention=recipe.coordinate_attention,
    )
