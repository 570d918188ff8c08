"""Downloading a data set that the user named: the only use of the network in `data/`."""

import hashlib
import shutil
from pathlib import Path

import pandas as pd

from fgvc_fast.data.folders import absolute
from fgvc_fast.data.readers.archive import extract, fill_once, is_archive
from fgvc_fast.errors import InputError
from fgvc_fast.files import cache_folder

RETRIES = 2
_MIB = 2**20


def fetch(entry: pd.Series) -> Path:
    """The folder of a row of the catalog, downloaded on first use: from its makers, or else from its mirror."""
    folder = absolute(cache_folder()) / "datasets" / str(entry.name)
    downloads = folder.with_name(f"{entry.name}.downloads")

    def fill(partial: Path) -> None:
        failures = []
        for urls, checksums in filter(all, [(entry.url, entry.checksum), (entry.mirror, entry.mirror_checksum)]):
            try:
                files = [_download(*pair, downloads) for pair in zip(urls.split(), checksums.split(), strict=True)]
            except InputError as error:
                failures.append(str(error))
                continue
            for file in files:
                (extract if is_archive(file) else shutil.copy)(file, partial)
            shutil.rmtree(downloads)
            return
        raise InputError(f"{' '.join(failures)} Run again, or give the folder of a local copy.")

    return fill_once(folder, fill)


def _download(url: str, checksum: str, folder: Path) -> Path:
    import pooch  # slow to import, and rarely needed
    import requests

    def checked(url: str, file: str, owner: pooch.Pooch) -> None:
        pooch.HTTPDownloader(progressbar=True, chunk_size=_MIB, timeout=60)(url, file, owner)
        if not _matches(Path(file), checksum):  # pooch knows neither alternatives nor fastai's kind
            raise ValueError(f"it does not have the checksum {checksum}")

    name = url.rpartition("/")[2]
    store = pooch.Pooch(folder, "", registry={name: None}, urls={name: url}, retry_if_failed=RETRIES)
    try:
        return Path(store.fetch(name, downloader=checked))
    except (ValueError, requests.RequestException) as error:
        raise InputError(f"Cannot download {url} ({error!s:.300}).") from error


def _matches(file: Path, checksum: str) -> bool:
    """`md5:HEX`, with alternatives after `|`, or fastai's `size+md5-1mib:BYTES+HEX` where no other is published."""
    kind, _, expected = checksum.partition(":")
    with open(file, "rb") as content:
        if kind == "size+md5-1mib":
            found = f"{file.stat().st_size}+{hashlib.md5(content.read(_MIB)).hexdigest()}"
        else:
            found = hashlib.file_digest(content, kind).hexdigest()
    return found in expected.split("|")
