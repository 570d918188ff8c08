"""The split is stratified, keeps units whole, and hardly moves when the data is edited."""

import numpy as np
import pandas as pd
import pytest

from fgvc_fast.data.split import choose_valid


def rows(labels, units=None):
    return pd.DataFrame(
        {"label": np.asarray(labels).astype(str), "unit": range(len(labels)) if units is None else units}
    )


def valid(table, seed=0, share=0.2):
    return pd.Series(choose_valid(table, share, seed, np.zeros(len(table), bool)), table.index)


@pytest.mark.parametrize("seed", range(20))
def test_an_edit_moves_at_most_two_other_photos(seed):
    rng = np.random.default_rng(seed)
    table = rows(rng.zipf(1.4, rng.choice([6, 30, 183])) % 25)
    before = valid(table, seed)
    for row in rng.choice(len(table), 6, replace=False):
        relabelled = table.copy()
        relabelled.loc[row, "label"] = str(rng.integers(8))
        added = pd.concat([table, relabelled.loc[[row]].assign(unit=-row - 1)], ignore_index=True)
        for edited in (table.drop(row), relabelled, added):
            after = valid(edited.sample(frac=1, random_state=rng), seed)
            others = table.index.drop(row)
            assert (after[others] != before[others]).sum() <= 2


@pytest.mark.parametrize("seed", range(10))
def test_each_class_gives_its_share_to_within_a_photo(seed):
    table = rows(np.random.default_rng(seed).zipf(1.4, 400) % 60)
    classes = valid(table, seed).groupby(table.label)
    assert (classes.sum() - 0.2 * classes.size()).abs().max() < 1 and not classes.all().any()


@pytest.mark.parametrize("seed", range(10))
def test_units_stay_whole_and_every_class_is_trained(seed):
    rng = np.random.default_rng(seed)
    table = rows(rng.zipf(1.5, 300) % 40, np.where(rng.random(300) < 0.5, -rng.integers(60, size=300), range(300)))
    chosen = valid(table, seed)
    assert chosen.groupby(table.unit).nunique().max() == 1
    assert set(table.label[~chosen]) == set(table.label)
    assert 45 <= chosen.sum() <= 75


@pytest.mark.parametrize("seed", range(10))
def test_groups_larger_than_a_classs_share_still_give_about_a_fifth(seed):
    assert 30 <= valid(rows(np.arange(200) // 20, np.arange(200) // 10), seed).sum() <= 50
    assert valid(rows(np.arange(90) % 3, np.arange(90) // 30), seed).sum() == 30


def test_removing_a_row_of_a_large_group_moves_nothing():
    table = rows(np.arange(400) // 100, np.arange(400) // 10)
    assert all(valid(table.drop(row)).equals(valid(table).drop(row)) for row in range(0, 400, 37))


def test_valid_is_capped():
    table = rows(np.arange(50_000) % 1000)
    assert table.label[valid(table)].value_counts().tolist() == [5] * 1000
