"""The one rule for every writer: claim a place before any work, then replace its file in one step."""

import errno
import hashlib
import mimetypes
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from fgvc_fast.errors import InputError

_RUN_MARKS = ("model.json", "model.safetensors", "checkpoint.pt")  # a folder with any of these is a run folder
RUN_FILES = (*_RUN_MARKS, "problems.csv", "README.md")
_PHOTO_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|....ftyp", re.DOTALL)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_FSYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)


class WriteError(OSError):
    """A file could not be written. The message names it and says what to do."""


def expanded(path: str | Path) -> Path:
    """A path with its `~` spelt out. Unlike `Path.expanduser`, this takes `~name` for a file where no user has it."""
    return Path(os.path.expanduser(path))


def cache_folder() -> Path:
    """Where everything that can be made again is kept."""
    return Path(os.environ.get("FGVC_CACHE") or platformdirs.user_cache_dir("fgvc_fast")).expanduser()


@contextmanager
def claim(
    path: str | Path,
    *,
    inputs: Iterable[object] = (),
    overwrite: bool = False,
    own: Callable[[Path], bool] | None = None,
    maker: str | None = None,
) -> Iterator[Path]:
    """Hold the file `path` for writing, or refuse it. Enter this before any work.

    An existing file is replaced only with `overwrite` or if it is the caller's own: `own(path)` is true, or a claim
    by the same `maker` (a kind of output and its run) wrote it and nobody has edited it since. One of `inputs` is
    never replaced, and neither is a photo or a run folder's file that is not the caller's own.
    """
    path = expanded(path)
    with _naming(path):
        _refuse_folder(path)
    with _held(path, path.parent):
        _refuse_inputs([path], inputs)
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not an ordinary file. Give the name of a file to write.")
        if not (path.exists() and ((own and own(path)) or (maker and _receipt(path, maker).exists()))):
            _refuse_foreign(path, overwrite)
        yield path
        if maker:
            with suppress(OSError):  # without its receipt, a file is merely harder to replace
                receipt = _receipt(path, maker)
                receipt.parent.mkdir(parents=True, exist_ok=True)
                receipt.touch()


@contextmanager
def claim_folder(
    path: str | Path, *, inputs: Iterable[object] = (), writes: Collection[str] = RUN_FILES
) -> Iterator[Path]:
    """Make and hold a folder in which the files `writes` will be written. If it stays empty, it is not left behind."""
    path = expanded(path)
    if os.path.exists(path) and not path.is_dir():
        raise InputError(f"{path} is a file. Give a folder.")
    with _held(path, path):
        _refuse_inputs([path / name for name in writes], inputs)
        yield path


@contextmanager
def _held(path: Path, folder: Path) -> Iterator[None]:
    """Lock `path`, and show that `folder` can be written. The lock lies on the local disk, which Drive's is not."""
    import filelock  # slow to import, and `fgvc --help` has no use for it

    real = os.path.realpath(path)
    name = hashlib.sha256(os.fsencode(real if sys.platform == "linux" else real.casefold())).hexdigest()
    locks = Path(tempfile.gettempdir(), "fgvc-locks") if os.name == "nt" else Path(f"/tmp/fgvc-locks-{os.getuid()}")
    locks.mkdir(0o700, exist_ok=True)
    try:
        lock = filelock.FileLock(locks / name, timeout=0, is_singleton=True).acquire()
    except filelock.Timeout:
        raise InputError(f"Another process is writing {path}. Wait for it, or choose another place.") from None
    made = [place for place in (folder, *folder.parents) if not os.path.lexists(place)]
    with lock:
        try:
            with _naming(path):
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder, prefix=".").close()
            yield
        finally:
            with suppress(OSError):
                for place in made:
                    place.rmdir()


def _refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")


def _refuse_inputs(outputs: list[Path], inputs: Iterable[object]) -> None:
    existing = {(status.st_dev, status.st_ino): path for path in outputs if path.exists() and (status := path.stat())}
    for given in inputs if existing else ():
        if isinstance(given, str | os.PathLike) and os.path.exists(file := os.path.expanduser(given)):
            status = os.stat(file)
            if path := existing.get((status.st_dev, status.st_ino)):
                raise InputError(f"{path} is also an input, and would be overwritten. Choose another place.")


def _refuse_foreign(path: Path, overwrite: bool) -> None:
    for place in (path, path.resolve()):
        in_run = any((place.parent / name).exists() for name in _RUN_MARKS)
        if in_run and place.name.lower() in map(str.lower, RUN_FILES):
            raise InputError(f"{path} belongs to the run in {place.parent}. Choose another name.")
    if not path.exists():
        return
    with open(path, "rb") as file:
        start = file.read(12)
    if _PHOTO_START.match(start) or (mimetypes.guess_type(path.resolve(), False)[0] or "").startswith("image/"):
        raise InputError(f"{path} is a photo, and is never overwritten. Choose another name.")
    if not overwrite:
        raise InputError(
            f"{path} exists, and is not this run's own, unedited output. "
            "Choose another name, or replace it with --overwrite (overwrite=True)."
        )


def _receipt(path: Path, maker: str) -> Path:
    """An empty file whose presence says that `maker` wrote what `path` now holds."""
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(maker)))
    return cache_folder() / "receipts" / digest.hexdigest()


@contextmanager
def _naming(path: Path, involved: Collection[Path] | None = None) -> Iterator[None]:
    """Turn a full disk, or any failure that concerns `involved` (all, by default), into a `WriteError`."""
    try:
        yield
    except OSError as error:
        full = error.errno in _NO_ROOM
        if isinstance(error, WriteError) or not (full or involved is None or error.filename in map(str, involved)):
            raise
        mend = "Free some space and repeat the call" if full else "Choose another place"
        raise WriteError(error.errno, f"{path} could not be written: {error.strerror}. {mend}.") from None


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name}.{role}")


@contextmanager
def replacing(path: str | Path, *, recycle: bool = False) -> Iterator[Path]:
    """Yield a temporary path beside `path`; on success flush it to disk and rename it to `path`.

    With `recycle`, the old version is set aside and emptied, so that Google Drive's trash gets nothing of size. That
    takes two renames, so such a file's readers must find it with `recover`.
    """
    path = Path(path)
    _refuse_folder(path)
    partial, old = _beside(path, "partial"), _beside(path, "old")
    try:
        with _naming(path, (partial, path, *path.parents)):
            path.parent.mkdir(parents=True, exist_ok=True)
            _discard(partial)
            if path.exists():
                _discard(old)
            yield partial
            _flush(partial)
            if recycle and path.exists():
                os.replace(path, old)
            os.replace(partial, path)
            _discard(old)
    finally:
        with suppress(OSError):
            _discard(partial)


def recover(path: Path) -> Path:
    """Where the whole version of `path` is: set aside, if a kill fell between the renames, and else `path` itself."""
    old = _beside(path, "old")
    return old if not os.path.exists(path) and os.path.exists(old) else path


def remove(path: Path) -> None:
    """Remove a file if it is there, with what a kill left of other versions, and leave nothing of size in a trash."""
    partial = _beside(path, "partial")
    _discard(partial)
    for version in (_beside(path, "old"), path):
        if os.path.lexists(version):
            _refuse_folder(version)
            os.replace(version, partial)  # first, so that a kill leaves no empty file where readers look
            _discard(partial)


def _flush(path: Path) -> None:
    with open(path, "rb+") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _NO_FSYNC:
                raise


def _discard(path: Path) -> None:
    """Delete a file, emptied first unless another name leads to its content or a reader has it open or mapped."""
    if not os.path.lexists(path):
        return
    if not path.is_symlink() and path.stat().st_nlink <= 1 and not _in_use(path):
        with suppress(OSError):  # it is read-only, or Windows knows of a reader
            os.truncate(path, 0)
    path.unlink(missing_ok=True)


def _in_use(path: Path) -> bool:
    """Linux grants a write lease only on a file that nobody else has open or mapped. macOS cannot tell."""
    if sys.platform != "linux":
        return os.name != "nt"
    import fcntl

    try:
        with open(path, "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the default signal for a broken lease would kill us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
