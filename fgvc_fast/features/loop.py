"""The one loop that runs a network over photos without gradients."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fgvc_fast.data.batches import Batch
from fgvc_fast.progress import say

Step = Callable[[Batch], Sequence[Tensor]]


def pass_batch_size(device: torch.device, raw_side: int) -> int:
    """Photos in a batch without gradients. A CPU is fastest with as many as fit its cache."""
    if device.type != "cpu":
        return 32
    return 16 if raw_side <= 168 else 4


def run_batches(step: Step, batches: Iterable[Batch]) -> Iterator[tuple[Batch, list[Tensor]]]:
    """Each batch with the outputs of `step`, on the CPU. A batch that does not fit the memory goes in parts."""
    most = 0

    @torch.no_grad()
    def attempt(batch: Batch) -> Sequence[Tensor]:
        nonlocal most
        most = most or len(batch)
        while True:
            try:
                if len(batch) <= most:
                    return step(batch)
                parts = [step(batch[start : start + most]) for start in range(0, len(batch), most)]
                return [torch.cat(column) for column in zip(*parts, strict=True)]
            except torch.OutOfMemoryError:
                if most == 1:
                    raise
            most = max(1, min(most, len(batch)) // 2)
            say(f"Out of GPU memory; going on with batches of {most}.")

    def fetch(batch: Batch, outputs: Sequence[Tensor]) -> tuple[Batch, list[Tensor]]:
        return batch, [output.cpu() for output in outputs]

    running = None
    for batch in batches:
        if batch.pixels.device.type == "cpu":
            yield fetch(batch, attempt(batch))
            continue
        finished = running and fetch(*running)
        running = batch, attempt(batch)  # the device works on this while the caller handles the batch before
        if finished:
            yield finished
    if running:
        yield fetch(*running)
