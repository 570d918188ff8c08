"""Going on from an earlier run forgets nothing, or refuses."""

import shutil

import pytest
import torch
from conftest import TINY
from helpers import differing, loaded_probabilities, same_model, tiny_run, valid_paths, weights_of

from fgvc_fast import InputError, fgvc_learner, fine_tune, image_loaders, load


@pytest.fixture
def given(rows):
    """The rows with a validation split of their own, so that every subset has the same one."""
    return rows.replace({"split": {"test": "valid"}})


@pytest.mark.parametrize("new", ["label == 'snow'", "index % 3 == 0"], ids=["a new class", "more photos"])
def test_an_update_needs_no_old_photo_and_equals_training_on_all(given, tmp_path, new):
    new, old = given.query(new), given.drop(given.query(new).index)
    copies = old.assign(path=[shutil.copy(path, tmp_path) for path in old.path])
    tiny_run(copies, tmp_path.with_name(f"{tmp_path.name}_old"), preset="plain", epochs=0)
    shutil.rmtree(tmp_path)
    fine_tune(new, start=tmp_path.with_name(f"{tmp_path.name}_old"), out=tmp_path / "updated", device="cpu")
    tiny_run(given, tmp_path / "all", preset="plain", epochs=0)
    updated, everything = (load(tmp_path / name) for name in ("updated", "all"))
    assert updated.classes == everything.classes and updated.saved.fitted == everything.saved.fitted
    torch.testing.assert_close(
        *(loaded_probabilities(tmp_path / name, given.path) for name in ("updated", "all")), atol=1e-3, rtol=0
    )
    assert updated.predictor.familiarity.threshold.item() == pytest.approx(
        everything.predictor.familiarity.threshold.item(), abs=1e-3
    )


def test_a_few_new_photos_update_a_tuned_runs_head_alone_and_a_new_label_wins(trained, rows, tmp_path, capsys):
    moved = trained.dls.train.items[0]
    new = rows[rows.path.isin([moved.path, *rows.path[rows.split == "test"][-3:]])].assign(label="new", split="train")
    learn = fine_tune(new, start=trained.run_folder, out=tmp_path, device="cpu")
    assert "only the classifier is updated" in capsys.readouterr().err
    assert set(differing(weights_of(trained), weights_of(learn))) <= {
        "classifier.weight",
        "classifier.bias",
        "log_prior",
    }
    model, before = load(tmp_path), load(trained.run_folder).saved.bank.training
    assert model.classes == ["gold", "new", "ruby", "sky", "snow"]
    counts = model.saved.bank.training.labels.bincount().tolist()
    assert counts[1] == sum(photo.label == "new" for photo in learn.dls.train.items)
    assert counts[0] == (before.labels == 0).sum() - 1 and counts[2:] == before.labels.bincount()[1:].tolist()


@pytest.mark.parametrize(
    ("changes", "message"), [({"epochs": 2}, "Tuning the backbone.*--epochs 0"), ({"size": 128}, "A changed network")]
)
def test_an_update_that_would_forget_is_refused(trained, rows, tmp_path, changes, message):
    with pytest.raises(InputError, match=f"no photo of 1 of its classes, such as 'gold'.*{message}.*--replace-classes"):
        fine_tune(rows[rows.label != "gold"], start=trained.run_folder, out=tmp_path / "run", device="cpu", **changes)
    assert not (tmp_path / "run").exists()


def test_replace_classes_keeps_the_weights_and_the_rows_of_shared_classes(trained, rows, tmp_path):
    rows = rows[rows.label != "gold"].replace({"label": {"snow": "zinc"}})
    learn = fgvc_learner(image_loaders(rows, size=96, device="cpu"), start=trained.run_folder, replace_classes=True)
    old, new = weights_of(trained), weights_of(learn)
    assert learn.recipe == trained.recipe and differing(old, new) == [
        "log_prior",
        "classifier.weight",
        "classifier.bias",
    ]
    assert torch.equal(new["classifier.weight"][:2], old["classifier.weight"][1:3])
    learn.fine_tune(1, out=tmp_path)
    assert load(tmp_path).classes == ["ruby", "sky", "zinc"] and load(tmp_path).saved.fitted >= trained.fitted


def test_photos_that_the_earlier_run_was_fitted_on_stay_in_training(trained, rows):
    fitted = {photo.path for photo in trained.dls.train.items}
    dls = image_loaders(rows.drop(columns="split"), size=96, seed=5, device="cpu")
    assert fitted & {photo.path for photo in dls.valid.items}
    learn = fgvc_learner(dls, start=trained.run_folder)
    assert fitted <= {photo.path for photo in learn.dls.train.items} and valid_paths(learn)


def test_start_with_another_backbone_is_refused(trained, table, tmp_path):
    with pytest.raises(InputError, match="--start holds a test_resnet, not a test_vit"):
        tiny_run(table, tmp_path, start=trained.run_folder, backbone="test_vit")


def test_overwrite_does_not_destroy_the_run_it_starts_from(table, trained, tmp_path):
    run = shutil.copytree(trained.run_folder, tmp_path / "copy")
    with pytest.raises(InputError, match="--out is the --start folder"):
        fine_tune(table, start=run, out=run, overwrite=True, device=TINY["device"])
    assert same_model(run, trained.run_folder)
