"""Training neither loses a user's work nor flatters its figure."""

import gc
import os
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from fastai.callback.training import GradientClip
from helpers import OnEvent, differing, interrupt_at, same_model, tiny_learner, tiny_run, weights_of
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

from fgvc_fast import InputError, evaluate, load
from fgvc_fast.files import claim_folder
from fgvc_fast.nn.backbone import Backbone


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.run_folder, tmp_path / "run")


def test_a_finished_run_is_not_returned_for_another_call(table, run, trained):
    with pytest.raises(InputError, match="differs in the callbacks"):
        tiny_run(table, run, cbs=GradientClip(1))
    with pytest.raises(InputError, match="differs in .*--start"):
        tiny_run(table, run, start=trained.run_folder)


def test_a_callbacks_arguments_count(table, tmp_path):
    tiny_run(table, tmp_path, epochs=0, cbs=GradientClip(1))
    tiny_run(table, tmp_path, epochs=0, cbs=GradientClip(1))
    with pytest.raises(InputError, match="differs in the callbacks"):
        tiny_run(table, tmp_path, epochs=0, cbs=GradientClip(2))


def test_epochs_trained_since_are_not_thrown_away(table, tmp_path):
    learn = tiny_learner(table, "plain")
    learn.fine_tune(1, out=tmp_path)
    learn.fine_tune(1, out=tmp_path)
    assert len(learn.history) == 1
    learn.fit(1)
    trained = weights_of(learn)
    with pytest.raises(InputError, match="differs in the starting weights"):
        learn.fine_tune(1, out=tmp_path)
    assert differing(trained, weights_of(learn)) == []
    learn.save_run(tmp_path)
    assert len(load(tmp_path).history) == 2


def test_overwrite_keeps_the_old_model_until_the_new_one_is_whole(table, run, trained, capsys):
    with pytest.raises(InputError, match="--minutes leaves no time"):
        tiny_run(table, run, overwrite=True, minutes=0.5, step_seconds=60)
    call = {"epochs": 2, "overwrite": True, "checkpoint_seconds": 0}
    assert tiny_run(table, run, cbs=interrupt_at(5), **call).interrupted and same_model(run, trained.run_folder)
    tiny_run(table, run, **call)
    assert "resuming at step 5" in capsys.readouterr().err and len(load(run).history) == 2


def test_a_kill_at_any_rename_of_save_run_leaves_a_whole_model(table, trained, tmp_path):
    learn, rename, outcomes = tiny_learner(table, "plain"), os.replace, []
    learn.fine_tune(0)
    folder = shutil.copytree(trained.run_folder, tmp_path / "run")

    def copy_then_rename(source, target):  # the copy is what a kill just now would leave
        if str(target).startswith(str(folder)):
            outcomes.append(shutil.copytree(folder, tmp_path / str(len(outcomes))))
        rename(source, target)

    with mock.patch("os.replace", copy_then_rename):
        learn.save_run(folder, overwrite=True)
    old = [load(outcome).predictor.crops for outcome in outcomes]
    assert old == sorted(old, reverse=True) and set(old) == {True, False}
    for outcome in outcomes:
        trained.save_run(outcome, overwrite=True)
        assert same_model(outcome, trained.run_folder) and not list(outcome.glob(".*"))


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "checkpoint.pt"])
@pytest.mark.parametrize("content", [{"epoch": 3}, [1]], ids=str)
def test_another_programs_file_is_neither_replaced_nor_a_traceback(table, trained, tmp_path, name, content):
    torch.save(content, tmp_path / name)
    before = (tmp_path / name).read_bytes()
    for write in (lambda: tiny_run(table, tmp_path), lambda: trained.save_run(tmp_path)):
        with pytest.raises(InputError, match=name):
            write()
    assert [file.name for file in tmp_path.iterdir()] == [name] and (tmp_path / name).read_bytes() == before


def test_the_weights_file_and_the_users_notes_survive_even_overwrite(table, tmp_path):
    save_file(Backbone("test_resnet").net.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="is also an input"):
        tiny_run(table, tmp_path, weights=tmp_path / "model.safetensors", overwrite=True)
    for name in ("README.md", "problems.csv"):
        (tmp_path / name).write_text("mine")
    tiny_run(table, tmp_path, epochs=0, overwrite=True)
    assert [(tmp_path / name).read_text() for name in ("README.md", "problems.csv")] == ["mine"] * 2


def test_a_held_or_unwritable_folder_is_refused_before_any_photo_is_read(table, tmp_path):
    (tmp_path / "file").touch()
    with mock.patch("fgvc_fast.data.prepare.verify", side_effect=AssertionError("photos were read")):
        with pytest.raises(OSError, match="could not be written"):
            tiny_run(table, tmp_path / "file" / "run")
        with claim_folder(tmp_path / "run"), ThreadPoolExecutor(1) as other, pytest.raises(InputError, match="Another"):
            other.submit(tiny_run, table, tmp_path / "run").result()


def test_without_a_test_split_no_figure_comes_from_photos_that_tuned_the_model(rows, tmp_path, capsys):
    rows = rows.replace({"split": {"test": "valid"}})
    learn = tiny_run(rows, tmp_path / "tuned")
    calibrating = [photo.path for photo in learn.dls.valid.items if photo.digest in learn.calibrated.digests]
    figures, printed = evaluate(tmp_path / "tuned", rows), capsys.readouterr().err
    assert len(calibrating) == figures["images"] == 8
    interval = (
        f"{figures['accuracy']:.1%} (95% interval {figures['accuracy_low']:.1%} to {figures['accuracy_high']:.1%})"
    )
    assert f"{interval} on 8 photos; the other 8 calibrated it. The classifier was refitted" in printed

    scoring = (rows.split == "valid") & ~rows.path.isin(calibrating)
    with mock.patch("fgvc_fast.training.head.fit_log_temperature", return_value=(0, 0)) as fit:
        learn.fit(1)
    assert len(fit.call_args.args[1]) == len(rows[scoring]) == 8


def test_validation_labels_do_not_reach_a_frozen_model(rows, tmp_path):
    rows = rows.replace({"split": {"test": "valid"}})
    tiny_run(rows, tmp_path / "first", epochs=0)
    rows.loc[rows.split == "valid", "label"] = rows.label[rows.split == "valid"].to_numpy()[::-1]
    tiny_run(rows, tmp_path / "second", epochs=0)
    assert same_model(tmp_path / "first", tmp_path / "second") and evaluate(tmp_path / "first", rows)["images"] == 16


@pytest.fixture
def small_memory(monkeypatch):
    """A device on which the backbone takes at most `most[0]` views at once."""
    forward, most = Backbone.forward, [99]

    def limited(self, images, *args):
        if len(images) > most[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, images, *args)

    monkeypatch.setattr(Backbone, "forward", limited)
    return most


def test_running_out_of_memory_lowers_the_batch_and_goes_on(table, tmp_path, small_memory, capsys):
    seen = []

    def watch(learn):
        seen.append((len(learn.y), learn.pct_train))
        small_memory[0] = 2 if len(seen) >= 2 else 99

    learn = tiny_run(table, tmp_path, preset="plain", epochs=2, cbs=OnEvent("after_step", watch))
    sizes, progress = zip(*seen, strict=True)
    assert sizes == (8, 8, *[2] * 28) and list(progress) == sorted(progress) and progress[-1] > 0.98
    assert len(learn.history) == 2 and "going on with batches of 2" in capsys.readouterr().err
    found = load(tmp_path).predict(table.parent / "photos/test", batch_size=16)
    small_memory[0] = 99
    assert found.confidence.tolist() == pytest.approx(
        load(tmp_path).predict(table.parent / "photos/test").confidence.tolist(), abs=1e-4
    )


def test_a_batch_of_one_that_does_not_fit_is_a_message(table, small_memory):
    learn, small_memory[0] = tiny_learner(table, "plain"), 0
    with pytest.raises(InputError, match="ran out of memory with batches of 1.*--size"):
        learn.fit(1)


def test_a_stopped_fit_keeps_no_step_and_no_optimiser(table, tmp_path):
    held = []
    keep = OnEvent(
        "after_loss",
        lambda learn: held.extend(map(weakref.ref, (learn.views, learn.opt.opt, learn.hold_localiser.teacher))),
    )
    learn = tiny_run(table, tmp_path, cbs=[keep, interrupt_at(2)])
    assert learn.interrupted and held and not any(reference() for reference in held)


def test_running_a_stopped_cell_again_frees_its_network(table, tmp_path, monkeypatch):
    held, forward = [], Backbone.forward

    def stop(self, *_):
        held.append(weakref.ref(self))
        raise KeyboardInterrupt

    monkeypatch.setattr(Backbone, "forward", stop)
    try:
        tiny_run(table, tmp_path, seed=77)
    except KeyboardInterrupt as error:
        monkeypatch.setattr(sys, "last_traceback", error.__traceback__, raising=False)  # as a notebook does
    gc.collect()
    assert held[0]()
    monkeypatch.setattr(Backbone, "forward", forward)
    tiny_run(table, tmp_path, epochs=0)
    assert not held[0]()


class NoDoubles(TorchFunctionMode):
    """Notes where float64 is made from a tensor that `cpu()` did not give, which on MPS would be an error."""

    def __init__(self):
        super().__init__()
        self.on_host, self.places = {}, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        inputs = [part for part in args if isinstance(part, torch.Tensor)]
        if func is torch.Tensor.cpu:
            result = result.clone()
        if isinstance(result, torch.Tensor):
            made_there = not inputs and "device" not in (kwargs or {})
            if func is torch.Tensor.cpu or made_there or any(id(part) in self.on_host for part in inputs):
                self.on_host[id(result)] = result
            elif result.dtype == torch.float64 and not any(part.dtype == torch.float64 for part in inputs):
                self.places.add(f"{sys._getframe(1).f_code.co_filename}:{sys._getframe(1).f_lineno}")
        return result


def test_no_float64_is_made_on_the_device(table, tmp_path):
    with NoDoubles() as watch:
        torch.ones(2, device="cpu").double()
        assert len(watch.places) == 1
        watch.places.clear()
        tiny_run(table, tmp_path, backbone="test_vit", size=64, seed=3)
        load(tmp_path).predict(table.parent / "photos/test/sky")
    assert watch.places == set()
