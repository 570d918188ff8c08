"""What a localiser is, and the way from score maps to a box."""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.nn.boxes import mask_bounds, resize, scale_boxes, two_largest_components
from fgvc_fast.nn.network import Views

MOST_CELLS = 16  # a side; regions are found on a map no finer than this, since that costs the cube of the cell count
COMPARABLE = 0.5  # a second region counts as an object if it has this share of the first one's summed score


class Localiser(nn.Module, ABC):
    """Finds the object. Implement `locate`, and pass an instance as `localiser`.

    Example:
        class Centre(Localiser):
            def locate(self, views):
                return views.source.new_tensor([0.2, 0.2, 0.8, 0.8]).expand(len(views.source), 4)

        learn = fgvc_learner(dls, "fast", localiser=Centre())
    """

    @abstractmethod
    def locate(self, views: Views) -> Tensor:
        """One box (B, 4) a photo: x0, y0, x1, y1 in fractions of it.

        Args:
            views: `views.source` holds the photos (B, 3, S, S), and `views.raw` the backbone's features of them

        Example:
            boxes = learn.network.localiser.locate(learn.network(source))
        """


class MapLocaliser(Localiser):
    """One whose `forward` turns the raw view's features into score maps (B, K, H, W), positive on the object."""

    refine = 1
    keep_detail = False

    def locate(self, views: Views) -> Tensor:
        return locate_in(views, self(views.raw), self.refine, self.keep_detail)


def locate_in(views: Views, scores: Tensor, refine: int = 1, keep_detail: bool = False) -> Tensor:
    """The boxes of score maps. `views` gains the maps, and whether they show no object or several."""
    boxes, views.found, views.several = _read_maps(scores, refine, keep_detail)
    views.scores = scores
    return boxes


def scores_to_boxes(scores: Tensor, refine: int = 1) -> Tensor:
    """Boxes (B, 4) round the largest region of each first map, less the cells that any other map rejects.

    With `refine` > 1 their edges fall where the interpolated score crosses zero.
    """
    return _read_maps(scores, refine, keep_detail=False)[0]


def _read_maps(scores: Tensor, refine: int, keep_detail: bool) -> tuple[Tensor, Tensor, Tensor]:
    """With `keep_detail` a fine map keeps its cells, which a small object needs; otherwise it is shrunk first."""
    scores = scores.detach().float()
    if not keep_detail:
        scores = resize(scores, min(scores.shape[-1], MOST_CELLS))
    cells = scores.shape[-1]
    step = math.ceil(cells / MOST_CELLS)
    coarse = F.max_pool2d(scores[:, :1], step, ceil_mode=True)[:, 0] if step > 1 else scores[:, 0]
    first, second = two_largest_components(coarse > 0)
    region = first.repeat_interleave(step, 1).repeat_interleave(step, 2)[:, :cells, :cells] if step > 1 else first
    least = scores.amin(1, keepdim=True)
    kept = torch.where(region[:, None], least, -least.abs())
    mask = resize(kept, cells * refine)[:, 0] > 0
    box, found = mask_bounds(mask), mask.flatten(1).any(1)

    near, other = scale_boxes(box, 1.1), mask_bounds(second)
    apart = ((other[:, :2] > near[:, 2:]) | (other[:, 2:] < near[:, :2])).any(1)
    comparable = (coarse * second).sum((1, 2)) > COMPARABLE * (coarse * first).sum((1, 2))
    return box, found, found & apart & comparable
