"""The XML of "CVAT for images"."""

from pathlib import Path
from xml.etree import ElementTree

import pandas as pd

from fgvc_fast.data.cells import check_size
from fgvc_fast.data.readers.annotations import Annotation, one_label_each
from fgvc_fast.errors import InputError


def read_cvat(path: Path) -> pd.DataFrame:
    """A row a photo, labelled by its tags, or else by the labels of its shapes."""
    check_size(path.stat().st_size)
    try:
        images = ElementTree.parse(path).getroot().findall("image[@name]")
        photos = [({"path": image.get("name"), **_subset(image)}, _annotations(image)) for image in images]
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"is damaged XML ({error!s:.100}). Export it again.") from error
    if not photos:
        raise InputError(
            "is XML, but not 'CVAT for images': Pascal VOC and CVAT's video tracks are not read. "
            "Export 'CVAT for images' or COCO, or write a CSV of path,label."
        )
    return one_label_each("a CVAT export", photos)


def _subset(image: ElementTree.Element) -> dict[str, str]:
    return {"subset": image.attrib["subset"]} if "subset" in image.attrib else {}


def _annotations(image: ElementTree.Element) -> list[Annotation]:
    return [
        Annotation(
            shape.attrib["label"],
            [float(shape.attrib[edge]) for edge in ("xtl", "ytl", "xbr", "ybr")] if shape.tag == "box" else (),
        )
        for shape in image.findall("tag") or image.findall("*[@label]")
    ]
