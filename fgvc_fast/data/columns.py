"""Which columns of a sheet hold the labels, the split, the groups and the boxes, and what they say."""

import re
from collections.abc import Sequence
from pathlib import PureWindowsPath

import numpy as np
import pandas as pd

from fgvc_fast.data.groups import PLACE, SUBJECT, choose_groups
from fgvc_fast.data.headers import Sheet, word
from fgvc_fast.data.rows import NO_VALUE, clean, split_named, splits_named
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

LABEL = re.compile(
    r"(labels?|class(es)?|category|species|breed|variety|variant|target|scientificname|choice)(id|name)?"
)
_ASIDE = re.compile(r"(note|remark|comment)s?|date|time|timestamp|width|height|url|licen[cs]e|photographer")
_CORNERS = ("x0 y0 x1 y1", "x1 y1 x2 y2", "xmin ymin xmax ymax", "left top right bottom")
_CORNER_AND_SIZE = ("x y w h", "x y width height", "left top width height")
_FLAG = re.compile(r"is(train|valid|val|test)(?:ing|ation)?(?:image|img)?")
_TRUTH = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}


class NoLabelsError(InputError):
    """No column could hold the labels."""


class Columns:
    """Gives each column at most one role. Options come first, then headers, then what is left.

    `guessed` says that the labels were taken from a column only because no other was left.
    """

    def __init__(self, sheet: Sheet, path: int, options: DataOptions, labels: pd.Series | None = None) -> None:
        self._sheet, self._rows, self.guessed = sheet, sheet.rows, False
        self._words = [word(name) for name in sheet.names]
        self._free = [
            c for c in sheet.rows if c != path and (LABEL.fullmatch(self._words[c]) or (sheet.rows[c] != "").any())
        ]
        if options.label_col is not None:
            labels = self._given_labels(str(options.label_col))
        split = self._given(options.split_col, "split_col")
        group = self._given(options.group_col, "group_col")
        ranks = [sheet.find(name, "ranks") for name in _listed(options.ranks or ())]
        self.ranks = {sheet.names[c] or str(c + 1): self._rows[c].map(clean) for c in ranks}
        self.boxes = self._read_boxes(options.box_cols)
        self._free = [c for c in self._free if c not in ranks]
        if labels is None:
            self._free = [c for c in self._free if not self._only_names_rows(c, path)]
        self.splits = self._read_splits(self._find_split() if split is None else split)
        others = list(self._free)
        self.labels = self._find_labels() if labels is None else labels
        if group is None:
            named = {sheet.names[c]: self._rows[c] for c in others if c != self.labels.name}
            self.groups, self.notes = choose_groups(named, self.labels, sheet.names[path] or str(path + 1))
        else:
            self.groups, self.notes = self._rows[group].map(clean), []

    def _given(self, name: str | None, option: str) -> int | None:
        column = None if name is None else self._sheet.find(name, option)
        self._free = [c for c in self._free if c != column]
        return column

    def _wrong(self, column: int, wrong: pd.Series, mend: str) -> None:
        if wrong.any():
            row, name = wrong.idxmax(), self._sheet.names[column] or column + 1
            raise InputError(f"row {row} has {self._rows.at[row, column]!r:.60} in column {name!r:.60}. {mend}")

    def _only_names_rows(self, column: int, path: int) -> bool:
        values = self._rows[column]
        if len(self._free) == 1 or LABEL.fullmatch(self._words[column]):
            return False
        if values.head().equals(self._rows[path].head().map(lambda name: PureWindowsPath(name).stem)):
            return values.is_unique
        if not values.iloc[0].isdecimal():
            return False
        saved = re.fullmatch(r"|index|unnamed\d+|level0", self._words[column]) and values.is_unique
        steps = pd.to_numeric(values, errors="coerce").diff().iloc[1:]
        return bool(saved or (len(steps) > 1 and (steps == 1).all()))

    def _find_split(self) -> int | None:
        named = [c for c in self._free if self._words[c] == "split" or _FLAG.fullmatch(self._words[c])]
        telling = []
        for column in self._free:
            values = self._rows[column][self._rows[column] != ""]
            names = [value for value in values.unique()[:20] if split_named(value)]
            # Labels such as "steam train" and "goods train" are no splits.
            plain = all(map(str.isalpha, names)) or len(set(map(split_named, names))) == len(names)
            if plain and values.isin(names).mean() > 0.8 and not LABEL.fullmatch(self._words[column]):
                telling.append(column)
        if len(named or telling) > 1:
            raise self._sheet.ask("has more than one column that could hold the split", "split_col", named or telling)
        self._free = [c for c in self._free if c not in (named or telling)]
        return next(iter(named or telling), None)

    def _read_splits(self, column: int | None) -> pd.Series | str:
        if column is None:
            return ""
        values = self._rows[column].str.lower()
        meanings = splits_named(values.unique())
        mend = "Write train, valid or test there."
        if flag := _FLAG.fullmatch(self._words[column]):
            marked = split_named(flag[1])
            other = "test" if marked == "train" else "train"
            meanings = {value: marked if truth else other for value, truth in _TRUTH.items()}
            mend = "Write true or false there."
        splits = values.map(meanings).fillna("")
        self._wrong(column, (splits == "") & (values != ""), mend)
        return splits

    def _read_boxes(self, given: str | None) -> np.ndarray | float:
        edges = {re.sub("^(bbox|box|bb|roi|bndbox)", "", self._words[c]): c for c in self._free}
        sized = False
        if given is not None:
            names = _listed(given)
            if len(names) != 4:
                raise InputError(f"needs four columns in --box-cols (box_cols=): left,top,right,bottom, not {given!r}.")
            columns = [self._sheet.find(name, "box_cols") for name in names]
        elif form := next((f for f in _CORNERS + _CORNER_AND_SIZE if set(f.split()) <= set(edges)), None):
            columns, sized = [edges[edge] for edge in form.split()], form in _CORNER_AND_SIZE
        else:
            return np.nan
        self._free = [c for c in self._free if c not in columns]
        commas = any(self._rows[column].str.contains(",").any() for column in columns)
        boxes = np.stack([self._numbers(column, commas) for column in columns], axis=1)
        if sized:
            boxes[:, 2:] += boxes[:, :2]
        return boxes

    def _numbers(self, column: int, commas: bool) -> np.ndarray:
        text = self._rows[column]
        numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
        doubtful = commas & text.str.fullmatch(r"[1-9]\d?[,.]\d{3}")  # a thousands separator, or three decimals
        wrong = doubtful | (~np.isfinite(numbers) & ~text.str.lower().isin(NO_VALUE))
        self._wrong(column, wrong, "A box needs plain numbers, such as 1250 or 12.5.")
        return numbers.to_numpy(float)

    def _given_labels(self, name: str) -> pd.Series:
        names = [name] if name in self._sheet.names else _listed(name) or [name]
        columns = [self._sheet.find(name, "label_col") for name in names]
        self._free = [c for c in self._free if c not in columns]
        return self._one_hot(columns) if columns[1:] else self._rows[columns[0]]

    def _find_labels(self) -> pd.Series:
        named = [c for c in self._free if LABEL.fullmatch(self._words[c])]
        left = [c for c in self._free if not (_ASIDE.fullmatch(self._words[c]) or PLACE.fullmatch(self._words[c]))]
        lone = [c for c in left if self._words[c].startswith(("group", "individual"))]  # alone, these are the labels
        left = [c for c in left if not SUBJECT.fullmatch(self._words[c])] or lone
        for columns in ([c for c in named if self._words[c] == "label"], named, left):
            if len(columns) == 1:
                self.guessed = not named
                return self._rows[columns[0]]
        if not left:
            raise NoLabelsError(self._sheet.ask("has no column of labels", "label_col"))
        flags = [c for c in left if self._sheet.names[c] and self._rows[c].str.lower().isin([*_TRUTH, ""]).all()]
        trouble = "has more than one column that could hold the labels"
        if len(flags) > 1 and (self._marks(flags).sum(axis=1) == 1).mean() > 0.5:
            # Any text beside the flags could be the labels just as well.
            if not named and not any(self._rows[c].str.contains("[A-Za-z]").any() for c in left if c not in flags):
                return self._one_hot(flags)
            trouble += " (for one column a class, give them all, with commas between)"
        raise self._sheet.ask(trouble, "label_col", [*named, *left])

    def _marks(self, columns: list[int]) -> pd.DataFrame:
        return self._rows[columns].apply(lambda values: values.str.lower().map(_TRUTH).eq(True))

    def _one_hot(self, columns: list[int]) -> pd.Series:
        hot = self._marks(columns)
        marks = hot.sum(axis=1)
        if (marks > 1).any():
            raise InputError(
                f"row {(marks > 1).idxmax()} marks more than one class. Keep one class for each photo, "
                "or name a column of labels with --label-col (label_col=)."
            )
        return hot.idxmax(axis=1).map(self._sheet.names.__getitem__).where(marks == 1, "")


def _listed(names: str | Sequence[str]) -> list[str]:
    return [name for name in names.split(",") if name] if isinstance(names, str) else list(names)
