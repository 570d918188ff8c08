"""Writing a file so that a crash or a full disk leaves the previous version whole."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fgvc_fast.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(OSError):
    """A file could not be written. The message names it and says what to do."""


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`; on success flush it to disk and rename it over `path`."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    partial = _partial(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        full = error.errno in _NO_ROOM
        if isinstance(error, WriteError) or not (full or error.filename in map(str, (partial, *path.parents))):
            raise
        mend = "Free some space and repeat the call" if full else "Choose another place"
        raise WriteError(error.errno, f"{path} could not be written: {error.strerror}. {mend}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def remove(path: Path) -> None:
    """Remove a file if it is there, and what a kill in `replacing` left of its next version."""
    for file in (path, _partial(path)):
        file.unlink(missing_ok=True)
