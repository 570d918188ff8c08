"""Pooling tokens part by part."""

import torch
import torch.nn.functional as F

from fgvc_fast.heads.discriminant import out_of_fold
from fgvc_fast.nn.vlad import PRIOR, SHARPNESS, VLAD, WEIGHT


def objects(count=80):
    """Tokens of two parts. One class has the first part red and the second blue, and the other class the reverse."""
    parts, colour, labels = 3 * torch.randn(2, 64), torch.randn(64), torch.arange(count) % 2
    part = torch.arange(20).remainder(2).expand(count, -1)
    signs = 2 * (part == labels[:, None]).float() - 1
    return parts[part] + 0.4 * signs[..., None] * colour + torch.randn(count, 20, 64), labels


def test_the_code_tells_apart_what_the_mean_token_cannot():
    (tokens, labels), vlad, even = objects(), VLAD(64, 2), torch.ones(80, 20)
    assert not vlad.fitted and not vlad(tokens, even).any()
    vlad.fit(tokens.mean(1), tokens, even)
    by_mean, by_code = (
        (out_of_fold(features, labels, 2, torch.arange(80)).predicted == labels).float().mean()
        for features in (tokens.mean(1), vlad(tokens, even))
    )
    assert vlad.fitted and by_mean < 0.7 and by_code > 0.95


def test_tokens_without_attention_do_not_count_whatever_they_show():
    (tokens, _), vlad, attention = objects(), VLAD(64, 2), (torch.arange(20) < 10).float().expand(80, -1)
    vlad.fit(tokens.mean(1), tokens, attention)
    hidden, seen = tokens.clone(), tokens.clone()
    hidden[:, 10:] = seen[:, :10] = torch.randn(80, 10, 64)
    torch.testing.assert_close(vlad(hidden, attention), vlad(tokens, attention))
    assert not torch.allclose(vlad(seen, attention), vlad(tokens, attention), atol=0.01)


def test_the_code_is_each_parts_shrunk_mean_residual_and_has_its_share_of_the_spread():
    tokens, attention, pooled, vlad = objects()[0], torch.rand(80, 20), 7 * torch.randn(80, 64), VLAD(64, 5)
    vlad.fit(pooled, tokens, attention)
    sums, counts = torch.zeros_like(vlad.codewords), torch.zeros(5, 1)
    for token, weight in zip(tokens[0], attention[0] / attention[0].mean(), strict=True):
        point = ((token - token.mean()) / token.std(correction=0) - vlad.centre) @ vlad.components
        point /= point.norm()
        shares = weight * (SHARPNESS * vlad.codewords @ point).softmax(0)[:, None]
        sums, counts = sums + shares * (point - vlad.means), counts + shares
    code, order = vlad(tokens, attention), torch.randperm(20)
    torch.testing.assert_close(vlad(tokens[:, order], attention[:, order]), code, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(code[0], vlad.scale * (sums / (counts + PRIOR)).flatten(), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(code.std(0).norm(), WEIGHT * pooled.std(0).norm())


def test_blank_photos_no_attention_and_more_codewords_than_tokens_give_a_finite_code():
    for tokens in (torch.zeros(2, 3, 64), F.normalize(torch.randn(1, 1, 64)).expand(2, 3, -1), torch.randn(2, 3, 64)):
        vlad = VLAD(64, 16)
        vlad.fit(tokens[:, 0], tokens, torch.ones(2, 3))
        assert vlad(torch.randn(4, 3, 64), torch.eye(4, 3)).isfinite().all()
