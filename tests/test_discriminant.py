"""The frozen stage's classifier, the temperature and the `unknown` score."""

import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.covariance import EmpiricalCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fgvc_fast.heads.calibration import fit_log_temperature
from fgvc_fast.heads.discriminant import Moments, fit_discriminant, out_of_fold


def clusters(rows, classes=5, width=12, apart=1.0):
    labels = torch.arange(rows) % classes
    mixing = torch.eye(width) + 0.2 * torch.randn(width, width)
    return (apart * torch.randn(classes, width)[labels] + torch.randn(rows, width)) @ mixing + 3, labels


@pytest.mark.parametrize("shrinkage", [0, 0.5])
def test_the_classifier_matches_scikit_learn(shrinkage):
    features, labels = clusters(300, apart=0.5)

    class Shrunk(EmpiricalCovariance):
        def fit(self, rows):
            super().fit(rows)
            self.covariance_ += shrinkage * self.covariance_.diagonal().mean() * torch.eye(12).numpy()
            return self

    reference = LinearDiscriminantAnalysis("lsqr", covariance_estimator=Shrunk()).fit(features.double(), labels)
    logits = F.linear(features, *Moments(features, labels, 5, torch.arange(300)).classifier(shrinkage))
    assert logits.softmax(1).numpy() == pytest.approx(reference.predict_proba(features.double()), abs=2e-3)


def test_confidence_matches_accuracy_on_new_rows_though_features_outnumber_photos():
    features, labels = clusters(3150, width=200, apart=0.35)
    confidence, found = F.linear(features[150:], *fit_discriminant(features[:150], labels[:150], 5)).softmax(1).max(1)
    accuracy = (found == labels[150:]).float().mean()
    assert 0.5 < accuracy < 0.99 and abs(confidence.mean() - accuracy) < 0.08


def test_one_photo_a_class_is_enough():
    features, labels = clusters(5)
    assert torch.equal(F.linear(features, *fit_discriminant(features, labels, 5)).argmax(1), labels)


def test_flipped_labels_are_the_least_likely_out_of_fold():
    features, labels = clusters(200, apart=3)
    given = labels.clone()
    given[:6] = (given[:6] + 1) % 5
    likeliest, _, own, _ = out_of_fold(features, given, 5, torch.arange(200))
    assert torch.equal(likeliest, labels) and sorted(own.argsort()[:6].tolist()) == list(range(6))


def test_the_temperature_undoes_overconfidence():
    logits = 2 * torch.randn(5000, 6)
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert math.exp(fit_log_temperature(3 * logits, labels, spread=1)[0]) == pytest.approx(3, rel=0.05)
