"""What a fastai user expects of a Learner."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.interpret import ClassificationInterpretation
from fastai.learner import load_learner
from fastai.metrics import error_rate
from helpers import (
    OnEvent,
    differing,
    interrupt_at,
    loaded_probabilities,
    tiny_learner,
    tiny_run,
    valid_paths,
    weights_of,
)
from PIL import Image
from sklearn.metrics import confusion_matrix

import fgvc_fast
from fgvc_fast import InputError

VARIANTS = {
    "default": lambda: {},
    "mixup": lambda: {"mixup": 0.4, "batch_norm": "per_view"},
    "bf16 ViT": lambda: {"precision": "bf16", "backbone": "test_vit"},
    "accumulation": lambda: {"cbs": GradientAccumulation(16)},
}


@pytest.fixture(scope="module", params=VARIANTS)
def learn(request, table):
    """A learner after `fine_tune`. Tests may train it further."""
    learn = tiny_learner(table, metrics=error_rate, **VARIANTS[request.param]())
    learn.fine_tune(1)
    yield learn
    plt.close("all")


def test_get_preds_gives_probabilities_labels_and_losses(learn):
    probabilities, labels, decoded, losses = learn.get_preds(with_decoded=True, with_loss=True)
    assert [learn.dls.vocab[label] for label in labels] == [photo.label for photo in learn.dls.valid.items]
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(labels)))
    assert decoded.tolist() == probabilities.argmax(1).tolist()
    smoothing = learn.recipe.label_smoothing
    expected = F.cross_entropy(probabilities.log(), labels, reduction="none", label_smoothing=smoothing)
    assert losses.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_predict_takes_a_path_an_image_or_an_array(learn):
    path, expected = valid_paths(learn)[1], learn.get_preds()[0][1]
    for item in (path, Path(path), Image.open(path), np.array(Image.open(path))):
        label, index, probabilities = learn.predict(item)
        assert label == learn.dls.vocab[int(index)] and index == expected.argmax()
        assert probabilities.tolist() == pytest.approx(expected.tolist(), abs=0.02)


def test_validate_agrees_with_get_preds_and_adds_no_history(learn):
    rows = len(learn.history)
    loss, *figures = learn.validate()
    figures = dict(zip((metric.name for metric in learn.metrics), figures, strict=True))
    probabilities, labels, losses = learn.get_preds(with_loss=True)
    accuracy = (probabilities.argmax(1) == labels).float().mean().item()
    assert loss == pytest.approx(losses.mean().item(), abs=1e-4) and len(learn.history) == rows
    assert [figures["object"], figures["accuracy"], 1 - figures["error_rate"]] == pytest.approx([accuracy] * 3)


def test_each_epoch_records_every_branch_and_pcp(learn):
    row = learn.history[0]
    assert list(row) == [
        "epoch",
        "train_loss",
        "valid_loss",
        "raw",
        "object",
        "parts",
        "accuracy",
        "plus_minus",
        "pcp",
        "error_rate",
    ]
    assert all(0 <= row[name] <= 1 for name in ("raw", "object", "parts", "pcp"))


def test_tta_mixes_in_augmented_views_and_leaves_validation_plain(learn):
    plain, labels = learn.get_preds()
    (augmented, unaugmented), tta_labels = learn.tta(n=2, beta=None)
    assert torch.equal(tta_labels, labels) and torch.equal(unaugmented, plain) and not torch.equal(augmented, plain)
    torch.testing.assert_close(augmented.sum(1), plain.sum(1))
    assert torch.equal(learn.get_preds()[0], plain)


def test_interpretation(learn):
    probabilities, labels, losses = learn.get_preds(with_loss=True)
    found = ClassificationInterpretation.from_learner(learn)
    expected = confusion_matrix(labels, probabilities.argmax(1), labels=range(4))
    assert found.confusion_matrix().tolist() == expected.tolist()
    top, rows, photos = found.top_losses(2, items=True)
    assert rows.tolist() == losses.topk(2).indices.tolist() and photos[0] == learn.dls.valid.items[rows[0]]
    found.plot_top_losses(2)
    assert f"/{photos[0].label} / {top[0].item():.2f}" in plt.gcf().axes[0].get_title()


def test_the_learner_its_export_and_load_agree(learn, tmp_path):
    learn.save_run(tmp_path / "run")
    learn.export(tmp_path / "birds.pkl")
    paths, reloaded, expected = valid_paths(learn), load_learner(tmp_path / "birds.pkl"), learn.get_preds()[0]
    assert torch.equal(reloaded.get_preds(dl=reloaded.dls.test_dl(paths))[0], expected)
    assert reloaded.predict(paths[0])[0] == learn.dls.vocab[expected[0].argmax()]
    tolerance = 0.05 if learn.compute.precision == "bf16" else 1e-4
    found = loaded_probabilities(tmp_path / "run", paths, precision=learn.compute.precision)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def test_lr_find_leaves_no_trace(learn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, rows = weights_of(learn), len(learn.history)
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    assert len(learn.recorder.lrs) > 3 and learn.recorder.lrs == sorted(set(learn.recorder.lrs))
    assert differing(before, weights_of(learn)) == [] and len(learn.history) == rows and not any(tmp_path.iterdir())


def test_freeze_trains_only_the_new_layers_and_unfreeze_all(learn):
    def trained_by_one_cycle():
        before = weights_of(learn)
        learn.fit_one_cycle(1, 1e-3)
        return set(differing(before, weights_of(learn))) & set(dict(learn.network.named_parameters()))

    learn.freeze()
    changed = trained_by_one_cycle()
    assert "classifier.weight" in changed and not any(name.startswith("backbone") for name in changed)
    learn.unfreeze()
    assert next(learn.network.named_parameters())[0] in trained_by_one_cycle()


def test_lr_find_on_a_new_learner_suggests_a_rate_and_survives_divergence(table):
    learn = tiny_learner(table, "plain", optimizer="sgd")
    suggestion = learn.lr_find(end_lr=1e9, num_it=30, stop_div=False)
    assert 1e-7 < suggestion.valley < 1e9 and plt.gca().get_xlabel() == "Learning Rate"
    assert all(weight.isfinite().all() for weight in learn.network.parameters())


def test_show_batch_and_show_results_draw_labelled_photos(trained):
    trained.dls.show_batch(max_n=4)
    assert {axes.get_title() for axes in plt.gcf().axes if axes.images} <= set(trained.dls.vocab)
    assert sum(len(axes.images) for axes in plt.gcf().axes) == 4
    trained.show_results(max_n=3)
    assert [bool(axes.patches) for axes in plt.gcf().axes if axes.images] == [True] * 3


def test_fastais_trackers_work_under_fine_tune(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learn = tiny_learner(table, "plain")
    learn.fine_tune(5, cbs=[EarlyStoppingCallback(min_delta=100), SaveModelCallback()])
    assert len(learn.history) == 2 and (tmp_path / "models" / "model.pth").exists()


def test_a_watched_run_has_fastais_progress_bar(table, monkeypatch, capsys):
    monkeypatch.setattr("fgvc_fast.training.learner.is_watched", lambda: True)
    learn = tiny_learner(table, "plain")
    learn.fine_tune(2)
    assert learn.progress in learn.cbs and capsys.readouterr().out.count("train_loss") == 1
    assert [row["epoch"] for row in learn.history] == [0, 1]


def test_a_watched_run_resumes_in_a_later_epoch(table, tmp_path, monkeypatch):
    monkeypatch.setattr("fgvc_fast.training.learner.is_watched", lambda: True)
    call = {"preset": "plain", "epochs": 2, "checkpoint_seconds": 0}
    assert tiny_run(table, tmp_path, cbs=interrupt_at(5), **call).interrupted
    assert len(tiny_run(table, tmp_path, **call).history) == 2


def test_accumulation_steps_once_for_several_batches_and_scales_every_branch(table):
    shares, steps = [], []
    watch = OnEvent("before_backward", lambda learn: shares.append(learn.loss_grad / sum(learn.loss_terms.values())))
    learn = tiny_learner(table, cbs=[GradientAccumulation(16), watch, OnEvent("after_step", steps.append)])
    learn.fit(1)
    assert [share.item() for share in shares] == pytest.approx([0.5] * 4) and len(steps) == 2


def test_a_batch_is_never_larger_than_the_training_set(table):
    steps = []
    learn = tiny_learner(table, "plain", batch_size=500)
    learn.fine_tune(2, cbs=OnEvent("after_step", lambda learn: steps.append(len(learn.y))))
    assert steps == [learn.dls.train.n] * 2


def test_a_batch_of_one_trains(table):
    learn = tiny_learner(table, batch_size=1)
    learn.dls.train.window = slice(2)
    before = weights_of(learn)
    learn.fit(1)
    assert "fuse.select.weight" in differing(before, weights_of(learn))


def test_a_fit_without_steps_is_an_error(table):
    learn = tiny_learner(table)
    with pytest.raises(InputError, match="would take no step"):
        learn.fit(0)
    learn.dls.train.bs = 500
    for fit in (learn.fit, learn.fit_one_cycle, learn.fine_tune):
        with pytest.raises(InputError, match="would take no step"):
            fit(1)


def test_epochs_0_changes_only_the_classifier_and_fits_the_training_photos(table):
    learn = tiny_learner(table, "plain")
    before = weights_of(learn)
    learn.fine_tune(0)
    assert set(differing(before, weights_of(learn))) - {"log_prior"} == {
        "classifier.weight",
        "classifier.bias",
        "shrinkage",
    }
    probabilities, labels = learn.get_preds(dl=learn.dls.test_dl(learn.dls.train.items, with_labels=True))
    assert (probabilities.argmax(1) == labels).float().mean() > 0.5


def test_mistaken_options_are_named(table):
    with pytest.raises(InputError, match="'epoch' is not an option here. Did you mean 'epochs'"):
        fgvc_fast.fine_tune(table, epoch=1)
    with pytest.raises(InputError, match="no preset 'quick'.*fast"):
        fgvc_fast.fine_tune(table, preset="quick")
    with pytest.raises(InputError, match="needs the loaders that image_loaders gives"):
        fgvc_fast.fgvc_learner(table)


class Autocast(Callback):
    """What fastai's MixedPrecision does on a GPU."""

    order = 10

    def before_batch(self):
        self.context = torch.autocast("cpu", torch.bfloat16)
        self.context.__enter__()

    def after_loss(self):
        self.context.__exit__(None, None, None)


def test_under_autocast_every_step_uses_the_current_weights(table):
    learn, gaps = tiny_learner(table, "plain", cbs=Autocast()), []

    def compare(learn):
        with torch.no_grad():
            exact = learn.network.classifier(learn.views.embedding)
            gaps.append(((learn.views.logits["raw"] - exact).norm() / exact.norm()).item())

    learn.fit(1, lr=0.1, cbs=OnEvent("before_backward", compare))
    assert len(gaps) > 2 and max(gaps) < 0.02 and not torch.is_autocast_enabled("cpu")
