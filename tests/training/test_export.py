"""fastai's export: what it holds, and where it opens."""

import json
import os
import pickletools
import re
import zipfile

import pytest
import torch
from fastai.callback.progress import CSVLogger
from fastai.callback.training import GradientClip
from fastai.learner import load_learner
from fastai.losses import FocalLossFlat
from fastai.metrics import error_rate
from helpers import OnEvent, python, tiny_learner, valid_paths

from fgvc_fast import InputError


@pytest.mark.parametrize("last_call", ["fit", "get_preds", "predict", "tta", "show_results", "interrupted fit"])
def test_an_export_holds_no_photos_and_no_paths(table, tmp_path, last_call):
    def interrupt(_learn):
        raise KeyboardInterrupt

    learn = tiny_learner(table, mixup=0.4)
    learn.dls.train.window = slice(1)
    learn.fit(1)
    if last_call == "interrupted fit":
        with pytest.raises(KeyboardInterrupt):
            learn.fit(1, cbs=OnEvent("after_backward", interrupt))
    elif last_call != "fit":
        getattr(learn, last_call)(*valid_paths(learn)[: last_call == "predict"])
    learn.export(tmp_path / "birds.pkl")

    content = (tmp_path / "birds.pkl").read_bytes()
    assert table.parent.name.encode() not in content and b".jpg" not in content
    with zipfile.ZipFile(tmp_path / "birds.pkl") as archive:
        tensor_bytes = sum(entry.file_size for entry in archive.infolist() if "/data/" in entry.filename)
    own = sum(value.nbytes for value in learn.network.state_dict().values())
    assert 0 <= tensor_bytes - own < 2000


def test_a_failed_export_leaves_the_learner_and_the_last_file_whole(table, tmp_path):
    learn, file = tiny_learner(table), tmp_path / "birds.pkl"
    learn.export(file)
    before, expected = file.read_bytes(), learn.get_preds()[0]
    learn.add_cb(OnEvent("after_step", print))  # it holds a lambda
    with pytest.raises(InputError, match="cannot be exported.*OnEvent"):
        learn.export(file)
    assert file.read_bytes() == before and torch.equal(learn.get_preds()[0], expected)


def test_a_learner_with_a_csv_logger_exports(table, tmp_path):
    learn = tiny_learner(table, "plain", cbs=CSVLogger(tmp_path / "log.csv"))
    learn.fine_tune(1)
    learn.export(tmp_path / "birds.pkl")
    path = valid_paths(learn)[0]
    assert torch.equal(load_learner(tmp_path / "birds.pkl").predict(path)[2], learn.predict(path)[2])
    assert learn.csv_logger.read_log().accuracy.tolist() == pytest.approx([learn.history[0]["accuracy"]])


def test_an_export_says_how_to_train_further(trained, tmp_path):
    trained.export(tmp_path / "birds.pkl")
    reloaded = load_learner(tmp_path / "birds.pkl")
    with pytest.raises(InputError, match="holds no photos.*start=RUN"):
        reloaded.fine_tune(1)
    with pytest.raises(InputError, match="holds no photos"):
        reloaded.save_run(tmp_path / "run")


def test_an_export_names_one_function_of_the_package_and_no_path_object(trained, tmp_path):
    trained.export(tmp_path / "birds.pkl")
    with zipfile.ZipFile(tmp_path / "birds.pkl") as archive:
        (pickled,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    texts = {argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)}
    assert {text for text in texts if re.search("fgvc_fast|fastai|timm|pathlib", text)} == {"fgvc_fast:rebuild_learner"}


def test_a_users_objects_come_back_and_one_that_other_processes_lack_is_named(table, tmp_path, monkeypatch):
    def my_metric(predictions, labels):
        return predictions.mean()

    my_metric.__module__, my_metric.__qualname__ = "__main__", "my_metric"
    monkeypatch.setattr("__main__.my_metric", my_metric, raising=False)
    learn = tiny_learner(table, metrics=[my_metric, error_rate], cbs=GradientClip(0.5), loss_func=FocalLossFlat())
    with pytest.warns(UserWarning, match="Another process will not find my_metric,"):
        learn.export(tmp_path / "birds.pkl")
    again = load_learner(tmp_path / "birds.pkl")
    assert [metric.name for metric in again.metrics][-2:] == ["my_metric", "error_rate"]
    assert again.gradient_clip.max_norm == 0.5 and isinstance(again.loss_func, FocalLossFlat)
    assert learn.gradient_clip.learn is learn and again.gradient_clip.learn is again


def test_an_export_replaces_only_an_export(trained, tmp_path):
    (tmp_path / "notes.pkl").write_text("mine")
    with pytest.raises(InputError, match="notes.pkl exists"):
        trained.export(tmp_path / "notes.pkl")
    assert (tmp_path / "notes.pkl").read_text() == "mine"
    trained.export(tmp_path / "notes.pkl", overwrite=True)
    trained.export(tmp_path / "notes.pkl")
    assert list(load_learner(tmp_path / "notes.pkl").dls.vocab) == list(trained.dls.vocab)


@pytest.mark.slow
@pytest.mark.skipif("FGVC_OTHER_PYTHON" not in os.environ, reason="set FGVC_OTHER_PYTHON to another Python's path")
@pytest.mark.parametrize("changes", [{"backbone": "test_vit"}, {"preset": "paper"}, {"preset": "dmcfn"}], ids=str)
def test_an_export_opens_under_another_python(table, tmp_path, changes):
    learn = tiny_learner(table, **changes)
    learn.fine_tune(1)
    learn.export(tmp_path / "birds.pkl")
    script = (
        "import sys; from fastai.learner import load_learner; "
        "print(load_learner('birds.pkl').predict(sys.argv[1])[2].tolist())"
    )
    path = valid_paths(learn)[0]
    output = python("-c", script, path, executable=os.environ["FGVC_OTHER_PYTHON"], cwd=tmp_path)
    assert json.loads(output) == pytest.approx(learn.predict(path)[2].tolist(), abs=1e-4)
