"""What a scored table says about classes, pairs of classes and single photos."""

from typing import Any

import pandas as pd
from scipy.stats import binomtest


def interval(correct: int, photos: int) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy."""
    low, high = binomtest(int(correct), int(photos)).proportion_ci(method="wilson")
    return float(low), float(high)


def per_class(scored: pd.DataFrame) -> pd.DataFrame:
    """label, photos, correct, accuracy, and its interval as low and high; the worst class first."""
    table = scored.groupby("label", as_index=False).agg(photos=("correct", "size"), correct=("correct", "sum"))
    table["accuracy"] = table.correct / table.photos
    table[["low", "high"]] = list(map(interval, table.correct, table.photos))
    return table.sort_values(["accuracy", "high", "label"], ignore_index=True)


def mistakes(scored: pd.DataFrame) -> pd.DataFrame:
    """The rows that the model got wrong, the most confident first."""
    return scored[~scored.correct].sort_values("confidence", ascending=False, kind="stable", ignore_index=True)


def confused(scored: pd.DataFrame) -> pd.DataFrame:
    """label, other, as_other (photos of `label` taken for `other`), as_label (the reverse) and their sum, mistakes.

    Each pair comes once, the most confused first.
    """
    counts: dict[Any, int] = scored[~scored.correct].groupby(["label", "predicted"]).size().to_dict()
    both_ways = ((label, other, count, counts.get((other, label), 0)) for (label, other), count in counts.items())
    rows = [
        (label, other, there, back, there + back)
        for label, other, there, back in both_ways
        if (there, other) > (back, label)
    ]
    table = pd.DataFrame(rows, columns=["label", "other", "as_other", "as_label", "mistakes"])
    return table.sort_values("mistakes", ascending=False, kind="stable", ignore_index=True)


def examples(scored: pd.DataFrame, label: str, other: str) -> pd.DataFrame:
    """Up to two photos of `label`: the one most surely recognised, and the one most surely taken for `other`."""
    own = scored[scored.label == label].sort_values("confidence", ascending=False, kind="stable")
    right, wrong = own[own.correct], own[own.predicted == other]
    return pd.concat([right[:1], wrong[:1], right[1:], wrong[1:]])[:2]


def spread(scored: pd.DataFrame, most: int) -> pd.DataFrame:
    """At most `most` rows, the same ones every time, from as many classes as possible."""
    shuffled = scored.sample(frac=1, random_state=0)
    return shuffled.loc[shuffled.groupby("label").cumcount().sort_values(kind="stable").index[:most]]
