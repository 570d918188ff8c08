"""Which columns of a sheet hold the labels, the split, the groups and the boxes, and what they say."""

import re

import numpy as np
import pandas as pd

from fgvc_fast.data.headers import Sheet, word
from fgvc_fast.data.rows import clean, split_named
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

_LABEL = re.compile(r"(labels?|class(es)?|category|species|breed|variety|variant|target|scientificname)(id|name)?")
_ASIDE = re.compile(r"(note|remark|comment)s?|date|time|timestamp|width|height|url|licen[cs]e|photographer")
_CORNERS = ("x0 y0 x1 y1", "x1 y1 x2 y2", "xmin ymin xmax ymax", "left top right bottom")
_CORNER_AND_SIZE = ("x y w h", "x y width height", "left top width height")
_FLAG = re.compile(r"is(train|valid|val|test)(?:ing|ation)?(?:image|img)?")
_TRUTH = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
_NO_NUMBER = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-"]


class Columns:
    """Gives each column at most one role. Options come first, then headers, then what is left."""

    def __init__(self, sheet: Sheet, path: int, options: DataOptions) -> None:
        self._sheet, self._rows = sheet, sheet.rows
        self._words = [word(name) for name in sheet.names]
        self._free = [
            c for c in sheet.rows if c != path and (_LABEL.fullmatch(self._words[c]) or (sheet.rows[c] != "").any())
        ]
        self._label = self._given(options.label_col, "label_col")
        split = self._given(options.split_col, "split_col")
        group = self._given(options.group_col, "group_col")
        self.boxes = self._read_boxes(options.box_cols)
        if self._label is None:
            self._free = [c for c in self._free if not self._is_row_number(c)]
        self.splits = self._read_splits(self._find_split() if split is None else split)
        if group is None and (self._label is not None or len(self._free) > 1):  # a lone "group" holds the labels
            group = self._take([c for c in self._free if self._words[c] in ("group", "groupid")])
        self.groups = "" if group is None else self._rows[group].map(clean)
        self.labels = self._read_labels()

    def _given(self, name: str | None, option: str) -> int | None:
        column = None if name is None else self._sheet.find(name, option)
        self._free = [c for c in self._free if c != column]
        return column

    def _take(self, columns: list[int]) -> int | None:
        if not columns:
            return None
        self._free.remove(columns[0])
        return columns[0]

    def _wrong(self, column: int, wrong: pd.Series, mend: str) -> None:
        if wrong.any():
            row, name = wrong.idxmax(), self._sheet.names[column] or column + 1
            raise InputError(f"row {row} has {self._rows.at[row, column]!r} in column {name!r}. {mend}")

    def _is_row_number(self, column: int) -> bool:
        values = self._rows[column]
        if len(self._free) == 1 or _LABEL.fullmatch(self._words[column]) or not values.iloc[0].isdecimal():
            return False
        saved = re.fullmatch(r"|index|unnamed\d+|level0", self._words[column]) and values.is_unique
        return bool(saved or (pd.to_numeric(values, errors="coerce").diff().iloc[1:] == 1).all())

    def _find_split(self) -> int | None:
        named = [c for c in self._free if self._words[c] == "split" or _FLAG.fullmatch(self._words[c])]
        telling = []
        for column in self._free:
            values = self._rows[column][self._rows[column] != ""]
            names = [value for value in values.unique()[:20] if split_named(value)]
            if values.isin(names).mean() > 0.8 and not _LABEL.fullmatch(self._words[column]):
                telling.append(column)
        if len(named or telling) > 1:
            raise self._sheet.ask("has more than one column that could hold the split", "split_col")
        return self._take(named or telling)

    def _read_splits(self, column: int | None) -> pd.Series | str:
        if column is None:
            return ""
        values = self._rows[column].str.lower()
        meanings = {value: split_named(value) for value in values.unique()}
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
        edges = {re.sub("^(bbox|box|roi|bndbox)", "", self._words[c]): c for c in self._free}
        sized = False
        if given is not None:
            names = given.split(",") if isinstance(given, str) else given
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
        wrong = doubtful | (~np.isfinite(numbers) & ~text.str.lower().isin(_NO_NUMBER))
        self._wrong(column, wrong, "A box needs plain numbers, such as 1250 or 12.5.")
        return numbers.to_numpy(float)

    def _read_labels(self) -> pd.Series:
        if self._label is not None:
            return self._rows[self._label]
        for columns in (
            [c for c in self._free if self._words[c] == "label"],
            [c for c in self._free if _LABEL.fullmatch(self._words[c])],
            [c for c in self._free if not _ASIDE.fullmatch(self._words[c])],
        ):
            if len(columns) == 1:
                return self._rows[columns[0]]
        flags = [c for c in self._free if self._sheet.names[c] and self._rows[c].str.lower().isin([*_TRUTH, ""]).all()]
        if len(flags) > 1:
            hot = self._rows[flags].apply(lambda values: values.str.lower().map(_TRUTH).eq(True))
            marks = hot.sum(axis=1)
            if (marks == 1).mean() > 0.5:
                if (marks > 1).any():
                    raise InputError(
                        f"row {(marks > 1).idxmax()} marks more than one class. Keep one class for each photo, "
                        "or name a column of labels with --label-col (label_col=)."
                    )
                return hot.idxmax(axis=1).map(self._sheet.names.__getitem__).where(marks == 1, "")
        trouble = "more than one column that could hold the labels" if self._free[1:] else "no column of labels"
        raise self._sheet.ask(f"has {trouble}", "label_col")
