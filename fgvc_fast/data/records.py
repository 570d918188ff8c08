"""What verification learnt about each file, kept so that a second run reads none of them."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from fgvc_fast.data.fingerprints import VERSION
from fgvc_fast.data.limits import MAX_ROWS
from fgvc_fast.files import cache_folder


class Record(NamedTuple):
    """A usable photo: the SHA-256 of its file, its upright size after any trim, and its fingerprint."""

    digest: str
    width: int
    height: int
    fingerprint: bytes


def recall(keys: Sequence[str]) -> dict[str, Record]:
    """The records held for up to some thousands of file keys."""
    with suppress(OSError, sqlite3.Error), _database() as database:
        rows = database.execute(f"SELECT * FROM records WHERE key IN ({','.join('?' * len(keys))})", keys)
        return {key: Record(*values) for key, *values in rows}
    return {}


def remember(records: dict[str, Record]) -> None:
    """Add records and drop the oldest beyond the row limit. On a full or read-only disk, nothing is kept."""
    with suppress(OSError, sqlite3.Error), _database() as database:
        rows = [(key, *record) for key, record in records.items()]
        database.executemany("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?)", rows)
        database.execute("DELETE FROM records WHERE rowid <= (SELECT max(rowid) FROM records) - ?", [MAX_ROWS])


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(cache_folder() / f"photos-{VERSION}.sqlite")) as database, database:
        database.execute(
            "CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, digest, width, height, fingerprint)"
        )
        yield database
