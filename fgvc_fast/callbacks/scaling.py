"""Loss scaling for fp16."""

import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision


class LossScaling(Callback):
    """Scales the loss so that fp16 gradients do not underflow, and has `DepthOptimizer` skip a step that overflows.

    fastai's MixedPrecision asks the device twice a step whether it did, which leaves a GPU idle, and autocasts the
    small layers after the backbone too. Here the fused optimiser decides on the device, and those layers stay fp32.
    """

    order, run_valid = MixedPrecision.order, False  # so GradientClip still sees unscaled gradients

    def before_fit(self) -> None:
        self.learn.scaler = self.opt.scaler = torch.amp.GradScaler(self.dls.device.type)

    def before_backward(self) -> None:
        self.learn.loss_grad = self.scaler.scale(self.loss_grad)

    def before_step(self) -> None:
        self.scaler.unscale_(self.opt.opt)

    def after_step(self) -> None:
        self.scaler.update()

    def after_fit(self) -> None:
        self.learn.scaler = self.opt.scaler = None
