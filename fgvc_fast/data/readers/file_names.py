"""Labels that are written in the photos' names or paths."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fgvc_fast.data.rows import some
from fgvc_fast.errors import InputError

_USUAL_PATTERNS = (r"^(.+)_\d+\.", r"^(.+)[-. ]\(?\d+\)?\.", r"^([^_]+)_", r"^(\D+)\d", r"_([^_]+)\.\w+$")


def labels_by_pattern(paths: Sequence[str], pattern: str, root: Path) -> list[str]:
    """The pattern's first group, or "", for each photo.

    It is searched for in the names; if it fits none, in the paths below `root`; and then in the whole paths.
    """
    try:
        compiled = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InputError(f"--label-pattern (label_pattern=) is no regular expression: {error}.") from error
    if not compiled.groups:
        raise InputError("--label-pattern (label_pattern=) needs brackets round the label, as in '^(.+)_\\d+\\.'.")
    top = os.path.join(root, "")
    for spell in (os.path.basename, lambda path: path.removeprefix(top), str):
        matches = (compiled.search(spell(path).replace(os.sep, "/")) for path in paths)
        if any(labels := [match[1] or "" if match else "" for match in matches]):
            return labels
    names = some(path.removeprefix(top) for path in paths)
    raise InputError(
        f"--label-pattern (label_pattern=) '{compiled.pattern:.200}' fits none of the photos: {names}."
        + suggest_pattern(paths)
    )


def suggest_pattern(paths: Sequence[str]) -> str:
    """A sentence that offers a usual pattern, if one sorts nearly all names into classes."""
    names = [os.path.basename(path) for path in paths[:: len(paths) // 5000 + 1]]
    for pattern in _USUAL_PATTERNS:
        labels = [match[1] for name in names if (match := re.search(pattern, name))]
        if len(labels) >= 0.9 * len(names) and 2 <= len(set(labels)) <= len(labels) / 2:
            classes = some(sorted(set(labels)))
            return f" If the names hold the labels, --label-pattern '{pattern}' (label_pattern=) gives {classes}."
    return ""
