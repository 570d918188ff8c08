"""What `predict` writes: its table, the rows kept when it is stopped, and the folders of `sort_into`."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from fgvc_fast import InputError, check, load
from fgvc_fast.inference.model import Model

JOURNAL = Path("found.csv.unfinished.csv")


@pytest.fixture
def model(trained):
    return load(trained.run_folder, device="cpu")


@pytest.fixture(autouse=True)
def photos(table, tmp_path, monkeypatch):
    """Sixteen photos in `new/`, in the working folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(table.parent / "photos" / "test", "new")
    return sorted(map(str, Path("new").rglob("*.jpg")))


@pytest.fixture
def passes(monkeypatch):
    """Counts the photos that go through a network, and presses Ctrl-C after `passes.most` of them."""
    forward = Model._predict

    def counted(self, batch, photo_of):
        if counted.photos >= counted.most:
            raise KeyboardInterrupt
        counted.photos += len(batch)
        return forward(self, batch, photo_of)

    counted.photos, counted.most = 0, 1000
    monkeypatch.setattr(Model, "_predict", counted)
    return counted


def interrupted(model, passes, **options):
    """Stop a prediction of `new/`, and give the number of rows that it kept."""
    passes.most = passes.photos + 12
    with pytest.raises(KeyboardInterrupt):
        model.predict("new", out="found.csv", batch_size=4, **options)
    passes.photos, passes.most = 0, 1000
    return len(pd.read_csv(JOURNAL))


@pytest.mark.parametrize("options", [{}, {"top_k": 3, "embeddings": True}])
def test_the_same_call_goes_on_from_the_rows_done(model, passes, photos, options):
    whole = model.predict("new", out="whole.csv", batch_size=4, **options)
    assert interrupted(model, passes, **options) == 12 and not Path("found.csv").exists()
    assert pd.read_csv(JOURNAL)[["path", "label"]].to_numpy().tolist() == whole[["path", "label"]][:12].values.tolist()
    model.predict("new", out="found.csv", batch_size=4, **options)
    assert passes.photos == 4 and Path("found.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert sorted(os.listdir()) == ["found.csv", "new", "whole.csv"]


@pytest.mark.parametrize(("change", "redone"), [("torn line", 5), ("photos", 5), ("model", 16), ("options", 16)])
def test_rows_are_not_kept_for_what_has_changed(model, passes, photos, change, redone):
    interrupted(model, passes)
    options = {"embeddings": change == "options"}
    if change == "torn line":
        os.truncate(JOURNAL, JOURNAL.stat().st_size - 9)
    elif change == "photos":
        shutil.copy(photos[-1], photos[0])
    elif change == "model":
        next(model.predictor.parameters()).mul_(2)
    found = model.predict("new", out="found.csv", **options)
    assert passes.photos == redone
    pd.testing.assert_frame_equal(found, model.predict("new", **options), atol=1e-3)


def test_a_bad_later_input_costs_no_row(model, passes):
    Path("bad.csv").write_bytes(b"\0\0\0")
    with pytest.raises(InputError, match="bad.csv"):
        model.predict(["new", "bad.csv"], out="found.csv")
    assert passes.photos == 0
    with pytest.raises(InputError, match="Cannot predict on int"):
        model.predict(["new", 7], out="found.csv")
    assert len(pd.read_csv(JOURNAL)) == 16
    assert len(model.predict("new", out="found.csv")) == passes.photos == 16


def test_another_runs_table_or_an_edited_one_needs_overwrite(model, photos):
    model.predict(photos[0], out="found.csv")
    model.predict(photos[1], out="found.csv")
    next(model.predictor.parameters()).mul_(2)
    with pytest.raises(InputError, match="--overwrite"):
        model.predict(photos[2], out="found.csv")
    assert pd.read_csv("found.csv").path.tolist() == [photos[1]]
    model.predict(photos[2], out="found.csv", overwrite=True)
    with pytest.raises(InputError, match="No photo could be read, so found.csv is left"):
        model.predict("gone.jpg", out="found.csv")
    assert pd.read_csv("found.csv").path.tolist() == [photos[2]]


@pytest.mark.parametrize("out", ["found.csv", "found.xlsx"])
def test_a_written_table_is_a_source_of_the_predicted_labels(model, photos, out):
    model.classes = ["007", "=7", "'7", "-x"]
    given = pd.DataFrame({"file": photos, "label": "mine"}, index=pd.RangeIndex(5, 21, name="label"))
    found = model.predict(given, out=out)
    assert check(out).classes == found.label.value_counts().to_dict()
    assert (pd.read_csv if out.endswith("csv") else pd.read_excel)(out).given_given_label.tolist() == list(range(5, 21))


def answering(model, monkeypatch, probabilities, unknown):
    """Make the model give these answers, one photo after another and then from the start again."""
    forward, done = Model._predict, []

    def call(self, batch, photo_of):
        rows = torch.arange(len(done), len(done) + len(batch)) % len(unknown)
        done.extend(rows)
        return forward(self, batch, photo_of)._replace(probabilities=probabilities[rows], unknown=unknown[rows])

    monkeypatch.setattr(Model, "_predict", call)


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*.jpg")}


def test_sorting_copies_each_photo_once_and_stays_in_its_folder(model, photos, monkeypatch):
    model.classes, before = ["../../up", "_Unsure", "F/A", "f_a"], tree("new")
    probabilities = torch.eye(4)[torch.arange(16) % 4]
    probabilities[14] = 0.25
    answering(model, monkeypatch, probabilities, torch.arange(16) == 15)
    folders = [["_._.._up", "_Unsure_2", "F_A_2", "f_a"][row % 4] for row in range(14)] + ["_unsure", "_unknown"]
    expected = {
        f"{name}/{Path(path).name}": Path(path).read_bytes() for name, path in zip(folders, photos, strict=True)
    }
    for _ in range(2):
        assert len(model.predict("new", sort_into="new/a")) == 16 and tree("new/a") == expected
    shutil.rmtree("new/a")
    assert tree("new") == before and os.listdir() == ["new"]


def test_sorting_keeps_namesakes_and_follows_no_link(model, photos, monkeypatch):
    answering(model, monkeypatch, torch.eye(4)[:1], torch.tensor([False]))
    namesakes = [shutil.copy(photo, Path(photo).with_name("a.jpg")) for photo in photos[::4]]
    Path("sorted/gold").mkdir(parents=True)
    Path("sorted/gold/a.jpg").write_text("mine")
    for _ in range(2):
        model.predict([*namesakes, "gone.jpg"], sort_into="sorted")
        assert sorted(tree("sorted").values()) == sorted([b"mine", *(path.read_bytes() for path in namesakes)])
    Path("sorted/ruby").symlink_to("../new")
    for folder, message in (("sorted", "is a file or a link"), ("new", "is also an input")):
        with pytest.raises(InputError, match=message):
            model.predict("new", sort_into=folder)
