"""How many copies are found, how many photos are linked without any being added, and how the time grows.

    python tests/benchmarks/copies.py DATA [DATA...] [--count 100] [--bursts] [--scale 10000 100000]

Copies of `count` training photos are saved at JPEG quality 60 and looked for among the training photos.
"""

import argparse
import io
import os
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from fgvc_fast.data.copies import Seen, link
from fgvc_fast.data.fingerprints import fingerprint
from fgvc_fast.data.images import decode, upright
from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.split import choose_valid

sys.path.insert(0, str(Path(__file__).parents[1]))
from copy_makers import COPIES, next_frame


def saved_fingerprint(photo):
    file = io.BytesIO()
    photo.save(file, "JPEG", quality=60)
    return fingerprint(decode(file, 672).pixels)


def accuracy(data, count, rng):
    table = prepare(data, make_split=False).table
    train, test = table[table.split != "test"], table[table.split == "test"]
    pictures = link(table).groupby("picture").label
    sizes = pictures.size()
    print(
        f"{data}: of {len(table):,} photos {sizes[sizes > 1].sum()} are linked, at most {sizes.max()} together, "
        f"{(pictures.nunique() > 1).sum()} sets under two labels; {Seen.of(train).holds(test).sum()} of {len(test):,} "
        "test photos count as seen"
    )
    chosen = train.sample(count, random_state=rng)
    photos = [upright(path, 4000) for path in chosen.path]
    for kind, make in COPIES.items():
        prints = [saved_fingerprint(make(photo, rng)) for photo in photos]
        copies = chosen.assign(digest="copy of " + chosen.digest, fingerprint=prints)
        print(f"  {kind:12} {Seen.of(train).holds(copies).mean():.0%} found")
    pixels = [np.asarray(photo) for photo in photos]
    start = time.process_time()
    list(map(fingerprint, pixels))
    print(f"  {(time.process_time() - start) / count * 1000:.2f} ms a fingerprint")
    return table


def bursts(table, rng):
    """Every training photo becomes four frames: how many validation photos then have a frame in training?"""
    train = table[table.split != "test"]
    photos = (upright(path, 320) for path in train.path)
    rows = train.loc[train.index.repeat(4)].rename_axis("burst").reset_index()
    prints = [saved_fingerprint(next_frame(photo, rng)) for photo in photos for _ in range(4)]
    rows = link(rows.assign(digest=rows.digest + rows.index.astype(str), fingerprint=prints))
    valid = choose_valid(rows, 0.2, 0, np.zeros(len(rows), bool))
    leaked = rows.burst[valid].isin(rows.burst[~valid]).sum()
    print(f"  as bursts of four: {leaked} of {valid.sum()} leak; the largest unit has {rows.unit.value_counts().max()}")


def scaling(table, sizes, rng):
    """Blends of two photos stand in for more photos: as varied as the source, or on its one background."""
    pixels = np.array([upright(path, 256).resize((64, 64), Image.Resampling.BOX) for path in table.path[:1000]])
    for size in sizes:
        pairs = zip(*rng.integers(len(pixels), size=(2, size)), rng.uniform(0.3, 0.7, size), strict=True)
        prints = [fingerprint((share * pixels[a] + (1 - share) * pixels[b]).astype(np.uint8)) for a, b, share in pairs]
        rows = pd.DataFrame({"digest": np.arange(size).astype(str), "fingerprint": prints, "width": 64, "height": 64})
        rows = rows.assign(path=rows.digest, group="", label=rng.integers(table.label.nunique(), size=size).astype(str))
        start = time.process_time()
        largest = link(rows).picture.value_counts().max()
        print(
            f"  {size:,} photos linked in {time.process_time() - start:.1f} s of one core, at most {largest} together"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--bursts", action="store_true")
    parser.add_argument("--scale", type=int, nargs="*", default=[])
    arguments = parser.parse_args()
    os.environ["FGVC_CACHE_GB"] = "0"  # or a second run would time the cache
    for data in arguments.data:
        rng = np.random.default_rng(1)
        table = accuracy(data, arguments.count, rng)
        if arguments.bursts:
            bursts(table, rng)
        scaling(table, arguments.scale, rng)
