"""Which photos to label next."""

import pytest
import torch

from fgvc_fast.heads.picks import pick_next

NONE = torch.empty(0, 32)


def groups(count, each):
    return (3 * torch.randn(count, 32)).repeat(each, 1) + torch.randn(count * each, 32)


def even(rows):
    return torch.full((rows, 2), 0.5)


@pytest.mark.parametrize("each", [10, 600])
def test_picks_cover_the_groups_that_have_no_labels(each):
    pool, labelled = groups(8, 2 * each).chunk(2)
    labelled = labelled[torch.arange(len(labelled)) % 8 < 4]
    assert sorted((pick_next(pool, even(len(pool)), labelled, 4) % 8).tolist()) == [4, 5, 6, 7]


def test_unsure_photos_come_first():
    pool, chances = torch.randn(200, 32), even(200)
    chances[20:] = torch.tensor([0.99, 0.01])
    assert pick_next(pool, chances, NONE, 10).max() < 20


def test_copies_of_a_pick_or_of_a_labelled_photo_wait_until_last():
    photos = torch.randn(30, 32)
    pool = torch.cat([photos, photos[:2].repeat(40, 1)])
    picked = pick_next(pool, even(110), photos[:1], 29)
    assert sorted(torch.cdist(pool[picked], photos).argmin(1).tolist()) == list(range(1, 30))


def test_the_order_of_rows_changes_nothing():
    pool, chances, order = groups(5, 20), torch.randn(100, 3).softmax(1), torch.randperm(100)
    assert torch.equal(pick_next(pool, chances, NONE, 15), order[pick_next(pool[order], chances[order], NONE, 15)])


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_a_small_pool_is_returned_whole(rows):
    assert sorted(pick_next(torch.randn(rows, 32), even(rows), NONE, 10).tolist()) == list(range(rows))
