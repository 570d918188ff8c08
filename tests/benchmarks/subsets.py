"""Harder versions of a data set. Each function takes and gives a table of path, label, split and box."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from filelock import FileLock

from fgvc_fast.data.cache import cache_folder
from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.rows import BOX
from fgvc_fast.data.synthetic import draw_background


def rows_of(data):
    """Train and test rows. A source without a test split gives its validation split as the test."""
    table = prepare(data).table[["path", "label", "split", *BOX]]
    table["split"] = table.split.replace("valid", "train" if (table.split == "test").any() else "test")
    return table.dropna(axis=1, how="all")


def _keep_training(table, count_of):
    place = table.sample(frac=1, random_state=0).groupby(["split", "label"]).cumcount().sort_index()
    return table[(table.split == "test") | (place < table.label.map(count_of))]


def tuning_slice(table):
    """The training rows alone, with 30% of each class as the test split."""
    table = table[table.split == "train"].copy()
    table.loc[table.groupby("label").sample(frac=0.3, random_state=0).index, "split"] = "test"
    return table


def whole(table):
    """All of it, with a given validation split joined to the training split, as papers do for Aircraft."""
    return table


def few(table):
    """Five training photos a class."""
    return _keep_training(table, lambda _: 5)


def imbalanced(table):
    """Training counts that fall evenly, on a log scale, from the largest class to a fiftieth of it."""
    counts = table[table.split == "train"].label.value_counts()
    wanted = np.geomspace(counts.max(), counts.max() / 50, len(counts)).round().clip(min=1)
    return _keep_training(table, dict(zip(counts.index, wanted, strict=True)))


def two(table):
    """The first two classes."""
    return table[table.label.isin(sorted(set(table.label))[:2])]


def ten(table):
    """Ten classes, for runs on a CPU."""
    return table[table.label.isin(sorted(set(table.label))[-10:])]


def small(table, side=3000):
    """Each photo's box, pasted at a fifth of the side of a large generated background."""
    folder = cache_folder() / f"small_objects_{len(table)}"
    folder.mkdir(parents=True, exist_ok=True)

    def paste(row):
        rng, photo = np.random.default_rng(row.Index), cv2.imread(row.path)
        x0, y0, x1, y1 = (np.array([row.x0, row.y0, row.x1, row.y1]) * (photo.shape[1::-1] * 2)).round().astype(int)
        scale = side / 5 / max(x1 - x0, y1 - y0)
        bird = cv2.resize(photo[y0:y1, x0:x1], None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        scene = cv2.resize(np.asarray(draw_background(rng, 375))[..., ::-1], (side, side))
        (height, width, _), path = bird.shape, str(folder / f"{row.Index}.jpg")
        x, y = rng.integers(0, side - width), rng.integers(0, side - height)
        scene[y : y + height, x : x + width] = bird
        cv2.imwrite(path, scene)
        return path, row.label, row.split, x, y, x + width, y + height

    with FileLock(folder / "lock"), ThreadPoolExecutor() as pool:
        if not (listing := Path(folder / "labels.csv")).exists():
            pd.DataFrame(pool.map(paste, table.itertuples()), columns=table.columns).to_csv(listing, index=False)
    return listing
