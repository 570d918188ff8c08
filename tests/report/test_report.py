"""The report's tables, its page, and the pictures that it shares with `show_results`."""

import copy
import io
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY
from matplotlib import pyplot
from matplotlib.colors import to_hex
from PIL import Image
from safetensors.torch import save_file

from fgvc_fast import (
    InputError,
    ObjectCrop,
    PartCrops,
    Report,
    compare,
    evaluate,
    export_onnx,
    fgvc_learner,
    fine_tune,
    image_loaders,
    load,
)
from fgvc_fast.data import prepare
from fgvc_fast.drawing.pictures import OBJECT_COLOUR, PART_COLOUR
from fgvc_fast.inference import untuned
from fgvc_fast.inference.evaluate import FOUND_BOX
from fgvc_fast.report import page as report_page
from fgvc_fast.report import tables
from fgvc_fast.report.passes import where_it_looks
from fgvc_fast.report.pictures import draw_photo
from fgvc_fast.training.results import draw_results


class Page(HTMLParser):
    """A page's elements, and its text with single spaces."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def boxes_on(ax, colour):
    return [patch.get_bbox().extents for patch in ax.patches if to_hex(patch.get_edgecolor()) == colour]


@pytest.fixture(autouse=True)
def no_figure_left_open():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def report(trained, table):
    return Report(trained.run_folder, table, device="cpu")


def test_a_photo_is_upright_in_its_own_aspect(tmp_path):
    pixels, exif = np.zeros((40, 120, 3), np.uint8), Image.Exif()
    pixels[:, :60], exif[0x0112] = 255, 6  # the left half becomes the top
    Image.fromarray(pixels).save(tmp_path / "turned.png", exif=exif)
    ax = draw_photo(tmp_path / "turned.png", torch.eye(3), [0.1, 0.2, 0.5, 1])
    photo, saliency = (image.get_array() for image in ax.images)
    assert ax.get_aspect() == 3 and photo[0].min() == 255 and photo[-1].max() == 0
    np.testing.assert_array_equal(saliency, np.eye(3))
    np.testing.assert_allclose(boxes_on(ax, OBJECT_COLOUR), [[0.1, 0.2, 0.5, 1]])


@pytest.mark.filterwarnings("error")
def test_a_title_is_not_mathtext_and_needs_no_font():
    ax = draw_photo(np.zeros((8, 8, 3), np.uint8), title="$\\nonsense{$ 丹顶鹤 \U0010fffd")
    ax.figure.savefig(io.BytesIO())
    assert ax.get_title().startswith("$\\nonsense{$ ")


def test_results_show_what_the_saved_model_predicts(trained):
    items, history = trained.dls.valid.items, copy.deepcopy(trained.history)
    figure = draw_results(trained, items)
    predicted = load(trained.run_folder, device="cpu").predict([item.path for item in items])
    for ax, item, row in zip(figure.axes, items, predicted.itertuples(), strict=True):
        assert ax.get_title() == f"true: {item.label}\npredicted: {row.label} ({row.confidence:.0%})"
        size = Image.open(item.path).size
        np.testing.assert_allclose(boxes_on(ax, OBJECT_COLOUR)[0] * (size * 2), row[5:9], atol=0.51)
        assert len(boxes_on(ax, PART_COLOUR)) == 2
    assert trained.history == history and not trained.fitting


def test_results_follow_the_callbacks(table):
    class CentreCrop(ObjectCrop):
        def after_pred(self):
            self.network.see_object(self.views, torch.tensor([[0.25, 0.25, 0.75, 0.75]]))

    class Corner(PartCrops):
        def after_pred(self):
            if self.fitting:
                self.network.see_parts(self.views, torch.tensor([[[0, 0, 0.5, 0.25]]]))

    learn, photo = fgvc_learner(image_loaders(table, size=96), **TINY), np.zeros((30, 60, 3), np.uint8)
    (ax,) = draw_results(learn.remove_cbs([ObjectCrop, PartCrops]), [photo]).axes
    assert not ax.patches and ax.get_title().startswith("predicted: ")
    (ax,) = draw_results(learn.add_cbs([CentreCrop(), Corner()]), [photo]).axes
    np.testing.assert_allclose(boxes_on(ax, OBJECT_COLOUR), [[0.25, 0.25, 0.75, 0.75]])
    np.testing.assert_allclose(boxes_on(ax, PART_COLOUR), [[0, 0, 0.5, 0.25]])
    with pytest.raises(InputError, match="no photos to show"):
        draw_results(learn, [])


def test_tables_of_known_predictions():
    scored = pd.DataFrame(
        {"label": list("aaaabbbbcc"), "predicted": list("aaabaacbcc"), "confidence": np.arange(10) / 10}
    )
    scored["correct"] = scored.label == scored.predicted
    per_class = tables.per_class(scored, {"a": 7, "b": 9})
    assert per_class[["label", "photos", "accuracy"]].values.tolist() == [["b", 4, 0.25], ["a", 4, 0.75], ["c", 2, 1]]
    np.testing.assert_allclose(per_class[["low", "high"]], [[0.046, 0.699], [0.301, 0.954], [0.342, 1]], atol=1e-3)
    assert per_class.precision.tolist() == pytest.approx([1 / 2, 3 / 5, 2 / 3])
    assert per_class.training_photos.tolist() == [9, 7, 0]
    assert tables.confusion(scored, list("cba")).values.tolist() == [[2, 0, 0], [1, 1, 2], [0, 1, 3]]
    assert tables.confused(scored).values.tolist() == [["b", "a", 2, 1, 3], ["b", "c", 1, 0, 1]]
    assert tables.mistakes(scored).confidence.tolist() == [0.6, 0.5, 0.4, 0.3]
    assert tables.examples(scored, "b", "a").index.tolist() == [7, 5]
    assert sorted(tables.spread(scored, 6).label) == list("aabbcc")
    assert tables.confused(scored[scored.correct]).empty


def test_confused_classes_are_side_by_side():
    pairs = pd.DataFrame({"label": list("abac"), "other": list("xycz")})
    order = "".join(tables.confusion_order(pairs, list("abcdxyz")))
    assert sorted(order) == list("abcdxyz") and order[-1] == "d"
    assert all(abs(order.index(label) - order.index(other)) == 1 for label, other in pairs.values)
    assert sorted(tables.confusion_order(pairs, list("abcdxyz"), 3)) == list("acx")


def test_a_threshold_keeps_its_promise_on_new_photos():
    random = np.random.default_rng(0)
    confidence = random.beta(6, 1, 42_000)
    scored = pd.DataFrame({"confidence": confidence, "correct": random.random(len(confidence)) < confidence})
    table, fresh = tables.thresholds(scored[:2000]), scored[2000:]
    assert len(table) >= 3 and tables.thresholds(scored[:5]).empty
    for row in table.itertuples():
        assert row.share == (confidence[:2000] >= row.confidence).mean()
        assert 1 - fresh.correct[fresh.confidence >= row.confidence].mean() <= row.error_rate


def test_the_page_holds_the_figures_of_eval(report, trained, table, tmp_path):
    assert report.summary == evaluate(trained.run_folder, table, device="cpu")
    assert list(report.figures) == ["classes", "reliability", "training"] and not pyplot.get_fignums()
    assert report.figures["training"].axes[0].lines[0].get_ydata().tolist() == [trained.history[0]["train_loss"]]
    assert report.figures["reliability"]._repr_png_().startswith(b"\x89PNG")
    report.save(file := tmp_path / "new" / "report.html")
    html = file.read_text(encoding="utf-8")
    page = Page(html)
    assert "Accuracy {accuracy:.1%} 95% interval: {accuracy_low:.1%} to".format(**report.summary) in page.text
    assert page.text.index("What to do") < page.text.index("Confusion matrix") and "out of fold on" in page.text
    assert report.confusion.to_numpy().trace() == report.scored.correct.sum() and "Box hints" not in page.text
    assert report.per_class.training_photos.sum() == trained.dls.train.n
    assert "Scored on 16 photos; left out 0 photos" in page.text and "Each of the 40 photos" in page.text
    assert {tag for tag, _ in page.elements}.isdisjoint({"script", "link", "a", "iframe"}) and "url(" not in html
    assert all(attributes["src"].startswith("data:image/") for tag, attributes in page.elements if tag == "img")
    assert str(table.parent) not in html and str(trained.run_folder) not in html
    assert report._repr_html_() in html
    with pytest.raises(InputError, match="is a folder"):
        report.save(tmp_path)


def test_a_page_is_replaced_only_by_its_own_run(report, table, tmp_path):
    page, run = tmp_path / "page.html", tmp_path / "run"
    for seed in (0, 1):
        fine_tune(table, preset="plain", epochs=0, out=run, overwrite=True, seed=seed, **TINY)
        Report(run, table).save(page)
    with pytest.raises(InputError, match="not this run's own"):
        report.save(page)
    report.save(page, overwrite=True)
    with pytest.raises(InputError, match="is also an input"):
        report.save(table, overwrite=True)


def test_the_source_is_read_and_verified_once_and_its_problems_are_listed(trained, rows, tmp_path):
    rows.loc[len(rows)] = rows.iloc[0]
    rows.loc[len(rows) - 1, ["path", "split"]] = str(shutil.copy(rows.path[0], tmp_path / "again.jpg")), "test"
    with (
        mock.patch.object(report_page, "read_source", wraps=report_page.read_source) as read,
        mock.patch.object(prepare, "verify", wraps=prepare.verify) as verify,
    ):
        text = Page(Report(trained.run_folder, rows)._repr_html_()).text
    assert read.call_count == verify.call_count == 1
    assert "again.jpg: duplicate: this test photo is identical to the train photo gold/gold_train_000.jpg" in text


@pytest.mark.parametrize("split", ["valid", ""])
def test_it_scores_what_evaluate_does_without_a_test_split(trained, rows, split):
    rows.loc[(rows.split == "test") & (rows.label == "sky"), "label"] = "sea"
    rows = rows.replace({"split": {"test": split}}) if split else rows.drop(columns="split")
    assert Report(trained.run_folder, rows).summary == pytest.approx(evaluate(trained.run_folder, rows))


def test_a_learner_is_scored_through_its_own_steps(report, trained, table):
    assert Report(trained, table).summary == pytest.approx(report.summary)

    class CentreCrop(ObjectCrop):
        def after_pred(self):
            self.network.see_object(self.views, torch.tensor([0.25, 0.25, 0.75, 0.75]).expand(len(self.x), 4))

    learn = fgvc_learner(image_loaders(table, size=96), epochs=0, box_hints=True, **TINY)
    learn.remove_cb(ObjectCrop).add_cb(CentreCrop()).fine_tune()
    own = Report(learn, table)
    assert (own.scored[FOUND_BOX] == [0.25, 0.25, 0.75, 0.75]).all(axis=None) and own.summary == evaluate(learn, table)
    expected = learn.get_preds(dl=learn.dls.test_dl(own.scored.path.tolist()))[0].amax(1)
    np.testing.assert_allclose(own.scored.confidence, expected, atol=1e-4)
    text = Page(own._repr_html_()).text
    assert "own steps take part" in text and "Box hints taught this run" in text and own.summary["box_hints"]
    assert len(compare([learn, trained], table)) == 2
    with pytest.raises(InputError, match="steps of its own"):
        export_onnx(learn, "unwritten.onnx")


def test_its_styles_stay_inside_it(report):
    (styles,) = re.findall(r"<style>(.*?)</style>", report._repr_html_(), re.DOTALL)
    selectors = [selector for rule in re.findall(r"([^{}]+)\{", styles) for selector in rule.split(",")]
    assert len(selectors) > 20 and all(selector.strip().startswith(".fgvc-report") for selector in selectors)


def test_fitted_photos_are_left_out_and_counted(trained, rows):
    report = Report(trained.run_folder, rows.assign(split="test"))
    text = Page(report._repr_html_()).text
    assert "Scored on 20 photos; left out 36 photos" in text and "No label was checked" in text
    assert report.suspects.empty


@pytest.mark.parametrize(("preset", "has_box"), [("plain", False), ("dmcfn", True)])
def test_networks_without_parts(preset, has_box, table, tmp_path):
    learn = fine_tune(table, preset=preset, epochs=0, out=tmp_path, **TINY)
    assert len(draw_results(learn, learn.dls.valid.items[:1]).axes[0].patches) == has_box
    report = Report(tmp_path, table)
    (look,) = where_it_looks(report.model, report.scored[:1])
    assert (look.saliency.shape, look.box is not None, look.parts) == ((3, 3), has_box, None)
    assert "training" not in report.figures and not report.features_tuned
    assert "only its classifier was fitted" in report._repr_html_()


def test_200_classes_with_awkward_names(tmp_path, tmp_path_factory):
    names = ["<script>alert(1)</script>", '"><img src=x> & $\\bad{$ {{ 7 * 7 }}', "丹顶鹤"]
    names += [f"<i>{number}</i> " + "long" * 20 for number in range(197)]
    random, rows = np.random.default_rng(0), []
    for number in range(600):  # noise, which JPEG compresses worst
        path = tmp_path / f"it's & {number}.png"
        Image.fromarray(random.integers(0, 256, (96, 96, 3), np.uint8)).save(path)
        rows.append((str(path), names[number % 200], ("train", "train", "test")[number // 200]))
    data = pd.DataFrame(rows, columns=["path", "label", "split"])
    run = fine_tune(data, epochs=0, out=tmp_path_factory.mktemp("run"), **TINY | {"size": 64}).run_folder
    Report(run, data).save(file := tmp_path / "report.html")
    page = Page(file.read_text(encoding="utf-8"))
    assert file.stat().st_size < 10e6
    assert all(name in page.text for name in names) and "Show 188 more classes" in page.text
    assert "The 24 classes of the most confused pairs, out of 200" in page.text
    assert {tag for tag, _ in page.elements}.isdisjoint({"script", "i"})
    assert all(attributes["src"].startswith("data:") for tag, attributes in page.elements if tag == "img")


def test_a_wrong_label_reaches_the_page_and_test_labels_are_not_judged(tmp_path, tmp_path_factory):
    random, rows = np.random.default_rng(0), []
    for number in range(30):
        pixels = random.integers(0, 60, (64, 64, 3), np.uint8)
        pixels[..., number % 3] += 180
        Image.fromarray(pixels).save(path := tmp_path / f"{number}.png")
        label = ("red", "green", "blue")[(number + (number in (4, 28))) % 3]
        rows.append((str(path), label, "train" if number < 27 else "test"))
    data = pd.DataFrame(rows, columns=["path", "label", "split"])
    run = fine_tune(data, preset="plain", epochs=0, out=tmp_path_factory.mktemp("run"), **TINY).run_folder
    report = Report(run, data)
    assert report.suspects[["path", "label", "suggested"]].values.tolist() == [[rows[4][0], "blue", "green"]]
    assert f"looks like green {tmp_path.name}/4.png" in Page(report._repr_html_()).text


def test_a_tuned_run_is_judged_by_the_cached_pretrained_weights(trained, table, tmp_path, monkeypatch):
    monkeypatch.setattr(untuned, "cached_weights", lambda *_: None)
    without = Report(trained.run_folder, table, device="cpu")
    assert without.features_tuned and "may have memorised wrong labels" in Page(without._repr_html_()).text

    model, own = without.model, without.model.predictor.network.backbone
    weights = {name: (value * 1.1).to(value.dtype).contiguous() for name, value in own.net.state_dict().items()}
    save_file(weights, file := tmp_path / "model.safetensors")
    monkeypatch.setattr(untuned, "cached_weights", lambda *_: str(file))
    backbone = untuned.untuned_extractor(model).network.backbone
    torch.testing.assert_close(dict(backbone.net.state_dict()), weights, check_stride=False)
    assert not Report(model, table).features_tuned


def test_the_command_needs_no_fastai(trained, table, tmp_path):
    run, out = shutil.copytree(trained.run_folder, tmp_path / "moved"), tmp_path / "report.html"
    code = "import sys; sys.modules['fastai'] = None; from fgvc_fast.cli import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", code, "report", run, table, "--out", out], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert "Worst mistakes" in out.read_text(encoding="utf-8")
