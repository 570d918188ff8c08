"""From the raw view's features to the object's box: CAOLM and its baseline, AOLM.

Zhang, Wang, Wu and Huang (2023), doi:10.3233/AIC-220187, section 3.3.

A localiser gives score maps (B, K, H, W), positive on the object. The box bounds the largest region of the first
map, less the cells that any other map rejects.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.nn.backbone import Features
from fgvc_fast.nn.boxes import resize
from fgvc_fast.nn.coordinate_attention import CoordinateAttention
from fgvc_fast.nn.distillation import distil, teacher_maps
from fgvc_fast.nn.locating import MapLocaliser, locate_in, scores_to_boxes
from fgvc_fast.nn.network import Views
from fgvc_fast.nn.quadrants import SCALE, above_mean, above_quadrant_mean, quadrant_loss, without_corners
from fgvc_fast.nn.readout import Readout
from fgvc_fast.nn.sbaspp import SBASPP

__all__ = ["AOLM", "CAOLM", "above_mean", "above_quadrant_mean", "scores_to_boxes"]

SHARPNESS = 10  # readout scores, where the object is about 1 above the background, to logits
LESSON_SHARPNESS = 3  # makes the channel sums nearly a mask


class AOLM(MapLocaliser):
    """MMAL-Net's localiser: the channel sums of the last two blocks, each against its mean."""

    def forward(self, features: Features) -> Tensor:
        earlier = resize(features.tapped.float().sum(1, keepdim=True), features.saliency.shape[-1])
        return above_mean(torch.cat([features.saliency[:, None], earlier], 1))


class CAOLM(MapLocaliser):
    """SB-ASPP and coordinate attention on detached features, then a threshold.

    With `channel_sums`, the maps are the paper's: the channel sums before and after the attention, by quadrant.
    Otherwise there is one map, the readout of the attended features. Both modules start as the identity. `fit`
    prepares them, and `penalty` teaches them to keep finding what was found before the backbone changed.
    """

    def __init__(self, channels: int, *, channel_sums: bool, sb_aspp: bool, attention: bool) -> None:
        super().__init__()
        self.channel_sums, self.refine = channel_sums, 1 if channel_sums else 4
        self.readout = Readout(channels)
        self.sb_aspp = SBASPP(channels) if sb_aspp else nn.Identity()
        self.attention = CoordinateAttention(channels) if attention else nn.Identity()

    def forward(self, features: Features) -> Tensor:
        context = self.sb_aspp(self.readout.standardise(features.grid, keep_contrast=self.channel_sums))
        attended = self.attention(context)
        if not self.channel_sums:
            return SHARPNESS * self.readout(attended)
        sums = torch.stack([context.sum(1), attended.sum(1)], 1)
        return SCALE * above_quadrant_mean(sums) / (sums.std((2, 3), keepdim=True) + 1e-6)

    def locate(self, views: Views) -> Tensor:
        boxes = super().locate(views)
        if self.channel_sums and not self.training:  # what a quadrant puts in its corner is no second object
            assert views.scores is not None
            locate_in(inner := copy.copy(views), without_corners(views.scores))
            views.several = inner.several
        return boxes

    def fit(self, features: Features, seeds: Tensor) -> None:
        """Learn to find objects from the raw views of some photos, and cells (N, H, W) that probably lie on them."""
        self.readout.fit(features.grid, seeds)
        if self.channel_sums and self.readout.fitted and list(self.parameters()):
            distil(self, features.grid, SHARPNESS * teacher_maps(features, seeds))

    def lesson(self, features: Features) -> Tensor:
        """The scores (B, 1, H, W) that a frozen copy of this localiser teaches."""
        if self.channel_sums:
            return without_corners(LESSON_SHARPNESS * self(features).amin(1, keepdim=True))
        return self(features)

    def penalty(self, scores: Tensor, lesson: Tensor) -> Tensor:
        """The loss that holds these maps to a lesson."""
        return quadrant_loss(scores, lesson) if self.channel_sums else self.loss(scores, lesson)

    @staticmethod
    def loss(scores: Tensor, lesson: Tensor) -> Tensor:
        """The divergence of each cell's object probability from the lesson's: zero when they agree."""
        target = lesson.float().sigmoid()
        entropy = F.binary_cross_entropy_with_logits(lesson.float(), target)
        return F.binary_cross_entropy_with_logits(scores.float(), target.expand_as(scores)) - entropy
