"""From any source to a verified, split table, before the first training step."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fgvc_fast.data.boxes import box_fractions
from fgvc_fast.data.copies import Seen, link, mates
from fgvc_fast.data.problems import Problem, across_splits, doubtful_labels, named, rare_classes, two_labels
from fgvc_fast.data.rows import BOX, SPLITS
from fgvc_fast.data.sources import Data, Source, read_source
from fgvc_fast.data.split import MAX_VALID, choose_valid
from fgvc_fast.data.verify import side_for, typical_side, verify
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions
from fgvc_fast.progress import say

__all__ = ["Photos", "Problem", "at_side", "prepare", "with_fitted"]

VALID_SHARE = 0.2
VALID_SHARE_BESIDE_TEST = 0.1
FEW_BAD = 10  # this many unreadable files are skipped, unless they are half of all
FEW_BAD_SHARE = 0.05  # and so is this share
_COLUMNS = ["path", "label", "split", "digest", "trim", *BOX, "width", "height", "unit", "group", "mate", "fingerprint"]


@dataclass
class Photos:
    """The usable photos of a source.

    `table` has the columns path, label, split, digest (SHA-256), trim, x0, y0, x1, y1 as fractions of the upright,
    trimmed photo, and its width and height. Rows that copies or groups link share a `unit`; group, mate and
    fingerprint are for `Seen`. `skipped` counts the rows left out of it; `side` is the side of the cached source views.
    """

    name: str
    folder: Path | None
    table: pd.DataFrame
    classes: list[str]
    problems: list[Problem]
    skipped: int
    side: int
    ranks: dict[str, dict[str, str]] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    trainable: bool = True  # False where `strict=False` let through what would have stopped a run
    given_valid: bool = False  # the valid split is the source's, and was not made here
    typical_side: float = 0

    def summary(self) -> str:
        """Such as "120 photos in 4 classes (96 train, 24 valid), 2 skipped"."""
        counts = self.table.split.value_counts()
        splits = ", ".join(f"{counts[split]:,} {split}" for split in SPLITS if split in counts)
        return (
            f"{len(self.table):,} photo{'s' * (len(self.table) != 1)} "
            f"in {len(self.classes):,} class{'es' * (len(self.classes) != 1)}"
            + (f" ({splits})" if splits else "")
            + (f", {self.skipped:,} skipped" if self.skipped else "")
        )


def prepare(
    data: Data | Source,
    options: DataOptions = DataOptions(),  # noqa: B008 (frozen)
    *,
    size: int = 336,
    side: int | None = None,
    seed: int = 0,
    make_split: bool = True,
    strict: bool = True,
    splits: tuple[str, ...] | None = None,
    fitted: Seen | None = None,
) -> Photos:
    """Read `data`, verify every photo, fill the cache, and hold out validation photos where none are given.

    With `strict=False`, what would stop a run is listed among the problems instead. With `splits`, the photos are
    for scoring: only the first of those splits that the source gives is kept (all rows if it gives none), and
    `classes` are the labels found there. `fitted` are the photos of a run that this one starts from: they stay out
    of validation, which may then be empty, and one class is enough.
    """
    source = data if isinstance(data, Source) else read_source(data, options)
    for note in source.notes:
        say(note)
    photos = Photos(
        source.name, source.folder, source.table, [], list(source.problems), 0, 0, source.ranks, source.files
    )

    def refuse(reason: str, details: str = "") -> None:
        if strict:
            raise InputError(f"{source.name}: {reason}{details}")
        photos.problems.append(Problem(source.name, reason))
        photos.trainable = False

    table, unlabelled_test = _labelled(source.table, splits)
    photos.problems += [
        Problem(path, f"{len(unlabelled_test):,} test photos have no label, and are not used")
        for path in unlabelled_test[:1]
    ]
    listed = len(table)
    if (table.split == "valid").any() and options.valid_pct is not None:
        raise InputError(f"{source.name} gives its own valid split. Leave out --valid-pct (valid_pct=).")
    photos.typical_side = typical_side(table)
    photos.side = side or side_for(photos.typical_side, size)
    table = _usable(table, photos.side, photos.problems, refuse)
    photos.problems += two_labels(table) + doubtful_labels(table)

    if splits is None:
        photos.problems += across_splits(table) + rare_classes(table)
        photos.given_valid = bool((table.split == "valid").any())
        photos.classes = sorted(table.label[table.split.isin(["train", ""])].unique())
        if photos.given_valid:
            table = table[~_unfit_for_valid(table)]
        elif make_split:
            table = _hold_out(table, options.valid_pct, seed)
        if len(photos.classes) < (2 if fitted is None else 1):
            found = f"only the class '{photos.classes[0]}'" if photos.classes else "no usable training photo"
            refuse(f"found {found}. Training needs two classes or more: a subfolder for each, or a table of labels.")
        elif fitted is None and not (table.split == "valid").any():
            if photos.given_valid:
                refuse(
                    "every valid photo repeats a training photo or is of a class that train lacks. "
                    "Mend or remove the valid split."
                )
            elif make_split:
                refuse(
                    "no photo can be held out for validation. "
                    "Some class needs two photos that are not copies, frames of one burst, or in one group."
                )
    else:
        photos.classes = sorted(table.label.unique())
        if table.empty:
            refuse("found no usable photo with a label.")

    photos.table, photos.skipped = table[_COLUMNS].reset_index(drop=True), listed - len(table)
    return photos if fitted is None or splits else with_fitted(photos, fitted)


def with_fitted(photos: Photos, fitted: Seen) -> Photos:
    """Keep `fitted` photos out of validation: they go to train, or are left out where the source gave the split."""
    table = photos.table
    valid = table.split == "valid"
    held = fitted.holds(table) & valid
    if photos.given_valid:
        reason = "the run to start from was fitted on this photo or a copy of it: it is left out of valid"
        problems = photos.problems + [Problem(path, reason) for path in table.path[held]]
        kept = table[~held].reset_index(drop=True)
        return replace(photos, table=kept, problems=problems, skipped=photos.skipped + len(table) - len(kept))
    moved = valid & table.unit.isin(table.unit[held])
    return replace(photos, table=table.assign(split=table.split.mask(moved, "train")))


def at_side(photos: Photos, size: int) -> Photos:
    """The same photos, with the side of view that suits a network input of `size`."""
    return replace(photos, side=side_for(photos.typical_side, size))


def _labelled(table: pd.DataFrame, splits: tuple[str, ...] | None) -> tuple[pd.DataFrame, list[str]]:
    """The rows asked for, in a fixed order, and apart from them the paths of test photos that have no label."""
    table = table.sort_values(["path", "label"], kind="stable")
    unlabelled = (table.split == "test") & (table.label == "")
    paths, table = table.path[unlabelled].tolist(), table[~unlabelled]
    if (table.split != "").any():
        table["split"] = table.split.replace("", "train")
    table["mate"] = mates(table)
    for split in splits or ():
        if (table.split == split).any():
            return table[table.split == split], paths
    return table, paths


def _usable(
    table: pd.DataFrame, side: int, problems: list[Problem], refuse: Callable[[str, str], None]
) -> pd.DataFrame:
    """The rows that have a label and a readable photo, verified and linked. The others are added to `problems`."""
    flaws = {
        "no photo is named": table.path == "",
        "no label": table.label == "",
        "listed twice": table.duplicated(["path", "label", "split"]),
    }
    flaw = pd.Series(np.select(list(flaws.values()), list(flaws), ""), table.index)
    problems += named(table[flaw != ""], flaw)

    table = verify(table[flaw == ""], side)
    bad = named(table[table.error != ""], table.error)
    problems += bad
    if bad and (len(bad) > max(FEW_BAD, FEW_BAD_SHARE * len(table)) or 2 * len(bad) > len(table)):
        refuse(f"{len(bad):,} of {len(table):,} photos cannot be read. Mend or remove them.", _some(bad))
    table = link(table[table.error == ""])

    boxes = box_fractions(table)
    lost = table[BOX].notna().any(axis=1) & np.isnan(boxes[:, 0])
    problems += named(table[lost], "its box is incomplete, empty or outside the photo, and is not used")
    table[BOX] = boxes
    return table


def _unfit_for_valid(table: pd.DataFrame) -> pd.Series:
    """The given valid rows that repeat a training photo or its observation, or whose class train lacks."""
    train = table[table.split == "train"]
    repeats = table.picture.isin(train.picture) | (table.mate != "")
    return (table.split == "valid") & (repeats | ~table.label.isin(train.label.unique()))


def _hold_out(table: pd.DataFrame, share: float | None, seed: int) -> pd.DataFrame:
    """Move some training rows to valid, but no copy of a test photo: calibration must not see one."""
    is_test = table.split == "test"
    train = table[~is_test]
    barred = train.picture.isin(table.picture[is_test]) | train.digest.isin(table.mate[is_test])
    usual = VALID_SHARE_BESIDE_TEST if is_test.any() else VALID_SHARE
    valid = choose_valid(train, share or usual, seed, barred.to_numpy(), len(train) if share else MAX_VALID)
    table = table.copy()
    table.loc[train.index, "split"] = np.where(valid, "valid", "train")
    return table


def _some(problems: list[Problem], shown: int = 5) -> str:
    """The first few, each cut to a line or two: a cell taken for a path can be of any length."""
    lines = [line if len(line) <= 240 else f"{line[:60]}...{line[-177:]}" for line in map(str, problems[:shown])]
    if len(problems) > shown:
        lines.append(f"and {len(problems) - shown:,} more: `fgvc check` lists them all")
    return "".join(f"\n  {line}" for line in lines)
