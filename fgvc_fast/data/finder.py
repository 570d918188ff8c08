"""Finding the file that a cell names: moved, without its extension, or written on another computer.

A photo that is missing must never be replaced by a namesake, so the rows that name one folder are placed together.
"""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from fgvc_fast.data.folders import is_photo, list_photos
from fgvc_fast.data.rows import split_named
from fgvc_fast.errors import InputError

Index = dict[str, list[str]]  # a folded file name, with or without its extension -> paths
Place = tuple[str, str, str]  # what a row says of its folder: the folder as written, a label, a split
Places = dict[Place, dict[int, list[str]]]  # the rows of each place, with the files that have their names


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _parts(folder: str) -> list[str]:
    return [part for part in _fold(folder).replace("\\", "/").split("/") if part not in ("", ".")]


def _index(paths: list[str]) -> Index:
    index = defaultdict(list)
    for path in paths:
        name = _fold(os.path.basename(path))
        index[name].append(path)
        index[name.rpartition(".")[0]].append(path)
    return dict(index)


class Finder:
    """Looks for photos under `root`. Paths that work from one of `others` are taken too, if none works from `root`."""

    def __init__(self, root: Path, others: Sequence[Path] = ()) -> None:
        self._root, self._others = root, others

    @cached_property
    def _all(self) -> Index:
        return _index(list_photos(self._root, skip_closed=True))

    def is_id(self, cell: str) -> bool:
        """Whether a cell names a file under the root, perhaps without its extension."""
        name = _fold(cell.replace("\\", "/").rpartition("/")[2])
        return bool(name) and (name in self._all or os.path.isfile(os.path.join(self._root, cell)))

    def find(self, cells: list[str], labels: list[str], splits: list[str]) -> list[str]:
        """An absolute path for each cell; where no file is found, the path at which it was expected."""
        cells = [cell.replace("\\", "/") for cell in cells]
        sample = cells[:: len(cells) // 50 + 1]
        bases = (base for base in (self._root, *self._others) if any(os.path.isfile(base / cell) for cell in sample))
        base = os.path.join(next(bases, self._root), "")
        paths = [cell and os.path.normpath(cell if os.path.isabs(cell) else base + cell) for cell in cells]
        lost = {row for row, path in enumerate(paths) if path and not os.path.isfile(path)}
        if not lost:
            return paths

        # Where a folder's other photos are in place, a lost one can only be there, spelt differently.
        settled = {os.path.dirname(path) for row, path in enumerate(paths) if path and row not in lost}
        nearby: dict[str, Index] = {}
        places: Places = defaultdict(dict)
        for row in sorted(lost):
            written, _, name = cells[row].rpartition("/")
            folder = os.path.dirname(paths[row])
            if folder not in settled:
                places[written, "", ""][row] = self._all.get(_fold(name), [])
                continue
            if folder not in nearby:
                nearby[folder] = _index([os.path.join(folder, n) for n in sorted(os.listdir(folder)) if is_photo(n)])
            paths[row] = _only(cells[row], nearby[folder].get(_fold(name), [])) or paths[row]
        if any(len(found) > 1 for rows in places.values() for found in rows.values()):
            places = _by_label_and_split(places, labels, splits)
        for row, found in _allot(places, self._root, set(paths), anchored=bool(settled)):
            paths[row] = _only(cells[row], found) or paths[row]
        return paths


def _allot(places: Places, root: Path, taken: set[str], *, anchored: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's remaining candidates. A file that several places claim goes to the one that fits best, or to none.

    `anchored` says that other rows' paths work as written, so that a relative folder found nowhere is really gone.
    """
    narrowed = {place: _narrow(place, rows, root) for place, rows in places.items()}
    claims = defaultdict(list)
    for fit, rows in narrowed.values():
        for path in {path for found in rows.values() for path in found}:
            claims[path].append(fit)
    for (written, _, _), (fit, rows) in narrowed.items():
        if anchored and written and not PureWindowsPath(written).anchor and fit[:1] == (0,):
            continue
        for row, found in rows.items():
            if any(path not in taken and sum(rival >= fit for rival in claims[path]) == 1 for path in found):
                yield row, found


def _by_label_and_split(places: Places, labels: list[str], splits: list[str]) -> Places:
    """Regroup the rows by those of their labels and splits that are also the names of folders."""
    folders = {os.path.dirname(path) for rows in places.values() for found in rows.values() for path in found}
    names = {part for folder in folders for part in _parts(folder)}
    split_names = set(map(split_named, names))
    regrouped: Places = defaultdict(dict)
    for (folder, _, _), rows in places.items():
        for row, found in rows.items():
            label, split = _fold(labels[row]), splits[row]
            regrouped[folder, label if label in names else "", split if split in split_names else ""][row] = found
    return regrouped


def _narrow(place: Place, rows: dict[int, list[str]], root: Path) -> tuple[tuple[int, ...], dict[int, list[str]]]:
    """How well the best folders fit `place`, and each row's candidates within them."""
    written, label, split = _parts(place[0]), *place[1:]

    def fit(folder: str) -> tuple[int, ...]:
        parts, below = _parts(folder), _parts(os.path.relpath(folder, root))
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(parts[::-1], written[::-1], strict=False))
        return len(list(shared)), (label in below) + (bool(split) and split in map(split_named, below))

    held = Counter(folder for found in rows.values() for folder in {os.path.dirname(path) for path in found})
    fits = {folder: fit(folder) for folder in held}
    best = max(fits.values(), default=())
    folders = {folder for folder in held if fits[folder] == best}
    # Among namesakes, a folder wins only if it alone holds nearly all of the rows.
    full = {folder for folder in folders if held[folder] >= 0.9 * len(rows)}
    if len(full) == 1 and sum(held[folder] for folder in folders) > sum(map(bool, rows.values())):
        folders = full
    return best, {row: [path for path in found if os.path.dirname(path) in folders] for row, found in rows.items()}


def _only(cell: str, found: list[str]) -> str | None:
    if len(found) > 1:
        name = cell.rpartition("/")[2]
        found = [path for path in found if name in (Path(path).name, Path(path).stem)] or found
    if len(found) > 1:
        raise InputError(
            f"names {cell!r}, which could be {found[0]} or {found[1]}. "
            "Set --root (root=) to the folder meant, or write full paths."
        )
    return found[0] if found else None
