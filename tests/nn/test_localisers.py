"""SBBlock, SB-ASPP, the coordinate attention, and the way from maps to a box."""

import copy

import pytest
import torch

from fgvc_fast.nn.backbone import Features
from fgvc_fast.nn.boxes import paired_iou
from fgvc_fast.nn.coordinate_attention import CoordinateAttention
from fgvc_fast.nn.localisers import AOLM, CAOLM, above_quadrant_mean, scores_to_boxes
from fgvc_fast.nn.network import Views
from fgvc_fast.nn.readout import Readout
from fgvc_fast.nn.sbaspp import SBASPP
from fgvc_fast.nn.sbblock import SBBlock
from fgvc_fast.nn.seeds import boxed_cells, salient_cells


def randomised(module):
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return module


@pytest.mark.parametrize("shape", [(4, 24), (1, 24), (4, 24, 5, 3), (1, 24, 5, 3)])
@pytest.mark.parametrize("branches", [2, 3])
def test_sbblock_of_equal_inputs_is_the_input(shape, branches):
    features = torch.randn(shape)
    torch.testing.assert_close(randomised(SBBlock(24, [1] * branches)).train()(*[features] * branches), features)


def test_sbblock_starts_as_its_shares_and_stays_between_its_inputs():
    block, first, second = SBBlock(24, [1, 3]), torch.randn(4, 24), torch.randn(4, 24)
    torch.testing.assert_close(block(first, second), first / 4 + 3 * second / 4)
    share = (randomised(block)(first, second) - first) / (second - first)
    assert share.min() > -1e-4 and share.max() < 1 + 1e-4 and share.std(0).mean() > 0.05


@pytest.mark.parametrize("kind", [SBASPP, CoordinateAttention])
@pytest.mark.parametrize("shape", [(3, 32, 7, 5), (1, 32, 2, 2)])
def test_modules_before_the_threshold_start_as_the_identity(kind, shape):
    module, grid = kind(32), torch.randn(shape)
    torch.testing.assert_close(module(grid), grid)
    assert (randomised(module)(grid) - grid).abs().max() > 0.1


@pytest.mark.parametrize(("height", "width"), [(2, 2), (3, 3), (7, 7), (14, 14), (5, 8)])
def test_each_cell_is_compared_with_its_own_quadrant(height, width):
    maps = torch.randn(2, 2, height, width)
    expected = maps.clone()
    for rows in (slice((height + 1) // 2), slice((height + 1) // 2, None)):
        for columns in (slice((width + 1) // 2), slice((width + 1) // 2, None)):
            expected[..., rows, columns] -= maps[..., rows, columns].mean((2, 3), keepdim=True)
    torch.testing.assert_close(above_quadrant_mean(maps), expected)


def test_aolm_bounds_the_largest_region_less_what_the_earlier_block_rejects():
    last, earlier = torch.zeros(1, 8, 8), torch.zeros(1, 1, 8, 8)
    last[0, 2:6, 3:8] = last[0, 0, 0] = earlier[0, 0, :5, :7] = 1
    scores = AOLM()(Features(torch.empty(0), last[:, None], last, earlier))
    assert (scores_to_boxes(scores) * 8).tolist() == [[3, 2, 7, 5]]


def test_refined_edges_fall_where_the_score_crosses_zero():
    scores = torch.tensor([-3.0, 1, 1, -1]).expand(1, 1, 4, 4)  # cell centres are at 0.5, 1.5, 2.5 and 3.5
    assert (scores_to_boxes(scores, refine=4) * 4).tolist() == [[1.25, 0, 3, 4]]


@pytest.mark.parametrize("unevenness", [0, 1], ids=["even cells", "a few very strong cells"])
def test_the_readout_finds_the_whole_object_from_noisy_saliency(unevenness):
    on_object = torch.zeros(60, 8, 8)
    for mask, (x, y) in zip(on_object, torch.randint(0, 5, (60, 2)), strict=True):
        mask[y : y + 4, x : x + 3] = 1
    grids = 0.2 * torch.randn(60, 16, 8, 8) + on_object[:, None] * torch.randn(16, 1, 1)
    grids = (grids + torch.randn(16, 1, 1)) * (unevenness * torch.randn(60, 1, 8, 8)).exp()
    readout = Readout(16)
    readout.fit(grids, salient_cells(on_object + torch.randn(60, 8, 8), "sum"))
    assert torch.equal(readout(readout.standardise(grids))[:, 0] > 0, on_object.bool())


def scenes(count, side=10):
    """Maps of a small object in noise, often within one quadrant, and its boxes. Half the channels respond to it."""
    start = torch.randint(2, side - 4, (count, 2))
    boxes = torch.cat([start, start + 3], 1) / side
    on_object = boxed_cells(boxes, side)[:, None] * (torch.arange(16) < 8)[:, None, None]
    grid, tapped = (1 + torch.rand(count, 16, side, side) + 4 * on_object for _ in range(2))
    return Features(grid.mean((2, 3)), grid, grid.sum(1), tapped), boxes


def fitted_caolm(features, **modules):
    torch.manual_seed(0)
    localiser = CAOLM(16, channel_sums=True, **{"sb_aspp": True, "attention": True} | modules).eval()
    with torch.no_grad():
        localiser.fit(features, salient_cells(features.saliency, "sum"))
    return localiser


def share_found(localiser, features, boxes):
    return (paired_iou(scores_to_boxes(localiser(features)), boxes) > 0.5).float().mean()


@pytest.fixture(scope="module")
def caolm():
    torch.manual_seed(1)
    return fitted_caolm(scenes(80)[0])


def test_fitted_modules_find_small_objects_that_the_bare_channel_sums_miss(caolm):
    features, boxes = scenes(50)
    bare = fitted_caolm(features, sb_aspp=False, attention=False)
    assert share_found(bare, features, boxes) < 0.3 and share_found(caolm, features, boxes) >= 0.9


def test_an_empty_quadrant_shows_no_second_object(caolm):
    features, _ = scenes(50)
    caolm.locate(views := Views(torch.empty(0), features, features.pooled, {}))
    assert views.found.all() and views.several.float().mean() <= 0.1


def test_the_penalty_finds_the_objects_again_after_the_features_change(caolm):
    def drifted(features):
        return features._replace(grid=features.grid.roll(8, 1))

    student, (features, boxes) = copy.deepcopy(caolm).train(), scenes(50)
    before, optimizer = share_found(caolm, drifted(features), boxes), torch.optim.Adam(student.parameters(), 0.003)
    for _ in range(60):
        batch, _ = scenes(6)
        optimizer.zero_grad()
        student.penalty(student(drifted(batch)), caolm.lesson(batch).detach()).backward()
        optimizer.step()
    assert before < 0.5 and share_found(student.eval(), drifted(features), boxes) >= 0.8


@pytest.mark.parametrize("side", [3, 4, 9])
@pytest.mark.parametrize("tapped_side", [0, 14], ids=["no tap", "a finer tap"])
def test_the_fit_repeats_exactly_at_any_size_and_leaves_no_gradient(side, tapped_side):
    grid = torch.rand(12 if side < 9 else 3, 16, side, side)
    features = Features(grid.mean((2, 3)), grid, grid.sum(1), torch.rand(len(grid), 8, tapped_side, tapped_side))
    first, second = fitted_caolm(features), fitted_caolm(features)
    assert torch.equal(first(features), second(features)) and first.sb_aspp.expand.weight.any()
    assert not first.training and all(weight.grad is None for weight in first.parameters())
