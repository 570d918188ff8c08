"""Choosing the validation photos: seeded, stratified, stable under edits, and never parting a unit.

A unit is the rows that copies and groups link. Each class orders its units by a seeded hash and gives up the first
few, so an edit shifts one place in the line of each class that it touches, and no other class's at all.
scikit-learn's grouped splitter reshuffles at every edit, and may leave a class with no training photo.
"""

import hashlib
from collections import Counter

import numpy as np
import pandas as pd

MAX_VALID = 5000  # more would only slow every epoch down
_SLACK = 0.25  # how far units of several rows may take the size from its target


def hashed(*parts: object) -> int:
    """63 bits that depend on the parts' text alone."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


def choose_valid(
    table: pd.DataFrame, share: float, seed: int, barred: np.ndarray, most: float = MAX_VALID
) -> np.ndarray:
    """A mask of about `share` of the rows that leaves every class a row and takes no `barred` one. May be empty."""
    members: dict[int, Counter[str]] = {}
    for unit, label in zip(table.unit.tolist(), table.label.tolist(), strict=True):
        members.setdefault(unit, Counter())[label] += 1
    turns = _turns(members, set(table.unit[barred].tolist()), seed)
    line = sorted(turns, key=turns.__getitem__)
    spare = (table.label.value_counts() - 1).to_dict()
    target = min(most, share * len(table))
    chosen: list[int] = []
    total = 0

    def take(unit: int, limit: float) -> None:
        nonlocal total
        counts = members[unit]
        if total + counts.total() <= limit and all(n <= spare[label] for label, n in counts.items()):
            chosen.append(unit)
            total += counts.total()
            for label, n in counts.items():
                spare[label] -= n

    due = [unit for unit in line if turns[unit] <= share]
    for unit in due:
        if members[unit].total() == 1 or target == most:
            take(unit, most)
    # A few large units can be far more or less than their share, so these are also counted in photos.
    for unit in line:
        if members[unit].total() > 1 and target < most and (turns[unit] <= share or total < (1 - _SLACK) * target):
            take(unit, (1 + _SLACK) * target)
    for unit in sorted(line, key=lambda unit: members[unit].total()):
        if not chosen:
            take(unit, len(table))
    return table.unit.isin(chosen).to_numpy()


def _turns(members: dict[int, Counter[str]], barred: set[int], seed: int) -> dict[int, float]:
    """For each unit that is not barred, the least share at which its class gives it up."""
    strata: dict[str, list[int]] = {}
    for unit, counts in members.items():
        label, count = counts.most_common(1)[0]
        strata.setdefault(label if 2 * count > counts.total() else "", []).append(unit)
    turns: dict[int, float] = {}
    for label, units in strata.items():
        rounding = hashed(seed, label) / 2**63  # classes too small for a whole photo take turns
        free = sorted(set(units) - barred, key=lambda unit: hashed(seed, unit))
        turns |= {unit: (place + rounding) / len(units) for place, unit in enumerate(free)}
    return turns
