"""The GPU's fast paths against the plain result. Skipped without one."""

import copy
import math

import pytest
import torch
from fastai.callback.training import GradientAccumulation
from fastai.learner import load_learner
from helpers import OnEvent

import fgvc_fast
from fgvc_fast.nn.build import build_network
from fgvc_fast.recipes import make_recipe
from fgvc_fast.runtime.execution import Execution, executing
from fgvc_fast.runtime.graphs import Replayed, TrainingGraphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SMALL = {"pretrained": False, "size": 96, "batch_size": 8}
CASES = [
    ("best", "test_vit"),
    ("best", "test_resnet"),
    ("paper", "test_resnet"),
    ("mmal", "test_resnet"),
    ("dmcfn", "test_resnet"),
]


def on_gpu(preset, backbone):
    network = build_network(make_recipe(preset, backbone=backbone, size=96), 4)
    network.place(torch.device("cuda"))
    return network.train()


def gpu_learner(table, preset, **options):
    dls = fgvc_fast.image_loaders(table, size=SMALL["size"])
    return fgvc_fast.fgvc_learner(dls, preset, backbone="test_resnet", **SMALL, **options)


def backward(network, source, seed):
    torch.manual_seed(seed)
    views = network.infer(source, True)
    if "parts" in network.branch_weights:
        network.see_parts(views, network.propose_parts(views))
    sum(logits.logsumexp(-1).mean() for logits in views.logits.values()).backward()


@pytest.mark.parametrize("preset, backbone", CASES[:4])
def test_localising_and_cropping_never_wait_for_the_device(preset, backbone):
    network, source = on_gpu(preset, backbone), torch.rand(4, 3, 128, 128, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        backward(network, source, 0)
        with pytest.raises(RuntimeError, match="synchroniz"):
            source.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_whole_fp16_step_with_mixup_never_waits_for_the_device(table):
    steps = []

    def forbid(learn):  # once the passes are recorded, and from the batch's arrival to the optimiser's step
        torch.cuda.set_sync_debug_mode("error" if learn.epoch else "default")

    def allow(learn):
        steps.append(torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("default")

    first, last = OnEvent("before_batch", forbid), OnEvent("after_step", allow)
    first.order, last.order = -1, 20
    try:
        gpu_learner(table, "paper", precision="fp16").fit(2, cbs=[first, last])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert steps[-1] == 2


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("preset", ["paper", "mmal"])
def test_half_precision_learns_as_fp32_does(table, preset, precision):
    def loss_after_training(**options):
        learn = gpu_learner(table, preset, dropout=0, parts=1, optimizer="adamw", **options)
        learn.fit(15)
        return learn.validate(dl=learn.dls.test_dl(learn.dls.train.items, with_labels=True))[0]

    chance = math.log(4)
    gain = chance - loss_after_training(precision="fp32", graphs=False)
    assert chance - loss_after_training(precision=precision) > gain / 2 > 0.05


@pytest.mark.parametrize("preset, backbone", CASES)
def test_replayed_passes_give_the_ordinary_gradients_and_statistics(preset, backbone):
    plain = on_gpu(preset, backbone)
    replayed = copy.deepcopy(plain)
    graphs = TrainingGraphs(replayed.backbone)
    with executing(Execution(replay=graphs)), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for step in range(4):
            source = torch.rand(4, 3, 128, 128, device="cuda")
            for network in (plain, replayed):
                if step % 2 == 0:  # odd steps accumulate
                    network.zero_grad()
                backward(network, source, step)
            expected, actual = (
                torch.cat([p.grad.flatten() for p in n.backbone.parameters()]) for n in (plain, replayed)
            )
            assert (actual - expected).norm() < 1e-2 * expected.norm()
        assert graphs.recordings
    torch.testing.assert_close(replayed.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)


def test_a_pass_that_waits_for_the_device_falls_back_and_leaves_it_usable(capsys):
    replayed, batch = Replayed(lambda batch: [batch * batch.sum().item()]), torch.ones(3, device="cuda")
    assert [replayed(batch)[0].tolist() for _ in range(3)] == [[3, 3, 3]] * 3
    assert capsys.readouterr().err.count("Going on without CUDA graphs") == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(100, device="cuda").std() > 0.1


def test_closing_gives_the_graphs_memory_back():
    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    backbone = on_gpu("plain", "resnet50").backbone
    graphs, before = TrainingGraphs(backbone), reserved()
    with executing(Execution(replay=graphs)):
        loss = backbone(torch.rand(32, 3, 224, 224, device="cuda")).pooled.sum()
    held = reserved() - before
    graphs.close()
    assert loss.grad_fn and reserved() - before < held / 4


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("preset, backbone", [CASES[0], CASES[2]])
def test_a_model_trained_on_a_gpu_predicts_alike_everywhere(table, tmp_path, preset, backbone, precision):
    learn = fgvc_fast.fine_tune(
        table, preset=preset, backbone=backbone, epochs=2, warm_start=False, precision=precision, out=tmp_path / "run",
        checkpoint_seconds=0, cbs=GradientAccumulation(16), **SMALL,
    )  # fmt: skip
    learn.export(tmp_path / "learner.pkl")
    paths = [row.path for row in learn.dls.valid.items] * 3
    expected = learn.get_preds()[0].amax(1).repeat(3).numpy()
    for options in ({"device": "cpu"}, {"graphs": False}, {"graphs": True}):
        found = fgvc_fast.load(tmp_path / "run", **options).predict(paths, batch_size=4)
        assert found.confidence.to_numpy() == pytest.approx(expected, abs=0.03)
    with pytest.warns(UserWarning, match="pickle"):
        exported = load_learner(tmp_path / "learner.pkl")
    assert exported.predict(paths[0])[2].max().item() == pytest.approx(expected[0], abs=0.03)


def test_a_gpu_run_resumes(table, tmp_path):
    from fastai.callback.core import Callback

    class Stop(Callback):
        def after_step(self):
            if self.epoch == 1:
                raise KeyboardInterrupt

    options = {
        "backbone": "test_vit",
        "epochs": 3,
        "precision": "fp16",
        "warm_start": False,
        "checkpoint_seconds": 0,
    } | SMALL
    assert fgvc_fast.fine_tune(table, out=tmp_path / "a", cbs=Stop(), **options).interrupted
    resumed, whole = (fgvc_fast.fine_tune(table, out=tmp_path / name, **options) for name in "ab")
    assert len(resumed.history) == 3
    torch.testing.assert_close(resumed.network.classifier.weight, whole.network.classifier.weight, atol=2e-3, rtol=0)


def test_the_batch_shrinks_to_fit_the_memory(table, tmp_path):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 4e9
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        options = {"backbone": "resnet50", "pretrained": False, "batch_size": 32, "epochs": 1}
        learn = fgvc_fast.fine_tune(table, preset="paper", out=tmp_path, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 1 <= learn.dls.train.bs <= 8 and len(learn.history) == 1
