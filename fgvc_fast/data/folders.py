"""Folders of photos: `CLASS/...` or `SPLIT/CLASS/...`, to any depth, with clutter skipped."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pandas as pd

from fgvc_fast.data.images import PHOTO_SUFFIXES
from fgvc_fast.data.limits import MAX_ROWS
from fgvc_fast.data.rows import make_table, split_named
from fgvc_fast.errors import InputError

_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


def is_photo(name: str) -> bool:
    """Whether a file name has a photo's extension, in any letter case."""
    return name[name.rfind(".") :].lower() in PHOTO_SUFFIXES


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, sorted, without hidden files, Office lock files and other clutter."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if not entry.name.startswith((".", "~$")) and entry.name not in _CLUTTER]
    except OSError as error:
        raise InputError(f"Cannot open the folder {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: entry.name)


def walk(folder: str | Path, *, skip_closed: bool = False, _above: tuple[str, ...] = ()) -> Iterator[str]:
    """The photos under a folder, lazily and in order. Links are followed, except back to a folder above.

    A folder that may not be opened is an error, unless `skip_closed`.
    """
    real = os.path.realpath(folder)
    if real in _above or (skip_closed and not os.access(folder, os.R_OK | os.X_OK)):
        return
    for entry in entries(folder):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from walk(entry.path, skip_closed=skip_closed, _above=(*_above, real))
        elif is_photo(entry.name):
            yield entry.path


def list_photos(folder: str | Path, *, skip_closed: bool = False) -> list[str]:
    """All of `walk`, within the row limit."""
    paths = list(islice(walk(folder, skip_closed=skip_closed), MAX_ROWS + 1))
    if len(paths) > MAX_ROWS:
        raise InputError(f"{folder} holds more than {MAX_ROWS:,} photos, which is the limit. Use a part of it.")
    return paths


def read_folder(folder: Path) -> pd.DataFrame:
    """Label each photo by its class folder. Photos outside any class get an empty label."""
    paths = list_photos(folder)
    start = len(os.path.join(folder, ""))
    places = [tuple(path[start:].split(os.sep)[:-1]) for path in paths]
    meanings = _meanings(set(places))
    return make_table(paths, (meanings[place][1] for place in places), split=(meanings[place][0] for place in places))


def _meanings(places: set[tuple[str, ...]]) -> dict[tuple[str, ...], tuple[str, str]]:
    """The split and label of each folder that holds photos, given as its parts below the top."""
    tops = {place[0] for place in places if place}
    splits = {top: split_named(top) for top in tops}
    nested = {splits[place[0]] for place in places if len(place) > 1}
    # A class may be called "train", so one such name among ordinary ones does not make a split.
    if all(splits.values()) or ("train" in nested and len(set(splits.values()) - {""}) > 1):
        return _split_meanings(places, splits)
    if len(tops) == 1 and all(len(place) > 1 for place in places):  # one wrapping folder, as unzipping leaves
        inner = _meanings({place[1:] for place in places})
        return {place: inner[place[1:]] for place in places}
    return {place: ("", place[0] if place else "") for place in places}


def _split_meanings(places: set[tuple[str, ...]], splits: dict[str, str]) -> dict[tuple[str, ...], tuple[str, str]]:
    doubled = {top for top in splits if all(place[1:2] == (top,) for place in places if place[:1] == (top,))}
    meanings = {}
    for place in places:
        split = splits[place[0]] if place else ""
        below = place[1 + (place[0] in doubled) :] if split else ()
        meanings[place] = split, below[0] if below else ""
    # Unlabelled test photos often sit in one dummy class, such as test/unknown/.
    train, test = ({label for split, label in meanings.values() if split == name} for name in ("train", "test"))
    if train and len(test) == 1 and not test & train:
        return {place: (split, "" if split == "test" else label) for place, (split, label) in meanings.items()}
    return meanings
