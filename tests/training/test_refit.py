"""The classifier of tuned features keeps the shrinkage that it took on the frozen ones."""

from unittest import mock

import pytest
from conftest import TINY_VIT
from helpers import interrupt_at, tiny_run

from fgvc_fast import load
from fgvc_fast.training import head


@pytest.fixture
def floors():
    """The least shrinkage of each fit. One that is free to choose takes 1."""
    asked, fit = [], head.fit_classifier

    def noting(features, labels, classes, units, least):
        asked.append(least)
        return fit(features, labels, classes, units, least or 1)._replace(shrinkage=least + 1)

    with mock.patch.object(head, "fit_classifier", noting):
        yield asked


@pytest.mark.parametrize("changes", [{"preset": "plain"}, TINY_VIT | {"preset": "cpu", "tuned_blocks": 2}])
def test_the_refit_has_it_also_in_a_resumed_run(table, tmp_path, floors, changes):
    assert tiny_run(table, tmp_path, cbs=interrupt_at(2), checkpoint_seconds=0, **changes).interrupted
    tiny_run(table, tmp_path, cbs=interrupt_at(99), **changes)
    assert floors[0] == 0 and floors[-1] == 1 == load(tmp_path).predictor.network.shrinkage


@pytest.mark.parametrize(("epochs", "renamed", "floor"), [(1, False, 1), (1, True, 0), (0, False, 0)])
def test_an_update_has_it_if_the_run_was_tuned_on_these_classes(rows, tmp_path, floors, epochs, renamed, floor):
    tiny_run(rows, tmp_path / "first", preset="plain", epochs=epochs)
    rows = rows.assign(label="other " + rows.label) if renamed else rows
    tiny_run(rows, tmp_path / "second", start=tmp_path / "first", epochs=0, replace_classes=renamed)
    assert floors[-1] == floor
