"""Columns that plainly say which rows show one subject, and so must stay on one side of the split."""

import re

import pandas as pd

from fgvc_fast.data.headers import word
from fgvc_fast.data.rows import NO_VALUE, clean

SUBJECT = re.compile(
    r"(group|observation|obs|specimen|individual|sequence|seq|burst|occurrence|encounter|event(?=id)|gbif(?=id))"
    r"(id|uuid|no|nr|num|number|code|key)?"
)
PLACE = re.compile(r"(site|location|deployment|camera(?=id))(id|name|code)?")


def choose_groups(columns: dict[str, pd.Series], labels: pd.Series, path_col: str) -> tuple[pd.Series, list[str]]:
    """Each row's group, from the coarsest such column that it fills, and a line that says so."""
    found = {}
    for name, cells in columns.items():
        if not (SUBJECT.fullmatch(word(name)) or PLACE.fullmatch(word(name))):
            continue
        values = cells.map(clean)
        if word(name) in ("group", "groupid"):
            return values, _note([name], path_col)
        values = values.mask(values.str.lower().isin(NO_VALUE))
        # Places can be held out only where a class is seen at several.
        if PLACE.fullmatch(word(name)) and not (values.nunique() > 2 and values.groupby(labels).nunique().median() > 1):
            continue
        if values.nunique() > 1:
            found[name] = values
    groups, used = pd.Series("", labels.index), list[str]()
    for name in sorted(found, key=lambda name: found[name].nunique() / found[name].count()):
        if (free := (groups == "") & found[name].notna()).any():
            groups[free] = f"{name} " * bool(used) + found[name][free]
            used.append(name)
    return groups, _note(used, path_col) if groups[groups != ""].duplicated().any() else []


def _note(names: list[str], path_col: str) -> list[str]:
    return [
        f"Rows with the same {' or '.join(map(repr, names))} form a group, and stay on one side of the split. "
        f"--group-col (group_col=) names another column; {path_col!r:.40} makes no groups."
    ]
