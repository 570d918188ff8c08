"""Masks to boxes, and boxes to crops, for a whole batch on its own device.

A box is (x0, y0, x1, y1) in fractions of its image's width and height.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def largest_component(mask: Tensor) -> Tensor:
    """Keep the largest 8-connected region of each mask (B, H, W); of equal ones, the first in reading order."""
    return two_largest_components(mask)[0]


def two_largest_components(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The largest and the second largest 8-connected region of each mask (B, H, W). Either may be empty.

    Squaring the adjacency matrix doubles the length of the paths it covers, so a fixed number of products finds
    every region. No step depends on the data, which keeps the host out of it and lets ONNX hold it.
    """
    _, height, width = mask.shape
    cell = torch.arange(height * width, device=mask.device)
    row, column = cell // width, cell % width
    touches = ((row[:, None] - row).abs() <= 1) & ((column[:, None] - column).abs() <= 1)
    on = mask.flatten(1)
    reaches = (touches & on[:, :, None] & on[:, None, :]).float()  # B, HW, HW
    longest_path = 2 * math.ceil(height / 2) * math.ceil(width / 2)  # a shortest path visits a 2x2 block at most twice
    for _ in range(math.ceil(math.log2(longest_path))):
        reaches = (reaches @ reaches).clamp_(max=1)

    def region(sizes: Tensor) -> Tensor:
        return reaches.gather(1, sizes.argmax(1)[:, None, None].expand(-1, 1, height * width))[:, 0] > 0

    sizes = reaches.float().sum(2)
    first = region(sizes)
    second = region(sizes * ~first) & ~first
    return first.reshape(-1, height, width), second.reshape(-1, height, width)


def mask_bounds(mask: Tensor) -> Tensor:
    """The box (B, 4) round each mask (B, H, W); the whole image where the mask is empty."""

    def span(on: Tensor) -> tuple[Tensor, Tensor]:
        cells = on.shape[1]
        return on.argmax(1) / cells, (cells - on.flip(1).argmax(1)) / cells  # argmax of all zeros is 0

    (x0, x1), (y0, y1) = span(mask.float().amax(1)), span(mask.float().amax(2))
    return torch.stack([x0, y0, x1, y1], 1)


def scale_boxes(boxes: Tensor, factor: float) -> Tensor:
    """Boxes (..., 4) grown about their centres, and cut to the image."""
    start, end = boxes.chunk(2, -1)
    margin = (end - start) * (factor - 1) / 2
    return torch.cat([start - margin, end + margin], -1).clamp(0, 1)


def nest_boxes(inner: Tensor, outer: Tensor) -> Tensor:
    """Boxes (B, P, 4) given within the crops of `outer` (B, 4), as boxes of the whole image."""
    start, end = outer[:, None].chunk(2, -1)
    return start.repeat(1, 1, 2) + inner * (end - start).repeat(1, 1, 2)


def boxes_within(boxes: Tensor, outer: Tensor) -> Tensor:
    """The reverse of `nest_boxes`."""
    start, end = outer[:, None].chunk(2, -1)
    return (boxes - start.repeat(1, 1, 2)) / (end - start).repeat(1, 1, 2)


def box_sides(boxes: Tensor) -> Tensor:
    """The side of a square of each box's (..., 4) area."""
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1).sqrt()


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union of each box (N, 4) with its partner (N, 4)."""
    shared = (torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])).clamp(min=0)
    areas = [(box[:, 2:] - box[:, :2]).prod(1) for box in (first, second)]
    return shared.prod(1) / (areas[0] + areas[1] - shared.prod(1))


def box_hits(predicted: Tensor, true: Tensor) -> Tensor:
    """Whether IoU is over one half, for each row whose true box is not NaN. Their mean is PCP."""
    return (paired_iou(predicted, true) > 0.5)[~true.isnan().any(1)]


def crop(images: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Cut boxes (B, P, 4) from images (B, C, H, W), bilinearly, as views (B * P, C, side, side)."""
    parts, channels = boxes.shape[1], images.shape[1]
    centres = (torch.arange(side, device=boxes.device) + 0.5) / side
    x0, y0, x1, y1 = (boxes * 2 - 1)[..., None].unbind(2)
    xs, ys = x0 + (x1 - x0) * centres, y0 + (y1 - y0) * centres  # B, P, side
    grid = torch.stack([xs[:, :, None].expand(-1, -1, side, -1), ys[..., None].expand(-1, -1, -1, side)], -1)
    views = F.grid_sample(images, grid.flatten(1, 2), padding_mode="border", align_corners=False)
    return views.unflatten(2, (parts, side)).transpose(1, 2).reshape(-1, channels, side, side)


def resize(images: Tensor, side: int) -> Tensor:
    """Whole images (B, C, H, W) at another side, antialiased."""
    if images.shape[-2:] == (side, side):
        return images
    return F.interpolate(images, (side, side), mode="bilinear", antialias=images.shape[-1] > side)


def to_source(pixels: Tensor) -> Tensor:
    """Bytes (B, S, S, 3) as source views (B, 3, S, S) in 0..1."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)
