"""onnxruntime gives what `load` gives, for every kind of backbone and network."""

import json
import sys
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
from fgvc_fast.data.images import read_view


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
        pytest.param(TINY_VIT | {"size": 112, "raw_size": 64}, id="vit"),  # shrinks the position embedding
        pytest.param(TINY | {"preset": "plain"}, id="plain"),
        pytest.param(TINY | {"preset": "dmcfn"}, id="dmcfn"),
        pytest.param(TINY | {"preset": "mmal"}, id="mmal"),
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
    assert (*capfd.readouterr(), recwarn.list) == ("", "Tracing the network; this can take a minute.\n", [])
    assert_same_predictions(model, tmp_path / "model.onnx", table)


def test_it_is_one_valid_file_without_paths(exported, trained):
    assert [file.name for file in exported.parent.iterdir()] == ["model.onnx"]
    onnx.checker.check_model(exported)
    assert {node.domain for node in onnx.load(exported).graph.node} == {""}
    content = exported.read_bytes()
    for path in (Path(fgvc_fast.__file__).parent, sys.prefix + "/lib", trained.run_folder, '.py"'):
        assert str(path).encode() not in content


@pytest.mark.parametrize("size", [(100, 80), (700, 500)])
def test_the_metadata_is_enough_to_predict(size, exported, trained, table, tmp_path):
    session = onnxruntime.InferenceSession(exported)
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert about["classes"] == ["gold", "ruby", "sky", "snow"]
    assert list(about["outputs"]) == [output.name for output in session.get_outputs()]
    side, exif = about["preprocessing"]["side"], Image.Exif()
    assert session.get_inputs()[0].shape == ["batch", side, side, 3]

    exif[0x0112] = 6
    Image.open(photos_beside(table)[0]).resize(size).save(path := tmp_path / "turned.jpg", exif=exif)
    names = {"Image": Image, "ImageOps": ImageOps, "np": np, "path": path}
    exec("\n".join(about["preprocessing"]["pillow"]), names)
    assert np.abs(names["pixels"][0].astype(float) - read_view(path, side).pixels).mean() < 1
    (probabilities,) = session.run(["probabilities"], {"pixels": names["pixels"]})
    assert probabilities.max() == pytest.approx(load(trained.run_folder).predict(path).confidence[0], abs=0.05)


def test_a_half_precision_model_exports_in_fp32_and_stays_as_it_was(table, tmp_path):
    run = fine_tune(table, epochs=0, out=tmp_path / "run", preset="plain", **TINY).run_folder
    model = load(run, device="cpu", precision="bf16")
    export_onnx(model, tmp_path / "model.onnx")
    types = {tensor.data_type for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer}
    assert types <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}
    assert model.execution.half == torch.bfloat16
    assert torch.bfloat16 in {weight.dtype for weight in model.predictor.parameters()}


def test_mistakes_name_the_mend(trained, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="is a folder. Give a file name"):
        export_onnx(trained.run_folder, tmp_path)
    monkeypatch.setattr("fgvc_fast.inference.onnx.MOST_BYTES", 1000)
    with pytest.raises(InputError, match="Use a smaller --backbone"):
        export_onnx(trained.run_folder, tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"needs the onnx extra"):
        export_onnx(trained.run_folder, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
