"""The ship paper's network: its correlation matrix, its boxes and its two stages."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch
from helpers import OnEvent, interrupt_at, loaded_probabilities, same_model, tiny_learner, tiny_run, valid_paths

import fgvc_fast
from fgvc_fast.nn.build import build_network
from fgvc_fast.nn.dmcfn import average_boxes, pool_boxes
from fgvc_fast.nn.fusion import RegularisedFusion, best_psi, correlation_penalty
from fgvc_fast.recipes import make_recipe

DMCFN = {"preset": "dmcfn", "epochs": 2, "size": 64}


def correlated_columns():
    return torch.randn(50, 4) @ (torch.eye(4) + 0.4 * torch.randn(4, 4))


def assert_valid_psi(psi):
    torch.testing.assert_close(psi, psi.T)
    assert torch.linalg.eigvalsh(psi).min() > 0 and psi.trace() == pytest.approx(1, abs=1e-5)


def test_psi_is_the_normalised_square_root():
    weights = correlated_columns()
    root = scipy.linalg.sqrtm((weights.T @ weights).double().numpy())
    assert_valid_psi(best_psi(weights))
    assert best_psi(weights).numpy() == pytest.approx(root / root.trace(), abs=5e-4)


def test_psi_is_as_good_as_a_numerical_optimisers():
    weights = correlated_columns()
    columns = weights.double().numpy()

    def objective(psi):
        return np.trace(columns @ np.linalg.inv(psi) @ columns.T) / 2

    def of_factor(values):
        square = values.reshape(4, 4) @ values.reshape(4, 4).T
        return objective(square / square.trace())

    best, closed = scipy.optimize.minimize(of_factor, np.eye(4).ravel()).fun, objective(best_psi(weights).numpy())
    assert closed <= best * (1 + 1e-5) and best < 0.95 * objective(np.eye(4) / 4)
    assert correlation_penalty(weights, best_psi(weights)) == pytest.approx(closed, rel=1e-4)


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_rank_deficient_weights_stay_finite(rank):
    weights = (torch.randn(50, rank) @ torch.randn(rank, 4)).requires_grad_()
    assert_valid_psi(psi := best_psi(weights))
    correlation_penalty(weights, psi).backward()
    assert weights.grad.isfinite().all()


def test_the_penaltys_gradient_is_w_over_psi():
    weights, psi = correlated_columns().double().requires_grad_(), best_psi(correlated_columns()).double()
    correlation_penalty(weights, psi).backward()
    torch.testing.assert_close(weights.grad, weights.detach() @ psi.inverse(), atol=1e-3, rtol=1e-3)
    assert torch.autograd.gradcheck(lambda columns: correlation_penalty(columns, psi), weights)


def test_each_column_is_one_features_matrix():
    fusion, features = RegularisedFusion(4, 6), torch.randn(4, 3, 6)
    total = sum(feature @ column.view(6, 6).T for feature, column in zip(features, fusion.columns().T, strict=True))
    torch.testing.assert_close(fusion(torch.cat(list(features), 1)), (total + fusion.linear.bias).sigmoid())


@pytest.mark.parametrize(
    ("box", "cells"),
    [
        ((0, 0, 7, 7), (0, 0, 14, 14)),
        ((1, 2, 4, 3), (2, 4, 8, 6)),
        ((6, 0, 7, 5), (12, 0, 14, 10)),
        ((1.2, 2.7, 3.1, 4.4), (2, 5, 7, 9)),
    ],
)
def test_a_box_on_the_top_map_pools_the_cells_under_it(box, cells):
    maps, (x0, y0, x1, y1) = torch.randn(2, 40, 14, 14), cells
    expected = torch.nn.functional.adaptive_max_pool2d(maps[..., y0:y1, x0:x1], 2)
    assert torch.equal(pool_boxes(maps, torch.tensor([box] * 2) / 7, 2), expected)


def test_a_boxs_average_weighs_each_cell_by_its_share_inside():
    maps, start = torch.randn(20, 3, 7, 7), torch.randint(0, 35, (20, 2))
    boxes = torch.cat([start, start + torch.randint(1, 36, (20, 2))], 1)  # in tenths of a cell
    tenths = maps.repeat_interleave(10, 2).repeat_interleave(10, 3)
    expected = [cells[:, y0:y1, x0:x1].mean((1, 2)) for cells, (x0, y0, x1, y1) in zip(tenths, boxes, strict=True)]
    torch.testing.assert_close(average_boxes(maps, boxes / 70), torch.stack(expected))


@pytest.mark.parametrize(("pooling", "reads_last_map"), [("mean", True), ("grid", False)])
def test_only_mean_pooling_reads_the_last_map(pooling, reads_last_map):
    network = build_network(make_recipe("dmcfn", backbone="test_resnet", size=96, pooling=pooling), 3).eval()
    source, boxes = torch.rand(2, 3, 96, 96), torch.tensor([[0.1, 0.2, 0.8, 0.7]] * 2)
    plain = network(source)
    changed = network(source, plain.raw._replace(grid=plain.raw.grid + 1))
    for views in (plain, changed):
        network.see_object(views, boxes)
    assert torch.equal(plain.logits["fused"], changed.logits["fused"]) != reads_last_map


@pytest.mark.parametrize(("layer", "stride"), [(None, 16), ("layer2", 8)])
def test_one_trunk_pass_gives_the_chosen_layer(layer, stride):
    network, passes = (
        build_network(fgvc_fast.Recipe(network="dmcfn", backbone="test_resnet", size=96, layer=layer), 3),
        [],
    )
    network.backbone.net.conv1.register_forward_hook(lambda *_: passes.append(1))
    views = network.eval().infer(torch.rand(2, 3, 96, 96), True)
    assert views.raw.tapped.shape[2:] == (96 // stride,) * 2 and passes == [1]


@pytest.fixture(scope="module")
def unbroken(table, tmp_path_factory):
    return tiny_run(table, tmp_path_factory.mktemp("dmcfn"), **DMCFN)


def test_no_label_reaches_the_boxes_at_validation(unbroken):
    def boxes(labels):
        seen, watch = [], OnEvent("after_pred", lambda learn: seen.append(learn.views.object_box))
        watch.run_valid = True
        photos = [replace(photo, label=label) for photo, label in zip(unbroken.dls.train.items, labels, strict=False)]
        unbroken.validate(dl=unbroken.dls.test_dl(photos, with_labels=True), cbs=watch)
        return torch.cat(seen)

    as_gold = boxes(["gold"] * 16)
    assert torch.equal(as_gold, boxes(["sky"] * 16)) and len(as_gold.unique(dim=0)) > 1


def test_networks_learn_alone_and_then_together_with_psi_solved_after_each_step(table):
    reaches, solved = [], []

    def fused_loss_reaches_coarse(learn):
        loss, weight = learn.views.logits["fused"].square().sum(), next(learn.network.coarse.parameters())
        reaches.append(torch.autograd.grad(loss, weight, retain_graph=True, allow_unused=True)[0] is not None)

    def psi_is_solved(learn):
        solved.append(torch.equal(learn.network.fusion.psi, best_psi(learn.network.fusion.columns())))

    watchers = [OnEvent("after_loss", fused_loss_reaches_coarse), OnEvent("after_step", psi_is_solved)]
    tiny_learner(table, **DMCFN).fine_tune(cbs=watchers)
    assert reaches == solved == sorted(solved) and set(solved) == {False, True}


@pytest.mark.parametrize("step", [1, 7], ids=["alone", "together"])
def test_it_resumes_in_either_stage(table, unbroken, tmp_path, step, capsys):
    stopped = tiny_run(table, tmp_path, cbs=interrupt_at(step), checkpoint_seconds=0, **DMCFN)
    assert stopped.interrupted and stopped.network.joint == (step == 7)
    tiny_run(table, tmp_path, **DMCFN)
    assert f"resuming at step {step}" in capsys.readouterr().err and same_model(tmp_path, unbroken.run_folder)


def test_load_predict_and_eval_work(table, unbroken):
    found = loaded_probabilities(unbroken.run_folder, valid_paths(unbroken))
    torch.testing.assert_close(found, unbroken.get_preds()[0], atol=1e-4, rtol=0)
    assert fgvc_fast.evaluate(unbroken.run_folder, table)["images"] == 16
    assert {"coarse", "small", "medium", "large", "fused"} <= set(unbroken.history[-1])


def test_concatenation_is_a_switch(table, tmp_path):
    learn = tiny_run(table, tmp_path, **DMCFN | {"fusion": "concat", "epochs": 1})
    (embedding,) = fgvc_fast.load(tmp_path).predict(valid_paths(learn)[0], embeddings=True).embedding
    assert learn.network.fusion is None and len(embedding) == 4 * learn.network.alone["coarse"].in_features


@pytest.mark.parametrize("backbone", ["mobilenetv3_small_050", "test_convnext", "test_efficientnet", "test_byobnet"])
def test_any_cnn_gives_a_box_and_every_branch(backbone):
    network = build_network(make_recipe("dmcfn", backbone=backbone, size=96), 3)
    views = network.infer(torch.rand(2, 3, 96, 96), True)
    assert {name: logits.shape for name, logits in views.logits.items()} == dict.fromkeys(
        network.branch_weights, (2, 3)
    )
    assert (views.object_box[:, 2:] > views.object_box[:, :2]).all()
