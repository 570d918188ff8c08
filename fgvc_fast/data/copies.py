"""Photos that must not be told apart by a split or a score: identical files, near copies, and one observation's."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fgvc_fast.data.cache import VIEW_SHARE, DiskCache
from fgvc_fast.data.fingerprints import LENGTH, VERSION
from fgvc_fast.data.images import content_digest
from fgvc_fast.data.near import near_pairs
from fgvc_fast.data.split import hashed
from fgvc_fast.errors import InputError

_ROBOFLOW = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+\.\w+")  # the original's name, then a code for each augmented copy
# What is kept of a photo. `label` and `origin` are hashes, and 0 where unknown.
_MARK = np.dtype([("fingerprint", np.int8, LENGTH), ("label", "<i8"), ("origin", "<i8")])


def link(table: pd.DataFrame) -> pd.DataFrame:
    """A verified table with `picture`, shared by copies, and `unit`, shared by what copies and groups link.

    Both are named after what edits seldom change: a group's name, else the content of the largest copy.
    """
    marks = _marks(table)
    pictures = _pictures(table.digest.to_numpy(), marks, np.arange(len(table)))
    grouped = table.group.where(table.group != "")
    units = _components(len(table), [_sharing(pictures), _sharing(grouped)])
    rows = pd.DataFrame(
        {"picture": pictures, "unit": units, "group": grouped, "digest": table.digest}, index=table.index
    )
    rows = rows.assign(pixels=-table.width * table.height).sort_values(["pixels", "digest"])
    picture = rows.groupby("picture").digest.transform("first")
    names = rows.assign(name=rows.group.fillna(picture)).sort_values("group", kind="stable")
    unit = names.groupby("unit").name.transform("first")
    return table.assign(picture=picture.map(hashed).astype("int64"), unit=unit.map(hashed).astype("int64"))


def mates(table: pd.DataFrame) -> pd.Series:
    """For each held-out row whose observation is also in train, the digest of a training photo of it; else "".

    A run knows its photos by content, and never by group: another table's observation 1 is not this one's.
    """
    observation = _observations(table)
    trained = table.split == "train"
    straddling = trained & observation.isin(observation[~trained].dropna())
    digests: dict[str, str] = {}
    for name, path in zip(observation[straddling], table.path[straddling], strict=True):
        with suppress(InputError):
            digests[name] = digests.get(name) or content_digest(path)
    return observation.where(~trained).map(lambda name: digests.get(name, "")).astype(str)


@dataclass(frozen=True, eq=False, repr=False)
class Seen:
    """A record of photos, such as those that a run was fitted on. It holds no path, name or thumbnail.

    Two records compare by the files in them.
    """

    _marks: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Seen":
        """The photos of some rows of a verified table."""
        return cls(dict(sorted(zip(table.digest, (mark.tobytes() for mark in _marks(table)), strict=True))))

    @classmethod
    def from_digests(cls, digests: Iterable[str]) -> "Seen":
        """Photos of which only the SHA-256 is known, so that only identical files are recognised."""
        return cls(dict.fromkeys(digests, bytes(_MARK.itemsize)))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Seen":
        """The reverse of `to_arrays`. Raises KeyError or ValueError for other arrays."""
        digests = np.asarray(arrays["digests"]).tobytes().hex(" ", 32).split()
        marks = np.asarray(arrays["marks"], np.uint8).reshape(len(digests), _MARK.itemsize)
        return cls(dict(zip(digests, map(bytes, marks), strict=True)))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Two tables of bytes with a row for each photo, in the order of the digests."""
        digests = sorted(self._marks)
        return {
            "digests": np.frombuffer(bytearray.fromhex("".join(digests)), np.uint8).reshape(-1, 32),
            "marks": np.frombuffer(bytearray().join(map(self._marks.__getitem__, digests)), np.uint8).reshape(
                -1, _MARK.itemsize
            ),
        }

    @property
    def digests(self) -> frozenset[str]:
        """The SHA-256 of each photo's file."""
        return frozenset(self._marks)

    def holds(self, table: pd.DataFrame) -> np.ndarray:
        """For each row of a verified table: is it one of these photos, a copy of one, or of the same observation?"""
        digests = sorted(self._marks)
        held = table.digest.isin(digests).to_numpy(copy=True)
        if not digests or held.all():
            return held
        own = np.frombuffer(b"".join(map(self._marks.__getitem__, digests)), _MARK)
        # A seen file's own row may bring the fingerprint that `from_digests` lacks, so the table's rows come first.
        everyone = np.concatenate([table.digest.to_numpy(object), np.array(digests, object)])
        pictures = _pictures(everyone, np.concatenate([_marks(table), own]), np.flatnonzero(~held))
        held = np.isin(pictures[: len(table)], pictures[len(table) :])
        if "mate" in table:
            held |= table.mate.isin(digests).to_numpy()
        if "group" in table:
            observation = _observations(table)
            held |= observation.isin(observation[held].dropna()).to_numpy()
        return held

    def __len__(self) -> int:
        return len(self._marks)

    def __or__(self, other: "Seen") -> "Seen":
        known = {digest: mark for digest, mark in self._marks.items() if any(mark)}
        return Seen({**self._marks, **other._marks, **known})

    def __ge__(self, other: "Seen") -> bool:
        return self._marks.keys() >= other._marks.keys()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Seen) and self._marks.keys() == other._marks.keys()

    def __hash__(self) -> int:
        return hash(self.digests)

    def __repr__(self) -> str:
        return f"Seen({len(self):,} photos)"


def _marks(table: pd.DataFrame) -> np.ndarray:
    labels = table.label.tolist() if "label" in table else [""] * len(table)
    codes = {label: hashed(label) if label else 0 for label in set(labels)}
    names = (_ROBOFLOW.fullmatch(os.path.basename(path)) for path in table.path)
    marks = np.zeros(len(table), _MARK)
    marks["fingerprint"] = np.frombuffer(b"".join(table.fingerprint), np.int8).reshape(-1, LENGTH)
    marks["label"] = [codes[label] for label in labels]
    # With the label, because the originals of every class may have been numbered from 1.
    marks["origin"] = [hashed(name[1], label) if name else 0 for name, label in zip(names, labels, strict=True)]
    return marks


def _observations(table: pd.DataFrame) -> pd.Series:
    """The group of each row if it has one label throughout, as an animal or a burst has and a camera has not."""
    single = table.label.where(table.label != "").groupby(table.group).transform("nunique") <= 1
    return table.group.where(single & (table.group != ""))


def _pictures(digests: np.ndarray, marks: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """A number for each row, shared by copies. Near copies are looked for only from the rows `asked`."""
    files = pd.factorize(digests, sort=True)[0]
    firsts = np.unique(files, return_index=True)[1]  # in the order of content, so that row order has no say
    labels = pd.Series(marks["label"]).groupby(files).max().to_numpy()
    near = firsts[_remembered_pairs(marks["fingerprint"][firsts], labels, np.unique(files[asked]))]
    origins = pd.Series(marks["origin"], dtype="Int64").replace(0, pd.NA)
    prints = pd.Series([row.tobytes() if row.any() else None for row in marks["fingerprint"]], dtype=object)
    return _components(len(files), [_sharing(files), _sharing(origins), _sharing(prints), near])


def _remembered_pairs(prints: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """`near_pairs` through the cache, since it takes a minute at 100,000 photos and every command asks again."""
    key = hashlib.sha256(f"{VERSION} {len(prints)}".encode())
    for array in (prints, labels, asked):
        key.update(array.tobytes())
    cache = DiskCache("views", VIEW_SHARE)
    if (known := cache.get(key.hexdigest())) is not None:
        return np.frombuffer(known, np.int64).reshape(-1, 2)
    pairs = near_pairs(prints, labels, asked).astype(np.int64)
    cache.put(key.hexdigest(), pairs.tobytes())
    return pairs


def _sharing(values: np.ndarray | pd.Series) -> np.ndarray:
    """Pairs that tie each row to the first with the same value, unless that is missing."""
    codes = pd.factorize(values)[0]
    rows = np.flatnonzero(codes >= 0)
    firsts = rows[np.unique(codes[rows], return_index=True)[1]]
    return np.column_stack([rows, firsts[codes[rows]]])


def _components(count: int, links: list[np.ndarray]) -> np.ndarray:
    pairs = np.concatenate(links)
    graph = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    return connected_components(graph, directed=False)[1]
