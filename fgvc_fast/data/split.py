"""Choosing the validation photos: seeded, stratified, and never parting a group or two identical files.

scikit-learn's grouped splitter takes classes x groups steps and may leave a class with no training photo.
"""

from collections import Counter

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

MAX_VALID = 5000  # more would only slow every epoch down


def choose_valid(table: pd.DataFrame, share: float, seed: int, barred: np.ndarray) -> np.ndarray:
    """A mask of about `share` of the rows that leaves every class a row and takes no `barred` one. May be empty."""
    rng = np.random.default_rng(seed % 2**64)
    labels = pd.factorize(table.label, sort=True)[0]
    units = _units(table)
    sizes = np.bincount(labels)
    target = min(MAX_VALID, max(1, round(share * len(table))))

    # Rounding the running total, over classes in random order, gives quotas that add up to the target.
    order = rng.permutation(len(sizes))
    quotas = np.empty_like(sizes)
    quotas[order] = np.diff(np.cumsum(sizes[order]) * target // len(table), prepend=0)
    wanted, spare = quotas.tolist(), (sizes - 1).tolist()

    members: dict[int, list[int]] = {}
    for unit, label in zip(units.tolist(), labels.tolist(), strict=True):
        members.setdefault(unit, []).append(label)
    free = rng.permutation(np.setdiff1d(units, units[barred])).tolist()
    taken, chosen, total = [0] * len(sizes), set(), 0

    def nears_quotas(counts: Counter[int]) -> bool:
        return sum(abs(taken[c] + n - wanted[c]) - abs(taken[c] - wanted[c]) for c, n in counts.items()) < 0

    def adds_a_class(counts: Counter[int]) -> bool:
        return not all(taken[c] for c in counts)

    # The second round matters where groups are too large for the quotas.
    for helps in (nears_quotas, adds_a_class):
        for unit in free:
            if total >= target:
                break
            counts = Counter(members[unit])
            if unit not in chosen and helps(counts) and all(taken[c] + n <= spare[c] for c, n in counts.items()):
                chosen.add(unit)
                total += len(members[unit])
                for c, n in counts.items():
                    taken[c] += n
    return np.isin(units, list(chosen))


def _units(table: pd.DataFrame) -> np.ndarray:
    """A number for each row, shared by rows that a chain of equal digests and equal groups links."""
    digests = pd.factorize(table.digest)[0]
    grouped = (table.group != "").to_numpy()
    groups = len(table) + pd.factorize(table.group[grouped])[0]
    links = coo_array((np.ones(len(groups)), (digests[grouped], groups)), shape=(2 * len(table),) * 2)
    return connected_components(links, directed=False)[1][digests]
