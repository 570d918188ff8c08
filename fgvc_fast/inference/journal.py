"""The rows that a long prediction has done, kept beside its output until that is whole."""

import base64
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fgvc_fast.data.images import content_digest
from fgvc_fast.data.prefetch import prefetched
from fgvc_fast.errors import InputError
from fgvc_fast.files import claim, remove
from fgvc_fast.inference.answers import Answer, record_type, until_failure
from fgvc_fast.inference.inputs import Photo
from fgvc_fast.inference.sheets import guarded
from fgvc_fast.progress import say

_HEADER = b"\xef\xbb\xbfpath,label,confidence,state of the fgvc prediction "
_STATE = re.compile(rb"([0-9a-f]{32}):(\d+):([A-Za-z0-9+/=]+);\r\n")  # the photo's digest, features, the record


class Journal:
    """A CSV that only grows, so a kill costs at most its last line. A photo counts as done by its content."""

    def __init__(self, file: BinaryIO, identity: str, classes: list[str]) -> None:
        self._file, self._classes, self.rows = file, classes, 0
        self._done: dict[str, int] = {}  # a digest -> where its line starts
        header = _HEADER + identity.encode() + b"\r\n"
        file.seek(0)
        if file.readline() != header:
            file.truncate(0)
            file.write(header)
            file.flush()
        end = file.tell()
        for line in file:
            if state := _STATE.fullmatch(line.rpartition(b",")[2]):
                self._done[state[1].decode()], end = file.tell() - len(line), file.tell()
                self.rows += 1
        file.truncate(end)

    def resume(
        self, photos: Iterable[Photo], answer: Callable[[Iterable[Photo]], Iterator[Answer]]
    ) -> Iterator[Answer]:
        """The answers for all photos, in order. Only those not yet done go to `answer`."""
        failures: list[InputError] = []
        keyed = prefetched(_with_digest, until_failure(photos, failures), ahead=16, threads=8)
        behind, ahead = itertools.tee(keyed)
        fresh = answer(photo for photo, digest in ahead if digest not in self._done)
        for photo, digest in behind:
            yield self._read(photo, digest) if digest in self._done else self._write(next(fresh), digest)
        if failures:
            raise failures[0]

    def _read(self, photo: Photo, digest: str) -> Answer:
        self._file.seek(self._done[digest])
        _, features, record = self._file.readline().rpartition(b",")[2].rstrip(b";\r\n").split(b":")
        kind = record_type(len(self._classes), int(features))
        return Answer(photo, np.frombuffer(base64.b64decode(record), kind).copy())

    def _write(self, answer: Answer, digest: str) -> Answer:
        if answer.values is not None:
            shares, line = answer.values["probabilities"][0], io.StringIO()
            record = base64.b64encode(answer.values.tobytes()).decode()
            state = f"{digest or '0' * 32}:{answer.values['embedding'].size}:{record};"
            cells = answer.photo.name, self._classes[shares.argmax()], f"{shares.max():.6g}", state
            csv.writer(line).writerow(map(guarded, cells))
            self._file.write(line.getvalue().encode(errors="backslashreplace"))
            self._file.flush()
            self.rows += 1
        return answer


def _with_digest(photo: Photo) -> tuple[Photo, str]:
    """The digest is "" for a photo in memory or a file that cannot be read: those are always tried again."""
    if not isinstance(photo.item, str):
        return photo, ""
    try:
        return photo, content_digest(photo.item)[:32]
    except InputError:
        return photo, ""


def _is_journal(path: Path) -> bool:
    with open(path, "rb") as file:
        return _HEADER.startswith(file.read(len(_HEADER)))


@contextmanager
def keeping(
    out: Path, identity: str, classes: list[str], inputs: Iterable[object], overwrite: bool
) -> Iterator[Journal]:
    """The journal of `out`, emptied if another `identity` (a model and options) wrote it, and removed on success."""
    with claim(
        out.with_name(f"{out.name}.unfinished.csv"), inputs=inputs, overwrite=overwrite, own=_is_journal
    ) as path:
        with open(path, "a+b") as file:
            journal = Journal(file, identity, classes)
            if journal.rows:
                say(f"Going on from the {journal.rows:,} photos done in {path}.")
            try:
                yield journal
            except BaseException:
                file.close()
                if journal.rows:
                    say(f"The {journal.rows:,} photos done are in {path}. The same call goes on from them.")
                else:
                    remove(path)
                raise
        remove(path)
