"""The score behind `unknown`, on Gaussian classes."""

import pytest
import torch

from fgvc_fast.heads.novelty import Familiarity


def fitted(centres):
    """A score fitted to classes round `centres`, and a way to draw more photos of them."""
    labels = torch.arange(2000) % len(centres)

    def draw():
        return centres[labels] + torch.randn(len(labels), centres.shape[1])

    score = Familiarity(centres.shape[1], len(centres))
    score.fit(draw(), labels, draw())
    return score, draw


def flagged(score, embeddings):
    return (score(embeddings) < score.threshold).float().mean().item()


def test_it_passes_95_percent_of_known_photos_and_flags_a_class_between_two():
    torch.manual_seed(0)
    centres = 2 * torch.randn(10, 64)
    score, draw = fitted(centres)
    assert flagged(score, draw()) == pytest.approx(0.05, abs=0.02)
    assert flagged(score, centres[:2].mean(0) + torch.randn(500, 64)) > 0.95


def test_an_unrelated_photo_is_flagged_even_when_the_classes_are_alike():
    torch.manual_seed(0)
    score, _ = fitted(0.05 * torch.randn(2, 64))
    assert flagged(score, 3 * torch.randn(500, 64)) > 0.99
