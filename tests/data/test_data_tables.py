"""Label tables as people save them."""

import unicodedata
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fgvc_fast.data import cells
from fgvc_fast.data.sources import photo_paths, read_source
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

ROWS = [
    ("01.jpg", "007"),
    ("02.jpg", "7"),
    ("03.jpg", "NA"),
    ("04.jpg", "1.10"),
    ("05.jpg", "Mésange"),
    ("06.jpg", "7"),
]
EXPECTED = [(f"images/{name}", label) for name, label in ROWS]


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(*(path for path, _ in EXPECTED))


def text(header="path,label\n", row="{0},{1}\n"):
    return header + "".join(row.format(*cells, i=i, stem=cells[0][:2]) for i, cells in enumerate(ROWS))


def read(content, name="t.csv", **options):
    if isinstance(content, str | bytes):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        content = name
    return read_source(content, DataOptions(**options)).table


def pairs(table):
    return [(Path(row.path).relative_to(Path.cwd()).as_posix(), row.label) for row in table.itertuples()]


FORMS = {
    "plain": text(),
    "relative": text(row="./images/{0},{1}\n"),
    "semicolons, trailing": text("Filename;ClassId;\r\n", "{0};{1};\r\n"),
    "tabs": text().replace(",", "\t"),
    "bars": text().replace(",", "|"),
    "spaces": text("", "{0} {1}\n"),
    "sep line": "sep=;\n" + text().replace(",", ";"),
    "old Mac": text().replace("\n", "\r"),
    "BOM": text().encode("utf-8-sig"),
    "UTF-16": text().replace(",", "\t").encode("utf-16"),
    "Windows-1252": text().encode("cp1252"),
    "decomposed accent": unicodedata.normalize("NFD", text()),
    "padded": text(" PATH , Label \n", '{0} , "{1}\u00a0" \n'),
    "title": "Birds, spring\nExported:,today\n\n" + text("Bild,Art\n"),
    "title and no header": text("My birds\n"),
    "no header": text(""),
    "empty rows": text(row="{0},{1}\n,\n\n"),
    "footer": text() + "Total,\n",
    "repeated header": text().replace("04.jpg", "path,label\n04.jpg"),
    "other language": text("种类,文件\n", "{1},{0}\n"),
    "saved index": text(",Bild,Art\n", "{i},{0},{1}\n"),
    "index and no header": text("", "{i},{0},{1}\n"),
    "paths as index": text(",Art\n"),
    "extra columns": text("site,file,species,weight\n", "x,{0},{1},{i}0\n"),
    "remarks": text("Bild,Art,Remarks\n", "{0},{1},seen\n"),
    "Windows paths": text(row="C:\\Users\\me\\birds\\{0},{1}\n"),
    "paths of another computer": text(row="/home/me/images/{0},{1}\n"),
    "ids": text("id,breed\n", "{stem},{1}\n"),
    "ids and no header": text("", "{stem},{1}\n"),
    "upper case": text().replace(".jpg", ".JPG"),
    "a lone group column": text("path,group\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    assert pairs(read(FORMS[form])) == EXPECTED


def test_commas_in_labels_do_not_decide_the_separator():
    assert read("01.jpg;Gull, Herring\n02.jpg;Gull, Common\n").label.tolist() == ["Gull, Herring", "Gull, Common"]


def test_a_first_row_whose_photo_is_missing_is_no_header():
    assert pairs(read(text("99,7\n", "{stem},{1}\n"))) == [("99", "7"), *EXPECTED]


def test_one_hot():
    table = read("image_id,healthy,rust,age\n01,1,0,3\n02,0,1,9\n03,0,0,4\n04,0.0,1.0,4\n")
    assert table.label.tolist() == ["healthy", "rust", "", "rust"]


@pytest.mark.parametrize(
    ("header", "options", "corner"),
    [
        ("path,label,Set,group,xmin,ymin,xmax,ymax", {}, [30, 40.5]),
        ("path,label,split,Group ID,x,y,w,h", {}, [31, 42.5]),
        ("p,l,s,bird,a,b,c,d", {"group_col": "BIRD", "box_cols": "a,b,7,8"}, [30, 40.5]),
    ],
)
def test_split_group_and_box(header, options, corner):
    table = read(f'{header}\n01.jpg,a,Training,x,1,2,30,"40,5"\n02.jpg,b,VAL,,,,,\n', **options)
    assert table[["label", "split", "group"]].to_numpy().tolist() == [["a", "train", "x"], ["b", "valid", ""]]
    np.testing.assert_array_equal(table[["x0", "y0", "x1", "y1"]], [[1, 2, *corner], [np.nan] * 4])


def test_dataframe():
    frame = pd.DataFrame({"name": [Path("images/01.jpg"), "02.jpg", "03.jpg"], "y": [1, 2, None]}, index=[7, 3, 5])
    table = read(frame.assign(is_valid=[False, True, False]))
    assert pairs(table) == [("images/01.jpg", "1"), ("images/02.jpg", "2"), ("images/03.jpg", "")]
    assert table.split.tolist() == ["train", "valid", "train"]


def test_workbook():
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Birds")
    for row in [["Survey"], [], ["File", "Label"], *ROWS]:
        sheet.append(row)
    sheet["B4"], sheet["B5"], sheet["B7"] = 7, 7, 1.1
    sheet["B4"].number_format, sheet["B7"].number_format = "000", "0.00"
    book.save("t.xlsx")
    assert pairs(read(Path("t.xlsx"))) == EXPECTED
    book.copy_worksheet(sheet)
    book.save("t.xlsx")
    with pytest.raises(InputError, match="sheets 'Sheet', 'Birds', 'Birds Copy'.*--sheet"):
        read(Path("t.xlsx"))
    assert pairs(read(Path("t.xlsx"), sheet="birds")) == EXPECTED


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "t.csv is empty"),
        ("path,label\n", {}, "no rows below its header"),
        (b"\x89PNG\0\0\x01\xff\x81", {}, "is not text"),
        (text("path,genus,family\n", "{0},{1},x\n"), {}, r"--label-col \(label_col=\)(?s:.*)2: genus(?s:.*)3: family"),
        (text("path\n", "{0}\n"), {}, "no column of labels"),
        (text("path,observation_id\n"), {}, "no column of labels"),
        (text("path,split\n", "{0},train\n"), {}, "no column of labels"),
        (
            text("left,right,label\n", "{0},{0},{1}\n"),
            {},
            "more than one column that could name the photos.*--path-col",
        ),
        ("a,b\nx,y\nz,y\n", {}, "no column of photo names.*--root"),
        (text(), {"label_col": "kind"}, "no column 'kind'"),
        (text(), {"root": "nowhere"}, "nowhere, which is not a folder"),
        (text(), {"box_cols": "a,b"}, "four columns in --box-cols"),
        (text() + "07.jpg,Gull, Herring\n", {}, "row 8 has more cells than the header"),
        (text().replace("NA", '"NA'), {}, "row 4 has a stray or unclosed quote"),
        ("path,label,split\n01.jpg,a,train\n02.jpg,b,tarin\n", {}, "row 3 has 'tarin' in column 'split'"),
        ("path;label;x0;y0;x1;y1\n01.jpg;a;1,5;2;1.250;9\n", {}, "row 2 has '1.250' in column 'x1'"),
        ("path,a,b\n01.jpg,1,0\n02.jpg,0,1\n03.jpg,1,1\n", {}, "row 4 marks more than one class"),
    ],
)
def test_refusals_name_the_cause(content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_limits(monkeypatch):
    monkeypatch.setattr(cells, "MAX_ROWS", 5)
    with pytest.raises(InputError, match="limit of 5 rows"):
        read(text())
    pd.DataFrame({"path": ["a" * 30_000 + ".jpg"]}).to_excel("t.xlsx")
    monkeypatch.setattr(cells, "MAX_TABLE_BYTES", 2 * Path("t.xlsx").stat().st_size)
    with pytest.raises(InputError, match="t.xlsx holds .* and the limit is"):
        read(Path("t.xlsx"))


@pytest.mark.parametrize("prefix", ["", "D:\\old\\"])
def test_a_missing_photo_is_not_replaced_by_a_namesake(prefix):
    touch("a/1.jpg", "b/1.jpg", "b/2.jpg", "b/3.jpg")
    names = ["a/1.jpg", "a/2.jpg", "a/3.jpg", "b/1.jpg", "b/2.jpg", "gone/1.jpg"]
    table = read("".join(f"{prefix}{name},x\n" for name in names))
    found = pairs(table[table.path.map(lambda path: Path(path).exists())])
    assert found == [("a/1.jpg", "x"), ("b/1.jpg", "x"), ("b/2.jpg", "x")]


def test_namesakes_are_told_apart_by_label_or_by_the_tables_name():
    touch("cat/1.png", "dog/1.png", "train_images/2.png", "test_images/2.png")
    assert pairs(read("1.png,cat\n1.png,dog\n")) == [("cat/1.png", "cat"), ("dog/1.png", "dog")]
    assert pairs(read("2.png,x\n", "train.csv")) == [("train_images/2.png", "x")]
    with pytest.raises(InputError, match="names '2.png', which could be .*test_images.* or .*train_images.*--root"):
        read("2.png,x\n")
    assert pairs(read("2.png,x\n", root="test_images")) == [("test_images/2.png", "x")]


@pytest.mark.parametrize("header", ["", "path\n", "Datei\n"])
def test_paths_for_prediction_need_no_labels(header, tmp_path):
    Path("t.txt").write_text(f"{header}02.jpg\nmy lost photo.jpg\n01.jpg\n")
    expected = [str(tmp_path / name) for name in ("images/02.jpg", "my lost photo.jpg", "images/01.jpg")]
    assert list(photo_paths("t.txt", DataOptions())) == expected
    assert list(photo_paths(pd.DataFrame({"f": expected}), DataOptions())) == expected
