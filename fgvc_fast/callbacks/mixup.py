"""MixUp that never waits for the device."""

import torch
from fastai.callback import mixup


class MixUp(mixup.MixUp):
    """fastai's MixUp. Batches come shuffled, so each photo's partner is simply its neighbour."""

    def before_batch(self) -> None:
        if not self.stack_y:  # a loss of the user's own, which takes blended targets
            return super().before_batch()
        shares = self.distrib.sample((len(self.y),))
        self.lam = torch.maximum(shares, 1 - shares).to(self.x.device, non_blocking=True)
        self.yb1 = (self.y.roll(1),)
        self.learn.xb = (torch.lerp(self.x.roll(1, 0), self.x, self.lam[:, None, None, None]),)
