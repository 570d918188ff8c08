"""Verification, problems and splitting."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from fgvc_fast.data.copies import Seen
from fgvc_fast.data.images import content_digest, read_view
from fgvc_fast.data.prepare import Problem, at_side, prepare, with_fitted
from fgvc_fast.data.rows import make_table
from fgvc_fast.data.sources import Source
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path / "cache"))


def photos(counts, size=(8, 8)):
    """Distinct photos, as many as asked in each folder under d/."""
    for name, count in counts.items():
        Path("d", name).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            colour = tuple(hashlib.md5(f"{name}{i}".encode()).digest()[:3])
            Image.new("RGB", size, colour).save(f"d/{name}/{i}.png")


def counts(result):
    return result.table.groupby(["split", "label"]).size().to_dict()


def problems(result):
    return [str(problem).replace(f"{Path.cwd() / 'd'}/", "") for problem in result.problems]


def test_a_fifth_of_each_class_is_held_out_and_nothing_is_written():
    photos({"b": 20, "a": 5})
    before = sorted(Path("d").rglob("*"))
    result = prepare("d")
    assert counts(result) == {("train", "a"): 4, ("train", "b"): 16, ("valid", "a"): 1, ("valid", "b"): 4}
    assert result.summary() == "25 photos in 2 classes (20 train, 5 valid)"
    assert (result.name, result.folder, result.classes, result.problems) == ("d", Path.cwd() / "d", ["a", "b"], [])
    assert result.table.digest[0] == hashlib.sha256(Path("d/a/0.png").read_bytes()).hexdigest()
    assert sorted(Path("d").rglob("*")) == before
    assert set(prepare("d", make_split=False).table.split) == {""}


def test_the_split_follows_the_seed_not_the_place_or_the_row_order():
    photos({"a": 20, "b": 20})
    first = prepare("d").table
    shutil.copytree("d", "elsewhere")
    for same in ("elsewhere", first[["path", "label"]][::-1]):
        assert prepare(same).table.drop(columns="path").equals(first.drop(columns="path"))
    assert not prepare("d", seed=1).table.split.equals(first.split)


def test_valid_comes_from_train_whatever_the_test_labels_are():
    photos({"train/a": 10, "train/b": 10, "test/b": 2})
    for i in range(9):
        shutil.copy(f"d/train/a/{i}.png", f"d/test/b/copy{i}.png")
    first = prepare("d").table
    valid = first.path[first.split == "valid"].tolist()
    assert len(valid) == 2 and valid[0].endswith("9.png")  # the one photo of its class that test lacks
    Path("d/test/b").rename("d/test/a")
    second = prepare("d").table
    assert second.path[second.split == "valid"].tolist() == valid


def test_scoring_keeps_the_first_split_given():
    photos({"train/a": 2, "train/b": 2, "valid/c": 3, "test": 2})
    Path("d/train/a/0.png").write_bytes(b"")
    result = prepare("d", make_split=False, splits=("test", "valid"))
    assert counts(result) == {("valid", "c"): 3}
    assert problems(result) == ["test/0.png: 2 test photos have no label, and are not used"]
    assert len(prepare("d/valid", make_split=False, splits=("test", "valid")).table) == 3


def test_a_few_bad_files_are_skipped_and_many_stop_the_run():
    photos({"a": 10, "b": 10})
    table = prepare("d").table[["path", "label"]]
    Path("d/a/0.png").unlink()
    Path("d/a/1.png").write_bytes(b"")
    Path("d/a/2.png").write_bytes(Path("d/a/2.png").read_bytes()[:45])
    result = prepare(table)
    assert (len(result.table), result.skipped) == (17, 3)
    assert problems(result)[:2] == ["a/0.png: missing file (row 1)", "a/1.png: empty file (row 2)"]
    assert problems(result)[2].startswith("a/2.png: truncated")
    for i in range(8):
        Path(f"d/b/{i}.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"11 of 20 photos cannot be read(?s:.*)1.png: empty file(?s:.*)and 6 more"):
        prepare(table)
    lenient = prepare(table, strict=False)
    assert (lenient.skipped, lenient.trainable, result.trainable) == (11, False, True)


def test_problems_of_a_given_split():
    photos({"train/a": 3, "train/b": 3, "train/one": 1, "valid/a": 1, "valid/new": 1, "test/a": 1, "test/odd": 1})
    shutil.copy("d/train/a/0.png", "d/valid/a/copy.png")
    shutil.copy("d/train/a/1.png", "d/train/b/copy.png")
    result = prepare("d")
    assert problems(result) == [
        "train/b/copy.png: two labels: 'b' here, 'a' as train/a/1.png",
        "valid/a/copy.png: duplicate: this valid photo is identical to the train photo train/a/0.png",
        "train/one/0.png: class 'one' has only one photo: it is trained on, but not validated",
        "test/odd/0.png: class 'odd' has no training photo: this test photo cannot be got right",
        "valid/new/0.png: class 'new' has no training photo: it is left out of valid",
    ]
    assert result.summary() == "11 photos in 3 classes (8 train, 1 valid, 2 test), 2 skipped"


def test_problems_of_a_table():
    photos({"x": 9})
    labels = ["rust", "rust", "scab", "scab", "rust scab", "rust scab", "Rust", "Rust", "", "rust"]
    frame = pd.DataFrame({"path": [f"d/x/{i % 9}.png" for i in range(10)], "label": labels, "group": "one"})
    assert problems(prepare(frame.assign(split=["train"] * 7 + ["valid", "train", "train"]))) == [
        "x/0.png: listed twice (row 10)",
        "x/8.png: no label (row 9)",
        "x/4.png: 'rust scab' looks like several labels, and is taken as one class of its own (row 5)",
        "x/6.png: 'Rust' and 'rust' are taken as two classes (row 7)",
        "x/7.png: group 'one' is in both train and valid (row 8)",
    ]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"a": 5}, "found only the class 'a'"),
        ({"test/a": 2, "test/b": 2}, "no usable training photo"),
        ({"a": 1, "b": 1}, "no photo can be held out"),
        ({"train/a": 2, "train/b": 2, "valid/c": 2}, "a class that train lacks"),
    ],
)
def test_what_cannot_be_trained_on(layout, message):
    photos(layout)
    with pytest.raises(InputError, match=message):
        prepare("d")
    assert message in prepare("d", strict=False).problems[-1].reason


def test_what_the_reader_found_is_passed_on_and_a_refusal_fits_a_screen(capsys):
    photos({"a": 2, "b": 2})
    table = prepare("d").table
    extras = {"problems": [Problem("x", "odd")], "notes": ["grouped"], "ranks": {"genus": {}}, "files": [Path("t.csv")]}
    result = prepare(Source("s", None, make_table(table.path, table.label), **extras))
    assert [result.problems, result.ranks, result.files] == [extras[name] for name in ("problems", "ranks", "files")]
    assert capsys.readouterr().err == "grouped\n" and result.table.equals(table)
    with pytest.raises(InputError, match="40 of 40 photos") as error:
        prepare(Source("s", None, make_table([f"{i}" * 50_000 for i in range(40)], "ab" * 20)))
    assert len(str(error.value)) < 1500


def test_no_usable_photo_is_a_list_of_problems_for_check():
    Path("1.jpg").touch(), Path("2.jpg").touch()
    result = prepare(pd.DataFrame({"path": ["1.jpg", "2.jpg"], "label": ["a", "b"]}), strict=False)
    assert result.summary() == "0 photos in 0 classes, 2 skipped"
    assert prepare(pd.DataFrame({"path": ["1.jpg"], "label": [""]}), strict=False).skipped == 1


@pytest.mark.parametrize(("photo", "size", "side"), [((8, 8), 336, 64), ((400, 100), 336, 208), ((400, 400), 100, 208)])
def test_side(photo, size, side):
    photos({"a": 2, "b": 2}, photo)
    assert prepare("d", size=size).side == at_side(prepare("d", size=16), size).side == side


@pytest.mark.parametrize("fractions", [False, True])
def test_boxes_are_in_the_pixels_that_a_viewer_shows(fractions):
    stored, rows = Image.new("L", (80, 40)), []
    stored.paste(255, (10, 4, 30, 12))
    for orientation in range(1, 9):
        stored.getexif()[0x0112] = orientation
        stored.save(f"{orientation}.png", exif=stored.getexif())
        shown = ImageOps.exif_transpose(stored)
        rows.append(
            (f"{orientation}.png", orientation % 2, *np.divide(shown.getbbox(), shown.size * 2 if fractions else 1))
        )
    table = prepare(pd.DataFrame(rows, columns=["f", "label", "x0", "y0", "x1", "y1"]), make_split=False).table
    assert len(table) == 8
    for row in table.itertuples():
        y, x = np.nonzero(read_view(row.path, 80).pixels[..., 0] > 127)
        assert np.allclose(
            np.array([row.x0, row.y0, row.x1, row.y1]) * 80, [x.min(), y.min(), x.max() + 1, y.max() + 1]
        )
        assert (row.width, row.height) == ((40, 80) if Path(row.path).stem >= "5" else (80, 40))


def test_boxes_are_clipped_to_the_trimmed_photo():
    photos({"images": 2}, (100, 70))
    for i in range(2):
        Path(f"d/images/{i}.png").rename(f"d/images/{i}.jpg")
    Path("d/images_variant_train.txt").write_text("0 a\n1 b\n")
    Path("d/images_box.txt").write_text("0 11 26 150 60\n1 1 55 9 60\n")
    result = prepare("d", make_split=False)
    np.testing.assert_allclose(result.table[["x0", "y0", "x1", "y1"]], [[0.1, 0.5, 1, 1], [np.nan] * 4])
    assert "outside the photo" in result.problems[0].reason


def test_valid_pct_sets_the_size_and_is_refused_beside_a_given_split():
    photos({"train/a": 10, "train/b": 20})
    assert counts(prepare("d/train", DataOptions(valid_pct=0.3)))["valid", "b"] == 6
    photos({"valid/a": 1})
    with pytest.raises(InputError, match="own valid split. Leave out --valid-pct"):
        prepare("d", DataOptions(valid_pct=0.3))


def valid_of(result):
    return set(result.table.digest[result.table.split == "valid"])


def test_renaming_photos_and_adding_a_class_move_nothing():
    photos({"a": 13, "b": 9})
    before = valid_of(prepare("d"))
    for path in list(Path("d").rglob("*.png")):
        path.rename(path.with_stem(f"x{99 - int(path.stem)}"))
    photos({"c": 10})
    after = valid_of(prepare("d"))
    assert before < after and len(after - before) == 2


def test_fitted_photos_stay_in_training_and_one_new_class_is_enough():
    photos({"a": 10, "b": 10})
    first = prepare("d")
    fitted = Seen.of(first.table[first.table.split == "train"])
    photos({"c": 10})
    assert valid_of(first) < valid_of(prepare("d", fitted=fitted))
    again = prepare("d", seed=1, fitted=fitted)
    assert not valid_of(again) & fitted.digests and len(again.table) == 30
    assert again.table.equals(with_fitted(prepare("d", seed=1), fitted).table)
    everything = Seen.of(again.table)
    alone = prepare(again.table.loc[again.table.label == "c", ["path", "label"]], fitted=everything)
    assert counts(alone) == {("train", "c"): 10}


def test_fitted_photos_leave_a_given_valid_split():
    photos({"train/a": 2, "train/b": 2, "valid/a": 2})
    result = prepare("d", fitted=Seen.from_digests([content_digest("d/valid/a/0.png")]))
    assert result.summary() == "5 photos in 2 classes (4 train, 1 valid), 1 skipped"
    assert problems(result)[0].startswith("valid/a/0.png: the run to start from was fitted on this photo")
