"""Folders of photos: `CLASS/...`, `SPLIT/CLASS/...` or `CLASS/SPLIT/...`, and when that reading is in doubt."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from fgvc_fast.data.rows import make_table, some, split_named, splits_named

Place = tuple[str, ...]  # a folder that holds photos, as its parts below the top
_NO_CLASS = re.compile(r"(jpeg|raw_?)?(images?|imgs?|jpe?gs?)", re.IGNORECASE)
_BATCH = re.compile(r"(19|20)\d\d([-_. ]?\d\d.*)?|\d{3}[a-z_]{5}|(batch|day|part|session|trip|visit)[-_ ]?\d+", re.I)


class ClassFolders:
    """`table` labels each photo by its class folder; photos outside any class get an empty label."""

    def __init__(self, folder: Path, photos: list[str]) -> None:
        self._folder, start = folder, len(os.path.join(folder, ""))
        places = [tuple(path[start:].split(os.sep)[:-1]) for path in photos]
        self._counts = Counter(places)
        splits, below = _part_splits(list(self._counts))
        self._below = _unwrapped(below, splits)
        labels = {place: parts[0] if parts else "" for place, parts in self._below.items()}
        # Unlabelled test photos often sit in one dummy class, such as test/unknown/.
        train, test = ({labels[place] for place in splits if splits[place] == name} for name in ("train", "test"))
        if train and len(test) == 1 and not test & train:
            labels |= {place: "" for place in splits if splits[place] == "test"}
        self._labelled = [place for place in labels if labels[place]]
        self.classes = sorted(set(labels.values()) - {""})
        self.table = make_table(photos, map(labels.__getitem__, places), split=map(splits.__getitem__, places))

    def reading(self, level: int = 0) -> str:
        """A line that gives the argument which takes the class folders, or those `level` below, as the classes."""
        deep = [place for place in self._labelled if len(self._below[place]) > level]
        above = len(deep[0]) - 1 - deep[0][::-1].index(self._below[deep[0]][level])
        pattern = "^" + "[^/]+/" * above + "([^/]+)/" if above < 5 else f"^(?:[^/]+/){{{above}}}([^/]+)/"
        classes = some(sorted({self._below[place][level] for place in deep}))
        return f"\n  the folders {classes} are the classes: --label-pattern '{pattern}' (label_pattern=)"

    def doubt(self) -> str:
        """Why the classes may be others, with each reading and the argument that gives it; or ""."""
        inner = defaultdict(set)
        for place in self._labelled:
            if (parts := self._below[place])[1:] and not _BATCH.fullmatch(parts[1]):
                inner[parts[0]].add(parts[1])
        holders = Counter(name for names in inner.values() for name in names)
        deep = sum(self._counts[place] for place in self._labelled if self._below[place][1:])
        mostly_deep = 2 * deep >= sum(self._counts[place] for place in self._labelled)
        forks = [top for top, names in inner.items() if len(names) > 1]
        odd = [name for name in self.classes if _NO_CLASS.fullmatch(name) or _is_split(name, name in forks)]
        if len(self.classes) < 2:
            return ""
        if mostly_deep and sum(count > 1 for count in holders.values()) > 1:
            why = "its top folders hold the same folders again"
        elif mostly_deep and any(not _numbered(inner[top]) or _numbered(set(self.classes)) for top in forks):
            why = "its photos lie in folders within folders"
        elif odd:
            why = f"{odd[0]} does not look like a class"
        else:
            return ""
        place = next(place for place in self._labelled if self._below[place][0] == (odd or forks or self.classes)[0])
        one = self._folder.joinpath(*place[: place.index(self._below[place][0]) + 1])
        depth = max(len(self._below[place]) for place in self._labelled)
        readings = "".join(map(self.reading, range(min(depth, 4))))
        return f"{why}. Choose one:{readings}\n  only one of its folders is the data: give such as {one!s:.300}"

    def note(self) -> list[str]:
        """A line that names the classes, unless they are plainly the folders that hold the photos."""
        if any(self._below[place][1:] for place in self._labelled):
            return [f"The classes are the folders {some(self.classes)}; folders within them are ignored."]
        return [
            f"The folder {name} is taken as a class, not a split." for name in self.classes if name.lower() == "train"
        ]


def _is_split(name: str, holds_classes: bool) -> bool:
    """A flat folder called "train" may be a class; one called "test" hardly is."""
    return bool(split_named(name)) and (holds_classes or (name.isalpha() and split_named(name) != "train"))


def _numbered(names: set[str]) -> bool:
    """Whether names differ only by number, as those of observations or cameras do."""
    return len({re.sub(r"\d+", "", name) for name in names}) == 1


def _part_splits(places: list[Place]) -> tuple[dict[Place, str], dict[Place, Place]]:
    """Each place's split, and its parts without the one that names the split."""
    wrapping = len(os.path.commonprefix([place for place in places if place]))  # type: ignore[arg-type]
    for level in (wrapping, wrapping + 1):
        splits = splits_named({place[level] for place in places if place[level:]})
        kinds = set(splits.values()) - {""}
        nested = level == wrapping and any(splits[p[level]] == "train" for p in places if p[level + 1 :])
        # A class may be called "train", so such a name among ordinary ones does not make a split.
        if len(kinds) > 1 and (all(splits.values()) or nested):
            found = {place: splits[place[level]] if place[level:] else "" for place in places}
            return found, {p: p[wrapping:level] + p[level + 1 :] if found[p] else () for p in places}
    # A wrapping folder may be one split alone, unless it only mentions one, as "birds_test" does.
    alone = splits_named(filter(str.isalpha, max(places, key=len, default=())[:wrapping]))
    split = next(filter(None, alone.values()), "") if any(place[wrapping:] for place in places) else ""
    return dict.fromkeys(places, split), {place: place for place in places}


def _unwrapped(below: dict[Place, Place], splits: dict[Place, str]) -> dict[Place, Place]:
    """Without the folders that wrap all classes of a split, as unzipping leaves them, or as in train/images/."""
    classes: set[str] = set()
    for split in ("", "train", "valid", "test"):
        own = {place: parts for place, parts in below.items() if splits[place] == split and parts}
        shared = os.path.commonprefix(list(own.values()))  # type: ignore[arg-type]
        count = next((at for at, name in enumerate(shared) if name in classes), len(shared))
        if count and shared in own.values() and count == len(shared):  # it holds photos itself, so may be a class
            last = shared[-1]
            count -= not (_NO_CLASS.fullmatch(last) or last.lower() == "photos" or split_named(last))
        below = below | {place: parts[count:] for place, parts in own.items()}
        classes |= {parts[count] for parts in own.values() if parts[count:]}
    return below
