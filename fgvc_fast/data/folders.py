"""Listing a folder to any depth, without its clutter and without being led astray by links."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fgvc_fast.data.images import PHOTO_SUFFIXES, RAW_SUFFIXES
from fgvc_fast.data.limits import MAX_ROWS
from fgvc_fast.errors import InputError
from fgvc_fast.files import cache_folder

_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_SUFFIXES = PHOTO_SUFFIXES | RAW_SUFFIXES


def is_photo(name: str) -> bool:
    """Whether a file name has the extension of a photo, in any letter case. A camera raw file counts."""
    return name[name.rfind(".") :].lower() in _SUFFIXES


def is_raw(name: str) -> bool:
    """Whether a file name is that of a camera raw file."""
    return name[name.rfind(".") :].lower() in RAW_SUFFIXES


def absolute(path: str | os.PathLike[str]) -> Path:
    """A path as a user wrote it, made absolute without following links."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, sorted, without hidden files, Office lock files and other clutter."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if not entry.name.startswith((".", "~$")) and entry.name not in _CLUTTER]
    except OSError as error:
        raise InputError(f"Cannot open the folder {folder!s:.300}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: entry.name)


def walk(folder: str | Path, *, skip_closed: bool = False) -> Iterator[str]:
    """The files under a folder, lazily and in order.

    A link to a folder is followed only if it leads somewhere new: not into or above what is walked anyway. A folder
    that may not be opened is an error, unless `skip_closed`.
    """
    top, cache = Path(os.path.realpath(folder)), str(absolute(cache_folder()))
    walked, above = {top}, {*top.parents, *(Path(os.path.realpath(parent)) for parent in absolute(folder).parents)}

    def leads_somewhere_new(link: os.DirEntry[str]) -> bool:
        target = Path(os.path.realpath(link))
        met = next((up for up in (target, *target.parents) if up in walked or up.name.startswith(".")), None)
        if target in above or met in walked:
            return False
        walked.add(target)
        above.update(target.parents)
        return True

    waiting = [(os.fspath(folder), True)]
    while waiting:
        path, is_folder = waiting.pop()
        if not is_folder:
            yield path
        elif path != cache and (not skip_closed or os.access(path, os.R_OK | os.X_OK)):
            found = []
            for entry in entries(path):
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                if not (is_folder and entry.is_symlink()) or leads_somewhere_new(entry):
                    found.append((entry.path, is_folder))
            waiting += reversed(found)


def list_files(folder: str | Path, *, skip_closed: bool = False) -> tuple[list[str], list[str]]:
    """The photos of `walk`, and its other files, within the row limit."""
    photos: list[str] = []
    others: list[str] = []
    for path in walk(folder, skip_closed=skip_closed):
        (photos if is_photo(path) else others).append(path)
        if len(photos) > MAX_ROWS:
            raise InputError(f"{folder} holds more than {MAX_ROWS:,} photos, which is the limit. Use a part of it.")
    return photos, others


def glance(folder: str | Path, files: int) -> list[str]:
    """The photos among the first files of a folder that may be as large as a home folder."""
    return [path for path in islice(walk(folder, skip_closed=True), files) if is_photo(path)]
