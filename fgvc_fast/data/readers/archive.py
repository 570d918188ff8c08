"""Zip and tar files, unpacked once into the cache."""

import errno
import hashlib
import lzma
import os
import re
import shutil
import struct
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from fgvc_fast.data.folders import absolute
from fgvc_fast.data.limits import MAX_DEPTH, MAX_ROWS, MAX_UNPACKED_BYTES
from fgvc_fast.errors import InputError
from fgvc_fast.files import cache_folder
from fgvc_fast.progress import progress

_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_KEEP_SECONDS = 2 * 86_400  # an archive's earlier version may still be in use by a run
# Each encoding with what its names look like beyond ASCII. Names are too short for charset-normalizer.
_SCRIPTS = (
    ("utf-8", r"(?s).*"),
    ("cp932", r"(?=.*[ぁ-ー]{2})[ 々ぁ-ー一-鿿]+"),
    ("cp850", r"[À-ÖØ-öø-ÿ]{1,2}( [À-ÖØ-öø-ÿ]{1,2})*"),
    ("cp866", r"[ А-яЁё]+"),
    ("euc_kr", r"[ 가-힣]+"),
    ("gb2312", r"(?s).*"),
    ("cp932", r"[ 々ぁ-ー一-鿿（）]+"),
    ("gbk", r"[ 一-鿿（）]+"),
)
_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, UnicodeError, KeyError)


def is_archive(path: str | Path) -> bool:
    """Whether a name is that of a zip or tar."""
    return bool(_SUFFIX.search(str(path)))


def archive_stem(path: Path) -> str:
    """An archive's name without `.zip` or `.tar.gz`."""
    return _SUFFIX.sub("", path.name)


def unpacked(archive: Path) -> Path:
    """The folder of an archive's files. A changed archive gets a new one."""
    status = archive.stat()
    home = absolute(cache_folder()) / "archives" / _key(os.path.realpath(archive))
    version = home / _key(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    folder = fill_once(version / (archive_stem(archive) or "archive"), lambda partial: extract(archive, partial))
    with suppress(OSError):
        os.utime(version)
        for old in home.iterdir():
            if old.stat().st_mtime < time.time() - _KEEP_SECONDS:
                shutil.rmtree(old)
    return folder


def fill_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """A folder of the cache that `fill` writes on first use. It appears only when whole, whoever else is at it."""
    partial = folder.with_name(f"{folder.name}.partial")
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                try:
                    partial.mkdir()
                    fill(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}. Free some space, or set FGVC_CACHE.") from error
    return folder


def extract(archive: Path, folder: Path) -> None:
    """Write an archive's files, as plain files, and none outside `folder`."""
    total = 0
    members = _zip_members if archive.suffix.lower() == ".zip" else _tar_members
    try:
        with progress(f"Unpacking {archive.name}", None) as bar:
            for count, (name, size, content) in enumerate(members(archive), 1):
                _check_size(archive, total := total + size, count)
                parts = [part for part in re.split(r"[/\\]", re.sub(r"^\w:", "", name)) if part not in ("", ".")]
                if (
                    ".." in parts
                    or not 0 < len(parts) <= MAX_DEPTH
                    or not folder.joinpath(*parts).is_relative_to(folder)
                ):
                    raise InputError(
                        f"{archive} cannot be unpacked safely: {name!r:.100} leads outside it, or over {MAX_DEPTH} "
                        "folders deep. Pack the photos again."
                    )
                folder.joinpath(*parts[:-1]).mkdir(parents=True, exist_ok=True)
                with content, open(folder.joinpath(*parts), "wb") as file:
                    shutil.copyfileobj(content, file)
                bar.update()
    except (*_DAMAGED, OSError, RuntimeError) as error:  # RuntimeError: a password, or an unknown compression
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"{archive} cannot be unpacked: {getattr(error, 'strerror', None) or error!s:.200}. If it was cut off, "
            "copy it again. Otherwise unpack it yourself, and give the folder."
        ) from error


def _key(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def _check_size(archive: Path, size: int, files: int) -> None:
    if size > MAX_UNPACKED_BYTES or files > MAX_ROWS:
        raise InputError(
            f"{archive} is over the limit of {MAX_UNPACKED_BYTES / 1e9:g} GB or {MAX_ROWS:,} files. "
            "Unpack it yourself, and give the folder."
        )


def _tar_members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """A link is given the content of the member that it names; one that leads elsewhere is passed over."""
    with tarfile.open(archive) as tar:
        files: dict[str, tarfile.TarInfo] = {}
        links = []
        for count, member in enumerate(tar, 1):
            _check_size(archive, 0, count)
            if member.isfile():
                files[os.path.normpath(member.name)] = member
                stored = os.fsencode(member.name)
                yield stored.decode(_encoding(stored)), member.size, tar.fileobject(tar, member)
            elif member.islnk() or member.issym():
                base = os.path.dirname(member.name) if member.issym() else ""
                links.append((os.path.normpath(os.path.join(base, member.linkname)), member.name))
        inside = [(files[target], name) for target, name in links if target in files]
        for member, name in sorted(inside, key=lambda pair: pair[0].offset):  # seeking back unpacks from the start
            yield name, member.size, tar.fileobject(tar, member)


def _zip_members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with zipfile.ZipFile(archive) as zipped:
        members = [member for member in zipped.infolist() if not member.filename.endswith(("/", "\\"))]
        _check_size(archive, sum(member.file_size for member in members), len(members))
        unmarked = {member: member.orig_filename.encode("cp437") for member in members if not member.flag_bits & 0x800}
        encoding = _encoding(b"\n".join(unmarked.values()))
        for member in members:
            name = _stated_name(member) or unmarked[member].decode(encoding) if member in unmarked else member.filename
            yield name.replace("\0", ""), member.file_size, zipped.open(member)


def _encoding(names: bytes) -> str:
    """Of names that are not marked as UTF-8: macOS writes UTF-8 all the same, and Windows its region's code page."""
    for encoding, script in _SCRIPTS:
        with suppress(UnicodeDecodeError):
            runs = re.findall(r"[^\0-\x7f]+", names.decode(encoding))
            if re.fullmatch(script, " ".join(runs)):
                return encoding
    return "cp850"


def _stated_name(member: zipfile.ZipInfo) -> str:
    """The name in Info-ZIP's Unicode field, which WinRAR and 7-Zip add, or ""."""
    extra = member.extra
    while len(extra) >= 4:
        kind, size = struct.unpack("<HH", extra[:4])
        if kind == 0x7075:
            return extra[9 : 4 + size].decode()
        extra = extra[4 + size :]
    return ""
