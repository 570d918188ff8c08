"""What a scored table says about classes, pairs of classes and single photos."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from fgvc_fast.heads.calibration import wilson_interval
from fgvc_fast.heads.comparison import accept_threshold

ERROR_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)


def per_class(scored: pd.DataFrame, trained_on: Mapping[str, int]) -> pd.DataFrame:
    """label, photos, correct, accuracy with its interval (low, high), predicted, precision and training_photos.

    The worst class comes first, and last come those that were predicted but have no scored photo.
    """
    table = scored.groupby("label").agg(photos=("correct", "size"), correct=("correct", "sum"))
    predicted = scored.predicted.value_counts()
    table = table.reindex(sorted({*table.index, *predicted.index}), fill_value=0).rename_axis("label").reset_index()
    table["accuracy"] = table.correct / table.photos
    table[["low", "high"]] = list(map(wilson_interval, table.correct, table.photos))
    table["predicted"] = table.label.map(predicted).fillna(0).astype(int)
    table["precision"] = table.correct / table.predicted
    table["training_photos"] = [trained_on.get(label, 0) for label in table.label]
    return table.sort_values(["accuracy", "high", "label"], ignore_index=True)


def thresholds(scored: pd.DataFrame) -> pd.DataFrame:
    """For each error_rate that can be promised: the confidence to accept from, the share accepted, and its errors."""
    confidence = torch.tensor(np.floor(1000 * scored.confidence.to_numpy(float)) / 1000)  # as it is printed
    correct = torch.tensor(scored.correct.to_numpy())
    rows = [(rate, *found) for rate in ERROR_RATES if (found := accept_threshold(confidence, correct, rate))]
    table = pd.DataFrame(rows, columns=["error_rate", "confidence", "share", "observed_error"])
    return table.drop_duplicates("confidence", ignore_index=True)


def confusion_order(pairs: pd.DataFrame, labels: list[str], most: int | None = None) -> list[str]:
    """The labels in an order that keeps confused classes side by side; with `most`, those of the worst pairs."""
    groups: dict[str, list[str]] = {}
    for label, other in zip(pairs.label, pairs.other, strict=True):
        if most and len(groups) + (label not in groups) + (other not in groups) > most:
            continue
        first, second = (groups.setdefault(name, [name]) for name in (label, other))
        if first is not second:  # each is turned so that the pair comes as close as it can
            first[:] = first if 2 * first.index(label) >= len(first) - 1 else first[::-1]
            first += second if 2 * second.index(other) <= len(second) - 1 else second[::-1]
            groups |= dict.fromkeys(second, first)
    confused = [name for group in {id(group): group for group in groups.values()}.values() for name in group]
    return [*confused, *(label for label in sorted(labels) if label not in groups)][:most]


def confusion(scored: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """Among `labels`, how many photos of each (a row) were taken for each (a column)."""
    among = scored[scored.label.isin(labels) & scored.predicted.isin(labels)]
    return pd.crosstab(among.label, among.predicted).reindex(index=labels, columns=labels, fill_value=0)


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
