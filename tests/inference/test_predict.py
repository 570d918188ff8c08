"""`load(...).predict`: its inputs and its columns."""

import io
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import python, tiny_run
from PIL import Image

from fgvc_fast import InputError, load

BOX = ["x0", "y0", "x1", "y1"]
COLUMNS = ["path", "label", "confidence", "unknown", *BOX, "error", "unknown_score", "object_found", "several_objects"]


@pytest.fixture(scope="module")
def model(trained):
    return load(trained.run_folder, device="cpu")


@pytest.fixture(scope="module")
def paths(table):
    return sorted(map(str, table.parent.glob("photos/test/ruby/*")))


def test_every_form_of_input_gives_the_same_rows(model, paths, tmp_path):
    expected = pd.concat(map(model.predict, paths), ignore_index=True)
    assert list(expected) == COLUMNS and expected.path.tolist() == paths and expected.error.isna().all()
    pd.DataFrame({"file": paths}).to_csv(tmp_path / "new.csv", index=False)
    arrays = [np.array(Image.open(path)) for path in paths]
    named = [
        Path(paths[0]).parent,
        [os.path.dirname(paths[0])],
        paths,
        map(Path, paths),
        pd.Series(paths),
        np.array(paths),
        pd.DataFrame({"file": paths}),
        tmp_path / "new.csv",
    ]
    for inputs in named:
        pd.testing.assert_frame_equal(model.predict(inputs)[COLUMNS], expected, atol=1e-4)
    expected["path"] = pd.Series([f"<image {number}>" for number in range(4)], dtype=object)
    for inputs in ([*map(Image.open, paths)], arrays, np.stack(arrays)):
        pd.testing.assert_frame_equal(model.predict(inputs, batch_size=3), expected, atol=1e-4)
    for single in (Image.open(paths[0]), arrays[0]):
        pd.testing.assert_frame_equal(model.predict(single), expected[:1], atol=1e-4)


def test_an_unreadable_file_gets_a_row_with_only_its_error(model, paths, tmp_path):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "cut.jpg").write_bytes(Path(paths[0]).read_bytes()[:900])
    bad = [str(tmp_path / name) for name in ("empty.jpg", "cut.jpg", "gone.jpg")]
    found = model.predict([*bad, paths[1]], top_k=2, embeddings=True)
    assert found.path.tolist() == [*bad, paths[1]] and found.error.nunique() == 3
    assert found[:3].drop(columns=["path", "error"]).isna().all(axis=None)
    assert found.confidence[3] == pytest.approx(model.predict(paths[1]).confidence[0], abs=1e-4)


def test_top_k_and_embeddings_agree_with_the_classifier(model, paths):
    found, network = model.predict(paths, top_k=9, embeddings=True), model.predictor.network
    logits = network.classifier(torch.tensor(np.stack(found.embedding))) / network.temperature
    shares, order = logits.softmax(1).sort(descending=True)
    assert (
        found[["label", "label_2", "label_3", "label_4"]].to_numpy().tolist() == np.array(model.classes)[order].tolist()
    )
    assert found.filter(like="confidence").to_numpy() == pytest.approx(shares.numpy(), abs=1e-5)


def test_boxes_are_in_pixels_of_the_upright_photo(model, paths, tmp_path):
    def boxes(images):
        return model.predict(images)[BOX].to_numpy(int)

    upright, exif = [Image.open(path).resize((300, 500)) for path in paths], Image.Exif()
    exif[0x0112] = 6
    for number, image in enumerate(upright):
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"{number}.png", exif=exif)
    found = boxes(tmp_path)
    assert np.abs(found - boxes(upright)).max() <= 1 and (found[:, :2] < found[:, 2:]).all()
    assert found[:, 2].max() <= 300 < found[:, 3].max() <= 500


def test_without_crops_the_box_is_the_whole_photo_and_validation_photos_are_known(table, tmp_path):
    learn = tiny_run(table, tmp_path, preset="plain", epochs=0)
    model = load(tmp_path)
    assert model.predict(Image.new("RGB", (90, 40)))[BOX].to_numpy().tolist() == [[0, 0, 90, 40]]
    assert not model.predict([photo.path for photo in learn.dls.valid.items]).unknown.any()


def test_mistaken_inputs_are_named(model, paths, tmp_path):
    for inputs, options, message in [
        (tmp_path, {}, "No photos were found in"),
        (tmp_path / "gone", {}, "gone does not exist"),
        (7, {}, "Cannot predict on int"),
        (paths, {"top_k": 0}, "--top-k is 0"),
        (paths, {"topk": 2}, "Did you mean 'top_k'"),
        (paths, {"label_col": "kind"}, "'label_col' is not an option"),
        (paths, {"path_col": "file"}, "is for a table"),
        (paths, {"sort_into": ""}, "Set it to a path"),
        (paths, {"overwrite": True}, "none is named"),
        (pd.DataFrame({"file": paths}), {"pool_by": "visit"}, "no input has that column. Choose from: file"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(inputs, **options)


def test_a_stream_reads_little_beyond_what_it_has_given(model, paths, monkeypatch):
    monkeypatch.setattr("fgvc_fast.inference.predicting.ROWS_A_FRAME", 8)
    taken = itertools.count()
    first = next(model.stream((path for path, _ in zip(itertools.cycle(paths), taken)), batch_size=8))
    assert first.path.tolist() == paths * 2 and next(taken) < 40


@pytest.mark.parametrize("seed", range(3))
def test_a_table_keeps_its_rows_order_index_and_columns(model, paths, seed, monkeypatch):
    monkeypatch.setattr("fgvc_fast.inference.predicting.ROWS_A_FRAME", 5)
    rng, alone = np.random.default_rng(seed), model.predict(paths).set_index("path")
    files = [*paths, *(([*paths, "", None])[number] for number in rng.integers(0, 6, 12))]
    given = pd.DataFrame({"file": files, "label": "mine", "given_label": 1, "depth": rng.random(16)})
    given.index = rng.integers(0, 5, 16)
    found = model.predict(given)
    assert list(found) == [*COLUMNS, "file", "given_given_label", "given_label", "depth"]
    pd.testing.assert_frame_equal(found.iloc[:, len(COLUMNS) :].set_axis(given.columns, axis=1), given)
    for result in (found, model.predict(given.file)):
        assert result.index.equals(given.index) and result.label.isna().tolist() == [not file for file in files]
        assert result.confidence.tolist() == pytest.approx(alone.confidence.reindex(files), abs=1e-4, nan_ok=True)
        assert set(result.error.dropna()) == {"no photo is named"}


def test_a_table_among_other_inputs_keeps_its_blank_rows(model, paths, tmp_path):
    (tmp_path / "new.csv").write_text(f"path,site\n{paths[0]},007\n,b\n{paths[1]},c\n")
    found = model.predict([paths[2], tmp_path / "new.csv"])
    assert list(found) == [*COLUMNS, "site"] and found.index.tolist() == [0, 1, 2, 3]
    assert found.path.tolist() == [paths[2], paths[0], "", paths[1]]
    assert found.site.fillna("").tolist() == ["", "007", "b", "c"]


def test_a_file_object_is_one_photo(model, paths):
    with open(paths[0], "rb") as file:
        found = pd.concat([model.predict(file), model.predict([io.BytesIO(Path(paths[0]).read_bytes())])])
    assert found.path.tolist() == [paths[0], "<image 0>"]
    assert found.confidence.tolist() == pytest.approx([model.predict(paths[0]).confidence[0]] * 2)


def shares_of(frame, classes):
    """The probabilities in a frame of `top_k=4`, as (photos, classes)."""
    pairs = zip(frame.filter(regex="^label").to_numpy(), frame.filter(like="confidence").to_numpy(), strict=True)
    return np.array([[shares[list(labels).index(name)] for name in classes] for labels, shares in pairs])


def test_equal_shares_divides_by_the_training_shares(model, paths, monkeypatch):
    monkeypatch.setattr(model, "class_shares", torch.tensor([0.7, 0.2, 0.09, 0.01]))
    odds = shares_of(model.predict(paths, top_k=4), model.classes) / [0.7, 0.2, 0.09, 0.01]
    found = shares_of(model.predict(paths, top_k=4, equal_shares=True), model.classes)
    assert found == pytest.approx(odds / odds.sum(1, keepdims=True), abs=1e-5)


def test_an_observations_photos_share_the_geometric_mean(model, rows):
    table = pd.DataFrame({"file": [*rows.path[::14], rows.path[1], rows.path[1], "gone.jpg"]})
    table["Visit"] = ["a", None, "a", None, "b", "b", "a"]
    alone, found = model.predict(table, top_k=4), model.predict(table, top_k=4, pool_by="visit")
    expected = shares_of(alone[:6], model.classes)
    expected[[0, 2]] = np.sqrt(expected[0] * expected[2]) / np.sqrt(expected[0] * expected[2]).sum()
    assert shares_of(found[:6], model.classes) == pytest.approx(expected, abs=1e-5)  # a repeat adds no confidence
    assert found.unknown_score[0] == found.unknown_score[2] == pytest.approx(alone.unknown_score[[0, 2]].mean())
    pd.testing.assert_frame_equal(found[[*BOX, "error"]], alone[[*BOX, "error"]])


def test_the_answer_is_the_lowest_rank_that_is_sure(model, paths, monkeypatch):
    genera, families = {"gold": "Aurum", "ruby": "Aurum", "sky": "Caelum"}, dict.fromkeys(model.classes[:3], "Aves")
    monkeypatch.setattr(model, "ranks", {"genus": genera, "family": families})
    shares = torch.tensor([[0.91, 0.09, 0, 0], [0.5, 0.41, 0.09, 0], [0.4, 0.3, 0.3, 0], [0.1, 0.1, 0, 0.8]])
    forward = type(model)._predict
    monkeypatch.setattr(type(model), "_predict", lambda *both: forward(*both)._replace(probabilities=shares))
    found = model.predict(paths, batch_size=4)[["taxon", "rank"]].fillna("")
    assert found.to_numpy().tolist() == [["gold", "label"], ["Aurum", "genus"], ["Aves", "family"], ["", ""]]


@pytest.mark.slow
def test_memory_is_flat_over_100_000_files(table, tmp_path):
    pytest.importorskip("resource")
    tiny_run(table, tmp_path / "run", preset="plain", backbone="test_vit", size=64, epochs=0)
    Image.new("RGB", (16, 16)).save(tmp_path / "photo.jpg")
    for number in range(100_000):
        folder = tmp_path / "many" / str(number // 1000)
        if number % 1000:
            os.link(folder / "0.jpg", folder / f"{number}.jpg")
        else:
            folder.mkdir(parents=True)
            shutil.copy(tmp_path / "photo.jpg", folder / "0.jpg")
    script = """
import resource, fgvc_fast
peaks = []
def watched(frames):
    for frame in frames:
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        yield frame
rows = sum(map(len, watched(fgvc_fast.load("run", device="cpu").stream("many", batch_size=64, out="out.csv"))))
print([rows, peaks[len(peaks) // 10], peaks[-1]])
"""
    rows, early, last = json.loads(python("-c", script, cwd=tmp_path))
    assert rows == 100_000 and last < 1.02 * early
