"""The run folder: what it records, and what `load` makes of it."""

import json
import re
import shutil

import pytest
import torch
from fastai.callback.core import Callback
from helpers import loaded_probabilities, python, same_model, tiny_learner, tiny_run, valid_paths

import fgvc_fast
from fgvc_fast import InputError, ObjectCrop, PartCrops, load


class CentreCrop(ObjectCrop):
    def after_pred(self):
        self.network.see_object(self.views, torch.tensor([[0.2, 0.2, 0.8, 0.8]] * len(self.views.source)))


class Darken(Callback):
    def before_batch(self):
        self.learn.xb = (self.x / 2,)


class DarkenTraining(Darken):
    run_valid = False


@pytest.fixture
def run(trained, tmp_path):
    """A copy of the trained run, free to damage."""
    return shutil.copytree(trained.run_folder, tmp_path / "copy")


def test_a_run_is_a_model_and_its_card_without_paths(trained, table):
    assert sorted(file.name for file in trained.run_folder.iterdir()) == [
        "README.md",
        "model.json",
        "model.safetensors",
    ]
    for file in trained.run_folder.iterdir():
        assert not re.search(rb"\.jpg|" + re.escape(bytes(table.parent.parent)), file.read_bytes())


def test_load_works_in_a_new_process_without_fastai_pickle_or_network(trained, run):
    script = """
import sys, torch, fgvc_fast
def forbid(event, _arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo", "pickle.find_class"), event
load = fgvc_fast.load
sys.addaudithook(forbid)
print(load(sys.argv[1], device="cpu").predict(sys.argv[2]).confidence[0])
assert not {"fastai", "albumentations"} & set(sys.modules)
"""
    path = valid_paths(trained)[0]
    assert float(python("-c", script, run, path)) == pytest.approx(trained.predict(path)[2].max().item(), abs=1e-4)


def test_a_learner_trained_step_by_step_saves_the_same_format(table, tmp_path):
    learn = tiny_learner(table, "paper")
    with pytest.raises(InputError, match="Only a learner that has been trained"):
        learn.save_run(tmp_path)
    learn.fit_one_cycle(1)
    learn.save_run(tmp_path)
    torch.testing.assert_close(
        loaded_probabilities(tmp_path, valid_paths(learn)), learn.get_preds()[0], atol=1e-4, rtol=0
    )
    assert load(tmp_path).history == learn.history and load(tmp_path).recipe == learn.recipe
    with pytest.raises(InputError, match="saved by `save_run`.*--overwrite"):
        tiny_run(table, tmp_path)


@pytest.mark.parametrize("removed", [[ObjectCrop], [PartCrops], [ObjectCrop, PartCrops]], ids=str)
def test_a_removed_crop_is_recorded(table, tmp_path, removed):
    learn = tiny_learner(table).remove_cbs(removed)
    learn.fine_tune(1, out=tmp_path)
    cropped = ObjectCrop not in removed
    assert json.loads((tmp_path / "model.json").read_text())["steps"] == ["raw", "object"][: 1 + cropped]
    torch.testing.assert_close(
        loaded_probabilities(tmp_path, valid_paths(learn)), learn.get_preds()[0], atol=1e-4, rtol=0
    )
    with pytest.raises(InputError, match="differs in the crop callbacks"):
        tiny_learner(table).fine_tune(1, out=tmp_path)


@pytest.mark.parametrize("step", [CentreCrop, Darken])
def test_a_custom_step_trains_but_is_refused_by_name_for_a_run_folder(table, tmp_path, step):
    learn = tiny_learner(table).remove_cb(ObjectCrop).add_cb(step())
    with pytest.raises(InputError, match=f"{step.__name__} changes predictions"):
        learn.fine_tune(1, out=tmp_path)
    learn.fine_tune(1)
    with pytest.raises(InputError, match=f"{step.__name__} changes predictions.*learn.export"):
        learn.save_run(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_callback_that_changes_only_training_is_allowed(table, tmp_path):
    learn = tiny_run(table, tmp_path, cbs=DarkenTraining())
    torch.testing.assert_close(
        loaded_probabilities(tmp_path, valid_paths(learn)), learn.get_preds()[0], atol=1e-4, rtol=0
    )


def test_the_test_splits_labels_do_not_reach_the_model(trained, rows, tmp_path):
    rows.loc[rows.split == "test", "label"] = rows.label[rows.split == "test"].to_numpy()[::-1]
    tiny_run(rows, tmp_path)
    assert same_model(tmp_path, trained.run_folder)
    assert (tmp_path / "model.json").read_text() == (trained.run_folder / "model.json").read_text()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.json", None, "not a run folder: it has no model.json"),
        ("model.json", lambda content: content[:200], "model.json is damaged"),
        ("model.json", lambda content: b"[]", "model.json is damaged"),
        ("model.json", lambda content: content.replace(b'"format": 3', b'"format": 99'), "newer format 99.*Upgrade"),
        ("model.json", lambda content: content.replace(b'"gold",', b""), "does not describe these weights"),
        ("model.json", lambda content: content.replace(b'"steps"', b'"stops"'), "model.json is damaged"),
        ("model.json", lambda content: content.replace(b'"recipe"', b'"receipt"'), "model.json is damaged"),
        ("model.json", lambda content: re.sub(rb'_side": \d+', b'_side": -5', content), "damaged .source_side is -5"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", lambda content: content[:-1000], "model.safetensors is damaged"),
        ("model.safetensors", lambda content: content[:-9999] + b"!" + content[-9998:], "model.safetensors is damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused_with_the_cause(run, table, name, damage, message):
    file = run / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(InputError, match=message):
        load(run)
    with pytest.raises(InputError, match=message):
        fgvc_fast.fine_tune(table, start=run, out=run.with_name("further"))
