"""Mending labels, labelling more and comparing runs, from one model to the next."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import TINY
from helpers import tiny_run
from PIL import Image
from scipy.stats import binomtest
from tiny_backbones import tiny_name

import fgvc_fast
from fgvc_fast import InputError, Report, check, compare, evaluate, fine_tune, load, next_photos, review
from fgvc_fast.cli import main
from fgvc_fast.features import extractor
from fgvc_fast.report.comparison import judge

COLOURS = ["red", "green", "=blue"]
PLAIN = TINY | {"preset": "plain", "epochs": 0, "size": 64}
FLIPPED = (4, 17, 50)  # the last is a test photo


def draw(folder, numbers):
    """Noise of the colour that each number stands for."""
    folder.mkdir(exist_ok=True)
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 75, (8, 8, 3), np.uint8)
        pixels[..., number % 3] += 180
        Image.fromarray(pixels).resize((64, 64)).save(folder / f"{number}.png")
    return [str(folder / f"{number}.png") for number in numbers]


def colour_of(path):
    return COLOURS[np.asarray(Image.open(path)).mean((0, 1)).argmax()]


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    labels = [COLOURS[(number + (number in FLIPPED)) % 3] for number in range(60)]
    paths = draw(tmp_path_factory.mktemp("colours"), range(60))
    return pd.DataFrame({"path": paths, "label": labels, "split": ["train"] * 45 + ["test"] * 15})


@pytest.fixture(scope="module")
def learn(noisy, tmp_path_factory):
    return fine_tune(noisy, out=tmp_path_factory.mktemp("run"), **PLAIN)


@pytest.fixture
def embedded(monkeypatch):
    """The paths of the photos that go through a network for their features."""
    paths, view = [], extractor.cached_view
    monkeypatch.setattr(extractor, "cached_view", lambda cache, photo: paths.append(photo.path) or view(cache, photo))
    return paths


def fill_in(file):
    sheet = pd.read_csv(file)
    assert sheet.correction.isna().all()
    sheet.assign(correction=sheet.path.map(colour_of)).to_csv(file, index=False)


def test_a_filled_in_review_mends_the_labels_and_is_kept(learn, noisy, tmp_path):
    noisy.to_csv(data := tmp_path / "labels.csv", index=False)
    command = ["review", str(learn.run_folder), str(data), "--out", str(out := tmp_path / "suspects.csv")]
    assert main(command) == 0 and main(command) == 0
    assert out.read_text("utf-8-sig").startswith("path,label,suggested,probability,correction\n")
    sheet = review(learn, noisy)
    assert len(sheet) == 5 and set(sheet.path[:2]) == set(noisy.path[[4, 17]])  # the top tenth, and no test photo
    assert sheet.suggested.tolist() == sheet.path.map(colour_of).tolist()
    assert pd.read_csv(out).path.tolist() == sheet.path.tolist() and len(review(learn, noisy, count=99)) == 45

    fill_in(out)
    mended = fine_tune(data, corrections=out, out=tmp_path / "mended", **PLAIN)
    assert all(photo.label == colour_of(photo) for photo in [*mended.dls.train.items, *mended.dls.valid.items])
    again = review(mended, data, corrections=out)
    assert (again.label == again.suggested).all() and check(out).images == 5
    filled = out.read_bytes()
    with pytest.raises(InputError, match="holds 5 corrections, and is never overwritten"):
        review(learn, noisy, out=out, overwrite=True)
    assert out.read_bytes() == filled


def test_a_few_new_photos_are_judged_by_the_runs_own(learn, tmp_path):
    batch = pd.DataFrame({"path": draw(tmp_path, [300, 301]), "label": ["red", "red"]})
    assert review(learn, batch)[["path", "suggested"]].values.tolist() == [[batch.path[1], "green"]]


def test_the_next_photos_are_new_and_their_sheet_trains(learn, noisy, tmp_path):
    new = draw(pool := tmp_path / "pool", range(100, 112))
    shutil.copy(new[0], pool / "copy.png")
    (pool / "broken.jpg").write_text("no photo")
    for number, photo in enumerate([learn.dls.train.items[0], learn.dls.valid.items[0]]):
        shutil.copy(photo, pool / f"known_{number}.png")
    everything = fgvc_fast.next(learn, pool, count=50)
    assert list(everything) == ["path", "suggested", "probability", "correction"] and "next" not in fgvc_fast.__all__
    assert sorted(everything.path.replace(str(pool / "copy.png"), new[0])) == new
    assert everything.suggested.tolist() == load(learn.run_folder).predict(everything.path).label.tolist()
    archive = shutil.make_archive(tmp_path / "pool", "zip", pool)
    assert len(next_photos(learn, archive)) == len(next_photos(learn, pd.DataFrame({"path": new}))) == 12

    assert main(["next", str(learn.run_folder), str(pool), "--count", "6", "--out", str(tmp_path / "next.csv")]) == 0
    assert pd.read_csv(out := tmp_path / "next.csv").path.tolist() == everything.path[:6].tolist()
    fill_in(out)
    more = fine_tune([noisy, out], out=tmp_path / "more", **PLAIN)
    assert more.dls.train.n + more.dls.valid.n == 51
    assert set(next_photos(more, pool).path) == set(everything.path[6:])


def test_a_run_without_a_bank_can_pick(learn, tmp_path):
    model = load(learn.run_folder)
    model.saved.bank = None
    assert next_photos(model, draw(tmp_path, range(200, 206)), count=4).path.nunique() == 4


def test_the_paired_test_is_mcnemars_and_allows_for_every_pair():
    photo = pd.Series(range(100))
    correct = {"near": (photo >= 10) | (photo < 1), "best": photo.between(6, 97), "far": photo >= 25}
    table = judge(correct, photo)
    assert table.accuracy.tolist() == pytest.approx([0.91, 0.92, 0.75])
    assert table.p_value["far"] == pytest.approx(3 * binomtest(2, 21).pvalue) and table.p_value["near"] == 1
    assert table.verdict.tolist() == ["within noise of best", "within noise of near", "worse than best"]
    del correct["near"]
    assert judge(correct, photo).verdict["best"] == "better than far"


def test_runs_are_compared_on_photos_that_none_was_fitted_on(learn, noisy, tmp_path, capsys):
    muddled = noisy[30:].drop(columns="split").assign(label=lambda rows: np.roll(rows.label, 1))[:18]
    worse = fine_tune(muddled, out=tmp_path / "worse", **PLAIN)
    unseen = noisy[45:][~noisy.path[45:].isin([photo.path for photo in worse.dls.train.items])]
    table = compare({"worse": worse, "first": load(learn.run_folder)}, noisy, out=tmp_path / "both.csv")
    assert table.images.tolist() == [len(unseen)] * 2 and len(unseen) < 15 and (table.ms_per_photo > 0).all()
    figures = [evaluate(run, unseen) for run in (worse, learn)]
    for name in ("accuracy", "accuracy_low", "accuracy_high"):
        assert table[name].tolist() == pytest.approx([each[name] for each in figures])
    assert pd.read_csv(tmp_path / "both.csv").verdict.tolist() == ["worse than first", "better than worse"]

    noisy.to_csv(tmp_path / "labels.csv", index=False)
    command = ["compare", *map(str, (worse.run_folder, learn.run_folder, tmp_path / "labels.csv"))]
    capsys.readouterr()
    assert main([*command, "--json"]) == 0
    assert [row["p_value"] for row in json.loads(capsys.readouterr().out)] == [table.p_value[0], None]
    assert main(command) == 0 and f"worse than {learn.run_folder}\n  accuracy" in capsys.readouterr().out


@pytest.mark.parametrize("settings", [{"epochs": 0}, {"epochs": 1}, {"preset": "cpu", "tuned_blocks": 1}], ids=str)
def test_report_and_review_embed_no_training_photo_again(settings, table, tmp_path, embedded, monkeypatch):
    backbone = tiny_name("DINOv2", tmp_path / "backbone")
    monkeypatch.setattr("fgvc_fast.inference.untuned.cached_weights", lambda _: tmp_path / "backbone")
    learn = tiny_run(table, tmp_path / "run", backbone=backbone, pretrained=True, size=70, **settings)
    training = {photo.path for photo in learn.dls.train.items}
    assert training <= set(embedded)
    embedded.clear()
    assert not Report(learn.run_folder, table, out=tmp_path / "page.html").features_tuned
    assert training.isdisjoint(embedded)
    embedded.clear()
    review(learn.run_folder, table)
    evaluate(learn.run_folder, table)
    assert embedded == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, data: evaluate(run, data, valid_pct=0.3), "'valid_pct' is not an option here"),
        (lambda run, data: Report(run, data, ranks="genus"), "'ranks' is not an option here"),
        (lambda run, data: compare([run, run], data, valid_pct=0.3), "'valid_pct' is not an option here"),
        (lambda run, data: review(run, data, compile=True), "has no effect here"),
        (lambda run, data: review(load(run), data, device="cpu"), "already loaded"),
        (lambda run, data: review(run, data, overwrite=True), "none is named"),
        (lambda run, data: review(run, data, count=0), "at least 1"),
        (lambda run, data: review(run, data[45:]), "is in the test split"),
        (lambda run, data: compare(run, data), "two runs or more"),
        (lambda run, data: next_photos(run, data[:45]), "already has labels for all 45"),
        (lambda run, data: next_photos(run, [Image.new("RGB", (9, 9))]), "photos that are files"),
        (lambda run, data: next_photos(run, ["gone.jpg"]), "No photo could be read"),
    ],
)
def test_a_mistake_is_named(learn, noisy, call, message):
    with pytest.raises(InputError, match=message):
        call(learn.run_folder, noisy)
