"""The preset `cpu`: the token pass against the plain one, the codewords, and tuning on stored tokens."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from conftest import TINY_VIT
from helpers import (
    OnEvent,
    differing,
    interrupt_at,
    loaded_probabilities,
    tiny_run,
    valid_paths,
    weights_of,
)
from timm.models.vision_transformer import Block

from fgvc_fast import InputError, load
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.nn.class_attention import ClassAttention
from fgvc_fast.nn.tokens import TokenPass, rank_cells
from fgvc_fast.training import head

CPU = TINY_VIT | {"preset": "cpu", "tuned_blocks": 2, "epochs": 2}


@pytest.mark.parametrize("tuned_blocks", [0, 3])
@torch.no_grad()
def test_with_every_token_it_is_the_plain_pass(tuned_blocks):
    backbone, images = Backbone("test_vit").eval(), torch.rand(3, 3, 96, 96)
    tokens = TokenPass(backbone, 1, tuned_blocks).eval()
    summary, plain = tokens.leave(backbone, tokens.enter(backbone, images, None)), backbone(images)
    torch.testing.assert_close(summary.pooled, plain.pooled)
    torch.testing.assert_close(summary.attention, plain.saliency.flatten(1) if tuned_blocks else torch.ones(3, 36))


@pytest.mark.parametrize("qkv_bias", [True, False])
def test_class_attention_has_the_blocks_output_and_gradient_for_the_first_token(qkv_bias):
    torch.manual_seed(0)
    block, tokens = Block(24, 3, qkv_bias=qkv_bias, init_values=1), torch.randn(5, 9, 24)
    for weight in block.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    reader = ClassAttention(block)
    expected, found = block(tokens)[:, 0], reader(tokens[:, 0], tokens[:, 1:])[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    (expected.square().mean() + found.square().mean()).backward()
    own = torch.cat([reader.query.weight.grad, reader.keys.grad.flatten(0, 1), reader.values.grad.mT.flatten(0, 1)])
    torch.testing.assert_close(own, block.attn.qkv.weight.grad, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_only_the_best_scored_cells_are_seen():
    backbone, images, scores = Backbone("test_vit").eval(), torch.rand(1, 3, 96, 96), torch.zeros(1, 6, 6)
    tokens, scores[..., 3:] = TokenPass(backbone, 0.5, 1).eval(), 1
    images[..., :48] /= 2  # less detail too
    left, right = (
        torch.cat(halves, 3)
        for halves in ((1 - images[..., :48], images[..., 48:]), (images[..., :48], 1 - images[..., 48:]))
    )
    same, other, plain = (
        tokens.leave(backbone, tokens.enter(backbone, view, scores)).pooled for view in (left, right, images)
    )
    assert torch.allclose(same, plain, atol=1e-5) and not torch.allclose(other, plain, atol=1e-2)


def test_detail_ranks_cells_that_the_localiser_scores_alike_and_does_not_overrule_it():
    images, scores = torch.full((2, 3, 64, 64), 0.5), torch.zeros(2, 4, 4)
    images[0, :, 17:31, 1:15] = images[0, :, 17:31, 49:63] = torch.rand(3, 14, 14)
    scores[..., 2:] = 1
    textured, blank = rank_cells(images, scores).view(2, 4, 4)
    assert textured[1, 3] > textured[0, 3] > textured[1, 0] > textured[0, 0]
    assert torch.equal(blank > 0, scores[1] > 0)


def run_judged(table, out, better, **changes):
    """A run whose validation finds the frozen model wrong everywhere, and the tuned one right if `better`."""
    calls, labels, predict = [], torch.arange(4), head.predict_logits

    def judged(extractor, extracted):
        calls.append(None)
        return (
            torch.eye(4)[labels if better and len(calls) == 2 else labels.roll(1)]
            if len(calls) < 3
            else predict(extractor, extracted)
        )

    with mock.patch.object(head, "predict_logits", judged):
        return tiny_run(table, out, **CPU | changes)


def test_tuning_changes_only_the_copied_blocks_and_is_dropped_unless_it_wins(table, tmp_path, capsys):
    frozen = tiny_run(table, tmp_path / "frozen", **CPU | {"epochs": 0})
    with mock.patch.object(TokenPass, "enter", autospec=True, side_effect=TokenPass.enter) as entered:
        kept = run_judged(table, tmp_path / "kept", True)
    assert sum(len(call.args[2]) for call in entered.call_args_list) <= 40 + 8  # the photos, and some for the timing
    changed = {name.split(".")[0] for name in differing(weights_of(frozen), weights_of(kept))}
    assert changed == {"token_pass", "fuse", "classifier", "temperature"} and load(kept.run_folder).saved.tuned
    loaded = loaded_probabilities(kept.run_folder, valid_paths(kept), precision="fp32")
    torch.testing.assert_close(loaded, kept.get_preds()[0], atol=1e-4, rtol=0)

    dropped = run_judged(table, tmp_path / "dropped", False)
    assert "Tuning is dropped" in capsys.readouterr().err and not load(dropped.run_folder).saved.tuned
    frozen = tiny_run(table, tmp_path / "frozen again", **CPU | {"epochs": 0})  # on the very same stored features
    assert differing(weights_of(frozen), weights_of(dropped)) == []


@pytest.mark.parametrize("epochs", [0, 2])
def test_fitting_the_codewords_repeats_no_pass_and_stores_what_a_pass_gives(table, tmp_path, monkeypatch, epochs):
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path / "cache"))
    with mock.patch.object(TokenPass, "enter", autospec=True, side_effect=TokenPass.enter) as entered:
        learn = tiny_run(
            table, tmp_path / "run", **CPU | {"epochs": epochs, "find_by": "saliency", "precision": "fp32"}
        )
    assert sum(len(call.args[2]) for call in entered.call_args_list) == 40
    extractor, photos = learn.extractor(), learn.dls.train.items
    stored, fresh = (replace(extractor, stored=on).features(photos, "").features for on in (True, False))
    torch.testing.assert_close(stored, fresh, atol=5e-3, rtol=0)
    assert stored[:, -learn.network.code_width :].std(0).mean() > 0.01


@pytest.mark.parametrize("better", [True, False])
def test_a_cpu_that_trains_in_bf16_passes_each_photo_once_and_scores_in_fp32(table, tmp_path, monkeypatch, better):
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    with mock.patch.object(TokenPass, "enter", autospec=True, side_effect=TokenPass.enter) as entered:
        learn = run_judged(table, tmp_path / "run", better, find_by="saliency")
        extractor, photos = load(learn.run_folder, device="cpu").extractor, learn.dls.valid.items
        stored = extractor.features(photos, "").features
    assert sum(len(call.args[2]) for call in entered.call_args_list) == 40 and extractor.execution.half is None
    fresh = replace(extractor, stored=False).features(photos, "").features
    torch.testing.assert_close(stored, fresh, atol=5e-3, rtol=0)


def test_a_start_from_a_run_without_codewords_fits_them(table, tmp_path):
    tiny_run(table, tmp_path / "first", **CPU | {"epochs": 0, "codewords": 0})
    assert tiny_run(table, tmp_path / "second", start=tmp_path / "first", **CPU | {"epochs": 0}).network.vlad.fitted


def test_tuning_on_tokens_resumes(table, tmp_path):
    run_judged(table, tmp_path / "unbroken", True)
    assert run_judged(table, tmp_path / "broken", True, cbs=interrupt_at(5), checkpoint_seconds=0).interrupted
    steps = []
    run_judged(table, tmp_path / "broken", True, cbs=OnEvent("after_step", steps.append))
    assert len(steps) == 3
    expected, found = (load(tmp_path / name).predictor.state_dict() for name in ("unbroken", "broken"))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_a_short_budget_gives_the_frozen_model_and_a_cnn_is_refused(table, tmp_path, capsys):
    assert not run_judged(table, tmp_path / "run", True, minutes=0.001).tuned
    assert "--minutes leaves no time for it" in capsys.readouterr().err
    with pytest.raises(InputError, match="need a plain ViT"):
        tiny_run(table, tmp_path / "cnn", preset="cpu")


def test_an_epochs_row_shows_no_pcp_of_tokens_and_one_accuracy_for_the_deciding_branch(table, tmp_path):
    learn = run_judged(table, tmp_path, True)
    learn.network.log_prior[0] += 500
    scores = dict(
        zip(
            [metric.name for metric in learn.metrics],
            learn.validate(dl=learn.dls.test_dl(learn.dls.train.items, with_labels=True))[1:],
            strict=True,
        )
    )
    assert scores["object"] == scores["accuracy"] == scores["raw"] and scores["pcp"] is not None
    assert learn.history and not any("pcp" in row for row in learn.history)
