"""Models and checkpoints of format 1, whose readout took features at their own length, against 0.3 of the peak."""

import copy
import json
import zlib

import pytest
import safetensors.torch
import torch
from fastai.learner import load_learner
from helpers import differing, interrupt_at, loaded_probabilities, tiny_learner, tiny_run, valid_paths, weights_of

import fgvc_fast
from fgvc_fast.nn import readout

NEWER = ("readout.evenness", "readout.threshold")


@pytest.fixture
def as_format_1(monkeypatch):
    """Makes new readouts work as format 1's did."""
    build = readout.Readout.__init__

    def build_old(self, channels):
        build(self, channels)
        self.evenness.zero_()
        self.threshold.fill_(0.3)

    monkeypatch.setattr(readout.Readout, "__init__", build_old)
    return monkeypatch


def without_newer(tensors):
    return {name: value for name, value in tensors.items() if not name.endswith(NEWER)}


def test_a_run_folder_predicts_as_it_did(table, tmp_path, as_format_1):
    learn = tiny_run(table, tmp_path)
    as_format_1.undo()
    weights = safetensors.torch.save(without_newer(safetensors.torch.load_file(tmp_path / "model.safetensors")))
    settings = json.loads((tmp_path / "model.json").read_text()) | {"format": 1, "weights_crc32": zlib.crc32(weights)}
    (tmp_path / "model.safetensors").write_bytes(weights)
    (tmp_path / "model.json").write_text(json.dumps(settings))
    torch.testing.assert_close(loaded_probabilities(tmp_path, valid_paths(learn)), learn.get_preds()[0])

    old = fgvc_fast.load(tmp_path, device="cpu").predictor.network.localiser.readout
    grid = torch.rand(2, len(old.centre), 3, 3)
    objectness = (grid.movedim(1, -1) - old.centre) / old.spread @ old.direction - old.offset
    expected = objectness - 0.3 * objectness.amax((1, 2), keepdim=True)
    torch.testing.assert_close(old(old.standardise(grid))[:, 0], expected, atol=1e-3, rtol=1e-4)


def test_a_checkpoint_resumes(table, tmp_path, as_format_1):
    unbroken = tiny_run(table, tmp_path / "unbroken")
    tiny_run(table, tmp_path / "broken", cbs=interrupt_at(2), checkpoint_seconds=0)
    as_format_1.undo()
    saved = torch.load(file := tmp_path / "broken" / "checkpoint.pt")
    torch.save(saved | {"format": 1} | {name: without_newer(saved[name]) for name in ("network", "teacher")}, file)
    assert differing(weights_of(unbroken), weights_of(tiny_run(table, tmp_path / "broken"))) == []


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_exported_learner_predicts_as_it_did(table, tmp_path, as_format_1):
    learn = tiny_learner(table)
    learn.fine_tune(0)
    as_format_1.undo()
    expected, old = learn.get_preds()[0], copy.deepcopy(learn.network)
    del old.localiser.readout.evenness, old.localiser.readout.threshold
    learn.model = old
    learn.export(tmp_path / "old.pkl")
    reloaded = load_learner(tmp_path / "old.pkl")
    assert torch.equal(reloaded.get_preds(dl=reloaded.dls.test_dl(valid_paths(learn)))[0], expected)
