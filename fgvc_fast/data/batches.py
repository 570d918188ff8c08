"""Photos become batches of source views: the one reader for training, stored features and prediction."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgvc_fast.data.cache import ViewCache
from fgvc_fast.data.images import Item, View, read_region, read_view
from fgvc_fast.data.photo import Photo
from fgvc_fast.data.prefetch import prefetched
from fgvc_fast.errors import InputError
from fgvc_fast.nn.boxes import box_sides, to_source
from fgvc_fast.nn.network import Closeups

LARGER = 1.5  # a photo with this many times the source view's pixels, a side, has detail that the view lacks
TOO_FEW = 0.75  # a crop is read again if the source view gives it less than this share of its pixels, a side


def file_of(item: Any) -> tuple[Item, int]:
    """What the reader opens for a `Photo` or for anything that it reads itself, and the pixels to trim."""
    return (item.path, item.trim) if isinstance(item, Photo) else (item, 0)


def cached_view(cache: ViewCache, item: Any) -> View:
    """A `Photo`'s view from the cache, or any other item's from its pixels. An error names the item."""
    try:
        return cache.read(item.path, item.trim) if isinstance(item, Photo) else read_view(item, cache.side)
    except InputError as error:
        raise InputError(f"{item!s:.300}: {error}") from None


@dataclass(frozen=True)
class Batch:
    """Some items, each with its view or the reason why it has none."""

    items: list
    views: list[View | InputError]
    pixels: Tensor  # B, S, S, 3 bytes, on the device; black where there is no view

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        chosen = range(len(self))[rows] if isinstance(rows, slice) else rows
        views = [self.views[row] for row in chosen] if self.views else []
        return Batch([self.items[row] for row in chosen], views, self.pixels[rows])

    def closeups(
        self,
        photo_of: Callable[[Any], tuple[Item, int]] = file_of,
        augment: Callable[[np.ndarray, Any], np.ndarray] | None = None,
    ) -> Closeups | None:
        """What cuts small objects from the photos' own pixels, and augments every crop if asked to.

        That waits for the boxes, so it is None where it could change nothing.
        """
        source_side = self.pixels.shape[1]
        least = (LARGER * source_side) ** 2
        large = [isinstance(view, View) and view.width * view.height >= least for view in self.views]

        def cut(boxes: Tensor, crops: Tensor) -> Tensor:
            side, boxes, crops = crops.shape[-1], boxes.cpu(), crops.clone()
            blurred = (box_sides(boxes) * source_side < TOO_FEW * side).tolist()

            def read(row: int) -> np.ndarray | None:
                pixels = None
                if large[row] and blurred[row]:
                    with suppress(InputError):  # the file went away, and its view is all that is left
                        photo, trim = photo_of(self.items[row])
                        pixels = read_region(photo, boxes[row].tolist(), side, trim)
                if not augment:
                    return pixels
                if pixels is None:
                    pixels = (crops[row].movedim(0, -1) * 255).round().byte().contiguous().cpu().numpy()
                return augment(pixels, self.items[row])

            for row, pixels in enumerate(prefetched(read, range(len(self)), ahead=len(self), threads=16)):
                if pixels is not None:
                    crops[row] = to_source(torch.tensor(pixels.copy()[None], device=crops.device))[0]
            return crops

        return cut if augment or any(large) else None


def read_batches(
    items: Iterable, view_of: Callable[[Any], View | InputError], side: int, batch_size: int, device: torch.device
) -> Iterator[Batch]:
    """Batches in order, read ahead in threads."""

    def stack(pairs: list[tuple[Any, View | InputError]]) -> Batch:
        pixels = torch.empty(len(pairs), side, side, 3, dtype=torch.uint8, pin_memory=device.type == "cuda")
        for slot, (_, view) in zip(pixels.numpy(), pairs, strict=True):
            slot[:] = view.pixels if isinstance(view, View) else 0
        return Batch([item for item, _ in pairs], [view for _, view in pairs], pixels)

    read = prefetched(lambda item: (item, view_of(item)), items, ahead=2 * batch_size, threads=16)
    for batch in prefetched(stack, iter(lambda: list(itertools.islice(read, batch_size)), []), ahead=1, threads=1):
        yield Batch(batch.items, batch.views, batch.pixels.to(device, non_blocking=device.type == "cuda"))
