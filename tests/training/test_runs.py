"""A run is never lost: it resumes, stops cleanly, and touches nothing but its own folder."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from unittest import mock

import pandas as pd
import pytest
import timm
import torch
from conftest import TINY
from drive import Drive
from fastai.callback.training import GradientAccumulation
from helpers import (
    OnEvent,
    command_line,
    differing,
    interrupt_at,
    loaded_probabilities,
    python,
    same_model,
    tiny_run,
    valid_paths,
    weights_of,
)
from safetensors.torch import save_file

import fgvc_fast
from fgvc_fast import InputError, files, load
from fgvc_fast.data.augment import A
from fgvc_fast.nn.backbone import Backbone

RUN = ["README.md", "model.json", "model.safetensors"]


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.mark.parametrize(
    ("changes", "stops"),
    [
        ({"backbone": "test_vit"}, [0, 4, 6]),
        ({"preset": "paper", "mixup": 1.0, "parts": 2}, [5]),
        ({"accumulate": 24}, [5]),
    ],
    ids=["ViT", "MixUp and per-view BatchNorm", "accumulation"],
)
def test_a_resumed_run_ends_as_an_unbroken_one(table, tmp_path, capsys, changes, stops):
    def run(name, *cbs, accumulate=0, **options):
        cbs = [*cbs, *[GradientAccumulation(accumulate)] * bool(accumulate)]
        return tiny_run(table, tmp_path / name, epochs=2, size=64, cbs=cbs, **options)

    unbroken = run("unbroken", **changes)
    for step in stops:
        assert run("broken", interrupt_at(step), checkpoint_seconds=0, **changes).interrupted
    capsys.readouterr()
    resumed = run("broken", **changes)
    assert f"resuming at step {3 if 'accumulate' in changes else stops[-1]}" in capsys.readouterr().err
    assert differing(weights_of(unbroken), weights_of(resumed)) == []
    assert same_model(tmp_path / "unbroken", tmp_path / "broken")
    assert [row["accuracy"] for row in resumed.history] == [row["accuracy"] for row in unbroken.history]
    assert names_in(tmp_path / "broken") == RUN


@pytest.fixture(scope="module")
def stopped_once(table, tmp_path_factory):
    return tiny_run(table, tmp_path_factory.mktemp("stopped"), cbs=interrupt_at(2), checkpoint_seconds=0)


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """The folder of the `trained` run, had it been interrupted in its third step."""
    return shutil.copytree(stopped_once.run_folder, tmp_path / "stopped")


def test_ctrl_c_leaves_a_usable_model(stopped_once):
    found = loaded_probabilities(stopped_once.run_folder, valid_paths(stopped_once))
    torch.testing.assert_close(found, stopped_once.get_preds()[0], atol=1e-4, rtol=0)


def test_the_interrupted_learner_itself_resumes(table, trained, tmp_path):
    learn = tiny_run(table, tmp_path, cbs=interrupt_at(2), checkpoint_seconds=0)
    learn.remove_cb(OnEvent).fine_tune(out=tmp_path)
    assert not learn.interrupted and same_model(tmp_path, trained.run_folder)


def test_a_run_resumes_after_its_photos_moved_and_a_save_was_cut_short(table, stopped, trained, tmp_path):
    (stopped / ".checkpoint.pt.partial").write_bytes(b"half a checkpoint")
    tiny_run(shutil.copytree(table.parent, tmp_path / "moved") / table.name, stopped)
    assert same_model(stopped, trained.run_folder) and names_in(stopped) == RUN


@pytest.mark.parametrize("has_model", [True, False])
def test_changed_data_or_settings_are_refused_by_name(table, rows, stopped, tmp_path, has_model):
    if not has_model:  # as after a kill
        (stopped / "model.json").unlink()
    before = (stopped / "checkpoint.pt").read_bytes()
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "other.pth")
    for data, changes, message in [
        (table, {"lr": 0.123}, r"--lr \(was .*, is now 0.123\)"),
        (table, {"epochs": 3, "batch_size": 4}, r"--epochs \(was 1, is now 3\), --batch-size \(was 8, is now 4\)"),
        (table, {"augment": A.Compose([A.VerticalFlip()])}, "the augmentation"),
        (table, {"weights": tmp_path / "other.pth"}, "the starting weights"),
        (rows.drop(3), {}, r"the data \(photos, labels or split\)"),
        (rows.replace("sky", "sea"), {}, r"the data \(photos, labels or split\)"),
    ]:
        with pytest.raises(InputError, match=f"differs in {message}.*--overwrite"):
            tiny_run(data, stopped, **changes)
    assert (stopped / "checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize("kept", [0, 10, 100_000])
def test_a_damaged_checkpoint_is_named(table, stopped, kept):
    os.truncate(stopped / "checkpoint.pt", kept)
    with pytest.raises(InputError, match="checkpoint.pt is damaged.*--overwrite"):
        tiny_run(table, stopped)


def test_repeating_a_finished_call_returns_its_model(table, trained):
    with mock.patch.object(Backbone, "forward", side_effect=AssertionError("a pass was made")):
        again = tiny_run(table, trained.run_folder)
    assert again.history == trained.history and torch.equal(again.get_preds()[0], trained.get_preds()[0])


def test_overwrite_starts_again_and_keeps_the_users_files(table, stopped):
    (stopped / "notes.txt").write_text("mine")
    tiny_run(table, stopped, epochs=0, overwrite=True)
    assert load(stopped).recipe.epochs == 0 and names_in(stopped) == [*RUN, "notes.txt"]


def test_a_checkpoint_that_cannot_be_written_warns_and_training_goes_on(table, stopped, trained, capsys):
    resource = pytest.importorskip("resource")
    before, limits = (stopped / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    steps, full = [], rf"^\[Errno {errno.EFBIG}\] {stopped / 'model.safetensors'} could not be written: File too large"
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match=full):
            tiny_run(table, stopped, checkpoint_seconds=0, cbs=OnEvent("after_step", steps.append))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(steps) == 2 and capsys.readouterr().err.count("no checkpoint was saved, and training goes on") == 1
    assert (stopped / "checkpoint.pt").read_bytes() == before and load(stopped).classes == list(trained.dls.vocab)
    assert names_in(stopped) == sorted([*RUN, "checkpoint.pt"])
    tiny_run(table, stopped)
    assert same_model(stopped, trained.run_folder)


def test_minutes_fits_the_whole_schedule_and_a_resumed_run_keeps_it(table, tmp_path):
    rates, options = [], {"epochs": 100, "minutes": 9, "schedule": "cosine", "lr": 0.01, "checkpoint_seconds": 0}
    watch = OnEvent("after_step", lambda learn: rates.append(learn.opt.hypers[-1]["lr"]))
    tiny_run(table, tmp_path, cbs=[watch, interrupt_at(2)], step_seconds=60, **options)
    tiny_run(table, tmp_path, cbs=watch, step_seconds=1, **options)
    assert 5 <= len(rates) <= 9 and max(rates) > 0.009 and rates[-1] < 0.001


def test_a_budget_too_small_for_a_step_says_so(table, tmp_path):
    with pytest.raises(InputError, match="--minutes leaves no time.*--epochs 0"):
        tiny_run(table, tmp_path, minutes=0.5, step_seconds=60)


def test_a_non_finite_loss_stops_and_keeps_the_last_good_state(table, tmp_path):
    states = []

    def spoil(learn):
        states.append(weights_of(learn))
        if learn.schedule.done == 5:
            learn.network.classifier.weight.data.fill_(torch.nan)

    with pytest.raises(InputError, match="^The loss became nan in epoch 1.*Lower --lr"):
        tiny_run(table, tmp_path, epochs=2, checkpoint_seconds=0, cbs=OnEvent("after_step", spoil))
    assert torch.equal(load(tmp_path).predictor.network.classifier.weight, states[3]["classifier.weight"])
    assert all(value.isfinite().all() for value in torch.load(tmp_path / "checkpoint.pt")["network"].values())


@pytest.mark.parametrize("batch_size", [8, 500], ids=["seen by the next step", "in the only step"])
def test_a_rate_far_too_high_leaves_a_model_that_predicts(table, rows, tmp_path, batch_size):
    with pytest.raises(InputError, match="The loss became"):
        tiny_run(table, tmp_path, optimizer="sgd", lr=1e30, batch_size=batch_size)
    assert load(tmp_path).predict(rows.path[0]).confidence.between(0.25, 1).all()


def test_the_start_is_announced_and_skipped_files_are_listed(table, tmp_path, capsys):
    photos = shutil.copytree(table.parent / "photos", tmp_path / "photos")
    empty, cut = sorted(photos.glob("train/sky/*"))[:2]
    os.truncate(empty, 0)
    os.truncate(cut, 900)
    tiny_run(photos, tmp_path / "run")
    output = capsys.readouterr()
    assert pd.read_csv(tmp_path / "run" / "problems.csv").path.tolist() == [
        str(file.relative_to(photos)) for file in (empty, cut)
    ]
    before_training = output.err.partition("train_loss")[0]
    for expected in (
        empty.name,
        cut.name,
        "16 test), 2 skipped",
        "Device: cpu",
        "; about ",
    ):
        assert expected in before_training
    assert output.out == "" and output.err.count("train_loss") == 1


def test_nothing_is_written_among_the_photos(table, tmp_path, monkeypatch):
    photos = shutil.copytree(table.parent / "photos", tmp_path / "birds")
    before = {path: path.stat().st_mtime_ns for path in [photos, *photos.rglob("*")]}
    with pytest.raises(InputError, match="inside the photo folder"):
        tiny_run(photos, photos / "run")
    monkeypatch.chdir(photos)
    learn = tiny_run(".", None)
    learn.lr_find(num_it=2, show_plot=False, suggest_funcs=None)
    fgvc_fast.evaluate(learn.run_folder, ".")
    assert learn.run_folder == tmp_path / "runs" / "birds"
    assert {path: path.stat().st_mtime_ns for path in [photos, *photos.rglob("*")]} == before


def test_a_script_without_a_main_guard_trains_offline_from_cached_weights(table, tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    cached = tmp_path / "hub" / "models--timm--test_resnet.r160_in1k"
    (cached / "snapshots" / "0").mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0")
    save_file(weights, cached / "snapshots" / "0" / "model.safetensors")
    (tmp_path / "script.py").write_text(f"""
import multiprocessing, os, sys
multiprocessing.set_start_method("spawn", force=True)
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
import fgvc_fast
print("started")
fgvc_fast.fine_tune(sys.argv[1], out="run", epochs=1, **{TINY | {"pretrained": True, "frozen_groups": 1}})
print(fgvc_fast.evaluate("run", sys.argv[1])["images"])
""")
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "FGVC_CACHE": str(tmp_path / "cache")}
    assert python("script.py", table, cwd=tmp_path, env=env).split() == ["started", "16"]
    assert torch.equal(load(tmp_path / "run").predictor.network.backbone.net.conv1[0].weight, weights["conv1.0.weight"])


def start_training(table, out):
    """`fgvc train` in a new process. It forks from a server that has done the imports, which take most of a start."""
    tiny = "--preset paper --backbone test_resnet --no-pretrained --size 64 --parts 2 --batch-size 4 --epochs 8"
    arguments = ["train", str(table), "--out", str(out), "--device", "cpu", "--checkpoint-seconds", "0", *tiny.split()]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fgvc_fast.learner", "torch._dynamo"])
    process = context.Process(target=command_line, args=(arguments,))
    process.start()
    return process


def exit_status(process):
    process.join()
    return process.exitcode


def wait_for(condition, process):
    while process.is_alive() and not condition():
        time.sleep(0.002)


def wait_for_a_checkpoint(folder, process):
    def saved_at():
        return (folder / "checkpoint.pt").exists() and (folder / "checkpoint.pt").stat().st_mtime_ns

    last = saved_at()
    wait_for(lambda: saved_at() != last, process)


@pytest.mark.slow
def test_killed_at_twenty_moments_it_ends_as_an_unbroken_run(table, tmp_path):
    assert exit_status(start_training(table, tmp_path / "unbroken")) == 0
    out, moments, steps, cut_saves = tmp_path / "killed", random.Random(0), [], 0
    for kill in range(20):
        process = start_training(table, out)
        for _ in range(moments.randint(1, 4)):
            wait_for_a_checkpoint(out, process)
        time.sleep(moments.uniform(0, 0.1))
        if kill % 2:
            wait_for((out / ".checkpoint.pt.partial").exists, process)
        process.kill()
        assert exit_status(process) == -signal.SIGKILL
        cut_saves += (out / ".checkpoint.pt.partial").exists()
        steps.append(torch.load(out / "checkpoint.pt")["done"])
    assert steps == sorted(steps) and steps[-1] > 20 and cut_saves >= 3
    assert exit_status(start_training(table, out)) == 0
    assert same_model(out, tmp_path / "unbroken") and names_in(out) == RUN


@pytest.mark.slow
def test_a_real_ctrl_c_exits_130_with_a_model(table, tmp_path):
    process = start_training(table, tmp_path)
    wait_for_a_checkpoint(tmp_path, process)
    os.kill(process.pid, signal.SIGINT)
    assert exit_status(process) == 130 and len(load(tmp_path).classes) == 4


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS cannot tell whether a file is mapped")
def test_a_run_on_drive_stays_under_three_checkpoints_trash_included(table, tmp_path, monkeypatch):
    run, used, sizes = tmp_path / "run", [], []
    tiny_run(table, tmp_path / "warm", epochs=0)  # the cache is on the local disk
    drive, flush = Drive(monkeypatch), files._flush

    def measure(file):  # a new version is whole, and the old one is still there
        flush(file)
        used.append(drive.trash + sum(each.stat().st_size for each in run.iterdir()))
        sizes.append(file.stat().st_size)

    monkeypatch.setattr(files, "_flush", measure)
    tiny_run(table, run, epochs=2, checkpoint_seconds=0, cbs=interrupt_at(4))
    tiny_run(table, run, epochs=2, checkpoint_seconds=0)
    assert len(used) > 10 and max(used) < 3 * max(sizes) and drive.trash < max(sizes) / 4
