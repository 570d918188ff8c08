"""What each process of test_distributed.py runs. It writes what it saw to rank<N>.pt."""

import os
import sys

import torch
from fastai.callback.core import CancelFitException
from helpers import OnEvent, interrupt_at, tiny_learner, tiny_run, weights_of

from fgvc_fast import ObjectCrop

table, written = sys.argv[1], set()


def note_writes(event, arguments):
    if event == "os.rename" and os.path.basename(os.path.dirname(arguments[1])) == "run":
        written.add(os.path.basename(arguments[1]))


def gradients_of(branch):
    """This process's own gradients of one branch's loss on its first batch, and those that the step would use."""
    learn, seen = tiny_learner(table, size=64, precision="fp32"), {}
    weights = {name: weight for name, weight in learn.network.named_parameters() if weight.requires_grad}

    def keep_one_branch(learn):
        learn.loss_grad = 0 * learn.loss_grad + learn.views.logits[branch].square().mean()
        own = torch.autograd.grad(learn.loss_grad.as_subclass(torch.Tensor), list(weights.values()), retain_graph=True)
        seen["own"] = dict(zip(weights, own, strict=True))

    def stop(_learn):
        seen["used"] = {name: weight.grad.clone() for name, weight in weights.items()}
        raise CancelFitException

    learn.fit(1, cbs=[OnEvent("after_loss", keep_one_branch), OnEvent("after_backward", stop)])
    return seen


sys.addaudithook(note_writes)
seen = {"gradients": {branch: gradients_of(branch) for branch in ("raw", "object", "parts")}, "weights": {}}
seen["weights"]["best"] = weights_of(tiny_run(table, "run", size=64, checkpoint_seconds=0))
tiny_run(table, "resumed", size=64, checkpoint_seconds=0, cbs=interrupt_at(1))
seen["weights"]["resumed"] = weights_of(tiny_run(table, "resumed", size=64))
for preset in ("paper", "dmcfn"):
    (learn := tiny_learner(table, preset, size=64)).fit(1)
    seen["weights"][preset] = weights_of(learn)
without_crop = tiny_learner(table, size=64).remove_cb(ObjectCrop)
without_crop.fine_tune(1)
seen["weights"]["without ObjectCrop"] = weights_of(without_crop)
torch.save(seen | {"written": sorted(written)}, f"rank{os.environ['RANK']}.pt")
