"""The pass that reads, hashes and decodes each photo once, and leaves its view in the cache."""

import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd

from fgvc_fast.data.cache import ViewCache, file_key
from fgvc_fast.data.fingerprints import fingerprint
from fgvc_fast.data.images import count_pixels, decode, read_bytes
from fgvc_fast.data.records import Record, recall, remember
from fgvc_fast.errors import InputError
from fgvc_fast.progress import progress

_CHUNK = 2000  # photos between two writes of the records
_SAMPLE = 200


def side_for(typical: float, size: int) -> int:
    """The source view's side: twice `size` where photos of the `typical` side have the pixels, as a multiple of 16."""
    return max(64, 16 * math.ceil(min(2 * size, typical) / 16))


def typical_side(table: pd.DataFrame) -> float:
    """The upper quartile of the photos' sides, had they been square, from a sample. Test photos have no say."""
    fitted = table[table.split != "test"]
    rows = table if fitted.empty else fitted
    sample = rows.iloc[:: math.ceil(len(rows) / _SAMPLE) or 1]
    keys = {}
    for path, trim in zip(sample.path, sample.trim, strict=True):
        with suppress(InputError):
            keys[path, trim] = file_key(path, trim)
    known = recall(list(keys.values()))
    pixels = []
    for (path, trim), key in keys.items():
        with suppress(InputError):
            pixels.append(known[key].width * (known[key].height + trim) if key in known else count_pixels(path))
    return float(np.quantile(np.sqrt(pixels), 0.75)) if pixels else 0


def verify(table: pd.DataFrame, side: int) -> pd.DataFrame:
    """`table` with the fields of `Record`, and an `error` column that is empty for a usable photo."""
    cache = ViewCache(side)
    cache.begin_run()
    rows = table.sort_values("split", key=lambda split: split == "test", kind="stable")  # the cache may fill up
    photos = list(zip(rows.path.tolist(), rows.trim.tolist(), strict=True))
    results: dict[tuple[str, int], Record | str] = {}

    def key_of(photo: tuple[str, int]) -> str:
        try:
            return file_key(*photo)
        except InputError as error:
            results[photo] = str(error)
            return ""

    def inspect(photo: tuple[str, int], key: str) -> Record | str:
        try:
            content = read_bytes(photo[0])
            decoded = decode(content, side, photo[1])
        except InputError as error:
            return str(error)
        cache.store(key, decoded.view(side))
        return Record(hashlib.sha256(content).hexdigest(), decoded.width, decoded.height, fingerprint(decoded.pixels))

    distinct = list(dict.fromkeys(photos))
    with progress("Checking photos", len(distinct)) as bar:
        # Known photos claim their entries first, so that storing the new ones cannot evict them.
        new = []
        for start in range(0, len(distinct), _CHUNK):
            keys = {photo: key for photo in distinct[start : start + _CHUNK] if (key := key_of(photo))}
            known = recall(list(keys.values()))
            for photo, key in keys.items():
                if key in known:
                    results[photo] = known[key]
                    cache.keep(key)
                else:
                    new.append((photo, key))
            bar.update(len(results) - bar.n)
        with ThreadPoolExecutor(min(16, (os.cpu_count() or 1) + 1)) as pool:
            for start in range(0, len(new), _CHUNK):
                chunk, found = new[start : start + _CHUNK], {}
                for (photo, key), result in zip(chunk, pool.map(lambda job: inspect(*job), chunk), strict=True):
                    results[photo] = result
                    if isinstance(result, Record):
                        found[key] = result
                    bar.update()
                remember(found)

    outcomes = (results[photo] for photo in photos)
    values = [(*outcome, "") if isinstance(outcome, Record) else ("", 0, 0, b"", outcome) for outcome in outcomes]
    return table.join(pd.DataFrame(values, index=rows.index, columns=[*Record._fields, "error"]))
