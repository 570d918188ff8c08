"""onnxruntime gives what `load` gives, for every kind of backbone and network."""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from conftest import TINY, TINY_VIT
from PIL import Image, ImageOps
from tiny_backbones import tiny_name

import fgvc_fast
from fgvc_fast import InputError, export_onnx, fine_tune, load
from fgvc_fast.cli import main
from fgvc_fast.data.images import read_view
from fgvc_fast.nn.class_attention import ClassAttention


def photos_beside(table):
    return sorted(table.parent.glob("photos/test/*/*.jpg"))


def assert_same_predictions(model, file, table):
    session = onnxruntime.InferenceSession(file)
    pixels = np.stack([read_view(path, model.saved.source_side).pixels for path in photos_beside(table)])
    for batch in (pixels, pixels[:1]):
        expected = model(torch.from_numpy(batch))._asdict()
        assert [output.name for output in session.get_outputs()] == list(expected)
        for actual, (name, wanted) in zip(session.run(None, {"pixels": batch}), expected.items(), strict=True):
            torch.testing.assert_close(torch.from_numpy(actual), wanted, atol=2e-4, rtol=1e-4, msg=name)
    boxes = model(torch.from_numpy(pixels)).box
    assert (len(boxes.unique(dim=0)) > 1) == model.predictor.crops  # the crop is at work, so the test covers it


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    file = tmp_path_factory.mktemp("onnx") / "new folder" / "model.onnx"
    export_onnx(trained.run_folder, file)
    return file


def test_a_tuned_cnn(trained, exported, table):
    assert_same_predictions(load(trained.run_folder), exported, table)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(TINY | {"preset": "plain"}, id="plain", marks=pytest.mark.slow),
        pytest.param(TINY | {"preset": "dmcfn"}, id="dmcfn"),
        pytest.param(TINY | {"preset": "mmal"}, id="mmal", marks=pytest.mark.slow),
        pytest.param(TINY | {"preset": "paper"}, id="paper", marks=pytest.mark.slow),
        pytest.param(TINY | {"backbone": "Swin"}, id="swin", marks=pytest.mark.slow),
    ],
)
def test_every_network_exports_quietly(settings, table, tmp_path, capfd, recwarn):
    settings = settings | {"backbone": tiny_name(settings["backbone"], tmp_path / "backbone")}
    model = load(fine_tune(table, epochs=0, out=tmp_path / "run", **settings).run_folder, device="cpu")
    capfd.readouterr()
    recwarn.clear()
    export_onnx(model, tmp_path / "model.onnx")
    out, err = capfd.readouterr()
    assert (out, recwarn.list) == ("", [])
    assert [line.split()[0] for line in err.splitlines()] == ["Tracing", "Wrote"] + ["The"] * cuts_closeups(model)
    assert_same_predictions(model, tmp_path / "model.onnx", table)


def cuts_closeups(model):
    return model.predictor.crops and model.predictor.network.takes_closeups


@pytest.fixture(scope="module")
def token_pass(table, tmp_path_factory):
    """The preset `cpu`, on a raw view of 18 cells a side, and its graph."""
    folder = tmp_path_factory.mktemp("tokens")
    settings = TINY_VIT | {"preset": "cpu", "raw_size": 288, "tuned_blocks": 2, "find_by": "labels", "epochs": 0}
    model = load(fine_tune(table, out=folder, **settings).run_folder, device="cpu", precision="fp32")
    export_onnx(model, folder / "model.onnx")
    return model, folder / "model.onnx"


def test_a_token_pass_and_a_fine_map_inside_the_run_folder(token_pass, table):
    model, file = token_pass
    assert_same_predictions(model, file, table)
    assert json.loads(file.with_name("model.onnx.json").read_text())["classes"] == load(file.parent).classes


def test_a_format_2_model(tmp_path, capsys):
    with tarfile.open(Path(__file__).parents[1] / "training/format2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    export_onnx(tmp_path / "vit", tmp_path / "old.onnx")
    assert "own pixels" not in capsys.readouterr().err
    assert_same_predictions(load(tmp_path / "vit"), tmp_path / "old.onnx", tmp_path / "birds/labels.csv")


@pytest.mark.parametrize("kind", ["vit", "cnn"])
def test_int8_is_smaller_and_close(kind, token_pass, trained, exported, table, tmp_path, monkeypatch, capsys):
    model, exact = token_pass if kind == "vit" else (load(trained.run_folder), exported)
    monkeypatch.setattr("fgvc_fast.inference.onnx._trace", lambda *_: without_metadata(exact))
    assert (
        main(
            [
                "export",
                str(exact.parent if kind == "vit" else trained.run_folder),
                "--onnx",
                str(file := tmp_path / "small.onnx"),
                "--int8",
            ]
        )
        == 0
    )
    assert ("no faster" in capsys.readouterr().err) == (kind == "cnn")
    onnx.checker.check_model(file)
    layers = [layer for part in model.predictor.network.pretrained_parts() for layer in part.modules()]
    weights = sum(layer.weight.numel() for layer in layers if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d))
    weights += sum(layer.keys.numel() + layer.values.numel() for layer in layers if isinstance(layer, ClassAttention))
    tensors = onnx.load(file).graph.initializer
    small = sum(np.prod(tensor.dims) for tensor in tensors if tensor.data_type == onnx.TensorProto.INT8)
    assert (
        0.9 if kind == "vit" else 0.7
    ) * weights < small <= weights and exact.stat().st_size - file.stat().st_size > 2.5 * small
    pixels = np.stack([read_view(path, model.saved.source_side).pixels for path in photos_beside(table)])
    first, second = (
        onnxruntime.InferenceSession(graph).run(["embedding"], {"pixels": pixels})[0] for graph in (exact, file)
    )
    assert np.median(np.linalg.norm(first - second, axis=1) / np.linalg.norm(first, axis=1)) < 0.05


def without_metadata(file):
    graph = onnx.load(file)
    del graph.metadata_props[:]
    return graph


def test_only_the_runs_own_files_are_replaced(exported, table, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fgvc_fast.inference.onnx._trace", lambda *_: without_metadata(exported))
    (tmp_path / "taken.json").write_text("mine")
    for seed in (0, 1):
        run = fine_tune(table, preset="plain", epochs=0, seed=seed, out=tmp_path / "run", overwrite=True, **TINY)
        for name in ("free.onnx", "taken.onnx"):
            export_onnx(run.run_folder, tmp_path / name)
    assert "own pixels" not in capsys.readouterr().err
    assert json.loads((tmp_path / "free.json").read_text())["recipe"]["seed"] == 1
    for name in ("free.onnx", "taken.onnx"):
        with pytest.raises(InputError, match="not this run's own"):
            export_onnx(trained.run_folder, tmp_path / name)
        export_onnx(trained.run_folder, tmp_path / name, overwrite=True)
    assert "from a large photo's own pixels" in capsys.readouterr().err
    assert sorted(file.name for file in tmp_path.glob("*.json")) == ["free.json", "taken.json", "taken.onnx.json"]
    assert (tmp_path / "taken.json").read_text() == "mine"


def test_it_is_one_valid_file_without_paths(exported, trained):
    assert sorted(file.name for file in exported.parent.iterdir()) == ["model.json", "model.onnx"]
    onnx.checker.check_model(exported)
    assert {node.domain for node in onnx.load(exported).graph.node} == {""}
    content = exported.read_bytes()
    for path in (Path(fgvc_fast.__file__).parent, sys.prefix + "/lib", trained.run_folder, '.py"'):
        assert str(path).encode() not in content


@pytest.mark.parametrize("size", [(100, 80), (700, 500)])
def test_the_metadata_is_enough_to_predict(size, exported, trained, table, tmp_path):
    session = onnxruntime.InferenceSession(exported)
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert json.loads(exported.with_suffix(".json").read_text()) == {"onnx": "model.onnx"} | about
    assert about["classes"] == ["gold", "ruby", "sky", "snow"]
    assert list(about["outputs"]) == [output.name for output in session.get_outputs()]
    side, exif = about["input_size"], Image.Exif()
    assert session.get_inputs()[0].shape == ["batch", side, side, 3]

    exif[0x0112] = 6
    Image.open(photos_beside(table)[0]).resize(size).save(path := tmp_path / "turned.jpg", exif=exif)
    names = {"Image": Image, "ImageOps": ImageOps, "np": np, "path": path}
    exec("\n".join(about["preprocessing"]["pillow"]), names)
    assert np.abs(names["pixels"][0].astype(float) - read_view(path, side).pixels).mean() < 1
    (probabilities,) = session.run(["probabilities"], {"pixels": names["pixels"]})
    assert probabilities.max() == pytest.approx(load(trained.run_folder).predict(path).confidence[0], abs=0.05)


@pytest.mark.slow
def test_a_half_precision_model_exports_in_fp32(table, tmp_path):
    run = fine_tune(table, epochs=0, out=tmp_path / "run", preset="plain", **TINY).run_folder
    model = load(run, device="cpu", precision="bf16")
    export_onnx(model, tmp_path / "model.onnx")
    types = {tensor.data_type for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer}
    assert types <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL}
    assert model.execution.half == torch.bfloat16


def test_mistakes_name_the_mend(trained, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="is a folder"):
        export_onnx(trained.run_folder, tmp_path)
    monkeypatch.setattr("fgvc_fast.inference.onnx.MOST_BYTES", 1000)
    with pytest.raises(InputError, match="Use a smaller --backbone"):
        export_onnx(trained.run_folder, tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"needs the onnx extra"):
        export_onnx(trained.run_folder, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
