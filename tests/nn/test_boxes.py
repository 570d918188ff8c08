"""Components, bounds, IoU and crops against scipy and torchvision."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torchvision.ops import box_iou, masks_to_boxes, roi_align

from fgvc_fast.nn.boxes import box_hits, crop, largest_component, mask_bounds, nest_boxes, paired_iou, scale_boxes


def scipy_largest(mask):
    labels, count = ndimage.label(mask, np.ones((3, 3)))
    return labels == np.bincount(labels.ravel())[1:].argmax() + 1 if count else mask


def spiral(side):
    """One path that winds from a corner to the middle, with a gap between its turns."""
    mask, position, heading = np.zeros((side, side), bool), 0j, 1
    mask[0, 0] = True
    for length in [side - 1, *np.repeat(range(side - 1, 0, -2), 2)]:
        for _ in range(length):
            position += heading
            mask[int(position.imag), int(position.real)] = True
        heading *= 1j
    return mask


def random_boxes(*shape):
    start = torch.rand(*shape, 2) * 0.7
    return torch.cat([start, start + (0.1 + 0.9 * torch.rand(*shape, 2)) * (1 - start)], -1)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2), (7, 7), (5, 12), (14, 14), (15, 13)])
def test_largest_component_matches_scipy(shape):
    masks = torch.rand(24, *shape) < torch.linspace(0, 1, 24)[:, None, None] ** 1.5  # from empty to full
    assert np.array_equal(largest_component(masks), np.stack([scipy_largest(mask) for mask in masks.numpy()]))


@pytest.mark.parametrize("side", [7, 14, 15, 16])
def test_a_spiral_is_one_component(side):
    mask = spiral(side)
    assert ndimage.label(mask, np.ones((3, 3)))[1] == 1 and 0.45 < mask.mean() < 0.7
    assert np.array_equal(largest_component(torch.tensor(mask)[None])[0], mask)


def test_of_equal_components_the_first_in_reading_order_is_kept():
    mask = torch.tensor([[0, 0, 0, 1], [1, 0, 0, 1], [1, 0, 0, 0]], dtype=torch.bool)
    assert largest_component(mask[None])[0].nonzero().tolist() == [[0, 3], [1, 3]]


def test_bounds_match_torchvision():
    masks = torch.rand(50, 7, 11) < 0.05
    masks = masks[masks.any(2).any(1)]
    expected = (masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])) / torch.tensor([11, 7, 11, 7])
    torch.testing.assert_close(mask_bounds(masks), expected)


def test_an_empty_mask_gives_the_whole_image():
    assert mask_bounds(largest_component(torch.zeros(1, 5, 7, dtype=torch.bool))).tolist() == [[0, 0, 1, 1]]


def test_iou_matches_torchvision_and_unknown_boxes_are_not_judged():
    found, true = random_boxes(200), random_boxes(200)
    expected = box_iou(found, true).diagonal()
    assert (expected == 0).any() and (expected[10:] > 0.5).any()
    torch.testing.assert_close(paired_iou(found, true), expected)
    true[:10] = torch.nan
    assert torch.equal(box_hits(found, true), expected[10:] > 0.5)


@pytest.mark.parametrize("side", [5, 48])
def test_crops_match_roi_align(side):
    images, boxes = torch.rand(3, 3, 31, 40), random_boxes(3, 4)
    boxes[0, 0] = torch.tensor([0, 0, 1, 1])
    expected = roi_align(images, list(boxes * torch.tensor([40, 31, 40, 31])), side, sampling_ratio=1, aligned=True)
    torch.testing.assert_close(crop(images, boxes, side), expected, atol=1e-4, rtol=0)


def test_a_grown_box_keeps_its_centre_and_stays_inside():
    boxes = torch.tensor([[0.4, 0.3, 0.6, 0.7], [0, 0.5, 0.4, 1]])
    torch.testing.assert_close(scale_boxes(boxes, 1.5), torch.tensor([[0.35, 0.2, 0.65, 0.8], [0, 0.375, 0.5, 1]]))


def test_a_nested_box_is_given_in_the_whole_image():
    nested = nest_boxes(torch.tensor([[[0, 0, 1, 1], [0.5, 0.25, 1, 0.5]]]), torch.tensor([[0.2, 0.1, 0.6, 0.9]]))
    torch.testing.assert_close(nested, torch.tensor([[[0.2, 0.1, 0.6, 0.9], [0.4, 0.3, 0.6, 0.5]]]))
