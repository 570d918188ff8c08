"""Files that commit 14a7200 wrote, in format 2: two run folders with their exported learners, and a stopped run.

format2.tar.xz also holds their generated photos and, in expected.json, each call, its validation photos and the
answers that the commit gave. The networks' random weights repeat, so that they compress.
"""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.learner import load_learner
from helpers import OnEvent, valid_paths
from safetensors.torch import load_file, save_file

from fgvc_fast import PRESETS, InputError, evaluate, fine_tune, load

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
TABLE = "birds/labels.csv"


@pytest.fixture
def old(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    runs = json.loads(Path("expected.json").read_text())
    for name, run in runs.items():  # their backbones stayed frozen, so these are the weights that they began with
        weights = load_file(f"{name}/model.safetensors").items()
        prefix, run["call"]["weights"] = "network.backbone.net.", f"{name}.safetensors"
        save_file({key.removeprefix(prefix): value for key, value in weights if prefix in key}, run["call"]["weights"])
    return runs


def assert_same_answers(learn, answers):
    for answer in answers:
        label, _, probabilities = learn.predict(answer["path"])
        assert (label, probabilities.max().item()) == (answer["label"], pytest.approx(answer["confidence"], abs=1e-4))


@pytest.mark.parametrize("name", ["vit", "paper", "unfinished"])
def test_a_run_folder_gives_the_same_answers(old, name):
    expected = pd.DataFrame(old[name]["answers"])
    found = load(name, device="cpu").predict(expected.path.tolist())
    exact = ["label", "unknown", "x0", "y0", "x1", "y1"]
    assert found[exact].to_numpy().tolist() == expected[exact].to_numpy().tolist()
    assert found.confidence.tolist() == pytest.approx(expected.confidence.tolist(), abs=1e-4)


def test_its_training_photos_are_still_left_out_of_scores(old):
    rows = pd.read_csv(TABLE).drop(columns="split")
    assert evaluate("vit", rows, root="birds")["images"] == 4 + len(old["vit"]["valid"])


@pytest.mark.parametrize("name", ["vit", "paper"])
def test_an_exported_learner_gives_the_same_answers_and_exports_again(old, name):
    learn = load_learner(f"{name}.pkl")
    assert_same_answers(learn, old[name]["answers"])
    learn.export(f"{name}.pkl")
    assert_same_answers(load_learner(f"{name}.pkl"), old[name]["answers"])


@pytest.mark.parametrize("name", ["vit", "paper"])
def test_repeating_a_finished_call_returns_its_model(old, name):
    before = Path(name, "model.safetensors").read_bytes()
    learn = fine_tune(TABLE, out=name, **old[name]["call"])
    assert_same_answers(learn, old[name]["answers"])
    assert [Path(path).name for path in valid_paths(learn)] == old[name]["valid"]
    assert Path(name, "model.safetensors").read_bytes() == before
    with pytest.raises(InputError, match="differs in --seed"):
        fine_tune(TABLE, out=name, seed=1, **old[name]["call"])


@pytest.mark.parametrize("killed", [False, True])
def test_an_unfinished_run_resumes_on_its_own_split(old, killed):
    for name in ("model.json", "model.safetensors") if killed else ():
        Path("unfinished", name).unlink()
    saved, steps = torch.load("unfinished/checkpoint.pt"), []
    watch = OnEvent("before_backward", lambda learn: steps.append(learn.network.classifier.weight.detach().clone()))
    learn = fine_tune(TABLE, out="unfinished", cbs=watch, **old["unfinished"]["call"])
    assert len(steps) == saved["plan"]["steps"] - saved["done"] == 3
    assert torch.equal(steps[0], saved["network"]["classifier.weight"])
    assert [Path(path).name for path in valid_paths(learn)] == old["unfinished"]["valid"]
    assert len(load("unfinished").history) == 3


def test_start_takes_it_but_will_not_forget_its_classes(old):
    assert (
        fine_tune(TABLE, start="unfinished", epochs=1, out="further", device="cpu").fitted
        >= load("unfinished").saved.fitted
    )
    with pytest.raises(InputError, match="no photo of 3 of its classes.*keeps no features.*earlier photos too"):
        fine_tune(pd.read_csv(TABLE).query("label == 'sky'"), root="birds", start="vit", out="fewer", device="cpu")


def test_a_repeated_call_keeps_what_its_preset_meant_then(old, monkeypatch):
    monkeypatch.setitem(PRESETS, "paper", replace(PRESETS["paper"], freeze_epochs=2))
    assert_same_answers(fine_tune(TABLE, out="paper", **old["paper"]["call"]), old["paper"]["answers"])
    with pytest.raises(InputError, match=r"differs in --freeze-epochs \(was 0, is now 1\)"):
        fine_tune(TABLE, out="paper", freeze_epochs=1, **old["paper"]["call"])
