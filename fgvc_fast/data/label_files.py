"""The label files in a folder: which of its files they are, and which of them belong together."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fgvc_fast.data.finder import Finder
from fgvc_fast.data.folders import absolute, is_photo
from fgvc_fast.data.problems import Problem
from fgvc_fast.data.readers.formats import UNREAD_TABLES, is_table
from fgvc_fast.data.reading import Source, join
from fgvc_fast.data.rows import some, split_named, splits_named
from fgvc_fast.data.tables import Table, finder_for, other_half
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

USUAL_NAME = re.compile(r"train(ing)?[ _-]?(set|labels)?|labels|metadata|annotations|_classes", re.IGNORECASE)
_NEVER = re.compile(r"readme.*|licen[cs]e.*|classes|class_?names|label_?map|.*submission.*", re.IGNORECASE)
_SHARD = re.compile(r"[-_]\d{4,5}-of-\d{4,5}.*|^(part[-_.])?\d{4,5}(-.*)?$")
_MOST_IN_A_FOLDER = 40  # more are sidecars or logs


@dataclass
class LabelFile:
    """A file that names photos of the folder, or should: `source` as read, or the `error` that stopped it."""

    path: Path
    split: str
    source: Source | None = None
    error: InputError | None = None
    guessed: bool = False
    is_output: bool = False  # of this package
    could_be_labels: Sequence[set[str]] = ()  # after an error, the values of each column that could hold them

    @property
    def is_list(self) -> bool:
        """Whether it only lists photos."""
        return self.source is not None and not self.source.labels


def candidates(photos: list[str], others: list[str], options: DataOptions) -> list[Path]:
    """The files that could hold labels for many photos, judged by name alone."""
    stems = {os.path.splitext(os.path.basename(photo))[0] for photo in photos} if others else set()
    by_folder = defaultdict(list)
    for path in others:
        parent, name = os.path.split(path)
        stem, suffix = os.path.splitext(name)
        is_sidecar = suffix != ".parquet" and (
            stem in stems or any(is_photo(f".{part}") for part in stem.split(".")[1:])
        )
        if not (is_sidecar or _NEVER.fullmatch(stem)) and (is_table(name) or suffix.lower() in UNREAD_TABLES):
            by_folder[parent].append(Path(path))
    files = [
        file
        for found in by_folder.values()
        for file in found
        if len(found) <= _MOST_IN_A_FOLDER or file.suffix == ".parquet" or USUAL_NAME.fullmatch(file.stem)
    ]
    corrections = options.corrections and absolute(options.corrections)
    return [file for file in files if file != corrections and not (file.stem.endswith("labels") and other_half(file))]


def open_files(folder: Path, files: list[Path], photos: list[str], options: DataOptions) -> list[LabelFile]:
    """Those of the `candidates` that name the folder's photos."""
    whole = finder_for(folder, options) if options.root else Finder(folder, [folder.parent, Path.cwd()], photos)
    beside: dict[Path, Finder] = {folder: whole}
    below = _photos_below({file.parent for file in files}, photos)
    splits = file_splits(files, folder)
    opened = []
    for path in files:
        if path.parent not in beside:
            own = None if options.root else below[str(path.parent)]
            beside[path.parent] = Finder(path.parent, path.parents[1:3], own) if own else whole
        file, table = LabelFile(path, splits[path]), None
        try:
            table = Table(path, options, beside[path.parent])
            file.is_output = table.is_output
            file.source, file.guessed = table.read(unlabelled=True), table.guessed
        except InputError as error:
            file.error, file.could_be_labels = error, table.label_columns() if table else ()
        is_about_photos = file.source or file.could_be_labels or (table and table.names_photos())
        if is_about_photos or _mentions_photos(path, whole):
            opened.append(file)
    return opened


def file_splits(files: Iterable[Path], folder: Path) -> dict[Path, str]:
    """The split that each file's name mentions, or else the nearest folder above it."""
    names = {file: [file.stem, *reversed(file.parent.relative_to(folder).parts)] for file in files}
    telling = {file: next(filter(split_named, names[file]), "") for file in names}
    splits = splits_named(telling.values())
    return {file: splits[name] for file, name in telling.items()}


def together(files: list[LabelFile]) -> list[list[LabelFile]]:
    """The files in sets that are each one source: a file's shards, and one file for each split."""
    shards = defaultdict(list)
    for file in files:
        shards[file.path.parent, _SHARD.sub("", file.path.stem), file.path.suffix].append(file)
    sets = list(shards.values())
    parts = [part for part in sets if part[0].split]
    if sum(part[0].split == "train" for part in parts) > 1:  # trainval.txt repeats train.txt and val.txt
        parts = [part for part in parts if not re.search("train[ _-]?val", part[0].path.stem.lower())]
    counts = Counter(part[0].split for part in parts)
    if len(counts) < 2 or max(counts.values()) > 1:
        return sets
    return [[file for part in parts for file in part], *(part for part in sets if not part[0].split)]


def choose(folder: Path, files: list[LabelFile]) -> list[LabelFile]:
    """The one set of files that labels the folder: the only one, or the only one with a usual name."""
    sets = together(files)
    usual = [s for s in sets if any(file.split == "train" or USUAL_NAME.fullmatch(file.path.stem) for file in s)]
    if len({file.path.name for file in files}) == 1 and not any(file.split for file in files):
        return files  # one in each folder of photos
    if len(usual or sets) > 1:
        names = some((file.path.relative_to(folder) for files in usual or sets for file in files[:3]), 10)
        raise InputError(f"{folder} holds the tables {names}. Give the path of one, or of several to join them.")
    return (usual or sets)[0]


def read_set(files: list[LabelFile]) -> Source:
    """One source from a set of files. A test file that cannot be used is reported, and does not stop the rest."""
    known = {label for file in files if file.source and file.split != "test" for label in file.source.labels}
    parts, problems = [], []
    for file in files:
        if file.source is None:
            if file.split != "test" or not known:
                raise InputError(str(file.error))
            problems.append(Problem(str(file.path), f"this test split is not used: {file.error}".partition("\n")[0]))
        elif file.guessed and known and not known & file.source.labels:  # an unlabelled test file's other column
            parts.append((replace(file.source, table=file.source.table.assign(label="")), file.split))
        else:
            parts.append((file.source, file.split))
    several = len({file.split for file in files}) > 1
    source = join([part for part, _ in parts], [split * several for _, split in parts])
    source.problems += problems
    return source


def _photos_below(folders: set[Path], photos: list[str]) -> dict[str, list[str]]:
    below: dict[str, list[str]] = {str(folder): [] for folder in folders}
    by_parent = defaultdict(list)
    for photo in photos:
        by_parent[os.path.dirname(photo)].append(photo)
    for parent, found in by_parent.items():
        for above in map(str, (parent, *Path(parent).parents)):
            if above in below:
                below[above] += found
    return below


def _mentions_photos(path: Path, finder: Finder) -> bool:
    """Whether a file that could not be read holds names of the photos, or is of a kind that only tables have."""
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".parquet"):
        return True
    with suppress(OSError), open(path, "rb") as file:
        words = set(re.split(r"""[\s,;|"'<>=]+""", file.read(1_000_000).decode(errors="replace")))
        return path.suffix != ".mat" and sum(is_photo(word) and bool(finder.index.homes(word)) for word in words) > 1
    return False
