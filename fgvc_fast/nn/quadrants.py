"""CAOLM's threshold by quadrant, and a loss for maps that must pass through it.

Zhang, Wang, Wu and Huang (2023), doi:10.3233/AIC-220187, equations 8 and 9. The paper gives these maps no loss.

Some cells of every quadrant lie above its mean, even where it shows only background, and next to a small object they
would join its region. The loss moves them into the photo's corners, where they form regions too small to be chosen.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SCALE = 4  # logits for each standard deviation of a map
LEAST_MEAN = 0.25  # of a quadrant's target, where the object is 1 and the background 0
OFF = -20.0  # the logit of a cell that is surely background


def above_mean(maps: Tensor) -> Tensor:
    """Maps (..., H, W) less their own means."""
    return maps - maps.mean((-2, -1), keepdim=True)


def above_quadrant_mean(maps: Tensor) -> Tensor:
    """Maps (..., H, W) less the mean of each cell's quadrant."""
    halves = [torch.cat([above_mean(quadrant) for quadrant in half.chunk(2, -1)], -1) for half in maps.chunk(2, -2)]
    return torch.cat(halves, -2)


def _quadrant_mean(maps: Tensor) -> Tensor:
    return maps - above_quadrant_mean(maps)


def _corners(maps: Tensor) -> Tensor:
    """Weights (H, W), positive on three cells in each corner; on one in a small map, and on none in a tiny one."""
    rows, columns = (torch.arange(side, device=maps.device) for side in maps.shape[-2:])
    steps = rows.minimum(rows.flip(0))[:, None] + columns.minimum(columns.flip(0))
    return (min(2, maps.shape[-1] // 4) - steps).clamp(min=0).float()


def without_corners(scores: Tensor) -> Tensor:
    """Score maps (..., H, W) whose corners count as background."""
    return scores.masked_fill(_corners(scores) > 0, OFF)


def quadrant_loss(scores: Tensor, teacher: Tensor) -> Tensor:
    """How far maps (B, K, H, W), taken by quadrant, are from the mask of the teacher's logits (B, 1, H, W)."""
    scores, teacher, corners = scores.float(), teacher.float(), _corners(scores)
    mask = teacher.sigmoid()
    lacking = (LEAST_MEAN - _quadrant_mean(mask)).relu()
    target = above_quadrant_mean(mask + lacking * corners / _quadrant_mean(corners).clamp(min=1e-6))
    shape = (scores / SCALE - target / (target.std((2, 3), keepdim=True) + 1e-3)).square().mean()

    scores, mask = without_corners(scores), without_corners(teacher).sigmoid()
    found = (2 * scores).sigmoid()
    dice = 1 - (2 * (found * mask).sum((2, 3)) / ((found + mask).sum((2, 3)) + 1e-3)).mean()
    both = scores.amin(1, keepdim=True)  # a box depends only on which rows and columns hold the object
    rows, columns = (F.binary_cross_entropy_with_logits(both.amax(side), mask.amax(side)) for side in (3, 2))
    return (shape + dice) / 2 + (rows + columns) / 8
