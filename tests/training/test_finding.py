"""Finding the object that the labels are about, on scenes that an untrained backbone can read: striped squares."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import OnEvent, loaded_probabilities, tiny_learner, tiny_run, valid_paths
from PIL import Image

from fgvc_fast import InputError, Localiser, evaluate, load
from fgvc_fast.callbacks.hold import HoldLocaliser
from fgvc_fast.nn.boxes import box_sides
from fgvc_fast.nn.locating import _read_maps
from fgvc_fast.training import choosing

BOX = ["x0", "y0", "x1", "y1"]
COLOURS = {f"c{n}": (70 + 116 * (n & 1), 70 + 58 * (n & 2), 70 + 29 * (n & 4)) for n in range(1, 7)}
STRIPES = np.resize([-65] * 8 + [65] * 8, 32)[:, None, None]
SEEING = {"backbone": "test_vit", "size": 128, "epochs": 0}


def draw(rng, label, count=1):
    """Clutter of every colour, and striped 32-pixel squares whose own colour is the label."""
    pixels = np.kron(rng.integers(0, 256, (4, 4, 3)), np.ones((32, 32, 1)))
    corners = [16 * rng.integers(0, 7, 2)] if count == 1 else [np.array([0, 0]), np.array([96, 96])][:count]
    for x, y in corners:
        pixels[y : y + 32, x : x + 32] = np.add(COLOURS[label], STRIPES)
    return Image.fromarray(pixels.astype(np.uint8)), [*corners[0], *corners[0] + 32] if corners else [np.nan] * 4


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder, rng, rows = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0), []
    for label in [*COLOURS, "empty"]:
        for number in range(16):
            photo, box = draw(rng, label, int(label != "empty"))
            photo.save(path := folder / f"{label}_{number}.png")
            rows.append((str(path), label, "train" if number < 12 else "test", *box))
    return pd.DataFrame(rows, columns=["path", "label", "split", *BOX])


@pytest.fixture(scope="module")
def led(scenes, tmp_path_factory):
    """A run that chose for itself, and was given no box."""
    return tiny_run(scenes.drop(columns=BOX), tmp_path_factory.mktemp("led"), **SEEING)


def test_the_labels_lead_to_a_small_object_among_louder_clutter(led, scenes, tmp_path):
    tiny_run(scenes, tmp_path, preset="plain", **SEEING)
    figures, choice = evaluate(led.run_folder, scenes), led.network.choice
    assert choice.way == "labels" and choice.small and choice.accuracy > choice.whole_accuracy
    assert figures["pcp"] > 0.85 and 1 - figures["accuracy"] < (1 - evaluate(tmp_path, scenes)["accuracy"]) / 2
    assert f"{choice.accuracy:.1%}" in choosing.tell(choice) and "\n" not in choosing.tell(choice)


def test_a_row_says_when_there_is_no_object_or_a_second(led):
    rng = np.random.default_rng(1)
    found = load(led.run_folder).predict([draw(rng, "c1", count)[0] for count in (0, 1, 2)])
    assert found.object_found.tolist() == [False, True, True] and found.several_objects.tolist() == [False, False, True]
    assert found.label.tolist() == ["empty", "c1", "c1"] and found.loc[0, BOX].tolist() == [0, 0, 128, 128]


def test_a_fine_map_keeps_its_detail_and_a_speck_is_no_second_object():
    scores = -torch.ones(1, 1, 33, 33)
    scores[..., 5:8, 21:24] = scores[..., 32, 0] = 1
    box, found, several = _read_maps(scores, 1, keep_detail=True)
    assert (box * 33).round().tolist() == [[21, 5, 24, 8]] and found.item() and not several.item()


def test_top_5_is_right_with_more_than_five_classes(led, scenes):
    test = scenes[scenes.split == "test"].assign(label=np.resize([*COLOURS, "empty"], 28))
    ranks = (-loaded_probabilities(led.run_folder, test.path)).argsort(1).argsort(1)
    expected = np.mean([rank[led.dls.vocab.o2i[label]] < 5 for rank, label in zip(ranks, test.label, strict=True)])
    assert 0.4 < expected < 0.95 and evaluate(led.run_folder, test)["top5"] == pytest.approx(expected)


def test_a_few_box_hints_teach_the_localiser_only_when_asked(scenes, tmp_path):
    hinted = scenes.copy()
    hinted.loc[(scenes.split == "train") & ((scenes.index % 16 > 1) | (scenes.label == "c6")), BOX] = np.nan
    assert hinted[hinted.split == "train"].x0.count() == 10
    figures = {}
    for hints in (False, True):
        tiny_run(hinted, tmp_path / str(hints), find_by="saliency", box_hints=hints, **SEEING)
        figures[hints] = evaluate(tmp_path / str(hints), scenes)
    assert figures[True]["pcp"] > 0.6 > figures[False]["pcp"]
    assert figures[True]["box_hints"] and "box_hints" not in figures[False]
    with pytest.raises(InputError, match="--box-hints .* no training row has one"):
        tiny_run(scenes.drop(columns=BOX), tmp_path / "none", box_hints=True, **SEEING)


def cut_out(row, folder):
    photo = Image.open(row.path).crop((row.x0 - 6, row.y0 - 6, row.x1 + 6, row.y1 + 6))
    photo.resize((128, 128)).save(path := folder / f"cut_{row.Index}.png")
    return str(path)


def test_crops_that_hide_the_class_are_given_up(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fgvc_fast.nn.localisers.CAOLM.locate", lambda _, views: torch.tensor([[0, 0, 0.05, 0.05]] * len(views.source))
    )
    settings = SEEING | {"epochs": 1, "seed": 4}
    (folder := tmp_path / "cut").mkdir()
    scenes = scenes.dropna().assign(path=lambda rows: [cut_out(row, folder) for row in rows.itertuples()])[
        ["path", "label"]
    ]
    learn, plain = (
        tiny_run(scenes, tmp_path / "auto", **settings),
        tiny_run(scenes, tmp_path / "plain", preset="plain", **settings),
    )
    assert learn.network.choice.way == "whole" and not learn.crops and not load(tmp_path / "auto").predictor.crops
    assert list(learn.history[0]) == list(plain.history[0])
    assert not load(tmp_path / "auto").predict(valid_paths(learn)).object_found.any()


def test_in_training_the_labels_teach_both_modules_and_no_crop_loses_the_object(scenes):
    learn, reached, sources = tiny_learner(scenes, **SEEING).remove_cb(HoldLocaliser), set(), []

    def note(learn):
        weights = learn.network.localiser.named_parameters()
        reached.update(name.split(".")[0] for name, weight in weights if weight.grad is not None and weight.grad.any())
        sources.append((learn.views.source, learn.views.object_view, learn.y))

    learn.fine_tune(1, cbs=OnEvent("after_backward", note))
    assert reached == {"sb_aspp", "attention"}
    for source, crops, labels in sources:
        stripes = ((source[..., 8::16, :] - source[..., 7::16, :]).amin(1) > 0.5).sum((1, 2))
        assert stripes.tolist() == [0 if label == 6 else 2 * 32 for label in labels] and crops is not None


def test_gradient_steps_raise_accuracy(scenes, tmp_path):
    settings = {"preset": "plain", "size": 64, "min_crop": 1, "frozen_groups": 0, "batch_norm": "shared", "lr": 0.01}
    settings |= {"precision": "fp32"}
    tiny_run(scenes, tmp_path / "frozen", epochs=0, **settings)
    tiny_run(
        scenes, tmp_path / "tuned", epochs=8, warm_start=False, refit=False, backbone_lr=0.5, layer_decay=1, **settings
    )
    frozen, tuned = (evaluate(tmp_path / name, scenes)["accuracy"] for name in ("frozen", "tuned"))
    assert tuned > frozen + 0.2


@pytest.mark.parametrize("held", [True, False])
def test_the_localisers_loss_keeps_boxes_from_shrinking(table, held):
    """The drift is put in by hand, after the teacher is copied: only the strongest cells pass the threshold."""
    learn = tiny_learner(table, backbone="test_vit", find_by="saliency", parts=0, frozen_groups=6, min_crop=1)
    learn.fine_tune(0)
    source = next(iter(learn.dls.test_dl(learn.dls.train.items, bs=36)))[0].as_subclass(torch.Tensor)

    def side():
        with torch.no_grad():
            return box_sides(learn.network.eval().infer(source, True).box()).mean().item()

    before = side()
    drift = OnEvent("before_batch", lambda learn: learn.network.readout.threshold.fill_(0.75))
    (learn if held else learn.remove_cb(HoldLocaliser)).fit(6, 3e-3, cbs=drift)
    assert (side() > 0.85 * before) == held


class Fixed(Localiser):
    def locate(self, views):
        return torch.tensor([[0.5, 0.5, 0.6, 0.6]] * len(views.source))


def test_a_small_object_is_cut_from_the_photos_own_pixels(tmp_path, monkeypatch):
    """The classes are stripes too fine for the source view."""
    monkeypatch.setattr("fgvc_fast.nn.localisers.CAOLM.locate", Fixed.locate)
    rng, stripes, rows = np.random.default_rng(0), np.resize([0, 0, 255, 255], 64), []
    for number in range(24):
        pixels = np.kron(rng.integers(0, 256, (8, 8, 3)), np.ones((80, 80, 1))).astype(np.uint8)
        pixels[320:384, 320:384] = stripes[:, None, None] if number % 2 else stripes[:, None]
        Image.fromarray(pixels).save(path := tmp_path / f"{number}.png", compress_level=1)
        rows.append((str(path), ["upright", "flat"][number % 2], "train" if number < 16 else "test"))
    rows, seen, out = pd.DataFrame(rows, columns=["path", "label", "split"]), [], tmp_path.with_name("stripes")
    watch = OnEvent("after_loss", lambda learn: seen.append(learn.views.object_view))
    learn = tiny_run(rows, out, size=64, find_by="saliency", min_crop=1, margin=1, cbs=watch)
    assert load(out).saved.source_side == 128 and seen and all(view.std((2, 3)).min() > 0.4 for view in seen)
    test = rows[rows.split == "test"]
    assert load(out).predict(test.path.tolist()).label.tolist() == test.label.tolist()
    assert load(out).predict(Image.open(test.path.iloc[0])).confidence[0] == pytest.approx(
        learn.predict(test.path.iloc[0])[2].max().item(), abs=1e-4
    )
    assert evaluate(out, rows)["accuracy"] == 1


def test_a_larger_raw_view_is_taken_where_it_is_clearly_better(tmp_path):
    """At 64 pixels, a square's fine checks average to the grey of the background."""
    rng, rows, checks = np.random.default_rng(0), [], np.indices((16, 16)).sum(0) % 2
    for number in range(60):
        label, (x, y) = list(COLOURS)[number % 3], 16 * rng.integers(0, 8, 2)
        pixels = np.kron(rng.integers(100, 156, (8, 8, 1)), np.ones((16, 16, 3)))
        pixels[y : y + 16, x : x + 16] = np.where(checks[..., None], COLOURS[label], 255 - np.array(COLOURS[label]))
        Image.fromarray(pixels.astype(np.uint8)).resize((256, 256), 0).save(path := tmp_path / f"{number}.png")
        rows.append((str(path), label))
    rows = pd.DataFrame(rows, columns=["path", "label"])
    learn = tiny_run(rows, tmp_path.with_name("larger"), **SEEING | {"size": 64})
    assert learn.network.raw_side == load(learn.run_folder).predictor.network.raw_side == 128
    assert tiny_run(rows, tmp_path.with_name("kept"), raw_size=64, **SEEING | {"size": 64}).network.raw_side == 64
