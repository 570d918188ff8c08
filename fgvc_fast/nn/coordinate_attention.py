"""Coordinate attention with mean and max pooling.

Zhang, Wang, Wu and Huang (2023), doi:10.3233/AIC-220187, equations 10 to 17.
"""

import torch
from torch import Tensor, nn

from fgvc_fast.nn.sbblock import SBBlock


class CoordinateAttention(nn.Module):
    """Reweights each row and column of a feature map (B, C, H, W), and blends the results with the map itself.

    The gates are twice a sigmoid and start at exactly 1, so the module starts as the identity.
    """

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        width = max(channels // reduction, 8)
        self.encode = nn.Sequential(nn.Linear(channels, width), nn.LayerNorm(width), nn.Hardswish())
        self.row_gate, self.column_gate = nn.Linear(width, channels, bias=False), nn.Linear(width, channels, bias=False)
        nn.init.zeros_(self.row_gate.weight)
        nn.init.zeros_(self.column_gate.weight)
        self.blend = SBBlock(channels, [1, 1, 1])

    def forward(self, grid: Tensor) -> Tensor:
        def gates(layer: nn.Linear, across: int) -> Tensor:
            pooled = torch.stack([grid.mean(across), grid.amax(across)])  # 2, B, C, length
            return 2 * layer(self.encode(pooled.transpose(2, 3))).sigmoid().transpose(2, 3)

        by_mean, by_max = grid * gates(self.row_gate, 3)[..., None] * gates(self.column_gate, 2)[..., None, :]
        return self.blend(grid, by_mean, by_max)
