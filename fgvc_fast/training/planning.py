"""Before the first step: how long the work will take, and a schedule that fits the time."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from fastai.callback.core import Callback, CancelFitException, CancelValidException, TrainEvalCallback
from fastai.learner import CastToTensor

from fgvc_fast.callbacks.schedule import KeepHistory, Plan
from fgvc_fast.data.photo import Photo
from fgvc_fast.errors import InputError
from fgvc_fast.features.extractor import Extractor
from fgvc_fast.runtime.statistics import statistics_kept
from fgvc_fast.training.distributed import broadcast
from fgvc_fast.training.steps import OWN_CALLBACKS

if TYPE_CHECKING:
    from fgvc_fast.training.learner import FgvcLearner

BUDGET_SHARE = 0.85  # of a time budget is planned; the rest is for checkpoints and noise
DRY_STEPS = 6


class Costs(NamedTuple):
    """Seconds."""

    passes: float  # all the work outside the epochs
    step: float = 0  # with its share of the epoch's validation


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.monotonic()


class _Stopwatch(Callback):
    """Times a few training steps, then ends the fit."""

    order = 100

    def before_train(self) -> None:
        if not self.train_iter:
            self.times = [time.monotonic()]

    def after_batch(self) -> None:
        self.times.append(_clock(self.dls.device))
        steps, on_cpu = len(self.times) - 1, self.dls.device.type == "cpu"
        if broadcast(steps == DRY_STEPS or (on_cpu and self.times[-1] - self.times[0] > 3)):
            raise CancelFitException

    def before_validate(self) -> None:
        raise CancelValidException


def dry_run(learn: "FgvcLearner") -> float:
    """The seconds a real training step takes. It runs at rate 0, without the user's callbacks, and leaves no trace."""
    callbacks, watch = learn.cbs, _Stopwatch()
    kept = {TrainEvalCallback, CastToTensor, *OWN_CALLBACKS} - {KeepHistory}
    learn.cbs = callbacks.filter(lambda cb: type(cb) in kept)
    try:
        with statistics_kept(learn.network):
            learn._run_epochs(DRY_STEPS, lr=0, cbs=[watch], reset_opt=learn.opt is None)
    finally:
        learn.cbs, learn.opt = callbacks, None
    return min(after - before for before, after in zip(watch.times, watch.times[1:], strict=False))


def seconds_per_photo(extractor: Extractor, missing: Sequence[Photo]) -> float:
    """How long a photo's pass takes, timed on some that need one anyway; 0 if none does."""
    size, seconds = max(8, extractor.batch_size), 0.0
    for photos in filter(None, (missing[:size], missing[size : 3 * size])):  # the first warms up
        began = _clock(extractor.device)
        extractor.features(photos, "Timing")
        seconds = (_clock(extractor.device) - began) / len(photos)
    return seconds


def make_plan(
    batch_size: int, photos: int, epochs: int, freeze_epochs: int, costs: Costs, seconds: float | None
) -> Plan:
    """Every step of the epochs, or as many as fit into `seconds`; possibly none."""
    per_epoch = max(1, photos // batch_size)
    steps, frozen = (epochs + freeze_epochs) * per_epoch, freeze_epochs * per_epoch
    if seconds is not None and costs.step:
        fitting = max(0, min(steps, int((BUDGET_SHARE * seconds - costs.passes) / costs.step)))
        steps, frozen = fitting, frozen * fitting // steps // per_epoch * per_epoch
    return broadcast(Plan(batch_size, per_epoch, steps, frozen))


def no_time(costs: Costs) -> InputError:
    """The refusal of a budget without room for a step."""
    return InputError(
        f"--minutes leaves no time for a training step: the passes round it take about {duration(costs.passes)}, "
        f"and a step {duration(costs.step)}. Allow more, or use --preset cpu --epochs 0."
    )


def duration(seconds: float) -> str:
    """Such as "40 s", "2.5 min" or "3.5 h"."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.{int(seconds < 600)}f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
