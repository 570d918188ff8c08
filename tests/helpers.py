"""Small things that several test files share."""

import os
import signal
import subprocess
import sys
from unittest import mock

import torch
from conftest import TINY
from fastai.callback.core import Callback

import fgvc_fast
from fgvc_fast.cli import main


def tiny_learner(table, preset=None, *, augment=None, **changes):
    """An untrained learner on a tiny backbone."""
    dls = fgvc_fast.image_loaders(table, size=TINY["size"], augment=augment, device="cpu")
    return fgvc_fast.fgvc_learner(dls, preset, **TINY | changes)


def tiny_run(table, out, *, step_seconds=0.1, **changes):
    """The top-level `fine_tune` on a tiny backbone. `step_seconds` stands in for the steps that planning would time."""
    with mock.patch("fgvc_fast.training.planning.dry_run", return_value=step_seconds):
        return fgvc_fast.fine_tune(table, out=out, **TINY | {"epochs": 1} | changes)


def weights_of(learn):
    """A copy of the weights and buffers."""
    return {name: value.clone() for name, value in learn.network.state_dict().items()}


def differing(first, second):
    """The names of the tensors that are not identical, bit for bit."""
    assert first.keys() == second.keys()
    return [name for name in first if not torch.equal(first[name], second[name])]


def same_model(first, second):
    """Whether two run folders hold the same weights, calibration included."""
    return (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()


def valid_paths(learn):
    """The validation photos, in the order of `get_preds`."""
    return [photo.path for photo in learn.dls.valid.items]


def loaded_probabilities(run, inputs, **options):
    """What `load` predicts, as (photos, classes)."""
    model = fgvc_fast.load(run, device="cpu", **options)
    frame = model.predict(inputs, top_k=len(model.classes))
    labels, shares = frame.filter(like="label").to_numpy(), frame.filter(like="confidence").to_numpy()
    rows = [dict(zip(*row, strict=True)) for row in zip(labels, shares, strict=True)]
    return torch.tensor([[row[label] for label in model.classes] for row in rows], dtype=torch.float32)


def python(*arguments, executable=sys.executable, env=None, **options):
    """Run Python in a new process, and give its stdout if it succeeds."""
    command, env = [executable, *map(str, arguments)], os.environ | (env or {})
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=900, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def command_line(arguments):
    """Be the `fgvc` command, as a terminal would start it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(main(arguments))


class OnEvent(Callback):
    """Calls `action(learn)` at an event of every training batch."""

    order, run_valid = 4.5, False  # after the branches' losses are summed, before they are checked

    def __init__(self, event, action):
        setattr(self, event, lambda: action(self.learn))


def interrupt_at(step):
    """A callback that acts as Ctrl-C in the middle of a step, counted from the start of the run."""

    def interrupt(learn):
        if learn.schedule.done == step:
            raise KeyboardInterrupt

    return OnEvent("after_backward", interrupt)
