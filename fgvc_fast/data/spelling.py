"""Labels that are probably slips: a rare one that is one edit from a common one, and placeholders."""

import os
import re
from collections import defaultdict

import pandas as pd

from fgvc_fast.data.problems import Problem, named

_PLACEHOLDER = re.compile(
    r"[-?.*_#/ –—]+|#?n/?a|nan|none|null|nil|tb[adc]|to ?do|xx+|unk|unsure|not sure|unknown|unidentified|unlabell?ed"
)
_LONGEST = 200


def suspect_labels(table: pd.DataFrame) -> list[Problem]:
    """A problem at the first photo of each such label. The label itself is kept."""
    counts = table.label[table.label != ""].value_counts().to_dict()
    # Two labels within one edit become the same when at most one letter is taken from each.
    near = defaultdict(list)
    for label in counts:
        for shorter in _shortened(label):
            near[shorter].append(label)
    reasons = {}
    for label, count in counts.items():
        least = 3 * count if count <= 3 else 10 * count
        common = {other for shorter in _shortened(label) for other in near[shorter][:20] if counts[other] >= least}
        photos = f"{count:,} photo{'s' * (count != 1)}"
        if _PLACEHOLDER.fullmatch(label.casefold()):
            reasons[label] = f"'{label}' ({photos}) looks like a placeholder, but is a class: did you mean no label?"
        elif meant := max(
            (other for other in sorted(common) if _is_slip(label, other)), key=counts.__getitem__, default=""
        ):
            reasons[label] = f"'{label}' has only {photos}: did you mean '{meant}', which has {counts[meant]:,}?"
    firsts = table[table.label.isin(list(reasons))].drop_duplicates("label")
    return named(firsts, firsts.label.map(reasons))


def _shortened(label: str) -> set[str]:
    label = label.casefold()[:_LONGEST]
    return {label[:at] + label[at + 1 :] for at in range(len(label) + 1)}


def _is_slip(label: str, other: str) -> bool:
    """One letter added, lost, changed or swapped. Numbers that differ are variants, as 737-300 and 737-400 are."""
    first, second = label.casefold(), other.casefold()
    start = len(os.path.commonprefix([first, second]))
    end = len(os.path.commonprefix([first[start:][::-1], second[start:][::-1]]))
    first, second = first[start : len(first) - end], second[start : len(second) - end]
    one_edit = max(len(first), len(second)) == 1 or (len(first) == 2 and first == second[::-1])
    return one_edit and len(other) > 2 and not (first + second).isdecimal()
