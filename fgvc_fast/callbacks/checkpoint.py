"""Automatic checkpoints."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision

from fgvc_fast.callbacks.schedule import Schedule
from fgvc_fast.files import replacing
from fgvc_fast.inference.format import FORMAT
from fgvc_fast.inference.format2 import added_buffers
from fgvc_fast.progress import say

MOST_TIME_SHARE = 0.05  # on a slow disk, checkpoints are spaced out until they cost no more than this


def save_atomically(content: Any, file: Path, *, recycle: bool = False, **options: Any) -> None:
    """`torch.save`, leaving the previous file whole if it fails."""
    with replacing(file, recycle=recycle) as partial, open(partial, "wb") as stream:
        try:
            torch.save(content, stream, **options)
        except RuntimeError as error:  # torch hides a full disk, or Ctrl-C, behind an error of its own
            raise error.__context__ or error from None


class Checkpoint(Callback):
    """Saves, between two steps, all that the next one depends on. `Restore` is its other half."""

    order, run_valid = Schedule.order + 1, False  # before any callback draws a random number for the step

    def __init__(self, file: Path, identity: dict[str, Any], seconds: float, since: float) -> None:
        self.file, self.identity, self.seconds, self.due = file, identity, seconds, since + seconds
        self.failing = False

    def before_batch(self) -> None:
        accumulating = self.network.classifiers()[0].weight.grad is not None
        if time.monotonic() < self.due or accumulating:
            return
        began, device = time.monotonic(), self.dls.device
        weights = self.network.state_dict()
        if not torch.stack([value.isfinite().all() for value in weights.values()]).all():
            return  # the last good checkpoint stays
        hold, scaler = getattr(self.learn, "hold_localiser", None), getattr(self.learn, "scaler", None)
        state = {
            "format": FORMAT,
            "identity": self.identity,
            "choice": self.network.choice and asdict(self.network.choice),
            "plan": asdict(self.schedule.plan),
            "done": self.schedule.done,
            "history": self.history,
            "network": weights,
            "teacher": hold.teacher.state_dict() if hold and hold.teacher else None,
            "optimizer": self.opt.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }
        try:
            save_atomically(state, self.file, recycle=True)
            self.failing = False
        except OSError as error:
            if not self.failing:
                say(f"Warning: no checkpoint was saved, and training goes on. {error.strerror or error}")
            self.failing = True
        spent = time.monotonic() - began
        self.due = time.monotonic() + (self.seconds and max(self.seconds, spent / MOST_TIME_SHARE))


class Restore(Callback):
    """Puts a checkpoint's state back as a fit begins."""

    order = MixedPrecision.order + 1  # which makes the scaler

    def __init__(self, saved: dict[str, Any]) -> None:
        self.saved = saved

    def before_fit(self) -> None:
        saved, self.saved = self.saved, {}
        added = {name: self.network.get_buffer(name).clone() for name in added_buffers(0)}  # format 2 lacks them
        if saved["teacher"] and hasattr(self.learn, "hold_localiser"):
            self.network.load_state_dict(added | saved["teacher"])
            self.hold_localiser.copy_network()
        self.network.load_state_dict(added | saved["network"])
        self.opt.load_state_dict(saved["optimizer"])
        self.learn.history = saved["history"]
        if saved["scaler"] and getattr(self.learn, "scaler", None):
            self.scaler.load_state_dict(saved["scaler"])
        torch.set_rng_state(saved["random"])
        if saved["cuda_random"] is not None and self.dls.device.type == "cuda":
            torch.cuda.set_rng_state(saved["cuda_random"], self.dls.device)
