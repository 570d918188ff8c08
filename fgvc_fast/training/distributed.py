"""Several processes under `torchrun` or `accelerate launch`. With one process all of this does nothing."""

import atexit
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fgvc_fast.callbacks.branches import BranchLosses
from fgvc_fast.runtime.precision import choose_device

Value = TypeVar("Value")


def rank_and_count() -> tuple[int, int]:
    """This process's number, and how many there are."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def join(device_name: str | None) -> torch.device:
    """This process's device, after joining the others if a launcher started several."""
    device, several = choose_device(device_name), rank_and_count()[1] > 1
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if several else device.index or 0)
        torch.cuda.set_device(device)
    if several and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
        atexit.register(dist.destroy_process_group)
    return device


def broadcast(value: Value) -> Value:
    """The first process's `value`, once every process has got this far."""
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box)
        dist.barrier()
    return box[0]


def barrier() -> None:
    """Wait for the other processes."""
    broadcast(None)


def broadcast_state(module: nn.Module) -> None:
    """Give every process the first one's weights and buffers."""
    for tensor in module.state_dict().values() if dist.is_initialized() else ():
        dist.broadcast(tensor, 0)


class _InStep(Callback):
    """Averages the reported loss, so that every process stops, or goes on, at the same step.

    DDP waits for a gradient of every weight, so those that a removed callback leaves unused get one of zero.
    """

    order, run_valid = BranchLosses.order + 0.5, False

    def after_loss(self) -> None:
        self.learn.loss_grad = self.loss_grad + 0 * sum(weight.sum() for weight in self.opt.param_lists[-1])
        dist.all_reduce(self.loss)
        self.learn.loss = self.loss / dist.get_world_size()


@contextmanager
def parallel(learn: Learner) -> Iterator[None]:
    """Train under DDP.

    The raw pass goes through the wrapper, which arms the gradient averaging; the crops' passes share its weights
    and its one backward pass, so their gradients are averaged with it.
    """
    network = learn.model
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 lacks its successor
        learn.model = DistributedDataParallel(network, broadcast_buffers=False)
    try:
        with learn.added_cbs(_InStep()):
            yield
    finally:
        learn.model = network
    broadcast_state(network)  # BatchNorm statistics are each process's own until now
