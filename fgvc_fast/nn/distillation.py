"""Fitting CAOLM's two modules to stored feature maps, before the first step and without box labels.

Zhang, Wang, Wu and Huang (2023), doi:10.3233/AIC-220187, put the modules behind a threshold, where no gradient reaches
them, and leave a trainable localiser as future work.
"""

import torch
from torch import Tensor, nn

from fgvc_fast.nn.backbone import Features
from fgvc_fast.nn.boxes import resize
from fgvc_fast.nn.quadrants import quadrant_loss
from fgvc_fast.nn.readout import Readout
from fgvc_fast.nn.seeds import salient_cells

THRESHOLD = 0.3  # of the teacher's map, as a share of its peak
MOST_STEPS, CELLS_A_STEP = 320, 40  # few or coarse maps have less to teach
WARM_UP, RATE, BATCH_SIZE, DROPOUT = 10, 0.01, 8, 0.3


def teacher_maps(features: Features, seeds: Tensor) -> Tensor:
    """The scores (N, 1, H, W) of a readout fitted to `seeds` (N, H, W).

    It reads the tapped block if there is one, which follows an object's outline better than the last. As in AOLM,
    a seed must then stand out in that block too.
    """
    grid = features.grid
    if features.tapped.numel():
        grid = resize(features.tapped.float(), grid.shape[-1])
        in_both = seeds & salient_cells(grid.abs().sum(1), "sum")
        seeds = in_both if in_both.any() else seeds
    readout = Readout(grid.shape[1]).to(grid.device)
    readout.threshold.fill_(THRESHOLD)
    readout.fit(grid, seeds)
    return readout(readout.standardise(grid))


def _turned(maps: Tensor, turn: int) -> Tensor:
    """One of the eight ways to rotate and mirror maps (B, C, H, H)."""
    return (maps.mT if turn % 8 >= 4 else maps).rot90(turn % 4, (2, 3))


@torch.enable_grad()
def distil(localiser: nn.Module, grids: Tensor, teacher: Tensor) -> None:
    """Train a localiser that thresholds by quadrant to find in `grids` (N, C, H, H) the teacher's logits (N, 1, H, H).

    So few photos would be learned by heart, so each batch is turned and loses some of its channels.
    """
    steps, was_training = min(MOST_STEPS, teacher.numel() // CELLS_A_STEP), localiser.training
    generator, nothing = torch.Generator().manual_seed(0), grids.new_empty(0)
    optimizer = torch.optim.Adam(localiser.train().parameters(), foreach=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / WARM_UP, 1 - step / steps)
        rows = torch.randperm(len(grids), generator=generator)[:BATCH_SIZE]
        kept = torch.rand(len(rows), grids.shape[1], 1, 1, generator=generator) > DROPOUT
        batch = _turned(grids[rows], step) * (kept / (1 - DROPOUT)).to(grids.device)
        scores = localiser(Features(nothing, batch, nothing, nothing))
        quadrant_loss(scores, _turned(teacher[rows], step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    localiser.train(was_training)
