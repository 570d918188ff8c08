"""The validation split that runs of format 2 made, which repeating or resuming one of them has to find again."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from fgvc_fast.data.prepare import Photos
from fgvc_fast.training.run_folder import data_digest


def with_old_split(photos: Photos, seed: int, digest: str) -> Photos | None:
    """The photos under the split that has this `data_digest`, if it is the one that format 2 would make of them."""
    table = photos.table.copy()
    train, is_test = table[table.split != "test"], table.split == "test"
    barred = train.digest.isin(table.digest[is_test]).to_numpy()
    for linked in (train.digest, train.unit):
        valid = _choose(train, pd.factorize(linked)[0], 0.1 if is_test.any() else 0.2, seed, barred)
        table.loc[train.index, "split"] = np.where(valid, "valid", "train")
        if data_digest(table) == digest:
            return replace(photos, table=table)
    return None


def _choose(train: pd.DataFrame, units: np.ndarray, share: float, seed: int, barred: np.ndarray) -> np.ndarray:
    rng, labels = np.random.default_rng(seed), pd.factorize(train.label, sort=True)[0]
    sizes, target = np.bincount(labels), min(5000, max(1, round(share * len(train))))
    order, wanted, taken = rng.permutation(len(sizes)), np.empty_like(sizes), np.zeros_like(sizes)
    wanted[order] = np.diff(np.cumsum(sizes[order]) * target // len(train), prepend=0)
    members: dict[int, Counter[int]] = {}
    for unit, label in zip(units, labels, strict=True):
        members.setdefault(unit, Counter())[label] += 1
    free, chosen = rng.permutation(np.setdiff1d(units, units[barred])), set()
    rounds: list[Callable[[Counter[int]], bool]] = [
        lambda counts: sum(abs(taken[c] + n - wanted[c]) - abs(taken[c] - wanted[c]) for c, n in counts.items()) < 0,
        lambda counts: not all(taken[c] for c in counts),
    ]
    for helps in rounds:
        for unit in free:
            if taken.sum() >= target:
                break
            counts = members[unit]
            if unit not in chosen and helps(counts) and all(taken[c] + n < sizes[c] for c, n in counts.items()):
                chosen.add(unit)
                taken[list(counts)] += list(counts.values())
    return np.isin(units, list(chosen))
