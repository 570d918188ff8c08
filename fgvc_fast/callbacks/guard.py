"""Stopping on a loss that is not finite."""

import torch
from fastai.callback.core import Callback, CancelFitException

from fgvc_fast.callbacks.branches import BranchLosses
from fgvc_fast.errors import DivergedError


class FiniteLoss(Callback):
    """Checks the loss before each step. If it is not finite, goes back to the weights that began the epoch, and stops.

    The loss travels to the host while the backward pass runs, so neither this check nor the Recorder stalls the GPU.
    """

    order, run_valid = BranchLosses.order + 1, False
    _good = _arrived = _host_loss = None

    def _remember(self) -> None:
        self._good = {name: value.clone() for name, value in self.network.state_dict().items()}

    def before_train(self) -> None:
        if self._good is None:
            self._remember()

    def before_backward(self) -> None:
        self._host_loss = self.loss.detach().to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if self.loss.is_cuda else None

    def before_step(self) -> None:
        if self._arrived:
            self._arrived.synchronize()
        self.learn.loss = self._host_loss
        if not self.loss.isfinite():
            self._stop(self.loss.item())
        if self.iter == 0 and self.train_iter:
            self._remember()

    def after_validate(self) -> None:
        loss = getattr(self.learn, "loss", None)
        if self.fitting and loss is not None and not loss.isfinite():  # no later step exposes a fit's last one
            self._stop(loss.item())

    def _stop(self, loss: float) -> None:
        if hasattr(self.learn, "lr_finder"):
            raise CancelFitException
        self.network.load_state_dict(self._good)
        self.opt.zero_grad()
        self.opt.clear_state()
        raise DivergedError(
            f"The loss became {loss} in epoch {self.epoch}, so training stopped and went back to its last "
            "good weights. Lower --lr, or set --precision fp32."
        )

    def after_fit(self) -> None:
        self._good = self._arrived = self._host_loss = None
