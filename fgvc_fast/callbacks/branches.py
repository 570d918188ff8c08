"""The bridge between a network's several branches and fastai's single prediction and loss."""

from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.losses import CrossEntropyLossFlat

from fgvc_fast.data.loaders import PhotoLoader

ClassLoss = CrossEntropyLossFlat  # the name by which learners exported in format 2 find their loss


class OpenViews(Callback):
    """Keeps the model's output as `learn.views`, for the crop callbacks to extend."""

    order = 0

    def after_pred(self) -> None:
        self.learn.views = self.pred
        self.views.closeups = self.dl.closeups_for(self.x) if isinstance(self.dl, PhotoLoader) else None

    def after_fit(self) -> None:
        self.learn.views = self.learn.loss_grad = self.learn.loss_terms = None  # they hold photos


class BranchLosses(Callback):
    """Makes the deciding branch `learn.pred`, and adds the other branches' losses to the one fastai computes.

    Every branch goes through `learn.loss_func`, so each gets MixUp's mixed loss. The terms are in `learn.loss_terms`.
    """

    order = GradientAccumulation.order - 2  # after the crops, and before the loss is scaled for accumulation

    def after_pred(self) -> None:
        self.learn.pred = self.network.output(self.views)

    def after_loss(self) -> None:
        if not self.training or not self.yb:
            return
        terms = {self.views.deciding: self.loss_grad, **self.views.penalties}
        for branch in (name for name in self.views.logits if name != self.views.deciding):
            logits = self.network.output(self.views, branch)
            losses = [self.loss_func(part, *self.yb) for part in (logits.unbind(1) if logits.ndim == 3 else [logits])]
            terms[branch] = self.network.branch_weights.get(branch, 1) * sum(losses) / len(losses)
        self.learn.loss_grad = sum(terms.values())
        self.learn.loss = self.loss_grad.detach().clone()
        self.learn.loss_terms = {name: term.detach() for name, term in terms.items()}
