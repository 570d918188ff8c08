"""The recipe for a call that names no preset."""

import time
from collections.abc import Collection
from dataclasses import replace

import torch

from fgvc_fast.recipes import PRESETS, Recipe

# What keeps its meaning where only the last blocks learn, from stored tokens.
_SUITS_TOKENS = {
    *("size", "raw_size", "find_by", "box_hints", "margin", "object_tokens", "tuned_blocks", "codewords"),
    *("epochs", "freeze_epochs", "batch_size", "lr", "backbone_lr", "weight_decay", "label_smoothing"),
    *("predict_int8", "seed"),
}
LEAST_TUNED = 200  # photos; with fewer, validation cannot show that tuning helps
_PASS_GFLOP = 13  # of the preset `cpu` on one photo, with its share of the choice


def suit(device: torch.device, asked: Collection[str], photos: int, minutes: float | None) -> Recipe:
    """`best` on a GPU. On a CPU, `cpu`, unless the options named in `asked` call for the whole training loop."""
    if device.type != "cpu" or not {"backbone", "weights", "network"}.isdisjoint(asked):
        return PRESETS["best"]
    if not _SUITS_TOKENS.issuperset(asked):
        return replace(PRESETS["fast"], size=224)
    recipe = replace(PRESETS["cpu"], epochs=0) if photos < LEAST_TUNED else PRESETS["cpu"]
    if minutes and photos * _PASS_GFLOP > 50 * minutes * _gflops():
        return replace(recipe, size=168, raw_size=112, object_tokens=0.5, epochs=0)
    return recipe


def _gflops() -> float:
    """Roughly what a ViT's pass reaches on this CPU."""
    square, times = torch.ones(768, 768), []
    for _ in range(5):
        began = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - began)
    return 0.75 * 2 * 768**3 / 1e9 / min(times)
