"""Where a training step's memory traffic goes: the bytes that each operation reads and writes. Needs no GPU.

    python tests/benchmarks/traffic.py DATA "paper backbone=resnet50.tv_in1k batch_size=32"

Memory traffic bounds these steps on a large GPU, so the share outside the timm network's own passes estimates how far
a step falls behind the bare passes. It is a count, not a timing: it misses launch costs and waits for the device.
"""

import sys
from collections import Counter

import torch
from accuracy import parse
from fastai.callback.core import Callback, CancelFitException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fgvc_fast


class Traffic(TorchDispatchMode, Callback):
    """Counts one step. A backward operation is charged to whatever ran its forward operation."""

    order = -20

    def __init__(self):
        super().__init__()
        self.bytes, self.operations, self.inside, self.owners = Counter(), Counter(), ["the rest"], {}

    def watch(self, name, module, method="forward"):
        original = getattr(module, method)

        def named(*args, **kwargs):
            self.inside.append(name)
            try:
                return original(*args, **kwargs)
            finally:
                self.inside.pop()

        setattr(module, method, named)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, node = func(*args, **(kwargs or {})), torch._C._current_autograd_node()
        owner = self.owners.get(node._sequence_nr(), "the rest") if node else self.inside[-1]
        self.owners.setdefault(torch.autograd._get_sequence_nr() - 1, owner)
        if not func.is_view and "empty" not in func.__name__:
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
            self.bytes[owner] += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
            self.operations[owner] += 1
        return result

    def before_batch(self):
        self.watch("the timm network", self.network.backbone.net, "forward_features")
        self.watch("normalising, and maps", self.network.backbone)
        for step in ("see_object", "see_parts"):
            self.watch("cropping and heads", self.network, step)
        self.watch("the localiser", self.network, "find_object")
        self.watch("the optimiser", self.opt, "step")
        if hasattr(self.learn, "hold_localiser"):
            self.watch("the teacher", self.hold_localiser, "_teach")
        self.__enter__()

    def after_batch(self):
        self.__exit__(None, None, None)
        raise CancelFitException


if __name__ == "__main__":
    data, preset, options = parse(" ".join(sys.argv[1:]))
    dls = fgvc_fast.image_loaders(data, size=fgvc_fast.PRESETS[preset].size, device="cpu")
    learn, traffic = fgvc_fast.fgvc_learner(dls, preset, pretrained=False, precision="bf16", **options), Traffic()
    learn._run_epochs(1, cbs=traffic)
    for name, count in traffic.bytes.most_common():
        print(
            f"{name:24}{count / 1e9:8.2f} GB{count / traffic.bytes.total():8.1%}{traffic.operations[name]:7} operations"
        )
