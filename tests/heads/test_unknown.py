"""The score behind `unknown`, and its threshold, on Gaussian classes."""

import pytest
import torch

from fgvc_fast.heads.unknown import Unknown


def classes(count, apart=1.0):
    """Class centres that share a direction, as a backbone's features do."""
    return torch.randn(64) + apart * torch.randn(count, 64)


def draw(centres, each, noise=0.7):
    """Photos of those classes, some of them harder than others."""
    rows = centres.repeat(each, 1)
    return rows + noise * torch.randn_like(rows) * (0.2 * torch.randn(len(rows), 1)).exp()


def fitted(features, count, units=None, **options):
    head, rows = Unknown(64), torch.arange(len(features))
    head.fit(features, rows % count, rows if units is None else units, **options)
    return head


def flagged(head, embeddings):
    return (head(embeddings) < head.threshold).float().mean().item()


def test_it_passes_95_percent_of_known_photos_and_flags_a_new_class():
    centres = classes(11)
    head = fitted(draw(centres[:10], 100), 10)
    assert flagged(head, draw(centres[:10], 300)) == pytest.approx(0.05, abs=0.02)
    assert flagged(head, draw(centres[10:], 500)) > 0.95


@pytest.mark.parametrize("count", [2, 3, 10])
def test_five_photos_a_class_flag_few_known_photos_and_most_unrelated_ones(count):
    for _ in range(15):
        centres = classes(count)
        head = fitted(draw(centres, 5), count, held_out=draw(centres[:2], 1))
        assert flagged(head, draw(centres, 200)) <= 0.15 and flagged(head, torch.randn(200, 64)) > 0.9


def test_an_unrelated_photo_is_flagged_even_when_the_classes_are_alike():
    assert flagged(fitted(draw(classes(2, 0.01), 50, 0.01), 2), draw(classes(5), 50)) == 1


def test_copies_do_not_raise_the_threshold():
    centres = classes(4)
    head = fitted(draw(centres, 6).repeat(5, 1), 4, torch.arange(24).repeat(5))
    assert flagged(head, draw(centres, 200)) <= 0.15


@pytest.mark.parametrize(("each", "low", "high"), [(0, 0, 0.25), (1, 0, 0.15), (40, 0.02, 0.09)])
def test_held_out_photos_correct_for_a_memorised_training_set(each, low, high):
    centres = classes(5)
    features, known = draw(centres, 60, noise=0.5), draw(centres, 400)
    assert flagged(fitted(features, 5), known) > 0.3
    assert low <= flagged(fitted(features, 5, held_out=draw(centres, each), memorised=True), known) <= high


def test_one_photo_a_class_flags_nothing():
    assert flagged(fitted(draw(classes(3), 1), 3), torch.randn(50, 64)) == 0


def test_the_order_of_rows_changes_nothing_and_a_new_head_loads_the_state():
    features, order, head = draw(classes(4), 30), torch.randperm(120), Unknown(64)
    head.fit(features[order], order % 4 * 2, order)
    loaded = torch.nn.Sequential(Unknown(64))
    loaded.load_state_dict(torch.nn.Sequential(fitted(features, 4)).state_dict())
    assert torch.allclose(loaded(features), head(features), atol=1e-3)
    assert torch.allclose(loaded[0].threshold, head.threshold, atol=1e-3)


def test_a_memorised_training_set_still_flags_unrelated_photos():
    head = fitted(draw(classes(12), 15, noise=0.3), 12, memorised=True)
    assert flagged(head, torch.randn(200, 64)) > 0.9
