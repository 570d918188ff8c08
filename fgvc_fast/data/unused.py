"""What lies beside a source, looks like data, and is not used. Each kind is reported once, with its count."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fgvc_fast.data.folders import entries, is_raw
from fgvc_fast.data.problems import Problem
from fgvc_fast.data.readers.class_folders import ClassFolders
from fgvc_fast.data.reading import Source
from fgvc_fast.data.rows import some, split_named
from fgvc_fast.errors import InputError

_OBJECT_NAME = re.compile(r'(?:<name>|"label":\s*")([^<"]+)')


def photos(folder: Path, found: Iterable[str], source: Source, fate: str = "are not used") -> list[Problem]:
    """The photos of a folder that the source does not list."""
    listed = set(source.table.path)
    left = [path for path in found if path not in listed and not is_raw(path) and is_text(path)]
    if not left:
        return []
    example = os.path.relpath(left[0], folder)
    return [Problem(str(folder), f"{len(left):,} photos, such as {example}, are not listed in the table, and {fate}")]


def raw_files(folder: Path, raws: list[str], found: list[str]) -> list[Problem]:
    """Camera raw files, and the folders that hold nothing else."""
    if not raws:
        return []
    holding = {os.path.dirname(path) for path in found}
    whole = sorted({os.path.basename(parent) for path in raws if (parent := os.path.dirname(path)) not in holding})
    reason = f"{len(raws):,} camera raw files, such as {os.path.relpath(raws[0], folder)}, are not read"
    reason += f", among them all of {some(map(repr, whole))}" if whole else ""
    return [Problem(str(folder), f"{reason}. Export them as JPEG or TIFF")]


def is_text(path: str) -> bool:
    """Whether a file name is valid UTF-8, without which pandas cannot hold it."""
    return path.isascii() or path == path.encode(errors="replace").decode()


def unreadable_names(folder: Path, found: list[str]) -> list[Problem]:
    """Photos whose names are in an old code page, as `unzip` leaves those from Windows."""
    left = [path for path in found if not is_text(path)]
    if not left:
        return []
    reason = (
        f"{len(left):,} photos, such as {os.path.relpath(left[0], folder)!a}, have names that are not UTF-8, and are "
        "not used. Rename them, or give the archive that they came from"
    )
    return [Problem(str(folder), reason)]


def sidecars(folder: Path, folders: ClassFolders, others: list[str]) -> list[Problem]:
    """A label file for each photo, as Pascal VOC and LabelMe keep them. It is an error if they name other classes."""
    stems = {Path(path).stem for path in folders.table.path} if others else set()
    files = [path for path in others if path.endswith((".xml", ".json", ".txt")) and Path(path).stem in stems]
    if 2 * len(files) <= len(folders.table):
        return []
    reason = (
        f"{len(files):,} files of one photo each, such as {os.path.relpath(files[0], folder)}, are not read. "
        "If they hold the labels (Pascal VOC, LabelMe), export COCO or write a CSV of path,label"
    )
    names = set()
    for path in files[:: len(files) // 50 + 1]:
        with suppress(OSError), open(path, errors="replace") as file:
            names |= set(_OBJECT_NAME.findall(file.read(10_000).lower())[:1])
    if not folders.classes:
        raise InputError(f"{folder} has no class folders, and {reason}.")
    if len(names) > 1 and not any(name in label.lower() for name in names for label in folders.classes):
        raise InputError(f"{folder}: {reason}. Or, to leave them aside:{folders.reading()}")
    return [Problem(str(folder), reason)]


def label_files(left: list[Path]) -> list[Problem]:
    """Files that hold labels or an official split, and were not read."""
    if not left:
        return []
    names = some(dict.fromkeys(file.name for file in left))
    reason = f"not used: {names}. To use the labels or the official split there, give a table of path,label,split"
    return [Problem(str(left[0]), reason)]


def other_splits(path: Path) -> list[Problem]:
    """The valid and test splits beside a training split that was given alone."""
    own = next((part for part in (path, path.parent) if split_named(part.stem)), None)
    if own is None or split_named(own.stem) != "train" or not os.access(own.parent, os.R_OK):
        return []
    others = [Path(entry) for entry in entries(own.parent) if split_named(Path(entry).stem) not in ("", "train")]
    others = [other for other in others if other.suffix == own.suffix and not (other.is_dir() and not entries(other))]
    if not others or (own != path and path.is_dir()):
        return []
    names = some(other.name for other in others)
    return [Problem(str(path), f"the official split beside it ({names}) is not used. To use it, give {own.parent}")]


def split_folders(file: Path, source: Source) -> list[Problem]:
    """Split folders that hold the photos of a table with no column for the split."""
    table = source.table
    parents = [Path(parent) for parent in {os.path.dirname(path) for path in table.path[table.label != ""]}]
    names = {part for up in parents if up.is_relative_to(file.parent) for part in up.relative_to(file.parent).parts[:2]}
    splits = {split_named(name): name for name in sorted(names) if split_named(name)}
    if len(splits) < 2 or (table.split != "").any():
        return []
    reason = f"the official split of its folders ({some(splits.values())}) is not used. To use it, give {file.parent}"
    return [Problem(str(file), reason)]
