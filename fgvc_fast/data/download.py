"""Downloading a data set that the user named: the only use of the network in `data/`."""

import hashlib
import http.client
import shutil
import tarfile
import urllib.request
import zlib
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from fgvc_fast.data.limits import MAX_ROWS, MAX_UNPACKED_BYTES
from fgvc_fast.errors import InputError
from fgvc_fast.files import cache_folder

_MIB = 2**20


def fetch(name: str, urls: list[str], checksums: list[str]) -> Path:
    """The folder of a data set, downloaded on first use. It appears only once it is verified and whole."""
    folder = cache_folder().absolute() / "datasets" / name
    if folder.is_dir():
        return folder
    downloads, unpacked = folder.with_name(f"{name}.downloads"), folder.with_name(f"{name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{name}.lock")):
            if not folder.is_dir():  # another process may have fetched it meanwhile
                downloads.mkdir(exist_ok=True)
                files = [_download(url, checksum, downloads) for url, checksum in zip(urls, checksums, strict=True)]
                shutil.rmtree(unpacked, ignore_errors=True)
                unpacked.mkdir()
                for file in files:
                    _unpack(file, unpacked)
                unpacked.rename(folder)
                shutil.rmtree(downloads)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}. Free some space, or set FGVC_CACHE.") from error
    return folder


def _download(url: str, checksum: str, folder: Path) -> Path:
    """Fetch one file, going on from where an earlier try stopped."""
    file = folder / url.rpartition("/")[2]
    if file.exists() and _matches(file, checksum):
        return file
    have = file.stat().st_size if file.exists() else 0
    request = urllib.request.Request(url, headers={"User-Agent": "fgvc_fast", "Range": f"bytes={have}-"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response, open(file, "ab") as out:
            if response.status != 206:
                have = out.truncate(0)
            total = have + int(response.headers.get("Content-Length", 0))
            with tqdm(total=total or None, initial=have, desc=file.name, unit="B", unit_scale=True) as bar:
                while chunk := response.read(_MIB):
                    have += out.write(chunk)
                    bar.update(len(chunk))
                    _check_size(url, max(have, total))
            if have < total:
                raise ConnectionError(f"cut off after {have:,} of {total:,} bytes")
    except (OSError, http.client.HTTPException) as error:
        if getattr(error, "code", None) != 416:  # 416: the file is already whole, and its checksum was wrong
            raise InputError(
                f"Cannot download {url} ({error}). Run again to go on from there, or give the folder of a local copy."
            ) from error
    if not _matches(file, checksum):
        file.unlink()
        raise InputError(
            f"{url} does not have the checksum {checksum}, and was deleted. "
            "Run again, or give the folder of a local copy."
        )
    return file


def _matches(file: Path, checksum: str) -> bool:
    """`md5:HEX`, with alternatives after `|`, or fastai's `size+md5-1mib:BYTES+HEX` where no other is published."""
    kind, _, expected = checksum.partition(":")
    with open(file, "rb") as content:
        if kind == "size+md5-1mib":
            found = f"{file.stat().st_size}+{hashlib.md5(content.read(_MIB)).hexdigest()}"
        else:
            found = hashlib.file_digest(content, kind).hexdigest()
    return found in expected.split("|")


def _check_size(name: str, size: int, files: int = 1) -> None:
    if size > MAX_UNPACKED_BYTES or files > MAX_ROWS:
        raise InputError(f"{name} is over the limit of {MAX_UNPACKED_BYTES / 1e9:g} GB or {MAX_ROWS:,} files.")


def _unpack(file: Path, folder: Path) -> None:
    """Extract plain files only, and none outside `folder`. A file that is no archive is copied."""
    if not file.name.endswith((".tgz", ".tar.gz")):
        shutil.copy(file, folder)
        return
    size = 0
    try:
        with tarfile.open(file, "r:gz") as archive:
            members = tqdm(archive, total=0, desc=f"Unpacking {file.name}", unit=" files", delay=2, leave=False)
            for count, member in enumerate(members, 1):
                size += member.size
                _check_size(file.name, size, count)
                if member.isfile():
                    archive.extract(member, folder, filter="data")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        file.unlink()
        raise InputError(f"{file.name} cannot be unpacked safely ({error}), and was deleted.") from error
