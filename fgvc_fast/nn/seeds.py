"""The cells that stand for the object when the readout is fitted: by saliency, by the labels, or from boxes."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.nn.boxes import paired_iou
from fgvc_fast.nn.locating import scores_to_boxes
from fgvc_fast.nn.readout import Readout

SEED_LEVEL = 0.65  # cells this many deviations above their photo's mean saliency count as object
DIMENSIONS = 128  # of the whitened cells that attention pooling reads
STEPS, RATE, PENALTY = 60, 0.05, 0.02
ATTENDED = 0.15  # as a share of a photo's top weight
ROUNDS = 5
HINTED = 0.6  # as a share of a map's peak: the cells that box hints make seeds
THRESHOLDS = (0.25, 0.35, 0.45, 0.55, 0.65)


def salient_cells(saliency: Tensor, kind: str) -> Tensor:
    """The salient cells of maps (N, H, W) from a backbone of `kind`. Edges, which padding makes salient, need more."""
    if kind == "norm":  # single cells' lengths are noisy, a Swin's most of all
        saliency = F.avg_pool2d(saliency, 3, stride=1, padding=1, count_include_pad=False)
    deviations = (saliency - saliency.mean((1, 2), keepdim=True)) / (saliency.std((1, 2), keepdim=True) + 1e-12)
    down, across = (torch.linspace(-1, 1, side, device=saliency.device).square() for side in saliency.shape[1:])
    outwards = down[:, None] + across
    return deviations - (outwards - outwards.mean()) > SEED_LEVEL


def boxed_cells(boxes: Tensor, cells: int) -> Tensor:
    """The cells (N, cells, cells) whose centres lie in the boxes (N, 4); for a tiny box, the cell of its centre."""
    centres = (torch.arange(cells, device=boxes.device) + 0.5) / cells
    middle, reach = (boxes[:, :2] + boxes[:, 2:]) / 2, ((boxes[:, 2:] - boxes[:, :2]) / 2).clamp(min=0.5 / cells)
    across, down = ((centres - middle[..., None]).abs() <= reach[..., None]).unbind(1)
    return down[:, :, None] & across[:, None]


def _whitened(grids: Tensor) -> Tensor:
    """Cells (N, HW, DIMENSIONS) of unit variance along the features' leading directions."""
    cells = F.normalize(grids.flatten(2).mT, dim=2)
    cells -= cells.mean((0, 1))
    flat = cells.flatten(0, 1)
    variances, directions = (
        part[..., -DIMENSIONS:].to(grids.device) for part in torch.linalg.eigh((flat.T @ flat / len(flat)).cpu())
    )
    return cells @ (directions / variances.clamp(min=1e-4 * variances[-1] + 1e-12).sqrt())


@torch.enable_grad()
def attended_cells(grids: Tensor, labels: Tensor) -> Tensor:
    """The cells (N, H, W) that attention pooling, fitted to the photos' labels alone, reads their classes from."""
    cells = _whitened(grids)
    query = cells.new_zeros(cells.shape[2], requires_grad=True)
    classifier = cells.new_zeros(cells.shape[2], int(labels.max()) + 1, requires_grad=True)
    optimizer = torch.optim.Adam([query, classifier], RATE, weight_decay=2 * PENALTY)
    for _ in range(STEPS):
        pooled = ((cells @ query).softmax(1)[:, None] @ cells)[:, 0]
        optimizer.zero_grad()
        F.cross_entropy(pooled @ classifier, labels).backward()
        optimizer.step()
    scores = cells @ query.detach()
    seeds = (scores - scores.amax(1, keepdim=True)).exp() > ATTENDED
    counts = seeds.sum(1, keepdim=True)
    return (seeds & (counts <= 4 * counts.median())).unflatten(1, grids.shape[2:])  # an empty frame's weights are flat


def fit_to_labels(readout: Readout, grids: Tensor, labels: Tensor) -> None:
    """Fit a readout to what the labels are about."""
    readout.fit(grids, attended_cells(grids, labels), rounds=ROUNDS)


def fit_to_boxes(readout: Readout, grids: Tensor, salient: Tensor, hinted: Tensor, boxes: Tensor) -> None:
    """Fit a readout so that it gives the `boxes` (M, 4) of a few photos, whose maps are `hinted`.

    So few photos would be learned by heart, so their readout only picks seeds in all of `grids`. The boxes then
    decide between those seeds and the `salient` ones, and set the threshold.
    """
    readout.fit(hinted, boxed_cells(boxes, hinted.shape[-1]), background=grids)
    readout.threshold.fill_(HINTED)
    trials = []
    for seeds in (readout(readout.standardise(grids))[:, 0] > 0, salient):
        readout.fit(grids, seeds)
        for threshold in THRESHOLDS:
            readout.threshold.fill_(threshold)
            overlap = paired_iou(scores_to_boxes(readout(readout.standardise(hinted)), 4), boxes).mean().item()
            trials.append((overlap, copy.deepcopy(readout.state_dict())))
    readout.load_state_dict(max(trials, key=lambda trial: trial[0])[1])
