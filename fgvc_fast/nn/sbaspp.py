"""Selective branch atrous spatial pooling pyramid.

Zhang, Wang, Wu and Huang (2023), doi:10.3233/AIC-220187, section 3.2.
"""

from torch import Tensor, nn

from fgvc_fast.nn.sbblock import SBBlock

RATES = (1, 2, 3)


class SBASPP(nn.Module):
    """Three dilated convolutions in a bottleneck, blended by an SBBlock and added to the input (B, C, H, W).

    The last convolution starts at zero, so the module starts as the identity.
    """

    def __init__(self, channels: int, width: int = 64) -> None:
        super().__init__()
        self.reduce = nn.Sequential(nn.GroupNorm(1, channels), nn.Conv2d(channels, width, 1), nn.ReLU())
        self.atrous = nn.ModuleList(nn.Conv2d(width, width, 3, padding=rate, dilation=rate) for rate in RATES)
        self.blend = SBBlock(width, [1] * len(RATES))
        self.expand = nn.Conv2d(width, channels, 1, bias=False)
        nn.init.zeros_(self.expand.weight)

    def forward(self, grid: Tensor) -> Tensor:
        narrow = self.reduce(grid.contiguous())  # torch 2.11's GroupNorm crashes on a detached channels-last map
        return grid + self.expand(narrow + self.blend(*(conv(narrow).relu() for conv in self.atrous)))
