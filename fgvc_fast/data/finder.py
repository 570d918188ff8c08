"""Finding the file that a cell names: moved, without its extension, or written on another computer.

A photo that is missing must never be replaced by a namesake, so the rows that name one folder are placed together.
"""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from fgvc_fast.data.folders import is_photo, is_raw, list_files
from fgvc_fast.data.rows import split_named
from fgvc_fast.errors import InputError

Place = tuple[str, str, str]  # what a row says of its folder: the folder as written, a label, a split
Fit = tuple[int, int]  # how many of the written folders match, and how many of the label and the split
_LOCAL_FILES = "/data/local-files/?d="  # Label Studio's prefix for files on its disk
_UPLOAD_MARK = re.compile(r"^[0-9a-f]{8}-")  # and for the names of uploaded ones


def path_parts(path: str) -> list[str]:
    """The parts of a path from any system, without letter case and with one spelling of accents."""
    return [part for part in _fold(path).replace("\\", "/").split("/") if part not in ("", ".")]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Index:
    """Photos by name, with or without the extension. Folders go by number."""

    def __init__(self, photos: Sequence[str], root: str | Path) -> None:
        self._root, self._folders = root, dict[str, int]()
        self._named: dict[str, dict[int, list[str]]] = {}
        for path in photos:
            folder, name = os.path.split(path)
            number, name = self._folders.setdefault(folder, len(self._folders)), _fold(name)
            for key in (name, name.rpartition(".")[0]):
                self._named.setdefault(key, {}).setdefault(number, []).append(path)

    def homes(self, cell: str) -> dict[int, list[str]]:
        """The files that have the name in a cell, by folder."""
        name = _fold(cell.replace("\\", "/").rpartition("/")[2])
        if name not in self._named:
            name = _fold(unquote(name.partition("?")[0]))
        return self._named.get(name) or self._named.get(_UPLOAD_MARK.sub("", name), {})

    @cached_property
    def marked(self) -> dict[tuple[str, ...], set[int]]:
        """The folders by the last parts of their path, and by the ("/label", name) or ("/split", name) they lie in."""
        marked, top = defaultdict(set), len(path_parts(str(self._root)))
        for folder, number in self._folders.items():
            parts = path_parts(folder)
            for length in range(1, min(len(parts), 20) + 1):
                marked[tuple(parts[-length:])].add(number)
            for part in parts[top:]:
                marked["/label", part].add(number)
                if split := split_named(part):
                    marked["/split", split].add(number)
        return dict(marked)

    def narrow(self, place: Place, cells: dict[int, str]) -> tuple[Fit, dict[int, list[str]]]:
        """How well the best folders fit `place`, and for each row the files in the first few of them."""
        homes = {row: self.homes(cell) for row, cell in cells.items()}
        written, allowed, shared, hints = path_parts(place[0]), None, 0, 0

        def holds_any(folders: set[int]) -> bool:
            return any(not found.keys().isdisjoint(folders) for found in homes.values())

        for length in range(min(len(written), 20), 0, -1):
            if holds_any(folders := self.marked.get(tuple(written[-length:]), set())):
                allowed, shared = folders, length
                break
        for mark in (("/label", place[1]), ("/split", place[2])):
            folders = self.marked.get(mark, set())
            if holds_any(folders := folders if allowed is None else folders & allowed):
                allowed, hints = folders, hints + 1
        kept = {row: _among(found, allowed) for row, found in homes.items()}
        held: Counter[int] = Counter()
        for numbers in kept.values():
            held.update(numbers)
        # Among namesakes, a folder wins only if it alone holds nearly all of the rows.
        full = {number for number, count in held.items() if count >= 0.9 * len(cells)}
        if len(full) == 1 and held.total() > sum(map(bool, homes.values())):
            kept = {row: _among(found, full) for row, found in homes.items()}
        return (shared, hints), {row: [p for number in kept[row][:3] for p in homes[row][number]] for row in cells}


def _among(found: dict[int, list[str]], allowed: set[int] | None) -> list[int]:
    if allowed is None:
        return list(found)
    fewer, more = (found, allowed) if len(found) < len(allowed) else (allowed, found)
    return sorted(number for number in fewer if number in more)


class Finder:
    """Looks for photos under `root`. Paths that work from one of `others` are taken too, if none works from `root`."""

    def __init__(self, root: Path, others: Sequence[Path] = (), photos: list[str] | None = None) -> None:
        self.root, self._others, self._photos = root, others, photos

    @property
    def photos(self) -> list[str]:
        """Every photo under the root."""
        if self._photos is None:
            self._photos = list_files(self.root, skip_closed=True)[0]
        return self._photos

    @cached_property
    def index(self) -> Index:
        """The photos under the root, by name."""
        return Index(self.photos, self.root)

    def is_id(self, cell: str) -> bool:
        """Whether a cell names a file under the root, perhaps without its extension."""
        return bool(cell) and (bool(self.index.homes(cell)) or os.path.isfile(os.path.join(self.root, cell)))

    def find(self, cells: list[str], labels: list[str], splits: list[str]) -> list[str]:
        """An absolute path for each cell; where no file is found, the path at which it was expected."""
        cells = [cell.replace("\\", "/").removeprefix(_LOCAL_FILES).removeprefix("file://") for cell in cells]
        cells = [os.path.expanduser(cell) if cell.startswith("~/") else cell for cell in cells]
        sample = cells[:: len(cells) // 50 + 1]
        bases = (base for base in (self.root, *self._others) if any(os.path.isfile(base / cell) for cell in sample))
        base = os.path.join(next(bases, self.root), "")
        paths = [cell and os.path.normpath(cell if os.path.isabs(cell) else base + cell) for cell in cells]
        lost = {row for row, path in enumerate(paths) if path and not os.path.isfile(path)}
        if not lost:
            return paths

        # Where a folder's other photos are in place, a lost one can only be there, spelt differently.
        settled = {os.path.dirname(path) for row, path in enumerate(paths) if path and row not in lost}
        nearby: dict[str, Index] = {}
        moved = []
        for row in sorted(lost):
            if (folder := os.path.dirname(paths[row])) not in settled:
                moved.append(row)
                continue
            if folder not in nearby:
                photos = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if is_photo(name)]
                nearby[folder] = Index(photos, folder)
            paths[row] = _only(cells[row], nearby[folder].homes(cells[row]).get(0, [])) or paths[row]

        # Namesakes are told apart by those labels and splits that are also the names of folders.
        marked = self.index.marked if any(len(self.index.homes(cells[row])) > 1 for row in moved) else {}
        places: dict[Place, dict[int, str]] = defaultdict(dict)
        for row in moved:
            label = _fold(labels[row]) if ("/label", _fold(labels[row])) in marked else ""
            split = splits[row] if ("/split", splits[row]) in marked else ""
            places[cells[row].rpartition("/")[0], label, split][row] = cells[row]
        for row, found in self._allot(places, set(paths), anchored=bool(settled)):
            paths[row] = _only(cells[row], found) or paths[row]
        for row in moved:
            if "://" in cells[row] and not os.path.isfile(paths[row]):
                paths[row] = cells[row]
        return paths

    def _allot(
        self, places: dict[Place, dict[int, str]], taken: set[str], *, anchored: bool
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row's remaining candidates. A file that several places claim goes to the best fit, or to none.

        `anchored` says that other rows' paths work as written, so that a relative folder found nowhere is really gone.
        """
        narrowed = {place: self.index.narrow(place, cells) for place, cells in places.items()}
        claims = defaultdict(list)
        for fit, rows in narrowed.values():
            for path in {path for found in rows.values() for path in found}:
                claims[path].append(fit)
        won = {path: max(fits) for path, fits in claims.items() if fits.count(max(fits)) == 1 and path not in taken}
        for (written, _, _), (fit, rows) in narrowed.items():
            if not (anchored and written and not PureWindowsPath(written).anchor and fit[0] == 0):
                yield from ((row, found) for row, found in rows.items() if any(won.get(p) == fit for p in found))


def _only(cell: str, found: list[str]) -> str | None:
    if len(found) > 1:
        name = cell.rpartition("/")[2]
        found = [path for path in found if name in (Path(path).name, Path(path).stem)] or found
        found = [path for path in found if not is_raw(path)] or found
    if len(found) > 1:
        raise InputError(
            f"names {cell!r:.200}, which could be {found[0]} or {found[1]}. "
            "Set --root (root=) to the folder meant, or write full paths."
        )
    return found[0] if found else None
