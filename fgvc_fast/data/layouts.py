"""The benchmarks' own layouts, with their official splits and boxes."""

from pathlib import Path

import pandas as pd

from fgvc_fast.data.rows import make_table


def read_layout(folder: Path) -> pd.DataFrame | None:
    """The table of the benchmark in `folder`, or None if it holds none."""
    return _cub(folder) if (folder / "image_class_labels.txt").is_file() else None


def _pairs(file: Path) -> dict[str, str]:
    return dict(line.strip().split(maxsplit=1) for line in file.read_text("utf-8-sig").splitlines() if line.strip())


def _cub(folder: Path) -> pd.DataFrame:
    images, labels, names, is_train, boxes = (
        _pairs(folder / f"{name}.txt")
        for name in ("images", "image_class_labels", "classes", "train_test_split", "bounding_boxes")
    )
    xywh = [[float(v) for v in boxes[key].split()] for key in images]
    return make_table(
        (str(folder / "images" / name) for name in images.values()),
        (names[labels[key]] for key in images),
        split=("train" if is_train[key] == "1" else "test" for key in images),
        boxes=[(x, y, x + w, y + h) for x, y, w, h in xywh],
    )
