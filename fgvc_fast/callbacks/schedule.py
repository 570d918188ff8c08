"""The schedule of `fine_tune`: everything about a step follows from its number, so a run can resume anywhere."""

import math
from dataclasses import dataclass

from fastai.callback.core import Callback, TrainEvalCallback
from fastai.learner import Recorder

from fgvc_fast.recipes import Recipe

WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class Plan:
    """Made before the first step, and saved. Only a lack of memory changes it."""

    batch_size: int
    steps_per_epoch: int
    steps: int
    frozen_steps: int = 0  # the first ones, in which only the new layers learn

    @property
    def epochs(self) -> int:
        """The last one may be cut short by a time budget."""
        return math.ceil(self.steps / self.steps_per_epoch)

    def rescaled(self, step: int, steps_per_epoch: int) -> int:
        """The step that lies as far into the run when an epoch has another number of them."""
        return step * steps_per_epoch // self.steps_per_epoch


def rate_at(schedule: str, progress: float) -> float:
    """The learning rate as a share of its peak, `progress` of the way through."""
    if schedule == "step":
        return 1 if progress < 0.75 else 0.1
    if progress < WARM_UP_SHARE:
        return progress / WARM_UP_SHARE
    return (1 + math.cos(math.pi * (progress - WARM_UP_SHARE) / (1 - WARM_UP_SHARE))) / 2


class Schedule(Callback):
    """Runs the plan's steps from `done` on: sets each one's rate, and each epoch's order and augmentation."""

    order, run_valid = TrainEvalCallback.order + 1, False

    def __init__(self, plan: Plan, recipe: Recipe, done: int = 0) -> None:
        self.plan, self.shape, self.peak, self.done = plan, recipe.schedule, recipe.lr, done
        self.frozen_groups = recipe.frozen_groups

    def before_fit(self) -> None:
        self.learn.first_epoch = self.done // self.plan.steps_per_epoch

    def before_epoch(self) -> None:
        loader, plan = self.dls.train, self.plan
        loader.window = slice(None)
        if loader.bs != plan.batch_size:
            marks = (plan.rescaled(step, len(loader)) for step in (plan.steps, plan.frozen_steps, self.done))
            steps, frozen_steps, self.done = marks
            self.plan = plan = Plan(loader.bs, len(loader), steps, frozen_steps)
        if plan.frozen_steps:
            self.opt.freeze_to(-1 if self.done < plan.frozen_steps else self.frozen_groups)
        first = self.epoch * plan.steps_per_epoch
        loader.dataset.epoch, loader.window = self.epoch, slice(self.done - first, plan.steps - first)

    def before_batch(self) -> None:
        frozen, steps = self.plan.frozen_steps, self.plan.steps
        start, end = (0, frozen) if self.done < frozen else (frozen, steps)  # each stage has a cycle of its own
        self.learn.pct_train = (self.done + 0.5) / steps
        self.opt.set_hyper("lr", self.peak * rate_at(self.shape, (self.done - start + 0.5) / (end - start)))

    def after_batch(self) -> None:
        self.done += 1

    def after_fit(self) -> None:
        self.learn.first_epoch, self.dls.train.window = 0, slice(None)


class KeepHistory(Callback):
    """Adds each epoch's row to `learn.history`, which is saved with the model."""

    order = Recorder.order + 5  # before CSVLogger takes over the logger

    def before_fit(self) -> None:
        if self.fitting and not hasattr(self.learn, "progress"):  # the progress bar prints the header itself
            self.logger(self.recorder.metric_names)

    def after_epoch(self) -> None:
        names, values = self.recorder.metric_names[1:], self.final_record
        if self.fitting and len(values) > 1:
            row = {name: None if value is None else float(value) for name, value in zip(names, values, strict=False)}
            self.history.append({"epoch": len(self.history), **row})
