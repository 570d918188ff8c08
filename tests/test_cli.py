"""The commands' output, and what a mistake looks like."""

import json
from functools import partial

import pandas as pd
import pytest
from helpers import same_model

import fgvc_fast
from fgvc_fast import demo
from fgvc_fast.cli import main

TINY_FLAGS = "--backbone test_resnet --no-pretrained --size 96 --batch-size 8 --device cpu"


@pytest.fixture
def fgvc(capsys, table, trained, tmp_path, monkeypatch):
    """Runs a command line, in which DATA, PHOTOS and RUN stand for the fixtures. Gives status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    places = {"DATA": table, "PHOTOS": table.parent / "photos" / "test", "RUN": trained.run_folder}
    places["WEIGHTS"] = trained.run_folder / "model.safetensors"

    def run(line):
        capsys.readouterr()
        try:
            status = main([str(places.get(word, word)) for word in line.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_check_counts_the_classes_and_lists_problems(fgvc, rows, tmp_path):
    rows.loc[0, "path"] = str(tmp_path / "gone.jpg")
    rows.rename(columns={"label": "kind"}).assign(place=range(56)).to_csv("odd.csv", index=False)
    status, out, _ = fgvc("check odd.csv --label-col kind --json")
    found = json.loads(out)
    (problem,) = found.pop("problems")
    splits = found.pop("splits")
    assert list(splits) == ["train", "valid", "test"] and (splits["train"] + splits["valid"], splits["test"]) == (
        39,
        16,
    )
    assert status == 0 and found == {
        "images": 55,
        "trainable": True,
        "classes": {"gold": 13, "ruby": 14, "sky": 14, "snow": 14},
    }
    assert list(problem) == ["path", "reason"] and problem["path"].endswith("gone.jpg")
    status, out, _ = fgvc("check DATA")
    assert status == 0 and "56 photos in 4 classes" in out and "Problems: none" in out


def test_check_fails_on_data_that_cannot_train_and_reads_several_sources(fgvc, rows):
    for label in ("gold", "ruby"):
        rows[rows.label == label].to_csv(f"{label}.csv", index=False)
    status, out, _ = fgvc("check gold.csv --json")
    assert status == 1 and "only the class 'gold'" in json.dumps(json.loads(out)["problems"])
    status, out, _ = fgvc("check gold.csv ruby.csv --json")
    assert status == 0 and json.loads(out)["classes"] == {"gold": 14, "ruby": 14}
    assert fgvc_fast.check(["gold.csv", "ruby.csv"]).splits == json.loads(out)["splits"]


def test_train_gives_the_same_model_as_the_function(fgvc, trained, tmp_path):
    status, out, err = fgvc(f"train DATA --out run --epochs 1 {TINY_FLAGS}")
    assert (status, out) == (0, "") and "Saved the model in run" in err
    assert same_model(tmp_path / "run", trained.run_folder)
    status, _, err = fgvc(f"train DATA --out run --epochs 1 {TINY_FLAGS}")
    assert status == 0 and "already holds this run" in err


def test_eval_prints_json_alone(fgvc, trained, table):
    status, out, _ = fgvc("eval RUN DATA --json")
    assert status == 0 and set(json.loads(out)) > {"images", "accuracy", "balanced_accuracy", "top5", "ece", "pcp"}
    assert json.loads(out) == fgvc_fast.evaluate(trained.run_folder, table)
    assert json.loads(fgvc("eval RUN PHOTOS --json")[1])["pcp"] is None
    lines = [" ".join(line.split()) for line in fgvc("eval RUN DATA")[1].splitlines()]
    accuracy = "accuracy {accuracy:.4f} (95% interval {accuracy_low:.4f} to {accuracy_high:.4f})"
    assert lines[:2] == ["images 16", accuracy.format(**json.loads(out))] and len(lines) == 6


def test_predict_writes_a_row_for_every_input(fgvc, trained, table):
    assert fgvc("predict RUN PHOTOS gone.jpg --out found.csv")[:2] == (0, "")
    found = pd.read_csv("found.csv")
    expected = fgvc_fast.load(trained.run_folder).predict(table.parent / "photos" / "test")
    assert ",".join(found).startswith("path,label,confidence,unknown,x0,y0,x1,y1,error,")
    assert found.error.notna().tolist() == [False] * 16 + [True]
    for column in ("path", "label", "unknown", "x0", "y1"):
        assert found[column][:16].tolist() == expected[column].tolist()
    assert fgvc("predict RUN DATA --top-k 2 --embeddings --out found.csv")[0] == 0
    found = pd.read_csv("found.csv")
    assert len(found) == 56 and (found.label != found.label_2).all()
    assert len(json.loads(found.embedding[0])) == trained.network.classifier.in_features


def test_predict_prints_the_answers_when_given_no_place(fgvc, trained, table):
    status, out, _ = fgvc("predict RUN PHOTOS gone.jpg")
    *lines, last = out.splitlines()
    expected = fgvc_fast.load(trained.run_folder).predict(table.parent / "photos" / "test")
    assert status == 0 and last.startswith("gone.jpg: ")
    for line, row in zip(lines, expected.itertuples(), strict=True):
        assert line.startswith(f"{row.path}: {row.label} ({row.confidence:.0%}")


def test_predict_fails_when_no_photo_could_be_read(fgvc):
    status, _, err = fgvc("predict RUN gone.jpg lost.jpg --out found.csv")
    assert status == 1 and "No photo could be read. The first of 2 is gone.jpg: missing file" in err


def test_report_writes_a_page(fgvc, tmp_path):
    (tmp_path / "page.html").write_text("mine")
    assert fgvc("report RUN DATA --out page.html --overwrite")[:2] == (0, "")
    assert "ruby" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_report_keeps_the_table_that_lies_in_its_data_folder(fgvc, rows, tmp_path):
    rows.to_csv("labels.csv", index=False)
    status, _, err = fgvc("report RUN . --out labels.csv --overwrite")
    assert status == 1 and "is also an input" in err and len(pd.read_csv("labels.csv")) == 56


def test_demo_data_replaces_only_what_it_drew(tmp_path):
    draw = partial(fgvc_fast.make_demo_data, tmp_path, test=0, side=64)
    assert [len(pd.read_csv(draw(train=count))) for count in (1, 1, 2)] == [4, 4, 8]
    with pytest.raises(fgvc_fast.InputError, match="is not the photo that this call draws"):
        draw(train=1, seed=1)
    assert len(pd.read_csv(tmp_path / "labels.csv")) == 8
    assert len(pd.read_csv(draw(train=1, seed=1, overwrite=True))) == 4


@pytest.mark.parametrize("name", ["data/labels.csv", "crops.png", "model.safetensors"])
def test_the_demo_keeps_a_users_file(fgvc, tmp_path, monkeypatch, name):
    monkeypatch.setitem(demo.PHOTOS, "train", 1)
    monkeypatch.setitem(demo.PHOTOS, "test", 0)
    file = tmp_path / "mine" / name
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    status, _, err = fgvc("demo --out mine")
    assert status == 1 and "Choose another" in err and file.read_text() == "mine"
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [file]


def test_the_version_is_the_packages(fgvc):
    assert fgvc("--version")[:2] == (0, f"fgvc {fgvc_fast.__version__}\n")


def test_datasets_lists_the_catalog(fgvc):
    status, out, _ = fgvc("datasets")
    assert status == 0 and {line.split()[0] for line in out.splitlines()} >= {"cub", "cars", "aircraft"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check nowhere", "nowhere does not exist"),
        ("check DATA --label-col species", "species"),
        ("train nowhere", "nowhere does not exist"),
        ("train DATA --epochs -1", "--epochs is -1"),
        ("train DATA --lr nan", "--lr is nan"),
        ("train DATA --size 10", "--size is 10"),
        ("train DATA --batch-size 0", "--batch-size is 0"),
        ("train DATA --minutes 0", "--minutes is 0"),
        ("train DATA --device abacus", "'abacus' cannot be used"),
        ("train DATA --device cuda:99", "'cuda:99' cannot be used"),
        ("train DATA --backbone resnet51", "backbone 'resnet51'"),
        ("train DATA --backbone test_resnet --weights note.txt", "note.txt does not hold the weights"),
        ("train DATA --start nowhere", "nowhere is not a run folder"),
        (f"train DATA --out note.txt {TINY_FLAGS}", "note.txt is a file"),
        (f"train DATA --out note.txt/run {TINY_FLAGS}", "note.txt"),
        (f"train DATA --out RUN --epochs 2 {TINY_FLAGS}", "--epochs (was 1, is now 2)"),
        ("eval nowhere DATA --json", "nowhere is not a run folder"),
        ("eval DATA RUN", "labels.csv is not a run folder"),
        ("eval RUN empty", "holds no photos"),
        ("predict RUN empty --out found.csv", "No photos were found"),
        ("predict RUN nowhere --out found.csv", "nowhere does not exist"),
        ("predict RUN DATA --out DATA", "is also an input"),
        ("predict RUN PHOTOS --out empty", "empty is a folder"),
        ("predict RUN PHOTOS --out .", ". is a folder"),
        ("predict RUN PHOTOS --out note.txt/found.csv", "found.csv could not be written"),
        ("predict RUN PHOTOS --out found.json", "End it in .csv"),
        ("predict RUN PHOTOS --out found.csv --sheet 2", "--sheet is for a table"),
        ("predict RUN PHOTOS --out found.csv --pool-by visit", "--pool-by is 'visit'"),
        ("predict RUN PHOTOS --sort-into note.txt", "note.txt is a file"),
        ("predict RUN PHOTOS --out WEIGHTS --overwrite", "belongs to the run"),
        ("report RUN DATA --out DATA --overwrite", "is also an input"),
        ("report RUN DATA --out note.txt", "--overwrite"),
        ("review RUN DATA --out DATA --overwrite", "is also an input"),
        ("review RUN DATA --out note.txt", "--overwrite"),
        ("next RUN nowhere --out next.csv", "nowhere does not exist"),
        ("next RUN PHOTOS --out next.csv --count 0", "--count is 0"),
        ("compare RUN DATA", "two runs or more"),
        ("export RUN --onnx note.txt", "--overwrite"),
        ("export RUN --onnx WEIGHTS --overwrite", "belongs to the run"),
        ("report nowhere DATA --out page.html", "nowhere is not a run folder"),
        ("export nowhere --onnx birds.onnx", "nowhere is not a run folder"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(fgvc, tmp_path, line, message):
    (tmp_path / "note.txt").write_text("mine")
    (tmp_path / "empty").mkdir()
    status, out, err = fgvc(line)
    assert (status, out) == (1, "") and err.startswith("fgvc: ") and message in err and err.count("fgvc: ") == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "note.txt"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("train DATA --preset quick", "quick"),
        ("train DATA --epoch 1", "--epoch"),
        ("predict RUN DATA --out found.csv --label-col kind", "--label-col"),
        ("eval RUN DATA --valid-pct 0.3", "--valid-pct"),
    ],
)
def test_wrong_usage_is_named(fgvc, line, message):
    status, out, err = fgvc(line)
    assert (status, out) == (2, "") and message in err.splitlines()[-1]


@pytest.mark.parametrize(
    "command",
    ["demo", "check", "train", "eval", "predict", "report", "review", "next", "compare", "app", "export", "datasets"],
)
def test_every_command_has_help(fgvc, command):
    status, out, _ = fgvc(f"{command} --help")
    assert status == 0 and out.startswith(f"usage: fgvc {command}")
