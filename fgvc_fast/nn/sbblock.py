"""The selective branch block.

Zhang, Wang, Wu and Huang (2023), doi:10.3233/AIC-220187, section 3.1.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

REDUCTION, LEAST_WIDTH = 16, 32  # r and L, as in SKNet


class AnyBatchNorm(nn.BatchNorm1d):
    """BatchNorm that falls back on its running statistics for a batch of one."""

    def forward(self, input: Tensor) -> Tensor:
        learn = self.training and input.shape[0] > 1
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, learn, eps=self.eps)


class SBBlock(nn.Module):
    """Blends branches of one shape, (B, C) or (B, C, H, W), with weights that sum to 1 in each channel.

    It starts as the fixed blend `shares`, and learns to choose the weights from the branches' pooled sum.
    """

    def __init__(self, channels: int, shares: Sequence[float]) -> None:
        super().__init__()
        width = max(channels // REDUCTION, LEAST_WIDTH)
        self.squeeze = nn.Sequential(nn.Linear(channels, width, bias=False), AnyBatchNorm(width), nn.ReLU())
        self.select = nn.Linear(width, len(shares) * channels)
        nn.init.zeros_(self.select.weight)
        self.select.bias.data = torch.tensor(shares, dtype=torch.float32).log().repeat_interleave(channels)

    def forward(self, *branches: Tensor) -> Tensor:
        stacked = torch.stack(branches, 1)  # B, M, C, ...
        cells = stacked.flatten(3) if stacked.ndim > 3 else stacked[..., None]
        weights = self.select(self.squeeze(cells.mean(3).sum(1))).unflatten(1, (len(branches), -1)).softmax(1)
        return (cells * weights[..., None]).sum(1).reshape_as(branches[0])
