"""`load(...).predict`: its inputs, its columns, and the CSV it becomes."""

import csv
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
from fgvc_fast.inference.sheets import write_sheet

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
        pd.testing.assert_frame_equal(model.predict(inputs), expected, atol=1e-4)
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
        (tmp_path / "gone", {}, "gone is not a folder or a CSV"),
        (7, {}, "Cannot predict on int"),
        (paths, {"top_k": 0}, "--top-k is 0"),
        (paths, {"topk": 2}, "Did you mean 'top_k'"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(inputs, **options)


def test_a_stream_reads_little_beyond_what_it_has_given(model, paths, monkeypatch):
    monkeypatch.setattr("fgvc_fast.inference.predicting.ROWS_A_FRAME", 8)
    taken = itertools.count()
    first = next(model.stream(path for path, _ in zip(itertools.cycle(paths), taken)))
    assert first.path.tolist() == paths * 2 and next(taken) < 40


@pytest.mark.parametrize(
    "text",
    ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", "=a\nb", "007", "1.10", "1e5", "1-2", "SEPT2", "1234567890123456"],
)
def test_text_that_a_spreadsheet_would_alter_is_guarded(text, tmp_path):
    frame = pd.DataFrame({"path": pd.Series([text, "a.jpg"], dtype=object), "label": [text, None], "x0": [-1, 2]})
    write_sheet([frame], tmp_path / "out.csv")
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [["path", "label", "x0"], [f"'{text}", f"'{text}", "-1"], ["a.jpg", "", "2"]]


def test_ordinary_text_is_written_as_it_is_under_one_header(tmp_path):
    labels = ["gull", "7", "737-800", "F/A-18", "NA", "Mésange, bleue", "1.5", "海鸥"]
    frames = [pd.DataFrame({"label": labels[:3]}), pd.DataFrame({"label": labels[3:]})]
    assert write_sheet(frames, tmp_path / "out.csv") == len(labels)
    assert pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False).label.tolist() == labels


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
from fgvc_fast.inference.sheets import write_sheet
peaks = []
def watched(frames):
    for frame in frames:
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        yield frame
rows = write_sheet(watched(fgvc_fast.load("run", device="cpu").stream("many", batch_size=64)), "out.csv")
print([rows, peaks[len(peaks) // 10], peaks[-1]])
"""
    rows, early, last = json.loads(python("-c", script, cwd=tmp_path))
    assert rows == 100_000 and last < 1.02 * early
