"""COCO JSON, with the variants of iNaturalist and of COCO Camera Traps."""

from collections import defaultdict

import pandas as pd

from fgvc_fast.data.readers.annotations import Annotation, one_label_each

_UNUSED = {"id", "file_name", "width", "height", "license", "coco_url", "flickr_url", "url", "image_dir_name"}


def read_coco(content: dict) -> pd.DataFrame:
    """A row a photo. Its other fields (`location`, `seq_id`) and its category's (`genus`, `family`) become columns."""
    categories = {str(category["id"]): category for category in content.get("categories", ())}
    fields = {key: _columns(category) for key, category in categories.items()}
    annotations = defaultdict(list)
    for entry in content.get("annotations", ()):
        key, box = str(entry["category_id"]), entry.get("bbox") or ()
        if box:
            left, top, width, height = map(float, box)
            box = left, top, left + width, top + height
        label = str(categories[key]["name"]) if categories else key
        annotations[str(entry["image_id"])].append(Annotation(label, box, fields.get(key, {})))
    photos = [
        ({**_columns(image), "path": image["file_name"]}, annotations[str(image["id"])]) for image in content["images"]
    ]
    return one_label_each("COCO", photos)


def _columns(entry: dict) -> dict:
    return {key: value for key, value in entry.items() if key not in _UNUSED and isinstance(value, str | int)}
