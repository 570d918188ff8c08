"""Verification, problems and splitting."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fgvc_fast.data.images import read_view
from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.split import choose_valid
from fgvc_fast.errors import InputError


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
        Path(f"d/b/{i}.png").unlink()
    with pytest.raises(InputError, match=r"11 of 20 photos cannot be read(?s:.*)7.png: missing file"):
        prepare(table)
    assert prepare(table, strict=False).skipped == 11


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


def test_no_usable_photo_is_a_list_of_problems_for_check():
    result = prepare(pd.DataFrame({"path": ["1.jpg", "2.jpg"], "label": ["a", "b"]}), strict=False)
    assert result.summary() == "0 photos in 0 classes, 2 skipped"
    assert prepare(pd.DataFrame({"path": ["1.jpg"], "label": [""]}), strict=False).skipped == 1


@pytest.mark.parametrize(("photo", "size", "side"), [((8, 8), 336, 64), ((400, 100), 336, 208), ((400, 400), 100, 208)])
def test_side(photo, size, side):
    photos({"a": 2, "b": 2}, photo)
    assert prepare("d", size=size).side == side


@pytest.mark.parametrize("box", [(10, 4, 30, 12), (0.125, 0.1, 0.375, 0.3)])
def test_boxes_follow_the_rotation(box):
    stored = Image.new("L", (80, 40))
    stored.paste(255, (10, 4, 30, 12))
    for orientation in range(1, 9):
        stored.getexif()[0x0112] = orientation
        stored.save(f"{orientation}.png", exif=stored.getexif())
    frame = pd.DataFrame(
        [(f"{i}.png", i % 2, *box) for i in range(1, 9)], columns=["f", "label", "x0", "y0", "x1", "y1"]
    )
    for row in prepare(frame).table.itertuples():
        y, x = np.nonzero(read_view(row.path, 80).pixels[..., 0] > 127)
        assert np.allclose(
            np.array([row.x0, row.y0, row.x1, row.y1]) * 80, [x.min(), y.min(), x.max() + 1, y.max() + 1]
        )


def test_boxes_are_clipped_to_the_trimmed_photo():
    photos({"images": 2}, (100, 70))
    for i in range(2):
        Path(f"d/images/{i}.png").rename(f"d/images/{i}.jpg")
    Path("d/images_variant_train.txt").write_text("0 a\n1 b\n")
    Path("d/images_box.txt").write_text("0 11 26 150 60\n1 1 55 9 60\n")
    result = prepare("d", make_split=False)
    np.testing.assert_allclose(result.table[["x0", "y0", "x1", "y1"]], [[0.1, 0.5, 1, 1], [np.nan] * 4])
    assert "outside the photo" in result.problems[0].reason


def held_out(labels, digests=None, groups="", seed=0):
    table = pd.DataFrame(
        {"label": labels, "digest": range(len(labels)) if digests is None else digests, "group": groups}
    )
    return table.assign(valid=choose_valid(table, 0.2, seed, np.zeros(len(table), bool)))


@pytest.mark.parametrize("seed", range(10))
def test_copies_and_groups_stay_together_and_every_class_is_trained(seed):
    rng = np.random.default_rng(seed)
    groups = np.where(rng.random(300) < 0.5, rng.integers(0, 60, 300).astype(str), "")
    table = held_out(rng.zipf(1.5, 300) % 40, rng.integers(0, 900, 300), groups, seed)
    assert table.groupby("digest").valid.nunique().max() == 1
    assert table[table.group != ""].groupby("group").valid.nunique().max() == 1
    assert set(table.label[~table.valid]) == set(table.label)
    assert 50 <= table.valid.sum() <= 75


def test_groups_larger_than_the_quota_still_give_a_fifth():
    table = held_out(np.arange(200) // 20, groups=(np.arange(200) // 10).astype(str))
    assert table[table.valid].label.value_counts().tolist() == [10] * 4


def test_valid_is_capped():
    table = held_out(np.arange(50_000) % 1000)
    assert table[table.valid].label.value_counts().tolist() == [5] * 1000
