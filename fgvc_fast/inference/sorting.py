"""Copying photos into a folder for each label."""

import filecmp
import hashlib
import os
import re
import shutil
import unicodedata
from contextlib import suppress
from pathlib import Path

import pandas as pd

from fgvc_fast.errors import InputError
from fgvc_fast.files import replacing
from fgvc_fast.heads.ranks import SURE

UNSURE, UNKNOWN = "_unsure", "_unknown"
_LONGEST = 220  # bytes of a name, which leaves room for endings within the usual 255
# What some file system forbids or gives a meaning: separators, dots at the ends, and Windows' device names.
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^[.~ ]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))|^$', re.IGNORECASE)


def _shortened(name: str) -> str:
    return name.encode(errors="replace")[:_LONGEST].decode(errors="ignore")


def folder_names(classes: list[str]) -> dict[str, str]:
    """A plain folder name for each label: the label itself where it can be, and distinct even where case is ignored."""
    safe = {label: _UNSAFE.sub("_", _shortened(label)) for label in classes}
    names, taken = {}, {UNSURE, UNKNOWN}
    for label in sorted(classes, key=lambda label: safe[label] != label):
        name, number = safe[label], 1
        while (folded := unicodedata.normalize("NFC", name).casefold()) in taken:
            name = f"{safe[label]}_{(number := number + 1)}"
        names[label] = name
        taken.add(folded)
    return names


class Sorter:
    """Copies the photos of a prediction's rows into `folder`. Nothing is moved, and nothing is replaced."""

    def __init__(self, folder: Path, classes: list[str]) -> None:
        self._folder, self._names = folder, folder_names(classes)
        for place in (folder / name for name in (*self._names.values(), UNSURE, UNKNOWN)):
            if os.path.lexists(place) and (place.is_symlink() or not place.is_dir()):
                raise InputError(f"{place} is a file or a link. Move it, or choose another --sort-into (sort_into=).")

    def __call__(self, frame: pd.DataFrame) -> None:
        rows = frame.loc[frame.error.isna().to_numpy(), ["path", "label", "confidence", "unknown"]]
        for path, label, confidence, unknown in rows.itertuples(index=False):
            if not os.path.isfile(path):
                raise InputError(f"--sort-into (sort_into=) copies files, and {path} is none. Give paths.")
            name = UNKNOWN if unknown else self._names[label] if confidence >= SURE else UNSURE
            _copy(Path(path), self._folder / name)


def _copy(photo: Path, folder: Path) -> None:
    """Copy a photo unless it is there already. If another has its name, a digest of its content is added."""
    stem = photo.stem if len(os.fsencode(photo.stem)) <= _LONGEST else _shortened(photo.stem)
    copy, mark = folder / f"{stem}{photo.suffix}", b""
    while os.path.lexists(copy):
        if copy.is_file() and filecmp.cmp(photo, copy, shallow=False):
            return
        mark = hashlib.sha256(mark or photo.read_bytes()).digest()
        copy = folder / f"{stem}_{mark[:4].hex()}{photo.suffix}"
    with replacing(copy) as partial:
        shutil.copyfile(photo, partial)
        status = photo.stat()
        with suppress(OSError):  # some network folders keep their own times
            os.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
