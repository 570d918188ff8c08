"""Bounded caches on local disk, one file an entry, and the decode-once cache of source views as raw pixels.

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

import numpy as np
from filelock import FileLock

from fgvc_fast.data.images import View, read_view, stat_photo
from fgvc_fast.errors import InputError
from fgvc_fast.files import cache_folder

DEFAULT_GB = 20
KEEP_FREE_BYTES = 3_000_000_000  # of the disk, for checkpoints
VIEW_SHARE = 0.75  # of FGVC_CACHE_GB; features have the rest
READER_VERSION = 2  # raise it whenever `read_view` gives other pixels
_DISK_BLOCK = 4096
_ADVANCE = 16_000_000  # bytes reserved at a time, so that a small entry takes no lock
_LENGTH = struct.Struct("<Q")
_HEADER = struct.Struct("<II")  # width, height


def file_key(path: str, trim: int) -> str:
    """A name for a photo as it is now: it changes when the file is rewritten, or another one comes to its path."""
    status = stat_photo(path)
    file = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    identity = READER_VERSION, os.path.abspath(path), file, int(trim)
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]


def _bound() -> int:
    given = os.environ.get("FGVC_CACHE_GB") or DEFAULT_GB
    try:
        return int(float(given) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"FGVC_CACHE_GB is {given!r}. Set it to a number of gigabytes, or 0 for no cache.") from None


class DiskCache:
    """Bytes by hex key, within a `share` of FGVC_CACHE_GB. Safe across threads and processes; a bad disk is a miss."""

    def __init__(self, name: str, share: float) -> None:
        self._name, self._share = name, share
        self._folder = cache_folder() / name
        self._bound = int(_bound() * share)
        self._turn = threading.Lock()  # threads queue here, because waiting for a file lock means polling
        self._reserved = 0  # counted as used, and not written yet
        self._full_in_run: int | None = None

    def __reduce__(self) -> tuple[type, tuple[str, float]]:
        return DiskCache, (self._name, self._share)

    def begin_run(self) -> None:
        """From now on, entries that are not used again may be evicted."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / "run").touch()

    def has(self, key: str) -> bool:
        """Whether there is an entry, which is thereby claimed for the current run. `get` may still find it damaged."""
        with suppress(OSError):
            os.utime(self._entry(key))
            return True
        return False

    def get(self, key: str) -> bytearray | None:
        """The entry, if it is there and whole."""
        with suppress(OSError, struct.error), open(self._entry(key), "rb", buffering=0) as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            if _LENGTH.size + length == os.fstat(file.fileno()).st_size:
                data = bytearray(length)
                if file.readinto(data) == length:
                    self.has(key)
                    return data
        return None

    def put(self, key: str, data: bytes | bytearray | memoryview) -> None:
        """Add an entry if there is room, or if older runs' entries can make room."""
        entry, length = self._entry(key), memoryview(data).nbytes
        partial = f"{entry}.{uuid.uuid4().hex}.partial"
        try:
            if self._spend(_on_disk(_LENGTH.size + length)):
                os.makedirs(os.path.dirname(entry), exist_ok=True)
                with open(partial, "wb") as file:
                    file.write(_LENGTH.pack(length))
                    file.write(data)
                os.replace(partial, entry)
        except OSError:
            with suppress(OSError):
                os.unlink(partial)

    def _entry(self, key: str) -> str:
        return os.path.join(self._folder, key[:2], key)

    def _spend(self, size: int) -> bool:
        with self._turn:
            if size > self._reserved:
                more = max(size - self._reserved, min(_ADVANCE, self._bound // 100))
                if not self._reserve(more):
                    return False
                self._reserved += more
            self._reserved -= size
            return True

    def _reserve(self, size: int) -> bool:
        """Count `size` bytes as used before they are written, so that a kill can only overstate the total."""
        if size > self._bound:
            return False
        if not (self._folder / "run").exists():
            self.begin_run()
        run = (self._folder / "run").stat().st_mtime_ns
        if run == self._full_in_run:
            return False
        with FileLock(self._folder / "lock").acquire(timeout=60, poll_interval=0.002):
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
                entries.append((status.st_mtime_ns, _on_disk(status.st_size), path))
        used = sum(length for _, length, _ in entries)
        if size > self._room(used):
            for last_use, length, path in sorted(entries):
                if last_use >= run or self._room(used) >= size + self._bound // 10:  # spare room keeps recounts rare
                    break
                path.unlink(missing_ok=True)
                used -= length
        return used


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


class ViewCache:
    """Reads views of one side through the cache."""

    def __init__(self, side: int) -> None:
        self.side = side
        self._disk = DiskCache("views", VIEW_SHARE)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return ViewCache, (self.side,)

    def read(self, path: str, trim: int = 0) -> View:
        """The same as `read_view(path, side, trim)`."""
        key = file_key(path, trim)
        data = self._disk.get(self._name(key))
        if data is None:
            view = read_view(path, self.side, trim)
            self.store(key, view)
            return view
        pixels = np.frombuffer(data, np.uint8, offset=_HEADER.size).reshape(self.side, self.side, 3)
        return View(pixels, *_HEADER.unpack_from(data))

    def begin_run(self) -> None:
        """From now on, views that are not used again may be evicted."""
        self._disk.begin_run()

    def keep(self, key: str) -> None:
        """Claim the view of a `file_key`, if there is one, for the current run."""
        self._disk.has(self._name(key))

    def store(self, key: str, view: View) -> None:
        """Add the view of a `file_key`, if there is room."""
        self._disk.put(self._name(key), b"".join([_HEADER.pack(view.width, view.height), view.pixels.data]))

    def _name(self, key: str) -> str:
        return f"{key}{self.side:x}"
