"""A sheet of `path,correction`, laid over a source that stays as it is."""

import filecmp
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fgvc_fast.data.cells import grid
from fgvc_fast.data.finder import path_parts
from fgvc_fast.data.folders import is_photo
from fgvc_fast.data.headers import word
from fgvc_fast.data.problems import Problem
from fgvc_fast.data.readers.formats import parse, rows_of
from fgvc_fast.data.reading import Source
from fgvc_fast.data.rows import RANK, clean, look_up, make_table
from fgvc_fast.errors import InputError

DROP = "drop"


def correct(source: Source, file: Path) -> Source:
    """The source with photos relabelled or dropped, and with those added that the sheet labels and it lacks."""
    table, matcher = source.table, _Matcher(source, file)
    wanted: dict[str, tuple[int, str]] = {}
    problems = []
    for row, cell, label in filled_rows(file):
        paths, lacking = matcher.match(cell)
        if lacking:
            problems.append(Problem(cell[:250], f"row {row} of {file.name} matches {lacking}, and is not applied"))
        for path in paths:
            if (earlier := wanted.setdefault(path, (row, label)))[1] != label:
                raise InputError(f"{file} rows {earlier[0]} and {row} correct {path} differently. Keep one of them.")
    labels = {path: label for path, (_, label) in wanted.items()}
    known, listed = source.labels | {DROP}, set(table.path)
    for label, path in {label: path for path, label in labels.items() if label not in known}.items():
        problems.append(Problem(path, f"row {wanted[path][0]} of {file.name} makes the new class {label!r:.60}"))

    given = look_up(table.path, make_table(labels, labels.values()), "label")
    dropped, changed = given == DROP, ~given.isin(["", DROP]) & (given != table.label)
    table = table.assign(label=table.label.mask(changed, given))
    table.loc[changed, [name for name in table if name.startswith(RANK)]] = ""  # they may be the wrong label's
    added = {path: label for path, label in labels.items() if path not in listed and label != DROP}
    more = [make_table(added, added.values(), split="train" * bool((table.split != "").any()))] if added else []
    note = f"{file.name}: {changed.sum():,} photos relabelled, {dropped.sum():,} dropped, {len(added):,} added"
    unmatched = sum("matches" in problem.reason for problem in problems)
    return replace(
        source,
        table=pd.concat([table[~dropped], *more], ignore_index=True),
        problems=source.problems + problems,
        notes=[*source.notes, note + (f"; {unmatched:,} rows match no one photo." if unmatched else ".")],
        files=[*source.files, file],
    )


def filled_rows(file: Path) -> list[tuple[int, str, str]]:
    """The number, path and correction of each row that has one."""
    try:
        cells = grid(rows_of(parse(file))).fillna("")
    except InputError as error:
        raise InputError(f"--corrections (corrections=) {file} {error}") from error
    for number, *header in cells.head(50).map(word).itertuples():
        if {"path", "correction"} <= set(header):
            rows = cells.loc[number + 1 :, [header.index("path"), header.index("correction")]].itertuples()
            filled = ((row, path, clean(label)) for row, path, label in rows if label and path != "path")
            return [(row, path, DROP if label.lower() == DROP else label) for row, path, label in filled]
    raise InputError(f"--corrections (corrections=) {file} needs a header with the columns path and correction.")


class _Matcher:
    """Finds the source's photo that a cell means, although the sheet or the data may have moved."""

    def __init__(self, source: Source, file: Path) -> None:
        paths = [path for path in dict.fromkeys(source.table.path) if path]
        top = os.path.commonpath([os.path.dirname(path) for path in paths] or ["."])
        self._listed, depth = set(paths), len(path_parts(top))
        self._bases = [file.parent, Path.cwd(), source.folder or top, *(used.parent for used in source.files[:1])]
        self._below, self._ending = (
            defaultdict(list),
            defaultdict(list),
        )  # by the path below `top`, and by its ends
        for path in paths:
            parts = tuple(path_parts(path)[depth:])
            self._below[parts].append(path)
            for start in range(len(parts)):
                self._ending[parts[start:]].append(path)

    def match(self, cell: str) -> tuple[list[str], str]:
        """The photos meant, in the source or new to it; or else what the cell matches, for a message."""
        written = tuple(path_parts(cell))
        cell = os.path.expanduser(cell.replace("\\", "/"))
        files = [path for base in self._bases if os.path.isfile(path := os.path.normpath(os.path.join(base, cell)))]
        if listed := [path for path in files if path in self._listed]:
            return listed[:1], ""
        ends = (self._below.get(written[start:]) for start in range(len(written)))
        found = self._ending.get(written) or next(filter(None, ends), [])
        if not (files and is_photo(files[0])):
            return (found, "") if len(found) == 1 else ([], "several photos" if found else "no photo")
        # The file is a copy of the source's photo, or another photo that may have the same name.
        for paths in (found, self._ending.get(written[-1:], [])):
            if same := [path for path in paths if os.path.isfile(path) and filecmp.cmp(path, files[0], shallow=False)]:
                return same, ""
        return files[:1], ""
