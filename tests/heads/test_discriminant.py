"""The frozen stage's classifier, its folds and its calibration, and the choices made out of fold."""

import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.covariance import EmpiricalCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fgvc_fast.heads.calibration import fit_log_temperature, fit_offsets
from fgvc_fast.heads.discriminant import OutOfFold, discriminant, fit_classifier, fit_smoothed, out_of_fold
from fgvc_fast.heads.folds import canonical_order, split
from fgvc_fast.heads.moments import Moments, Span
from fgvc_fast.heads.selection import clearly_better, fit_raw_weight
from fgvc_fast.heads.suspects import rank_suspects


def clusters(rows, classes=5, width=12, apart=1.0, labels=None):
    labels = torch.arange(rows) % classes if labels is None else labels
    mixing = torch.eye(width) + 0.2 * torch.randn(width, width)
    return (apart * torch.randn(classes, width)[labels] + torch.randn(rows, width)) @ mixing + 3, labels


def chances(features, labels, queries, classes=5, prior=True):
    fitted = fit_classifier(features, labels, classes, torch.arange(len(labels)))
    return F.linear(queries, fitted.weight, fitted.bias + prior * fitted.log_prior).softmax(1)


@pytest.mark.parametrize("shrinkage", [0, 0.5])
def test_the_discriminant_matches_scikit_learn(shrinkage):
    features, labels = clusters(300, apart=0.5)

    class Shrunk(EmpiricalCovariance):
        def fit(self, rows):
            super().fit(rows)
            self.covariance_ *= len(rows) / (len(rows) - 1)
            self.covariance_ += shrinkage * self.covariance_.diagonal().mean() * torch.eye(12).numpy()
            return self

    reference = LinearDiscriminantAnalysis("lsqr", covariance_estimator=Shrunk()).fit(features.double(), labels)
    moments = Moments(features, labels, 5, torch.arange(300))
    logits = F.linear(features, *discriminant(moments, moments.factor(shrinkage), noise=12))
    assert logits.softmax(1).numpy() == pytest.approx(reference.predict_proba(features.double()), abs=2e-3)


def test_a_least_shrinkage_keeps_the_classifier_from_trusting_columns_that_learned_the_labels():
    labels = torch.arange(2200) % 5
    features = 0.5 * torch.randn(5, 60)[labels] + torch.randn(2200, 60)
    features[:200, :5] = 0.02 * features[:200, :5] + 0.5 * F.one_hot(labels[:200])  # only on the training rows
    free, held = (fit_classifier(features[:200], labels[:200], 5, torch.arange(200), least) for least in (0, 3))
    by_free, by_held = (
        (F.linear(features[200:], *fitted[:2]).argmax(1) == labels[200:]).float().mean() for fitted in (free, held)
    )
    assert free.shrinkage < held.shrinkage == 3 and by_held > by_free + 0.1


@pytest.mark.parametrize("copies", [1, 2])
def test_fitting_in_the_rows_span_gives_the_same_classifiers(copies, monkeypatch):
    features, labels = clusters(240, width=150, apart=0.3)
    rows, units = torch.arange(40).repeat(copies), torch.arange(40).repeat(copies)
    task = features[rows], labels[rows], 5

    def answers():
        layers = fit_classifier(*task, units)[:2], fit_smoothed(*task, 0.1)
        return [F.linear(features, *layer).softmax(1) for layer in layers], out_of_fold(*task, units).confidence

    assert Span(task[0], torch.arange(len(rows))).coordinates.shape[1] == len(rows)
    narrow = answers()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert Span(task[0], torch.arange(len(rows))).basis is None
    torch.testing.assert_close(narrow, answers(), atol=5e-3, rtol=0)


def test_confidence_matches_accuracy_on_new_rows_though_features_outnumber_photos():
    features, labels = clusters(3150, width=200, apart=0.35)
    confidence, found = chances(features[:150], labels[:150], features[150:]).max(1)
    accuracy = (found == labels[150:]).float().mean()
    assert 0.5 < accuracy < 0.99 and abs(confidence.mean() - accuracy) < 0.08


@pytest.mark.parametrize(("photos", "apart"), [(20, 0.2), (4, 0.45), (1, 0.7)])
def test_a_rare_class_is_answered_as_surely_as_it_is_right(photos, apart):
    labels = torch.cat([torch.arange(380) % 4, torch.full((photos,), 4)])
    sure, right, mass = [], [], []
    for _ in range(6):
        features, truth = clusters(len(labels) * 21, width=64, apart=apart, labels=labels.repeat(21))
        found = chances(features[: len(labels)], labels, features[len(labels) :])
        answered = found.argmax(1) == 4
        sure.append(found[answered, 4]), right.append(truth[len(labels) :][answered] == 4)
        mass.append(found[:, 4].sum() / 20 / photos)
    assert abs(torch.cat(sure).mean() - torch.cat(right).float().mean()) < (0.06 if photos > 4 else 0.15)
    assert 0.5 < torch.stack(mass).mean() < 1.5


def test_without_the_prior_classes_are_equally_likely():
    labels = (torch.arange(2000) % 10 == 0).long()
    features = torch.randn(2000, 4)
    assert chances(features, labels, features, 2)[:, 1].mean() == pytest.approx(0.1, abs=0.02)
    assert chances(features, labels, features, 2, prior=False)[:, 1].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("labels", [[0, 1, 2, 3, 4], [1, 3], [1, 1, 3], [0, 0, 4, 4], [2, 2, 2]])
def test_the_fewest_photos_are_enough_and_a_class_without_any_is_never_predicted(labels):
    features, labels = clusters(len(labels), apart=5, labels=torch.tensor(labels))
    assert torch.equal(chances(features, labels, features).argmax(1), labels)
    assert chances(features, labels, 100 * torch.randn(50, 12))[:, labels.unique()].sum(1).min() > 0.9999
    judged = out_of_fold(features, labels, 5, torch.arange(len(labels))).judged
    assert torch.equal(judged, labels.bincount()[labels] > 1)


def test_features_that_say_nothing_give_the_class_shares():
    labels = (torch.arange(40) % 4 == 0).long()
    assert chances(torch.ones(40, 8), labels, torch.ones(1, 8), 2)[0, 1] == pytest.approx(0.25, abs=0.02)


def test_folds_are_stratified_and_keep_units_whole():
    units = torch.randint(-(2**62), 2**62, (100,)).repeat(3)
    labels = torch.arange(300) % 4
    folds = list(split(canonical_order(torch.randn(300, 2), labels, units), labels, units))
    assert sorted(torch.cat([held for _, held in folds]).tolist()) == list(range(300))
    for others, held in folds:
        assert labels[held].bincount().tolist() == [15] * 4 and not torch.isin(units[held], units[others]).any()


def test_copies_do_not_flatter_the_accuracy_out_of_fold():
    features, labels, units = torch.randn(100, 200).repeat(4, 1), torch.arange(400) % 5, torch.arange(400) % 100
    assert fit_classifier(features, labels, 5, units).out_of_fold_accuracy < 0.4
    assert fit_classifier(features, labels, 5, torch.randperm(400)).out_of_fold_accuracy > 0.9


def test_the_order_of_rows_changes_nothing():
    (features, labels), units, order = clusters(200), torch.randint(90, (200,)), torch.randperm(200)
    given, shuffled = (features, labels, 5, units), (features[order], labels[order], 5, units[order])
    assert all(map(torch.equal, fit_classifier(*given)[:3], fit_classifier(*shuffled)[:3]))
    assert torch.equal(rank_suspects(*given).order, order[rank_suspects(*shuffled).order])


def test_flipped_labels_come_first_and_a_class_of_one_photo_last():
    features, labels = clusters(200, apart=3)
    given = labels.clone()
    given[:6], given[6] = (given[:6] + 1) % 5, 5
    order, suggested, of_suggested, of_label = rank_suspects(features, given, 6, torch.arange(200))
    assert sorted(order[:6].tolist()) == list(range(6)) and order[-1] == 6
    assert torch.equal(suggested[:6], labels[:6]) and of_suggested[:6].min() > 0.5 > of_label[:6].max()


def test_the_temperature_and_offsets_undo_a_known_distortion():
    logits = 2 * torch.randn(5000, 6)
    labels, shift = torch.distributions.Categorical(logits=logits).sample(), torch.linspace(-1, 1, 6)
    assert math.exp(fit_log_temperature(3 * logits, labels, spread=1)[0]) == pytest.approx(3, rel=0.05)
    offsets = fit_offsets(logits - shift, labels, spread=1)
    assert (offsets - offsets.mean()).tolist() == pytest.approx(shift.tolist(), abs=0.12)


@pytest.mark.parametrize(
    ("photos", "won", "lost", "expected"),
    [(1000, 60, 10, True), (1000, 20, 0, False), (20, 3, 0, False), (1000, 230, 195, False), (0, 0, 0, False)],
)
def test_a_challenger_needs_three_points_and_more_than_noise(photos, won, lost, expected):
    rows = torch.arange(photos)

    def answers(wrong):
        return OutOfFold(wrong.long(), torch.ones(photos), torch.zeros(photos), rows >= 0)

    assert clearly_better(answers(rows < lost), answers(rows >= photos - won), rows * 0) is expected


def test_the_raw_view_is_weighed_by_what_it_adds():
    labels, units = torch.arange(600) % 5, torch.arange(600)
    signal, first, second = 0.5 * torch.randn(5, 12)[labels], torch.randn(600, 12), torch.randn(600, 12)
    assert fit_raw_weight(3 * first, signal + second, labels, 5, units) == 0
    assert fit_raw_weight(signal + first, 3 * second, labels, 5, units) == 1
    assert fit_raw_weight(signal + first, signal + second, labels, 5, units) == 0.5
    assert fit_raw_weight(signal + first, signal + first, labels, 5, units) == 0
    assert fit_raw_weight(first[:5], second[:5], labels[:5], 5, units[:5]) == 0
    assert fit_raw_weight(first, second, labels, 5, units * 0) == 0
