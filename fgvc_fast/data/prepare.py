"""From any source to a verified, split table, before the first training step."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fgvc_fast.data.boxes import upright_boxes
from fgvc_fast.data.problems import Problem, across_splits, doubtful_labels, named, rare_classes, two_labels
from fgvc_fast.data.rows import BOX, SPLITS
from fgvc_fast.data.sources import Data, read_source
from fgvc_fast.data.split import choose_valid
from fgvc_fast.data.verify import choose_side, verify
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

__all__ = ["Photos", "Problem", "prepare"]

VALID_SHARE = 0.2
VALID_SHARE_BESIDE_TEST = 0.1
FEW_BAD = 10  # this many unreadable files are skipped, unless they are half of all
FEW_BAD_SHARE = 0.05  # and so is this share


@dataclass
class Photos:
    """The usable photos of a source.

    `table` has the columns path, label, split, digest (SHA-256), trim, and x0, y0, x1, y1 as fractions of the upright,
    trimmed photo. `skipped` counts the rows left out of it; `side` is the side of the cached source views.
    """

    name: str
    folder: Path | None
    table: pd.DataFrame
    classes: list[str]
    problems: list[Problem]
    skipped: int
    side: int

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
    data: Data,
    options: DataOptions = DataOptions(),  # noqa: B008 (frozen)
    *,
    size: int = 336,
    side: int | None = None,
    seed: int = 0,
    make_split: bool = True,
    strict: bool = True,
    splits: tuple[str, ...] | None = None,
) -> Photos:
    """Read `data`, verify every photo, fill the cache, and hold out validation photos where none are given.

    With `strict=False`, what would stop a run is listed among the problems instead. With `splits`, the photos are
    for scoring: only the first of those splits that the source gives is kept (all rows if it gives none), and
    `classes` are the labels found there.
    """
    source = read_source(data, options)
    problems: list[Problem] = []

    def refuse(reason: str, details: str = "") -> None:
        if strict:
            raise InputError(f"{source.name}: {reason}{details}")
        problems.append(Problem(source.name, reason))

    table, unlabelled_test = _labelled(source.table, splits)
    problems += [
        Problem(path, f"{len(unlabelled_test):,} test photos have no label, and are not used")
        for path in unlabelled_test[:1]
    ]
    listed = len(table)
    flaws = {
        "no photo is named": table.path == "",
        "no label": table.label == "",
        "listed twice": table.duplicated(["path", "label", "split"]),
    }
    flaw = pd.Series(np.select(list(flaws.values()), list(flaws), ""), table.index)
    problems += named(table[flaw != ""], flaw)
    table = table[flaw == ""]

    side = side or choose_side(table, size)
    table = verify(table, side)
    bad = named(table[table.error != ""], table.error)
    problems += bad
    if bad and (len(bad) > max(FEW_BAD, FEW_BAD_SHARE * len(table)) or 2 * len(bad) > len(table)):
        refuse(f"{len(bad):,} of {len(table):,} photos cannot be read. Mend or remove them.", _some(bad))
    table = table[table.error == ""]

    boxes = upright_boxes(table)
    lost = table[BOX].notna().any(axis=1) & np.isnan(boxes[:, 0])
    problems += named(table[lost], "its box is incomplete, empty or outside the photo, and is not used")
    table[BOX] = boxes
    problems += two_labels(table) + doubtful_labels(table)

    if splits is None:
        problems += across_splits(table) + rare_classes(table)
        given_valid = (table.split == "valid").any()
        train = table[table.split.isin(["train", ""])]
        unfit = table.digest.isin(train.digest) | ~table.label.isin(train.label.unique())
        table = table[~(unfit & (table.split == "valid"))]
        classes = sorted(train.label.unique())
        if len(classes) < 2:
            found = f"only the class '{classes[0]}'" if classes else "no usable training photo"
            refuse(f"found {found}. Training needs two classes or more: a subfolder for each, or a table of labels.")
        elif given_valid and not (table.split == "valid").any():
            refuse(
                "every valid photo repeats a training photo or is of a class that train lacks. "
                "Mend or remove the valid split."
            )
        elif make_split and not given_valid:
            table = _hold_out(table, seed)
            if not (table.split == "valid").any():
                refuse(
                    "no photo can be held out for validation. "
                    "Some class needs two different photos, in different groups if there are groups."
                )
    else:
        classes = sorted(table.label.unique())
        if table.empty:
            refuse("found no usable photo with a label.")

    table = table[["path", "label", "split", "digest", "trim", *BOX]].reset_index(drop=True)
    return Photos(source.name, source.folder, table, classes, problems, listed - len(table), side)


def _labelled(table: pd.DataFrame, splits: tuple[str, ...] | None) -> tuple[pd.DataFrame, list[str]]:
    """The rows asked for, in a fixed order, and apart from them the paths of test photos that have no label."""
    table = table.sort_values(["path", "label"], kind="stable")
    unlabelled = (table.split == "test") & (table.label == "")
    paths, table = table.path[unlabelled].tolist(), table[~unlabelled]
    if (table.split != "").any():
        table["split"] = table.split.replace("", "train")
    for split in splits or ():
        if (table.split == split).any():
            return table[table.split == split], paths
    return table, paths


def _hold_out(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Move some training rows to valid, but no copy of a test photo: calibration must not see one."""
    is_test = table.split == "test"
    train = table[~is_test]
    share = VALID_SHARE_BESIDE_TEST if is_test.any() else VALID_SHARE
    valid = choose_valid(train, share, seed, barred=train.digest.isin(table.digest[is_test]).to_numpy())
    table = table.copy()
    table.loc[train.index, "split"] = np.where(valid, "valid", "train")
    return table


def _some(problems: list[Problem], shown: int = 20) -> str:
    rest = f"\n  and {len(problems) - shown:,} more: `fgvc check` lists them all" if len(problems) > shown else ""
    return "".join(f"\n  {problem}" for problem in problems[:shown]) + rest
