"""From the raw view's features to the object's box: CAOLM (its paper, section 3.3) and its baseline, AOLM.

A localiser gives score maps (B, K, H, W), positive on the object. The box bounds the largest region of the first
map, less the cells that any other map rejects.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.nn.backbone import Features
from fgvc_fast.nn.boxes import resize
from fgvc_fast.nn.coordinate_attention import CoordinateAttention
from fgvc_fast.nn.locating import MapLocaliser, scores_to_boxes
from fgvc_fast.nn.readout import Readout
from fgvc_fast.nn.sbaspp import SBASPP

__all__ = ["AOLM", "CAOLM", "above_mean", "above_quadrant_mean", "scores_to_boxes"]

SHARPNESS = 10  # readout scores, where the object is about 1 above the background, to logits


def above_mean(maps: Tensor) -> Tensor:
    """Maps (..., H, W) less their own means."""
    return maps - maps.mean((-2, -1), keepdim=True)


def above_quadrant_mean(maps: Tensor) -> Tensor:
    """Maps (..., H, W) less the mean of each cell's quadrant (equations 8 and 9)."""
    halves = [torch.cat([above_mean(quadrant) for quadrant in half.chunk(2, -1)], -1) for half in maps.chunk(2, -2)]
    return torch.cat(halves, -2)


class AOLM(MapLocaliser):
    """MMAL-Net's localiser: the channel sums of the last two blocks, each against its mean."""

    def forward(self, features: Features) -> Tensor:
        earlier = resize(features.tapped.float().sum(1, keepdim=True), features.saliency.shape[-1])
        return above_mean(torch.cat([features.saliency[:, None], earlier], 1))


class CAOLM(MapLocaliser):
    """SB-ASPP and coordinate attention on detached features, then a threshold.

    With `channel_sums`, the maps are the paper's: the channel sums before and after the attention, by quadrant.
    Otherwise there is one map, the readout of the attended features. Both modules start as the identity, and learn
    from `loss` to keep finding what was found before the backbone changed.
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
        return 4 * above_quadrant_mean(sums) / (sums.std((2, 3), keepdim=True) + 1e-6)

    def lesson(self, features: Features) -> Tensor:
        """The scores (B, 1, H, W) that a frozen copy of this localiser teaches."""
        if self.channel_sums:
            return SHARPNESS * self.readout(self.readout.standardise(features.grid))
        return self(features)

    @staticmethod
    def loss(scores: Tensor, lesson: Tensor) -> Tensor:
        """The divergence of each cell's object probability from the lesson's: zero when they agree."""
        target = lesson.float().sigmoid()
        entropy = F.binary_cross_entropy_with_logits(lesson.float(), target)
        return F.binary_cross_entropy_with_logits(scores.float(), target.expand_as(scores)) - entropy
