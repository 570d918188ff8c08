"""Training in fp16, on the CPU: the same callbacks and fused optimisers as on a GPU."""

import pytest
import torch
from fastai.callback.training import GradientAccumulation, GradientClip
from helpers import OnEvent, differing, interrupt_at, tiny_learner, tiny_run, weights_of


@pytest.fixture
def fp16(monkeypatch):
    """Lets `precision="fp16"` apply to a CPU."""
    monkeypatch.setattr(
        "fgvc_fast.training.learner.half_type", lambda precision, *_: {"fp16": torch.float16}.get(precision)
    )


def small_learner(table, precision, **changes):
    return tiny_learner(table, size=64, backbone="test_vit", precision=precision, **changes)


def flat(learn):
    return torch.cat([weight.detach().flatten() for weight in learn.network.parameters()])


def movement(learn, *cbs):
    """What one epoch adds to the weights."""
    before = flat(learn)
    torch.manual_seed(0)
    learn.fit(1, cbs=list(cbs))
    return flat(learn) - before


@pytest.mark.parametrize("extra", [list, lambda: [GradientClip(0.1)], lambda: [GradientAccumulation(16)]])
def test_fp16_moves_the_weights_as_fp32_does(table, fp16, extra):
    scales = []

    def moved(precision, *cbs):
        return movement(small_learner(table, precision, preset="plain", optimizer="sgd"), *extra(), *cbs)

    def gentle_start(learn):  # the default scale is meant to overflow at first
        if not scales:
            learn.scaler.load_state_dict(learn.scaler.state_dict() | {"scale": 256.0})
        scales.append(learn.scaler.get_scale())

    exact, half = moved("fp32"), moved("fp16", OnEvent("before_batch", gentle_start))
    assert set(scales) == {256} and 0 < (half - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_first_step_that_overflows_is_skipped_and_leaves_no_trace(table, fp16, optimizer):
    learn, seen = small_learner(table, "fp16", preset="plain", optimizer=optimizer), []
    start = flat(learn)

    def overflow(learn):
        if not seen:
            learn.network.classifier.weight.grad[0, 0] = torch.inf

    def note(learn):
        state = torch.cat([value.flatten() for of in learn.opt.opt.state.values() for value in of.values()])
        moved = not torch.equal(start, flat(learn))
        seen.append((moved, bool(state.any()), learn.scaler.get_scale()))

    learn.fit(2, cbs=[OnEvent("after_backward", overflow), OnEvent("after_batch", note)])
    assert seen[0] == (False, False, 2**15) and seen[-1][:2] == (True, True)
    assert learn.scaler is None and learn.opt.scaler is None


def test_an_fp16_run_resumes_with_its_scale(table, tmp_path, fp16):
    options = {"preset": "paper", "backbone": "test_vit", "precision": "fp16", "size": 64, "parts": 1, "epochs": 2}
    unbroken = tiny_run(table, tmp_path / "unbroken", **options)
    assert tiny_run(table, tmp_path / "broken", cbs=interrupt_at(5), checkpoint_seconds=0, **options).interrupted
    assert torch.load(tmp_path / "broken" / "checkpoint.pt")["scaler"]["scale"] > 1
    assert differing(weights_of(unbroken), weights_of(tiny_run(table, tmp_path / "broken", **options))) == []
