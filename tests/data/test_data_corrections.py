"""The sheets that this package writes, read back: corrections, newly labelled photos and predictions. And ranks."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from fgvc_fast.data.sources import photo_table, read_source
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

NAMES = ["old/a/1.jpg", "old/a/2.jpg", "old/b/1.jpg", "old/b/2.jpg", "new/1.jpg", "new/2.jpg", "new/3.jpg"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path / "cache"))
    for name in NAMES:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def sheet(text, name="s.csv"):
    Path(name).write_text(text, encoding="utf-8-sig")
    return name


def read(data, **options):
    return read_source(data, DataOptions(**options))


def labels(source):
    return {Path(row.path).read_text(): row.label for row in source.table.itertuples()}


CORRECTED = {"old/a/1.jpg": "b", "old/a/2.jpg": "a", "old/b/1.jpg": "b"}


@pytest.mark.parametrize("data", ["old", "copy", "old.zip"])
@pytest.mark.parametrize("prefix", ["{cwd}/old/", "old/", "", "C:\\Users\\me\\birds\\"])
def test_corrections_follow_their_photos(data, prefix):
    shutil.copytree("old", "copy")
    shutil.make_archive("old", "zip", "old")
    prefix = prefix.format(cwd=Path.cwd())
    name = sheet(f"label,path,correction\na,{prefix}a/1.jpg,b\na,{prefix}a/2.jpg,\nb,{prefix}b/2.jpg, Drop\n")
    source = read(data, corrections=name)
    assert labels(source) == CORRECTED and not source.problems and Path(name).absolute() in source.files
    assert len(read(data).table) == 4


def test_corrections_in_a_workbook_over_embedded_photos():
    frame = pd.DataFrame({"image": [{"bytes": name.encode(), "path": None} for name in NAMES[:4]], "label": [*"aabb"]})
    pd.DataFrame({"path": read(frame).table.path, "correction": ["b", None, None, "drop"]}).to_excel("s.xlsx")
    assert labels(read(frame, corrections="s.xlsx")) == CORRECTED


def test_a_correction_never_lands_on_a_namesake():
    source = read("old", corrections=sheet("path,correction\nnew/1.jpg,b\ngone/2.jpg,b\n2.jpg,b\nnew/3.jpg,drop\n"))
    assert labels(source) == labels(read("old")) | {"new/1.jpg": "b"}
    assert [problem.reason.partition(",")[0] for problem in source.problems] == [
        "row 3 of s.csv matches no photo",
        "row 4 of s.csv matches several photos",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na/1.jpg,b\n", "path and correction"),
        ("path,correction\na/1.jpg,b\na/1.jpg,drop\n", "rows 2 and 3"),
    ],
)
def test_bad_corrections(text, message):
    with pytest.raises(InputError, match=message):
        read("old", corrections=sheet(text))


def test_a_filled_in_sheet_is_a_source_alone_or_with_others():
    name = sheet("path,suggested,probability,correction\nnew/1.jpg,a,0.5,c\nnew/2.jpg,a,0.5,\nnew/3.jpg,a,0.5,drop\n")
    assert labels(read(name)) == {"new/1.jpg": "c"} and not read(name).problems
    assert labels(read(["old", name])) == labels(read("old")) | {"new/1.jpg": "c"}
    table = sheet("path,Art,Ort,split\nold/a/1.jpg,a,x,train\nnew/1.jpg,a,y,test\n", "t.csv")
    joined = read([table, name], label_col="Art")
    assert labels(joined) == {"old/a/1.jpg": "a", "new/1.jpg": "c"} and joined.table.split.tolist() == ["train", "test"]
    with pytest.raises(InputError, match="no label in its column 'correction'"):
        read(sheet("path,suggested,probability,correction\nnew/1.jpg,a,0.5,\n"))


def test_ranks():
    text = "path,Art,family,genus\nnew/1.jpg,a,F,G\nnew/2.jpg,b,F,H\nnew/3.jpg,a,,{}\n"
    source = read(sheet(text.format("G")), ranks="genus,family")
    assert list(source.ranks.items()) == [("genus", {"a": "G", "b": "H"}), ("family", {"a": "F", "b": "F"})]
    with pytest.raises(InputError, match="Row 4 .* 'a' in the genus 'H', but row 2 in 'G'"):
        read(sheet(text.format("H")), ranks=["genus", "family"])
    mended = read("s.csv", ranks="genus,family", corrections=sheet("path,correction\nnew/3.jpg,b\n", "c.csv"))
    assert mended.ranks == source.ranks


@pytest.mark.parametrize(
    ("more", "written", "meant"),
    [
        (",score", ["'=a", "''-b", "'007", "'t Hooft"], ["=a", "'-b", "'007", "'t Hooft"]),
        ("", ["'=a", "'007", "'1.10", "'3-4", "'Mar 3", "'t Hooft"], ["=a", "007", "1.10", "3-4", "Mar 3", "'t Hooft"]),
    ],
)
def test_predictions_are_a_source(more, written, meant):
    rows = "".join(f"{NAMES[n]},{label},0.9,False,1,2,30,40,\n" for n, label in enumerate(written))
    table = read(sheet(f"path,label,confidence,unknown,x0,y0,x1,y1,error{more}\n{rows}")).table
    assert table.label.tolist() == meant and table.loc[0, ["x0", "y0", "x1", "y1"]].tolist() == [1, 2, 30, 40]


def test_a_table_for_prediction_keeps_every_row():
    found = [str(Path("new/2.jpg").absolute()), "", "", str(Path("new/1.jpg").absolute())]
    frame = pd.DataFrame({"path": ["new/2.jpg", None, "", "new/1.jpg"], "n": ["007", None, "x ", "1"]}, [5, 5, 2, 9])
    pd.testing.assert_frame_equal(photo_table(frame, DataOptions()), frame.assign(__photo__=found))
    frame.to_csv("t.csv", index=False)
    frame.to_excel("t.xlsx", index=False)
    frame.path.to_csv("one.csv", index=False)
    for name in ("t.csv", "t.xlsx", "one.csv"):
        rows = photo_table(name, DataOptions())
        assert rows["__photo__"].tolist() == found
        assert name == "one.csv" or rows.n.tolist() == ["007", "", "x ", "1"]
