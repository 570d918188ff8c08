"""Predicting in 8 bits on a CPU: against fp32, its close calls, and the ways in which it gives way."""

import copy
import pickle

import pytest
import torch
from conftest import TINY_VIT
from helpers import tiny_run
from pandas.testing import assert_frame_equal
from timm.models.vision_transformer import Block

from fgvc_fast import load
from fgvc_fast.inference import first_try
from fgvc_fast.runtime import int8

pytestmark = pytest.mark.skipif(not int8.int8_gains(), reason="needs an x86 CPU with AVX2")


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    options = TINY_VIT | {"preset": "cpu", "tuned_blocks": 2, "epochs": 0, "precision": "fp32"}
    return tiny_run(table, tmp_path_factory.mktemp("run"), **options).run_folder


@pytest.fixture
def photos(table):
    return table.parent / "photos/test"


def exact(run, photos):
    return load(run, precision="fp32", device="cpu").predict(photos, top_k=2)


@pytest.mark.parametrize("widest", [0, 100])
@pytest.mark.parametrize("vnni", {False, torch.cpu._is_vnni_supported()})
@torch.no_grad()
def test_blocks_in_bytes_change_tokens_as_the_plain_ones_do_despite_an_outlying_channel(vnni, widest, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    monkeypatch.setattr(int8, "WIDEST_HIDDEN", widest)
    plain = torch.nn.Sequential(*(Block(48, 2, qkv_bias=True, init_values=0.5) for _ in range(2)))
    for block in plain:
        block.norm2.weight[0] *= 200
        block.mlp.fc1.weight[:, 0] /= 200
    blocks, seen, new = copy.deepcopy(plain), torch.randn(8, 200, 48), torch.randn(3, 20, 48)
    assert int8.quantise_blocks(blocks, lambda _: blocks(seen), 16, torch.float32)
    assert 0 < (blocks(new) - plain(new)).norm() < 0.05 * (plain(new) - new).norm()


@pytest.mark.parametrize("bf16", {False, torch.cpu._is_avx512_bf16_supported()})
def test_close_calls_are_made_in_fp32_and_the_others_nearly_agree(run, photos, bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16)
    fast, plain = load(run, device="cpu").predict(photos, top_k=2), exact(run, photos)
    gaps = (fast.confidence - plain.confidence).abs()
    redone = gaps < 1e-5
    assert redone[fast.confidence_2 > first_try.CLOSE_CALL * fast.confidence].all()
    assert redone.any() and not redone.all() and gaps.median() < 0.05


def test_it_gives_way_to_fp32_without_the_operators_or_if_they_are_wrong(run, photos, monkeypatch):
    def missing(*_):
        raise RuntimeError("not in this build")

    for stand_in in (missing, lambda self, tokens, right=int8._ByteNorm.forward: 255 - right(self, tokens)):
        monkeypatch.setattr(int8._ByteNorm, "forward", stand_in)
        assert_frame_equal(load(run, device="cpu").predict(photos, top_k=2), exact(run, photos))


def test_it_gives_way_when_fp32_overturns_its_close_calls(run, photos, capsys):
    model = load(run, device="cpu")
    misled = model._first_try.predictor.network.classifier
    misled.weight.data *= -0.01
    misled.bias.data *= -0.01
    expected = exact(run, photos)
    for _ in range(2):
        found = model.predict(photos, top_k=2)
    assert_frame_equal(found, expected)
    assert capsys.readouterr().err.count("going on in fp32") == 1


def test_a_model_that_has_predicted_can_be_copied_and_pickled(run, photos):
    model = load(run, device="cpu")
    expected = model.predict(photos)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_frame_equal(other.predict(photos), expected)
