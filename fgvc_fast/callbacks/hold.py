"""Training the localiser without box labels."""

import copy
from typing import Any

from fastai.callback.core import Callback
from torch import Tensor

from fgvc_fast.callbacks.crops import PartCrops
from fgvc_fast.runtime.execution import Execution, current_execution, executing
from fgvc_fast.runtime.graphs import Replayed

# Only the localiser's own weights get this gradient. Adam ignores its scale; under SGD it would be too small to teach.
GRADIENT_SCALE = 300


class HoldLocaliser(Callback):
    """Teaches CAOLM to keep finding what a frozen copy of the network, taken when the fit began, finds.

    A backbone that learns classes drifts to the parts that tell them apart, and boxes drawn from it shrink. The copy
    sees the raw views of two to four photos of each batch, and is dropped when the fit ends.
    """

    order, run_valid = PartCrops.order + 1, False
    teacher: Any = None
    _teach: Any = None

    def copy_network(self) -> None:
        """Take the network as it is now for the teacher."""
        self.teacher = teacher = copy.deepcopy(self.network).requires_grad_(False).eval()

        def teach(source: Tensor) -> list[Tensor]:
            with executing(Execution(current_execution().half)):
                return [teacher.localiser.lesson(teacher(source).raw)]

        self._teach = Replayed(teach) if self.compute.graphs else teach

    def before_train(self) -> None:
        if self.teacher is None:
            self.copy_network()

    def after_pred(self) -> None:
        if self.views.scores is not None:
            taught = min(max(2, len(self.views.source) // 4), 4)
            (lesson,) = self._teach(self.views.source[:taught])
            loss = self.network.localiser.penalty(self.views.scores[:taught], lesson)
            scale = GRADIENT_SCALE if self.recipe.optimizer == "sgd" else 1
            self.views.penalties["localiser"] = loss.detach() + scale * (loss - loss.detach())

    def after_fit(self) -> None:
        self.teacher = self._teach = None
