"""Pooling tokens part by part."""

import torch
import torch.nn.functional as F

from fgvc_fast.heads.discriminant import out_of_fold
from fgvc_fast.nn.vlad import VLAD, WEIGHT


def objects(count=80):
    """Tokens of two parts. One class has the first part red and the second blue, and the other class the reverse."""
    parts, colour, labels = 3 * torch.randn(2, 64), torch.randn(64), torch.arange(count) % 2
    part = torch.arange(20).remainder(2).expand(count, -1)
    signs = 2 * (part == labels[:, None]).float() - 1
    return parts[part] + 0.4 * signs[..., None] * colour + torch.randn(count, 20, 64), labels


def test_the_code_tells_apart_what_the_mean_token_cannot():
    (tokens, labels), vlad = objects(), VLAD(64, 2)
    assert not vlad.fitted and not vlad(tokens).any()
    vlad.fit(tokens, tokens.mean(1))
    by_mean, by_code = (
        (out_of_fold(features, labels, 2, torch.arange(80)).predicted == labels).float().mean()
        for features in (tokens.mean(1), vlad(tokens))
    )
    assert vlad.fitted and by_mean < 0.7 and by_code > 0.95


def test_the_code_ignores_the_tokens_order_and_has_its_share_of_the_spread():
    tokens, pooled, vlad = objects()[0], 7 * torch.randn(80, 64), VLAD(64, 5)
    vlad.fit(tokens, pooled)
    torch.testing.assert_close(vlad(tokens[:, torch.randperm(20)]), vlad(tokens), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(vlad(tokens).std(0).norm(), WEIGHT * pooled.std(0).norm())


def test_blank_photos_and_more_codewords_than_tokens_give_a_finite_code():
    for tokens in (torch.zeros(2, 3, 64), F.normalize(torch.randn(1, 1, 64)).expand(2, 3, -1), torch.randn(2, 3, 64)):
        vlad = VLAD(64, 16)
        vlad.fit(tokens, tokens[:, 0])
        assert vlad(torch.randn(4, 3, 64)).isfinite().all()
