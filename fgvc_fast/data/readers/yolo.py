"""YOLO's layouts: for each photo a text file of `class x y width height`, beside it or in `labels/`."""

import os
import re
from pathlib import Path

import numpy as np
import yaml

from fgvc_fast.data.readers.annotations import Annotation, one_label_each
from fgvc_fast.data.readers.text import decode
from fgvc_fast.data.reading import Source
from fgvc_fast.data.rows import BOX, make_table
from fgvc_fast.errors import InputError

_LINE = re.compile(r"\s*\d+(\s+-?[\d.]+(e-?\d+)?){4,}\s*")


def read_yolo(folder: Path, photos: list[str], others: list[str]) -> Source | None:
    """The photos with the class of their objects, or None if this is no YOLO layout."""
    texts = {path for path in others if path.endswith(".txt")}
    files = {photo: file for photo in photos for file in _label_files(photo) if file in texts} if texts else {}
    if not any(_LINE.fullmatch(line) for file in list(files.values())[:20] for line in _lines(file)[:1]):
        return None
    names, read = _class_names(folder, others)
    annotated = [({"path": photo}, _annotations(file, names)) for photo, file in files.items()]
    try:
        frame = one_label_each("a YOLO layout", annotated)
    except InputError as error:
        raise InputError(f"{folder} {error}") from error
    table = make_table(frame.path, frame.label, boxes=frame.reindex(columns=BOX))
    return Source(folder.name, folder, table, notes=[frame.attrs["note"]], files=[*read, *map(Path, files.values())])


def _label_files(photo: str) -> tuple[str, str]:
    beside = os.path.splitext(photo)[0] + ".txt"
    return beside, f"{os.sep}labels{os.sep}".join(beside.rsplit(f"{os.sep}images{os.sep}", 1))


def _lines(file: str | Path) -> list[str]:
    return [line for line in Path(file).read_text("utf-8-sig", "replace").splitlines() if line.strip()]


def _annotations(file: str, names: dict[str, str]) -> list[Annotation]:
    found = []
    for line in _lines(file):
        key, *values = line.split()
        try:
            numbers, label = np.array(values, float), names[key] if names else key
        except (ValueError, KeyError) as error:
            raise InputError(f"{file} has {line!r:.60}, which is no known YOLO class and box. Mend it.") from error
        corners = [*numbers[:2] - numbers[2:] / 2, *numbers[:2] + numbers[2:] / 2] if len(numbers) == 4 else []
        found.append(Annotation(label, np.clip(corners, 0, 1).tolist()))
    return found


def _class_names(folder: Path, others: list[str]) -> tuple[dict[str, str], list[Path]]:
    """The names by class number, and the file that gave them. Without one the numbers are the labels."""
    lists = [Path(path) for path in others if path.endswith((".yaml", ".yml", ".names", f"{os.sep}classes.txt"))]
    for file in [*lists, *folder.parent.glob("data.yaml")]:
        try:
            is_yaml = file.suffix in (".yaml", ".yml")
            content = yaml.load(decode(file), yaml.BaseLoader) if is_yaml else {"names": _lines(file)}
        except (yaml.YAMLError, InputError) as error:
            raise InputError(f"{file}, which should name the YOLO classes, cannot be read. Mend it.") from error
        if isinstance(content, dict) and isinstance(names := content.get("names"), list | dict):
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return {str(key): name for key, name in pairs if isinstance(name, str)}, [file]
    return {}, []
