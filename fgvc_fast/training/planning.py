"""Before the first step: a batch that fits the memory, and a schedule that fits the time."""

import time
from typing import Any

import torch
from fastai.callback.core import Callback, CancelFitException, CancelValidException, TrainEvalCallback
from fastai.callback.mixup import MixUp
from fastai.learner import CastToTensor

from fgvc_fast.callbacks.schedule import KeepHistory, Plan
from fgvc_fast.errors import InputError
from fgvc_fast.runtime.execution import executing
from fgvc_fast.runtime.statistics import statistics_kept
from fgvc_fast.training.distributed import agreed
from fgvc_fast.training.passes import collect, pass_batch_size

MEMORY_MARGIN = 1.5  # over the measured activations, for CUDA graphs' pools, validation and fragmentation
BUDGET_SHARE = 0.85  # of a time budget is planned; the rest is for checkpoints and noise


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.monotonic()


class _Stopwatch(Callback):
    """Times a few training steps, then ends the fit."""

    order = 100

    def __init__(self, most_steps: int) -> None:
        self.most_steps, self.times = most_steps, [time.monotonic()]

    def after_batch(self) -> None:
        self.times.append(_clock(self.dls.device))
        steps, on_cpu = len(self.times) - 1, self.dls.device.type == "cpu"
        if agreed(steps == self.most_steps or (on_cpu and self.times[-1] - self.times[0] > 3)):
            raise CancelFitException

    def before_validate(self) -> None:
        raise CancelValidException


def rehearse(learn: Any, most_steps: int) -> float:
    """The seconds a real training step takes. It runs at rate 0, without the user's callbacks, and leaves no trace."""
    callbacks, watch = learn.cbs, _Stopwatch(most_steps)
    ours = (TrainEvalCallback, CastToTensor, MixUp)
    learn.cbs = callbacks.filter(lambda cb: isinstance(cb, ours) or cb.__module__.startswith("fgvc_fast"))
    learn.cbs = learn.cbs.filter(lambda cb: not isinstance(cb, KeepHistory))
    try:
        with statistics_kept(learn.network):
            learn.run_epochs(most_steps, lr=0, cbs=[watch])
    finally:
        learn.cbs, learn.opt = callbacks, None
    return min(after - before for before, after in zip(watch.times, watch.times[1:], strict=False))


def fit_batch_to_memory(learn: Any) -> None:
    """Lower the batch size if the GPU lacks the memory, going by one step on two photos."""
    device, wanted = learn.dls.device, learn.dls.train.bs
    if device.type != "cuda" or wanted <= 2:
        return
    held = torch.cuda.memory_allocated(device)
    free, total = torch.cuda.mem_get_info(device)
    room = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    network = learn.network.train()
    with statistics_kept(network), executing(learn.execution(True)):
        views = network.infer(learn.dls.train.one_batch()[0][:2].as_subclass(torch.Tensor), learn.crops)
        if "parts" in network.branch_weights:
            network.see_parts(views, network.propose_parts(views))
    weights = sum(weight.nbytes for weight in network.parameters())
    per_photo = max(torch.cuda.memory_allocated(device) - held - weights, 1) / 2  # each view holds half-size weights
    del views
    # Eight more copies of the weights: gradients, two moments, the teacher, the last good state, and working copies.
    fits = int((room - held - 8 * weights) / (MEMORY_MARGIN * per_photo))
    learn.dls.set_batch_size(agreed(max(1, min(wanted, fits))))


def seconds_per_photo(learn: Any) -> float:
    """How long a pass without gradients takes."""
    device, items = learn.dls.device, learn.dls.train.items[: pass_batch_size(learn)]
    _, embed = learn.network.probes(learn.crops)[-1]
    for _ in range(2):  # the first warms up
        began = _clock(device)
        collect(learn, items, embed, "", quick=True)
    return (_clock(device) - began) / len(items)


def make_plan(
    learn: Any, epochs: int, passed_photos: int, seconds_left: float | None, fixed: Plan | None, done: int
) -> tuple[Plan, float]:
    """The plan, unless it is `fixed`, and the seconds that the rest of the run should take.

    `passed_photos` counts the photos that go through the network outside the epochs.
    """
    began, valid = time.monotonic(), learn.dls.valid.n
    photo = seconds_per_photo(learn)
    # Validation on a CPU runs in fp32, and with the parts: allow three times a quick pass.
    outside = photo * (passed_photos + 3 * valid)
    if not epochs:
        return Plan(learn.dls.train.bs, len(learn.dls.train), 0), outside
    step = rehearse(learn, 6) + 3 * photo * valid / len(learn.dls.train)
    plan = fixed or Plan(learn.dls.train.bs, len(learn.dls.train), epochs * len(learn.dls.train))
    if seconds_left is not None and not fixed:
        spare = BUDGET_SHARE * (seconds_left - (time.monotonic() - began)) - outside - 3 * photo * valid
        plan = agreed(Plan(plan.batch_size, plan.steps_per_epoch, min(plan.steps, int(spare / step))))
        if plan.steps < 1:
            raise InputError(
                f"--minutes leaves no time for a training step: the passes round it take about {duration(outside)}, "
                f"and a step {duration(step)}. Allow more, or use --preset fast --epochs 0."
            )
    return plan, outside + step * (plan.steps - done)


def duration(seconds: float) -> str:
    """Such as "40 s", "12 min" or "3.5 h"."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
