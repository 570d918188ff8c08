"""The benchmarks' own layouts, with their official splits and boxes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from fgvc_fast.data.folders import entries
from fgvc_fast.data.reading import Source
from fgvc_fast.data.rows import make_table
from fgvc_fast.errors import InputError

AIRCRAFT_BANNER = 20  # pixels of copyright notice at the bottom of each photo
_NO_BOX = [np.nan] * 4
_FROM_MATLAB = np.array([1, 1, 0, 0])  # its boxes count from 1 and include their last pixel


def read_layout(folder: Path) -> Source | None:
    """The benchmark in `folder` or in the folders that its archive unpacks to, or None."""
    for inner in ("", "CUB_200_2011", "data", "fgvc-aircraft-2013b/data", "oxford-iiit-pet", "oxford-102-flowers"):
        for marks, name, read in _LAYOUTS:
            if all((folder / inner / mark).exists() for mark in marks):
                try:
                    files = [Path(entry) for entry in entries(folder / inner) if entry.is_file()]
                    return Source(folder.name, folder, read(folder / inner), files=files)
                except InputError:
                    raise
                except (OSError, ValueError, LookupError, MatReadError) as error:
                    raise InputError(
                        f"{folder / inner} looks like {name}, but its annotations are incomplete or damaged "
                        f"({type(error).__name__}: {error!s:.300}). Unpack it again."
                    ) from error
    return None


def _pairs(file: Path) -> dict[str, str]:
    """Lines of `key value`, where the value may hold spaces."""
    pairs = {}
    for number, line in enumerate(file.read_text("utf-8-sig").splitlines(), 1):
        if line.strip() and not line.startswith("#"):
            key, *value = line.strip().split(maxsplit=1)
            if not value:
                raise InputError(f"{file} line {number} has {key!r:.60} and nothing after it. Mend that line.")
            pairs[key] = value[0]
    return pairs


def _boxes(file: Path, keys: list[str]) -> np.ndarray:
    given = _pairs(file) if file.exists() else {}
    return np.array([given[key].split() if key in given else _NO_BOX for key in keys], float).reshape(len(keys), 4)


def _cub(folder: Path) -> pd.DataFrame:
    images, labels, names = (_pairs(folder / f"{name}.txt") for name in ("images", "image_class_labels", "classes"))
    is_train = _pairs(folder / "train_test_split.txt")
    boxes = _boxes(folder / "bounding_boxes.txt", list(images))
    boxes[:, 2:] += boxes[:, :2]
    return make_table(
        (str(folder / "images" / name) for name in images.values()),
        (names[labels[key]] for key in images),
        split=({"1": "train", "0": "test"}[is_train[key]] for key in images),
        boxes=boxes,
    )


def _aircraft(folder: Path) -> pd.DataFrame:
    tables = []
    for name, split in (("train", "train"), ("val", "valid"), ("test", "test")):
        if (file := folder / f"images_variant_{name}.txt").exists():
            variants = _pairs(file)
            paths = (str(folder / "images" / f"{key}.jpg") for key in variants)
            boxes = _boxes(folder / "images_box.txt", list(variants)) - _FROM_MATLAB
            tables.append(make_table(paths, variants.values(), split=split, boxes=boxes, trim=AIRCRAFT_BANNER))
    return pd.concat(tables, ignore_index=True)


def _cars(folder: Path) -> pd.DataFrame:
    """The devkit's numbering. `cars_annos.mat` numbers the photos differently, and fits only `car_ims/`."""

    def find(name: str) -> Path | None:
        places = (folder, folder / "devkit", folder / "car_devkit" / "devkit", folder / "stanford-cars")
        return next((place / name for place in places if (place / name).exists()), None)

    meta, train, test = map(find, ("cars_meta.mat", "cars_train_annos.mat", "cars_test_annos_withlabels.mat"))
    if not (meta and train):
        raise InputError(
            f"{folder} looks like Stanford Cars, but lacks cars_meta.mat and cars_train_annos.mat. "
            "Unpack car_devkit.tgz there, or give the name `cars` to download everything."
        )
    names = _mat(meta)["class_names"]
    tables = []
    for split, file in (("train", train), ("test", test)):
        if file:
            photos = find(f"cars_{split}") or folder / f"cars_{split}"
            if (photos / photos.name).is_dir() and len(entries(photos)) == 1:  # as Kaggle's copy has it
                photos /= photos.name
            rows = _mat(file)["annotations"]
            tables.append(_car_table(rows, [photos / row["fname"] for row in rows], names, split))
    return pd.concat(tables, ignore_index=True)


def _cars_in_one_folder(folder: Path) -> pd.DataFrame:
    content = _mat(folder / "cars_annos.mat")
    rows = content["annotations"]
    paths = [folder / row["relative_im_path"] for row in rows]
    return _car_table(rows, paths, content["class_names"], ["test" if row["test"] else "train" for row in rows])


def _car_table(
    rows: list[dict[str, Any]], paths: list[Path], names: np.ndarray, split: str | list[str]
) -> pd.DataFrame:
    boxes = np.array([[row[f"bbox_{edge}"] for edge in ("x1", "y1", "x2", "y2")] for row in rows], float)
    labels = (names[row["class"] - 1] for row in rows)
    return make_table(map(str, paths), labels, split=split, boxes=boxes - _FROM_MATLAB)


def _flowers(folder: Path) -> pd.DataFrame:
    labels, sets = _mat(folder / "imagelabels.mat")["labels"], _mat(folder / "setid.mat")
    keys = {"trnid": "train", "valid": "valid", "tstid": "test"}
    splits = {int(number): split for key, split in keys.items() for number in np.atleast_1d(sets[key])}
    paths = (str(folder / "jpg" / f"image_{number:05}.jpg") for number in splits)
    return make_table(paths, (str(labels[number - 1]) for number in splits), split=splits.values())


def _flowers_in_lists(folder: Path) -> pd.DataFrame:
    """fastai's copy: `jpg/image_03860.jpg 16`, a file for each split."""
    lists = {split: _pairs(folder / f"{split}.txt") for split in ("train", "valid", "test")}
    tables = [make_table((str(folder / n) for n in rows), rows.values(), split=split) for split, rows in lists.items()]
    return pd.concat(tables, ignore_index=True)


def _pets(folder: Path) -> pd.DataFrame:
    """Its boxes are left out: they frame the head, not the animal, and the test photos have none."""
    files = {"trainval.txt": "train", "test.txt": "test"}
    splits = {name: split for file, split in files.items() for name in _pairs(folder / "annotations" / file)}
    paths = (str(folder / "images" / f"{name}.jpg") for name in splits)
    return make_table(paths, (name.rpartition("_")[0] for name in splits), split=splits.values())


def _dogs(folder: Path) -> pd.DataFrame:
    lists = {split: _mat(folder / f"{split}_list.mat")["file_list"] for split in ("train", "test")}
    splits = {name: split for split, names in lists.items() for name in np.atleast_1d(names)}
    photos = folder / ("Images" if (folder / "Images").is_dir() else "images/Images")
    return make_table((str(photos / n) for n in splits), (n.partition("/")[0] for n in splits), split=splits.values())


def _mat(file: Path) -> dict[str, Any]:
    return loadmat(file, simplify_cells=True)


_LAYOUTS: list[tuple[tuple[str, ...], str, Callable[[Path], pd.DataFrame]]] = [
    (("image_class_labels.txt", "images.txt"), "CUB-200-2011 or NABirds", _cub),
    (("images_variant_train.txt",), "FGVC-Aircraft", _aircraft),
    (("cars_annos.mat", "car_ims"), "Stanford Cars", _cars_in_one_folder),
    *(((mark,), "Stanford Cars", _cars) for mark in ("cars_meta.mat", "devkit/cars_meta.mat", "cars_annos.mat")),
    (("car_devkit", "cars_train"), "Stanford Cars", _cars),
    (("imagelabels.mat", "setid.mat"), "Oxford Flowers", _flowers),
    (("jpg", "train.txt", "valid.txt", "test.txt"), "Oxford Flowers", _flowers_in_lists),
    (("annotations/trainval.txt", "annotations/list.txt"), "Oxford Pets", _pets),
    *((("train_list.mat", "test_list.mat", mark), "Stanford Dogs", _dogs) for mark in ("Images", "images/Images")),
]
