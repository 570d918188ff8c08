"""The paired test, the interval of an accuracy, and the confidence at which to accept answers."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, permutation_test

from fgvc_fast.heads.calibration import wilson_interval
from fgvc_fast.heads.comparison import accept_threshold, paired_test


@pytest.mark.parametrize(("correct", "photos"), [(0, 1), (0, 9), (3, 7), (9, 9), (1234, 1389)])
def test_the_interval_is_wilsons(correct, photos):
    reference = binomtest(correct, photos).proportion_ci(method="wilson")
    assert wilson_interval(correct, photos) == pytest.approx(tuple(reference), abs=1e-6)


@pytest.mark.parametrize(("won", "lost"), [(12, 3), (0, 6), (5, 5), (900, 1000)])
def test_single_photos_get_mcnemars_exact_test(won, lost):
    first = torch.tensor([True] * won + [False] * lost + [True] * 50)
    second = torch.tensor([False] * won + [True] * lost + [True] * 50)
    difference, low, high, p_value = paired_test(first, second, torch.arange(len(first)))
    assert p_value == pytest.approx(binomtest(won, won + lost).pvalue)
    assert difference == pytest.approx((won - lost) / len(first)) and low < difference < high


def test_clusters_get_the_permutation_test_of_their_totals():
    units = torch.randint(10, (80,))
    first, second = torch.rand(80) < 0.8, torch.rand(80) < 0.6
    totals = np.bincount(units, first.int() - second.int())
    reference = permutation_test([totals], np.sum, permutation_type="samples")
    assert paired_test(first, second, units * 10**15 - 7)[3] == pytest.approx(reference.pvalue)


def test_copies_of_the_photos_add_no_evidence():
    first, second, units = torch.rand(60) < 0.8, torch.rand(60) < 0.6, torch.arange(60)
    copied = paired_test(first.repeat(4), second.repeat(4), units.repeat(4))
    assert copied == pytest.approx(paired_test(first, second, units))


def test_runs_that_agree_on_a_few_photos_may_still_differ():
    same = torch.ones(20, dtype=torch.bool)
    difference, low, high, p_value = paired_test(same, same, torch.arange(20))
    assert (difference, p_value) == (0, 1) and low < -0.05 and high > 0.05


def test_the_interval_covers_the_true_difference_with_clusters():
    covered = 0
    for _ in range(400):
        units = torch.arange(40).repeat_interleave(torch.randint(1, 9, (40,)))
        _, low, high, _ = paired_test((torch.rand(40) < 0.8)[units], (torch.rand(40) < 0.7)[units], units)
        covered += low <= 0.1 <= high
    assert 0.92 < covered / 400 < 0.99


def test_accepted_answers_keep_to_the_error_rate_on_new_photos():
    """Confidence is uniform from a half to 1, and true, so the error above a threshold t is (1 - t) / 2."""
    errors = []
    for _ in range(200):
        confidence = 1 - torch.rand(1000) / 2
        if found := accept_threshold(confidence, torch.rand(1000) < confidence, 0.1):
            assert found[1] == pytest.approx((confidence >= found[0]).float().mean())
            errors.append((1 - found[0]) / 2)
    assert len(errors) > 170 and np.mean(np.array(errors) > 0.1) < 0.12


def test_too_few_photos_or_a_tie_with_errors_give_no_threshold():
    assert accept_threshold(torch.rand(20), torch.ones(20, dtype=torch.bool), 0.01) is None
    assert accept_threshold(torch.ones(1000), torch.arange(1000) < 800, 0.05) is None
    assert accept_threshold(torch.ones(0), torch.ones(0, dtype=torch.bool), 0.05) is None
