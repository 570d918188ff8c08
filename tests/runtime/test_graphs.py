"""Replayed passes against plain ones, their fallback and their freeing, with a stand-in for CUDA's recorder."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from tiny_backbones import tiny_name

from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.runtime.execution import Execution, executing
from fgvc_fast.runtime.graphs import Replayed, TrainingGraphs

FAULTS = {
    "refused": "operation not permitted when stream is capturing",
    "memory": "CUDA out of memory",
    "idle": "the first replay disagreed with the plain pass",
}


class Graph:
    """Replays by running the work again, and writing its results into the first run's tensors."""

    def __init__(self, work, idle):
        self.work, self.idle, self.outputs, self.replays = work, idle, work(), 0

    def replay(self):
        self.replays += 1
        if not self.idle:
            with torch.enable_grad(), executing(Execution()):
                results = self.work()
            for output, result in zip(self.outputs or (), results or (), strict=True):
                output.data.copy_(result)


@pytest.fixture
def cuda(monkeypatch):
    """`alive` holds the graphs that are not freed. `fault` strikes the capture numbered `at`."""
    state = SimpleNamespace(alive=weakref.WeakSet(), captures=0, fault=None, at=1)

    class Recorder:
        suits = staticmethod(torch.is_tensor)

        def __init__(self, _device):
            self.graphs = []

        def warm_up(self, work):
            return work()

        def capture(self, work):
            state.captures += 1
            fault = state.fault if state.captures == state.at else None
            if fault in ("refused", "memory"):
                work()
                raise (torch.OutOfMemoryError if fault == "memory" else RuntimeError)(f"{FAULTS[fault]}\nand more")
            self.graphs.append(graph := Graph(work, fault == "idle"))
            state.alive.add(graph)
            return graph, graph.outputs

        def close(self):
            self.graphs.clear()

    monkeypatch.setattr("fgvc_fast.runtime.graphs.Recorder", Recorder)
    return state


def noisy_backbone():
    """One with BatchNorm that learns, stochastic depth, dropout, and a tap that takes gradients."""
    args = {"drop_path_rate": 0.5, "drop_rate": 0.3}
    config = {"architecture": "test_resnet", "model_args": args, "pretrained_cfg": {"mean": [0.5] * 3}}
    backbone = Backbone("noisy", "per_view", config)
    backbone.tap(16, learns=True)
    return backbone


def train(backbone, graphs):
    """Three steps that each see two views. Gives all that they leave: losses, tensors, gradients, random state."""
    torch.manual_seed(1)
    losses = []
    with executing(Execution(replay=graphs)):
        for step in range(3):
            if step == 2:  # the first two add up, and the second brings a new view to record
                backbone.zero_grad()
            passes = [backbone(torch.rand(4, 3, 64, 64), view) for view in ("raw", "part" if step else "object")]
            losses.append(sum(each.pooled.square().mean() + each.tapped.square().sum() / 1e4 for each in passes))
            losses[-1].backward()
    return losses, backbone.state_dict(), [weight.grad for weight in backbone.parameters()], torch.rand(1)


@pytest.mark.parametrize("family", ["noisy", "DINOv3"])
def test_replayed_training_is_plain_training(family, cuda, capsys, tmp_path):
    plain = noisy_backbone() if family == "noisy" else Backbone(tiny_name(family, tmp_path))
    graphs = TrainingGraphs(replayed := copy.deepcopy(plain))
    kept = train(replayed, graphs)
    torch.testing.assert_close(kept, train(plain, None), atol=1e-4, rtol=1e-3)
    assert sorted(graph.replays for graph in cuda.alive) == [2, 2, 3, 3, 4, 4] and not capsys.readouterr().err
    graphs.close()
    assert not cuda.alive  # though the losses, and so their autograd graphs, are still kept


@pytest.mark.parametrize("at", [1, 2, 3])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_training_graph_gives_way_to_the_plain_pass(fault, at, cuda, capsys):
    cuda.fault, cuda.at, plain = fault, at, noisy_backbone()
    graphs = TrainingGraphs(replayed := copy.deepcopy(plain))
    torch.testing.assert_close(train(replayed, graphs), train(plain, None), atol=1e-4, rtol=1e-3)
    assert capsys.readouterr().err == f"Going on without CUDA graphs: {FAULTS[fault]}\n"
    assert not cuda.alive


def test_only_its_own_modules_training_passes_are_recorded(cuda):
    backbone, images = Backbone("test_vit"), torch.rand(1, 3, 32, 32)
    with executing(Execution(replay=TrainingGraphs(backbone))):
        copy.deepcopy(backbone)(images)
        with torch.no_grad():
            backbone(images)
        backbone.eval()(images)
        assert cuda.captures == 0
        backbone.train()(images)
    assert cuda.captures == 2


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_replayed_function_gives_the_plain_results(fault, cuda, capsys):
    def function(batch):
        return [batch.sum(1) + torch.rand(len(batch)), batch > 0.5]

    def results(run):
        torch.manual_seed(1)
        return [run(torch.rand(rows, 5)) for rows in (3, 3, 3, 4, 4, 3, 4, 2)]

    cuda.fault, cuda.at, replayed = fault, 2, Replayed(function)
    torch.testing.assert_close(results(replayed), results(function))
    assert capsys.readouterr().err == (f"Going on without CUDA graphs: {FAULTS[fault]}\n" if fault else "")
    assert len(cuda.alive) == (0 if fault else 2)
    replayed.close()
    assert not cuda.alive
