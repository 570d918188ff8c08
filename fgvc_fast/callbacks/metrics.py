"""What each epoch's row shows: every branch's accuracy, and PCP where boxes are known."""

from typing import Any

import torch
from fastai.learner import Learner, Metric
from torch import Tensor

from fgvc_fast.heads.calibration import wilson_interval
from fgvc_fast.nn.boxes import box_hits


class _Share(Metric):
    """The share of hits, or None when there was nothing to judge."""

    def reset(self) -> None:
        self.hits: list[Tensor] = []

    @property
    def value(self) -> float | None:
        hits = torch.cat(self.hits) if self.hits else torch.empty(0)
        return hits.float().mean().item() if len(hits) else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"hits": []}


class BranchAccuracy(_Share):
    """The accuracy of one branch (over all its crops, for parts), or of the prediction itself."""

    def __init__(self, branch: str | None = None) -> None:
        self.branch = branch

    @property
    def name(self) -> str:
        return self.branch or "accuracy"

    def accumulate(self, learn: Learner) -> None:
        if not self.branch or self.branch in learn.views.logits:
            logits = learn.network.output(learn.views, self.branch) if self.branch else learn.pred
            self.hits.append((logits.argmax(-1).view(len(learn.y), -1) == learn.y[:, None]).flatten())


class AccuracyMargin(BranchAccuracy):
    """How far the accuracy's 95% interval reaches from it, on the further side."""

    name = "plus_minus"

    @property
    def value(self) -> float | None:
        if (share := super().value) is None:
            return None
        photos = sum(map(len, self.hits))
        return max(abs(bound - share) for bound in wilson_interval(share * photos, photos))


class PCP(_Share):
    """The share of photos whose object box has IoU > 0.5 with the true one."""

    name = "pcp"

    def accumulate(self, learn: Learner) -> None:
        if not hasattr(learn.dl, "dataset") or learn.dl.shuffle or learn.dl.dataset.split_idx == 0:
            return  # the true boxes fit only plain views, in table order
        if learn.views.object_box is None:
            return
        rows = learn.dl.items[learn.iter * learn.dl.bs :][: len(learn.y)]
        self.hits.append(box_hits(learn.views.box().cpu(), torch.tensor([row.box for row in rows])))


OWN_METRICS = (BranchAccuracy, PCP)
