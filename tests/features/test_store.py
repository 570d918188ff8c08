"""Features are computed once, and never served for other photos or other weights."""

import shutil
from dataclasses import replace

import pytest
import torch
from fastai.callback.core import Callback
from helpers import tiny_learner, tiny_run

from fgvc_fast import Localiser, ObjectCrop, evaluate, load
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.runtime.execution import Execution


@pytest.fixture
def passes(tmp_path_factory, monkeypatch):
    """The number of views in each pass of a backbone from here on, which begins with an empty cache."""
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path_factory.mktemp("cache")))
    forward, counts = Backbone.forward, []

    def counting(self, images, *args):
        counts.append(len(images))
        return forward(self, images, *args)

    monkeypatch.setattr(Backbone, "forward", counting)
    return counts


@pytest.mark.parametrize("find_by", ["auto", "labels"])
def test_a_changed_label_embeds_no_photo_again(rows, tmp_path, passes, find_by):
    tiny_run(rows, tmp_path / "first", epochs=0, find_by=find_by)
    assert sum(passes) >= 80
    passes.clear()
    rows.loc[0, "label"] = "sky"
    learn = tiny_run(rows, tmp_path / "second", epochs=0, find_by=find_by)
    assert passes == []
    counts = [sum(photo.label == label for photo in learn.dls.train.items) for label in learn.dls.vocab]
    assert load(tmp_path / "second").saved.bank.training.labels.bincount().tolist() == counts


def test_wholly_other_labels_choose_again(rows, tmp_path, passes):
    first = tiny_run(rows, tmp_path / "first", epochs=0, find_by="labels")
    second = tiny_run(rows.assign(label=rows.index % 3), tmp_path / "second", epochs=0, find_by="labels")
    assert not torch.equal(first.network.readout.direction, second.network.readout.direction)


def test_each_photo_goes_through_each_network_once(table, tmp_path, passes):
    tiny_run(table, tmp_path, preset="plain", epochs=0)
    assert sum(passes) == 40
    assert evaluate(tmp_path, table) == evaluate(
        tmp_path, shutil.copytree(table.parent, tmp_path / "moved") / table.name
    )
    assert sum(passes) == 56


def test_an_interrupted_frozen_run_keeps_its_features(table, tmp_path, passes, monkeypatch):
    counting = Backbone.forward

    def stopping(*args):
        if sum(passes) == 32:
            raise KeyboardInterrupt
        return counting(*args)

    monkeypatch.setattr(Backbone, "forward", stopping)
    with pytest.raises(KeyboardInterrupt):
        tiny_run(table, tmp_path, preset="plain", epochs=0)
    monkeypatch.setattr(Backbone, "forward", counting)
    tiny_run(table, tmp_path, preset="plain", epochs=0)
    assert sum(passes) == 40


def test_whatever_changes_the_features_misses_the_store(table, passes):
    learn = tiny_learner(table)
    learn.fine_tune(0)
    network, extractor, photos = learn.network, learn.extractor(), learn.dls.valid.items
    changes = [
        lambda: next(network.backbone.parameters()).data.mul_(1.01),
        lambda: network.readout.direction.neg_(),
        lambda: setattr(network, "margin", 1.5),
        lambda: setattr(network, "object_side", 64),
        lambda: network.follow(replace(network.choice, raw_side=64)),
        lambda: network.follow(replace(network.choice, least_peak=9)),
    ]
    for other in (replace(extractor, side=96), replace(extractor, execution=Execution(torch.float16))):
        assert other.missing(photos) == photos
    assert extractor.missing([replace(photos[0], trim=5)])
    for change in changes:
        extractor.features(photos, "")
        network.classifier.bias.data.add_(1)
        assert extractor.missing(photos) == []
        change()
        assert extractor.missing(photos) == photos


def test_a_damaged_or_switched_off_store_gives_the_same_model(table, tmp_path, passes, monkeypatch):
    from helpers import same_model

    from fgvc_fast.files import cache_folder

    tiny_run(table, tmp_path / "cold", epochs=0)
    for number, file in enumerate(sorted((cache_folder() / "features").glob("??/*"))):
        file.write_bytes(
            file.read_bytes()[:-9] if number % 2 else file.read_bytes()[:8].ljust(file.stat().st_size, b"!")
        )
    tiny_run(table, tmp_path / "damaged", epochs=0)
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path / "none"))
    monkeypatch.setenv("FGVC_CACHE_GB", "0")
    tiny_run(table, tmp_path / "off", epochs=0)
    for name in ("damaged", "off"):
        assert evaluate(tmp_path / name, table) == pytest.approx(evaluate(tmp_path / "cold", table), abs=1e-4)
    assert same_model(tmp_path / "cold", tmp_path / "damaged")


CORNER = [0.0, 0.0, 0.4, 0.5]


class CornerCrop(ObjectCrop):
    def after_pred(self):
        self.network.see_object(self.views, torch.tensor([CORNER] * len(self.views.source)))


class Corner(Localiser):
    def locate(self, views):
        return torch.tensor([CORNER] * len(views.source))


class Darken(Callback):
    def before_batch(self):
        self.learn.xb = (self.x / 4,)


@pytest.mark.parametrize(
    "own", [{"cbs": CornerCrop()}, {"localiser": Corner()}, {"cbs": Darken()}], ids=["crop", "localiser", "input"]
)
def test_the_refit_reads_what_a_users_own_step_gives(table, own):
    from fgvc_fast.heads.discriminant import fit_classifier

    learn, embeddings = tiny_learner(table, precision="fp32", **own), []
    learn.fine_tune(1)
    loader = learn.dls.test_dl(learn.dls.train.items, with_labels=True)
    labels = learn.get_preds(dl=loader, cbs=[Callback(after_batch=lambda cb: embeddings.append(cb.views.embedding))])[1]
    units = torch.tensor([photo.unit for photo in loader.items])
    expected = fit_classifier(torch.cat(embeddings), labels.as_subclass(torch.Tensor), 4, units).weight
    assert (learn.network.classifier.weight - expected).norm() < 0.01 * expected.norm()
    assert isinstance(own.get("cbs"), Darken) or learn.extractor().features(loader.items, "").box[
        0
    ].tolist() == pytest.approx(CORNER)
