"""JSON and JSON Lines."""

import json
from pathlib import Path

import pandas as pd

from fgvc_fast.data.cells import check_shape
from fgvc_fast.data.folders import is_photo
from fgvc_fast.data.readers.coco import read_coco
from fgvc_fast.data.readers.label_studio import read_label_studio
from fgvc_fast.data.readers.text import decode
from fgvc_fast.errors import InputError


def read_json_lines(path: Path) -> pd.DataFrame:
    """A row for each line's object."""
    return _lines(decode(path))


def read_json(path: Path) -> pd.DataFrame:
    """COCO, a Label Studio export, a list of objects, or one object of names and labels."""
    text, kind = decode(path), "JSON"
    try:
        content = json.loads(text, parse_float=str)  # 1.10 may be a label
        if isinstance(content, dict) and isinstance(content.get("images"), list):
            kind = "COCO"
            return read_coco(content)
        if isinstance(content, list) and all(isinstance(row, dict) for row in content):
            kind = "a Label Studio export"
            is_export = content and {"data", "annotations"} <= content[0].keys()
            return read_label_studio(content) if is_export else _frame(content)
    except (json.JSONDecodeError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":
            return _lines(text)
        raise InputError(f"is damaged JSON ({error}). Export it again.") from error
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"looks like {kind}, but an entry is missing or wrong ({type(error).__name__}: {error!s:.100}). "
            "Export it again, or write a CSV of path,label."
        ) from error
    is_mapping = isinstance(content, dict) and all(isinstance(label, str | int) for label in content.values())
    if is_mapping and (len(content) > 20 or any(map(is_photo, content))):  # and not a few settings
        return pd.DataFrame(list(content.items()), columns=["path", "label"], dtype=object)
    raise InputError(
        "is JSON, but not COCO, a Label Studio export or a list of objects. Export COCO, or write a CSV of path,label."
    )


def _lines(text: str) -> pd.DataFrame:
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            rows += [dict(json.loads(line, parse_float=str))] if line.strip() else []
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"line {number} is not a JSON object. Mend or remove that line.") from error
    return _frame(rows)


def _frame(rows: list[dict]) -> pd.DataFrame:
    check_shape(len(rows), len({key for row in rows for key in row}))
    return pd.DataFrame(rows, dtype=object)
