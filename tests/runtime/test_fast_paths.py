"""The CPU's fast paths, and torch.compile, against the plain result."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from helpers import loaded_probabilities, tiny_run, valid_paths
from tiny_backbones import tiny_name
from torch._dynamo.utils import counters

import fgvc_fast
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.runtime.execution import Execution, executing
from fgvc_fast.runtime.onednn import onednn_products

CPU = torch.device("cpu")


def gap(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    "options", [{}, {"dropout_p": 0.0, "attn_mask": None}, {"scale": 0.5}, {"is_causal": True}, "mask"], ids=str
)
def test_bf16_attention_and_its_gradients_match_float64(options):
    inputs, seed = torch.randn(3, 2, 4, 37, 16).bfloat16(), torch.randn(2, 4, 37, 16)
    options = {"attn_mask": torch.rand(37, 37) > 0.5} if options == "mask" else options

    def attend(dtype, context):
        leaf = inputs.to(dtype, copy=True).requires_grad_()
        with context:
            result = F.scaled_dot_product_attention(*leaf, **options)
        return result, *torch.autograd.grad(result, leaf, seed.to(dtype))

    pairs = zip(attend(torch.bfloat16, onednn_products(CPU)), attend(torch.float64, nullcontext()), strict=True)
    assert max(gap(*pair) for pair in pairs) < 0.015


@pytest.mark.parametrize(("half", "tolerance"), [(None, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("family", ["test_vit", "test_convnext", "EVA-02", "BEiT", "Swin", "SwinV2"])
def test_a_pass_through_onednn_gives_timms_own_features(family, half, tolerance, tmp_path, monkeypatch):
    if half is None:
        monkeypatch.setattr("fgvc_fast.runtime.onednn.linear_gains", lambda dtype: True)
    backbone = Backbone(tiny_name(family, tmp_path)).eval()
    images = torch.rand(3, 3, *[backbone.fit_side(96)] * 2)
    expected = backbone.net((images - backbone.mean) / backbone.deviation)
    for packed in (None, {}):
        with torch.no_grad(), executing(Execution(half, packed=packed)):
            assert gap(backbone(images).pooled, expected) < tolerance


@torch.no_grad()
def test_a_weight_is_packed_once_and_again_after_a_change(monkeypatch):
    monkeypatch.setattr("fgvc_fast.runtime.onednn.linear_gains", lambda dtype: True)
    layer, tokens, packed = torch.nn.Linear(8, 5), torch.randn(2, 3, 8), {}
    for count in (1, 2):
        with executing(Execution(packed=packed)), onednn_products(CPU):
            found = layer(tokens), layer(tokens[:1])
        torch.testing.assert_close(found, (layer(tokens), layer(tokens[:1])))
        assert len(packed) == count
        layer.weight += 1


def test_a_callers_own_autocast_wins():
    backbone, images = Backbone("test_resnet"), torch.rand(1, 3, 64, 64)
    with executing(Execution(torch.bfloat16)):
        assert backbone.normalise(images).dtype == torch.bfloat16
        with torch.autocast("cpu", torch.float16):
            assert backbone.normalise(images).dtype == torch.float16
    assert backbone.normalise(images).dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "backbone"), [("best", "test_vit"), ("mmal", "test_resnet")])
def test_a_compiled_backbone_trains_and_predicts_as_a_plain_one(table, tmp_path, preset, backbone, monkeypatch):
    windows = torch.tensor([0.25, 0.25, 0.75, 0.75]).expand(7, 4)  # rounding can decide between two of APPM's own
    monkeypatch.setattr("fgvc_fast.nn.appm.APPM.forward", lambda _, saliency: windows.expand(len(saliency), 7, 4))
    options = {"preset": preset, "backbone": backbone, "precision": "fp32", "optimizer": "sgd", "size": 64}
    options |= {"warm_start": False, "refit": False, "parts": 1}
    torch.compiler.reset()
    counters.clear()
    plain, compiled = (tiny_run(table, tmp_path / str(on), compile=on, **options) for on in (False, True))
    assert 1 <= counters["stats"]["unique_graphs"] <= 3  # one for each view's size
    torch.testing.assert_close(compiled.network.state_dict(), plain.network.state_dict(), atol=2e-3, rtol=1e-2)
    paths = valid_paths(plain)
    found = fgvc_fast.load(tmp_path / "True", compile=True, device="cpu").predict(paths)
    assert found.confidence.tolist() == pytest.approx(loaded_probabilities(tmp_path / "True", paths).amax(1), abs=1e-4)
