"""The two callbacks that crop inside the training loop. Read them, remove them or replace them."""

from fastai.callback.core import Callback

from fgvc_fast.callbacks.branches import OpenViews


class ObjectCrop(Callback):
    """Finds the object in the raw view (CAOLM), and classifies its crop. That branch then decides."""

    order = OpenViews.order + 1

    def after_pred(self) -> None:
        self.network.see_object(self.views, self.network.find_object(self.views))


class PartCrops(Callback):
    """Proposes parts of the object (APPM), and classifies their crops. Predictions do without it."""

    order = ObjectCrop.order + 1  # parts are proposed from the object view

    def after_pred(self) -> None:
        if self.fitting:
            self.network.see_parts(self.views, self.network.propose_parts(self.views))
