"""The attention part proposal module, from MMAL-Net.

Zhang, Wang, Wu and Huang (2023), doi:10.3233/AIC-220187, section 4.1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou

GRID = 14
# Each group: the windows' sides in cells (and their transposes), and how many to keep.
GROUPS = (
    (((4, 4), (3, 5)), 2),
    (((6, 6), (5, 7)), 3),
    (((8, 8), (6, 10), (7, 9), (7, 10)), 2),
)
PARTS = sum(keep for _, keep in GROUPS)
NMS_IOU = 0.25


class APPM(nn.Module):
    """Picks the seven most active windows of a saliency map, with little overlap inside each size group."""

    windows: Tensor  # N, 4, in fractions of the view
    averages: Tensor  # cells, N
    members: Tensor  # groups, N
    overlaps: Tensor  # N, N

    def __init__(self) -> None:
        super().__init__()
        rows = [
            (x, y, x + width, y + height, group)
            for group, (shapes, _) in enumerate(GROUPS)
            for height, width in sorted({*shapes, *(shape[::-1] for shape in shapes)})
            for y in range(GRID - height + 1)
            for x in range(GRID - width + 1)
        ]
        cells, group = torch.tensor(rows).split(4, 1)
        line = torch.arange(GRID)[:, None]
        across, down = (line >= cells[:, 0]) & (line < cells[:, 2]), (line >= cells[:, 1]) & (line < cells[:, 3])
        inside = (down[:, None] & across[None]).flatten(0, 1).float()
        self.register_buffer("windows", cells / GRID, persistent=False)
        self.register_buffer("averages", inside / inside.sum(0), persistent=False)
        self.register_buffer("members", torch.arange(len(GROUPS))[:, None] == group.T, persistent=False)
        self.register_buffer("overlaps", box_iou(cells.float(), cells.float()) > NMS_IOU, persistent=False)

    def scores(self, saliency: Tensor) -> Tensor:
        """The mean activation (B, N) of each window of the maps (B, H, W)."""
        cells = F.interpolate(saliency[:, None], (GRID, GRID), mode="bilinear", antialias=saliency.shape[-1] > GRID)
        return cells.flatten(1) @ self.averages

    def forward(self, saliency: Tensor) -> Tensor:
        """Part boxes (B, 7, 4), small group first. A group that runs out of windows repeats its last."""
        scores = self.scores(saliency)[:, None].masked_fill(~self.members, -torch.inf)  # B, groups, N
        picks = [scores.argmax(2)]
        for _ in range(max(keep for _, keep in GROUPS) - 1):
            scores = scores.masked_fill(self.overlaps[picks[-1]], -torch.inf)
            best, pick = scores.max(2)
            picks.append(torch.where(best > -torch.inf, pick, picks[-1]))
        kept = [picks[rank][:, group] for group, (_, keep) in enumerate(GROUPS) for rank in range(keep)]
        return self.windows[torch.stack(kept, 1)]
