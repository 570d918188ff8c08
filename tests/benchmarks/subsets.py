"""Harder versions of a data set. Each function takes and gives a table of path, label, split and box."""

import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from filelock import FileLock
from PIL import Image

from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.rows import BOX
from fgvc_fast.files import cache_folder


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


def six(table):
    """Six classes, for runs on a CPU with very large photos."""
    return table[table.label.isin(sorted(set(table.label))[-6:])]


def _object(row):
    photo = cv2.imread(row.path)
    x0, y0, x1, y1 = (np.array([row.x0, row.y0, row.x1, row.y1]) * (photo.shape[1::-1] * 2)).round().astype(int)
    return photo[y0:y1, x0:x1]


def _redrawn(table, name, draw):
    """A table of new photos, made once. `draw(row)` gives a photo, and its object's box in pixels."""
    folder = cache_folder() / f"{name}_{zlib.crc32(''.join(table.path).encode()):08x}"
    folder.mkdir(parents=True, exist_ok=True)

    def save(row):
        (photo, box), path = draw(row), str(folder / f"{row.Index}.jpg")
        cv2.imwrite(path, photo, [cv2.IMWRITE_JPEG_QUALITY, 90])
        return path, row.label, row.split, *box

    with FileLock(folder / "lock"), ThreadPoolExecutor() as pool:
        if not (listing := folder / "labels.csv").exists():
            pd.DataFrame(pool.map(save, table.itertuples()), columns=table.columns).to_csv(listing, index=False)
    return pd.read_csv(listing)


def cut(table):
    """Each photo cut to its true box."""
    return _redrawn(table, "cut", lambda row: (_object(row), [np.nan] * 4)).drop(columns=BOX)


def mosaic(table, share, clutter, width=4000, height=3000, tiles=4):
    """Each photo's box, at `share` of the width, in a 12-megapixel mosaic of photos from the `clutter` folders."""
    files = sorted(str(file) for folder in clutter for file in Path(folder).rglob("*.jpg"))

    def draw(row):
        rng, piece = np.random.default_rng(row.Index), _object(row)
        tile = [cv2.resize(cv2.imread(file), (width // tiles, height // tiles)) for file in rng.choice(files, tiles**2)]
        scene = np.vstack([np.hstack(tile[start : start + tiles]) for start in range(0, tiles**2, tiles)])
        scale = share * width / max(piece.shape[:2])
        piece = cv2.resize(piece, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        x, y = rng.integers(0, width - piece.shape[1]), rng.integers(0, height - piece.shape[0])
        scene[y : y + piece.shape[0], x : x + piece.shape[1]] = piece
        return scene, (x, y, x + piece.shape[1], y + piece.shape[0])

    return _redrawn(table, f"mosaic_{share}", draw)


def unsplit(table):
    """All the photos, with no split given."""
    return table[["path", "label"]]


def with_copies(table):
    """Each photo, and beside it a half-size copy, a cropped one and the next frame of a burst."""
    sys.path.append(str(Path(__file__).parents[1]))
    from copy_makers import COPIES

    kinds = [COPIES[name] for name in ("half size", "cropped 5%", "burst")]
    copies = pd.concat([table] * len(kinds), ignore_index=True)

    def draw(row):
        copy = kinds[row.Index // len(table)](Image.open(row.path).convert("RGB"), np.random.default_rng(row.Index))
        return np.asarray(copy)[..., ::-1], [np.nan] * 4

    return pd.concat([table, _redrawn(copies, "copies", draw)], ignore_index=True)[["path", "label"]]


def hinted(table):
    """Boxes on ten training photos alone, for `box_hints=True`."""
    train = table.index[table.split == "train"]
    table = table.copy()
    table.loc[train.difference(table.loc[train].dropna().sample(10, random_state=0).index), BOX] = np.nan
    return table


def apply(names, data, folder):
    """The functions `names`, joined by "+". `mosaic10` is `mosaic` at 10%, among `folder`'s aircraft and ships."""
    table = rows_of(data)
    for name in names.split("+"):
        if name.startswith("mosaic"):
            table = mosaic(table, int(name[6:]) / 100, [Path(folder, "aircraft20"), Path(folder, "ships")])
        else:
            table = globals()[name](table)
    return table
