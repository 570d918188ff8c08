"""The three branches in the training loop: their loss, their gradients and their switches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import OnEvent, tiny_learner

from fgvc_fast import PRESETS
from fgvc_fast.callbacks.schedule import rate_at
from fgvc_fast.nn.coordinate_attention import CoordinateAttention
from fgvc_fast.nn.sbaspp import SBASPP
from fgvc_fast.training.passes import fit_readout


def first_step(learn):
    """Train on one batch, and give its views."""
    seen = []
    learn.dls.train.window = slice(1)
    learn.fit(1, cbs=OnEvent("after_loss", lambda learn: seen.append(learn.views)))
    return seen[0]


@pytest.mark.parametrize("mixup", [0, 2.0])
def test_the_loss_is_the_weighted_sum_of_the_branches(rows, mixup):
    losses = []

    def compare(learn):
        target = F.one_hot(learn.y.as_subclass(torch.Tensor), 4).float()
        if mixup:
            other = F.one_hot(learn.mix_up.yb1[0].as_subclass(torch.Tensor), 4).float()
            assert not torch.equal(other, target)
            target = torch.lerp(other, target, learn.mix_up.lam[:, None])
        counts = torch.tensor([sum(p.label == label for p in learn.dls.train.items) for label in learn.dls.vocab])

        def loss(logits):
            return F.cross_entropy(logits + counts.log(), target, label_smoothing=0.2)

        logits = learn.views.logits
        parts = sum(map(loss, logits["parts"].unbind(1))) / 3
        by_hand = 0.6 * loss(logits["raw"]) + loss(logits["object"]) + 0.3 * parts + learn.views.penalties["localiser"]
        losses.append((learn.loss_grad.item(), learn.loss.item(), by_hand.item()))

    uneven = rows.drop(range(6))
    learn = tiny_learner(uneven, mixup=mixup, parts=3, raw_weight=0.6, part_weight=0.3, label_smoothing=0.2)
    learn.fit(1, cbs=OnEvent("after_loss", compare))
    assert len(losses) == len(learn.dls.train)
    for trained_on, shown, by_hand in losses:
        assert [trained_on, shown] == pytest.approx([by_hand] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("preset", "backbone"), [*((name, "test_resnet") for name in PRESETS if name != "cpu"), ("best", "test_vit")]
)
def test_every_trainable_parameter_gets_a_gradient(table, preset, backbone):
    learn, reached = tiny_learner(table, preset, backbone=backbone), set()

    def note(learn):
        reached.update(name for name, w in learn.network.named_parameters() if w.grad is not None and w.grad.any())

    learn.fit(1, cbs=OnEvent("after_backward", note))
    trainable = {name for name, weight in learn.network.named_parameters() if weight.requires_grad}
    assert trainable - reached == set() and any(name.startswith("backbone") for name in trainable)


@pytest.mark.parametrize(
    ("preset", "backbone"), [("best", "test_vit"), ("best", "test_resnet"), ("paper", "test_resnet")]
)
def test_the_localisers_weights_move_the_boxes(table, preset, backbone):
    learn = tiny_learner(table, preset, backbone=backbone, size=128)
    fit_readout(learn)
    network, source = learn.network.eval(), torch.cat([x for x, _ in learn.dls.train]).as_subclass(torch.Tensor)
    for module in ("sb_aspp", "attention"):
        changed = copy.deepcopy(network)
        for weight in getattr(changed.localiser, module).parameters():
            torch.nn.init.normal_(weight)
        with torch.no_grad():
            assert not torch.equal(network.infer(source, True).box(), changed.infer(source, True).box())


@pytest.mark.parametrize(
    ("changes", "branches", "absent"),
    [
        ({}, "raw object parts", ()),
        ({"sb_aspp": False}, "raw object parts", (SBASPP,)),
        ({"coordinate_attention": False}, "raw object parts", (CoordinateAttention,)),
        ({"sb_aspp": False, "coordinate_attention": False}, "raw object parts", (SBASPP, CoordinateAttention)),
        ({"localiser": "aolm"}, "raw object parts", (SBASPP, CoordinateAttention)),
        ({"sbblock": False}, "raw object parts", ()),
        ({"parts": 0}, "raw object", ()),
        ({"localiser": "none"}, "raw", (SBASPP, CoordinateAttention)),
    ],
    ids=str,
)
def test_each_module_switches_off(table, changes, branches, absent):
    learn = tiny_learner(table, **changes)
    views, kinds = first_step(learn), set(map(type, learn.network.modules()))
    assert list(views.logits) == branches.split() and {SBASPP, CoordinateAttention} - kinds == set(absent)
    if views.object:
        assert torch.equal(views.embedding, views.object.pooled) == ("sbblock" in changes)


def test_parts_lie_in_the_object_crop_and_predictions_do_without_them(table):
    learn, passes = tiny_learner(table, parts=7, margin=1), []
    views = first_step(learn)
    assert views.part_boxes.shape == (8, 7, 4)
    assert (views.part_boxes[..., :2] >= views.object_box[:, None, :2] - 1e-6).all()
    assert (views.part_boxes[..., 2:] <= views.object_box[:, None, 2:] + 1e-6).all()
    learn.network.backbone.register_forward_hook(lambda _module, inputs, _output: passes.append(inputs[1:]))
    learn.predict(learn.dls.valid.items[0].path)
    assert passes == [(), ("object",)]


def test_mixup_blends_each_photo_with_the_partner_whose_label_it_takes(table):
    def paint_labels(learn):
        learn.xb = (learn.x * 0 + learn.y.as_subclass(torch.Tensor)[:, None, None, None] / 4,)

    def compare(learn):
        shares, (partners,) = learn.mix_up.lam, learn.mix_up.yb1
        labels = [y.as_subclass(torch.Tensor) for y in (learn.y, partners)]
        assert learn.x.mean((1, 2, 3)).tolist() == pytest.approx(
            (shares * labels[0] + (1 - shares) * labels[1]) / 4, abs=1e-5
        )
        drawn.extend(shares.tolist())

    paint, drawn = OnEvent("before_batch", paint_labels), []
    paint.order = -1
    tiny_learner(table, "plain", mixup=1.0).fit(1, cbs=[paint, OnEvent("after_loss", compare)])
    assert 0.5 <= min(drawn) < 0.6 and 0.9 < max(drawn) <= 1


def test_the_schedules():
    assert [rate_at("step", progress) for progress in (0, 0.74, 0.76)] == [1, 1, 0.1]
    assert [rate_at("cosine", progress) for progress in (0.05, 0.1, 0.55, 1)] == pytest.approx([0.5, 1, 0.5, 0])


def test_fine_tune_steps_at_the_scheduled_share_of_its_rate(table):
    rates = []
    watch = OnEvent("after_step", lambda learn: rates.append(learn.opt.hypers[-1]["lr"]))
    tiny_learner(table, "plain", schedule="step").fine_tune(2, 0.02, cbs=watch)
    assert rates == pytest.approx([0.02] * 6 + [0.002] * 2)
