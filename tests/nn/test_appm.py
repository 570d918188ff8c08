"""APPM against loops over its windows and torchvision's NMS."""

import torch
from torchvision.ops import nms

from fgvc_fast.nn.appm import APPM

PAPER_GROUPS = [([(4, 4), (3, 5)], 2), ([(6, 6), (5, 7)], 3), ([(8, 8), (6, 10), (7, 9), (7, 10)], 2)]


def windows_of(shapes):
    sides = {*shapes, *(shape[::-1] for shape in shapes)}
    return [(x, y, x + w, y + h) for h, w in sides for y in range(15 - h) for x in range(15 - w)]


def means(saliency, windows):
    return torch.stack([saliency[..., y0:y1, x0:x1].mean((-2, -1)) for x0, y0, x1, y1 in windows], -1)


def in_cells(boxes):
    return (boxes * 14).round().int().tolist()


def test_every_window_of_the_paper_is_scored_by_its_mean():
    appm, saliency = APPM(), torch.randn(3, 14, 14)
    windows = [*map(tuple, in_cells(appm.windows))]
    assert sorted(windows) == sorted(window for shapes, _ in PAPER_GROUPS for window in windows_of(shapes))
    torch.testing.assert_close(appm.scores(saliency), means(saliency, windows))


def test_parts_are_what_nms_keeps_in_each_group():
    saliency = torch.randn(40, 14, 14)
    saliency[0, 3:11, 3:11] += 5  # a window in the middle suppresses most of its group
    expected = [[] for _ in saliency]
    for shapes, keep in PAPER_GROUPS:
        windows = torch.tensor(windows_of(shapes))
        for parts, scores in zip(expected, means(saliency, windows.tolist()), strict=True):
            kept = windows[nms(windows.float(), scores, 0.25)].tolist()
            parts += (kept + kept[-1:] * keep)[:keep]
    assert in_cells(APPM()(saliency)) == expected


def test_maps_of_any_size_give_a_first_part_round_the_peak():
    for side in (3, 7, 24):
        saliency = torch.zeros(1, side, side)
        saliency[0, side // 3, side - 1] = 1
        x0, y0, x1, y1 = APPM()(saliency)[0, 0]
        assert x0 < (side - 0.5) / side < x1 and y0 < (side // 3 + 0.5) / side < y1
