"""Folders and benchmark layouts."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from fgvc_fast.data.catalog import read_catalog
from fgvc_fast.data.sources import photo_paths, read_source
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path / "cache"))


def write(files):
    for name in files:
        path = Path("d", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = files[name] if isinstance(files, dict) else ""
        savemat(path, content) if isinstance(content, dict) else path.write_text(content)


def rows(*more):
    table = read_source("d", DataOptions()).table
    table["path"] = [Path(path).relative_to(Path.cwd() / "d").as_posix() for path in table.path]
    return table[["path", "label", "split", *more]].to_numpy().tolist()


FOLDERS = {
    "classes": [["a/deep/er/1.JPG", "a", ""], ["b/1.png", "b", ""], ["loose.jpg", "", ""]],
    "a class called train": [["bus/1.jpg", "bus", ""], ["train/steam/1.jpg", "train", ""]],
    "wrapped": [["birds/a/1.jpg", "a", ""], ["birds/b/1.jpg", "b", ""]],
    "splits": [["Train/a/1.jpg", "a", "train"], ["Train/b/1.jpg", "b", "train"], ["val/a/1.jpg", "a", "valid"]],
    "doubled": [["train/train/a/1.jpg", "a", "train"], ["train/train/b/1.jpg", "b", "train"]],
    "unlabelled test": [["test/1.jpg", "", "test"], ["train/a/1.jpg", "a", "train"], ["train/b/1.jpg", "b", "train"]],
    "dummy class": [["test/x/1.jpg", "", "test"], ["train/a/1.jpg", "a", "train"], ["train/b/1.jpg", "b", "train"]],
}


@pytest.mark.parametrize("name", FOLDERS)
def test_folders(name):
    paths = [path for path, *_ in FOLDERS[name]]
    write([*paths, ".DS_Store", "__MACOSX/a/1.jpg", "a/.ipynb_checkpoints/1.jpg", "a/._1.jpg", "a/Thumbs.db"])
    Path("d/a/loop").symlink_to("..")
    assert rows() == FOLDERS[name]
    assert list(photo_paths("d", DataOptions())) == [str(Path("d", path)) for path in paths]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_names_that_are_not_utf8():
    write(["a/1.jpg", "b/1.jpg", "b/\udcfc.jpg"])
    source = read_source("d", DataOptions())
    assert len(source.table) == 2 and "1 photos, such as 'b/\\udcfc.jpg'" in source.problems[0].reason


def test_a_folder_without_classes_is_read_by_its_table():
    write({"train_images/1.jpg": "", "test_images/2.jpg": "", "train.csv": "id,y\n1,a\n", "sample_submission.csv": ""})
    assert rows() == [["train_images/1.jpg", "a", ""]]


@pytest.mark.parametrize(
    ("files", "data", "options", "message"),
    [
        ([], "birds", {}, "birds does not exist.*cub, cars, aircraft, flowers, pets"),
        (["notes.md"], "d", {}, "holds no photos"),
        (["1.jpg"], "d", {}, "photos but no labels"),
        (["a.csv", "b.csv"], "d", {}, "tables a.csv, b.csv"),
        (["a.zip"], "d/a.zip", {}, "a.zip cannot be unpacked"),
        (["a/1.jpg", "b/1.jpg"], "d", {"group_col": "x"}, r"--group-col \(group_col=\) is for a table"),
        (["images.txt", "image_class_labels.txt"], "d", {}, "looks like CUB-200-2011.*classes.txt"),
        (["cars_annos.mat", "cars_train/00001.jpg"], "d", {}, "lacks cars_meta.mat and cars_train_annos.mat"),
    ],
)
def test_refusals(files, data, options, message):
    write(files)
    with pytest.raises(InputError, match=message):
        read_source(data, DataOptions(**options))


CUB = {
    "CUB_200_2011/images.txt": "1 001.A/x.jpg\n2 002.B/y.jpg\n",
    "CUB_200_2011/classes.txt": "1 001.A\n2 002.B\n",
    "CUB_200_2011/image_class_labels.txt": "2 2\n1 1\n",
    "CUB_200_2011/train_test_split.txt": "1 0\n2 1\n",
    "CUB_200_2011/bounding_boxes.txt": "1 1.0 2.0 10.0 20.0\n2 5.0 5.0 1.0 1.0\n",
}


def test_cub():
    write(CUB)
    assert rows("x0", "y0", "x1", "y1") == [
        ["CUB_200_2011/images/001.A/x.jpg", "001.A", "test", 1, 2, 11, 22],
        ["CUB_200_2011/images/002.B/y.jpg", "002.B", "train", 5, 5, 6, 6],
    ]


def test_aircraft():
    write({"data/images_variant_train.txt": "0012 F/A-18\n", "data/images_variant_val.txt": "0034 Cessna 172\n"})
    write({"data/images_box.txt": "0034 1 1 8 9\n0012 3 4 50 60\n"})
    assert rows("trim", "x0", "y0", "x1", "y1") == [
        ["data/images/0012.jpg", "F/A-18", "train", 20, 2, 3, 50, 60],
        ["data/images/0034.jpg", "Cessna 172", "valid", 20, 0, 0, 8, 9],
    ]


def cars(*more, rows):
    fields = [(name, object) for name in ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", *more)]
    return {"annotations": np.array([(1, 2, 30, 40, *row) for row in rows], fields)}


CAR_NAMES = {"class_names": np.array(["Audi TT", "Ram C/V"], object)}


def test_cars_go_by_the_devkit_where_the_photos_have_its_numbers():
    write(["stanford-cars/cars_annos.mat", "stanford-cars/cars_train/1.jpg", "stanford-cars/cars_test/1.jpg"])
    write(
        {
            "devkit/cars_meta.mat": CAR_NAMES,
            "devkit/cars_train_annos.mat": cars("fname", rows=[(2, "1.jpg"), (1, "2.jpg")]),
            "cars_test_annos_withlabels.mat": cars("fname", rows=[(1, "1.jpg"), (1, "2.jpg")]),
        }
    )
    assert rows("x0", "y1")[::2] == [
        ["stanford-cars/cars_train/1.jpg", "Ram C/V", "train", 0, 40],
        ["stanford-cars/cars_test/1.jpg", "Audi TT", "test", 0, 40],
    ]


def test_cars_in_one_folder():
    annotations = cars("relative_im_path", "test", rows=[(1, "car_ims/1.jpg", 0), (2, "car_ims/2.jpg", 1)])
    write({"car_ims/1.jpg": "", "cars_annos.mat": annotations | CAR_NAMES})
    assert rows() == [["car_ims/1.jpg", "Audi TT", "train"], ["car_ims/2.jpg", "Ram C/V", "test"]]


@pytest.mark.parametrize(
    "files",
    [
        {"imagelabels.mat": {"labels": [77, 5, 9]}, "setid.mat": {"trnid": [3], "valid": [1], "tstid": [2]}},
        {
            "jpg/x": "",
            "train.txt": "jpg/image_00003.jpg 9",
            "valid.txt": "jpg/image_00001.jpg 77",
            "test.txt": "jpg/image_00002.jpg 5",
        },
    ],
)
def test_flowers(files):
    write(files)
    assert rows() == [
        ["jpg/image_00003.jpg", "9", "train"],
        ["jpg/image_00001.jpg", "77", "valid"],
        ["jpg/image_00002.jpg", "5", "test"],
    ]


def test_pets():
    write(["annotations/list.txt"])
    write({"annotations/trainval.txt": "great_pyrenees_10 16 2 10\n", "annotations/test.txt": "Bengal_2 6 1 2\n"})
    assert rows() == [
        ["images/great_pyrenees_10.jpg", "great_pyrenees", "train"],
        ["images/Bengal_2.jpg", "Bengal", "test"],
    ]


def test_the_catalog_is_the_top_level_file():
    catalog = read_catalog()
    assert catalog.equals(pd.read_csv(Path(__file__).parents[2] / "datasets.csv", keep_default_na=False))
    assert catalog.set_index("name").loc["cub", ["classes", "train", "test"]].tolist() == [200, 5994, 5794]
    assert catalog.url.str.count("https://").equals(catalog.checksum.str.count(":"))


def test_reading_data_imports_no_deep_learning_library():
    script = "import sys, fgvc_fast.data.prepare; print({'torch', 'fastai', 'albumentations'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
