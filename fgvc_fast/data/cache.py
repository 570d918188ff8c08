"""The decode-once cache: source views as raw pixels, one file each, on local disk.

An entry's modification time is its last use. When the cache is full, entries unused since the current run began
make room; the run's own are kept, because evicting what the next epoch needs would turn every read into a miss.
"""

import hashlib
import os
import shutil
import struct
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from fgvc_fast.data.images import View, read_view, stat_photo
from fgvc_fast.errors import InputError
from fgvc_fast.files import cache_folder

DEFAULT_GB = 20
KEEP_FREE_BYTES = 3_000_000_000  # of the disk, for checkpoints
_READER_VERSION = 1  # raise it whenever `read_view` gives other pixels
_HEADER = struct.Struct("<II")  # width, height


def file_key(path: str, trim: int) -> str:
    """A name for a photo as it is now: it changes when the file is rewritten or replaced."""
    status = stat_photo(path)
    identity = (
        _READER_VERSION,
        os.path.abspath(path),
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
        int(trim),
    )
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]


def _bound() -> int:
    given = os.environ.get("FGVC_CACHE_GB") or DEFAULT_GB
    try:
        return int(float(given) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"FGVC_CACHE_GB is {given!r}. Set it to a number of gigabytes, or 0 for no cache.") from None


class ViewCache:
    """Reads views of one side through the cache. Safe across threads and processes; a failing disk means a miss."""

    def __init__(self, side: int) -> None:
        self.side = side
        self._folder = cache_folder() / "views"
        self._bound = _bound()
        self._turn = threading.Lock()  # threads queue here, because waiting for a file lock means polling
        self._full_in_run: int | None = None

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return ViewCache, (self.side,)

    def read(self, path: str, trim: int = 0) -> View:
        """The same as `read_view(path, side, trim)`."""
        key = file_key(path, trim)
        view = self._load(key)
        if view is None:
            view = read_view(path, self.side, trim)
            self.store(key, view)
        return view

    def begin_run(self) -> None:
        """From now on, entries that are not used again may be evicted."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / "run").touch()

    def keep(self, key: str) -> None:
        """Claim an entry, if there is one, for the current run."""
        with suppress(OSError):
            os.utime(self._entry(key))

    def store(self, key: str, view: View) -> None:
        """Add an entry if there is room, or if older runs' entries can make room."""
        entry = Path(self._entry(key))
        partial = entry.with_name(f"{uuid.uuid4().hex}.partial")
        with suppress(OSError):
            if not self._reserve(_HEADER.size + view.pixels.nbytes):
                return
            entry.parent.mkdir(exist_ok=True)
            try:
                with open(partial, "wb") as file:
                    file.write(_HEADER.pack(view.width, view.height))
                    file.write(view.pixels.data)
                os.replace(partial, entry)
            finally:
                partial.unlink(missing_ok=True)

    def _entry(self, key: str) -> str:
        return os.path.join(self._folder, key[:2], f"{key}-{self.side}")

    def _load(self, key: str) -> View | None:
        pixels = np.empty((self.side, self.side, 3), np.uint8)
        with suppress(OSError, struct.error), open(self._entry(key), "rb", buffering=0) as file:
            width, height = _HEADER.unpack(file.read(_HEADER.size))
            if width and file.readinto(pixels.data) == pixels.nbytes:
                self.keep(key)
                return View(pixels, width, height)
        return None

    def _reserve(self, size: int) -> bool:
        """Count `size` bytes as used before they are written, so that a kill can only overstate the total."""
        if size > self._bound:
            return False
        if not (self._folder / "run").exists():
            self.begin_run()
        run = (self._folder / "run").stat().st_mtime_ns
        if run == self._full_in_run:
            return False
        with self._turn, FileLock(self._folder / "lock").acquire(timeout=60, poll_interval=0.002):
            (self._folder / "used").touch()
            with open(self._folder / "used", "rb+") as ledger:
                total = ledger.read(8)
                used = int.from_bytes(total)
                if not total or size > self._room(used):
                    used = self._evict(run, size)
                fits = size <= self._room(used)
                ledger.seek(0)
                ledger.write((used + size * fits).to_bytes(8))
        if not fits:
            self._full_in_run = run
        return fits

    def _room(self, used: int) -> int:
        return min(self._bound - used, shutil.disk_usage(self._folder).free - KEEP_FREE_BYTES)

    def _evict(self, run: int, size: int) -> int:
        """Recount the entries and, if `size` does not fit, remove the stalest. Returns the bytes still used."""
        entries = []
        for path in self._folder.glob("??/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        used = sum(length for _, length, _ in entries)
        if size > self._room(used):
            for last_use, length, path in sorted(entries):
                if last_use >= run or self._room(used) >= size + self._bound // 10:  # spare room keeps recounts rare
                    break
                path.unlink(missing_ok=True)
                used -= length
        return used
