"""From the verified table to fastai batches of source views. This is the only module in `data` that imports fastai."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import fastai.vision.data  # noqa: F401 (teaches show_batch to draw images)
import numpy as np
import pandas as pd
import torch
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import Category, CategoryMap
from fastai.torch_core import TensorCategory, TensorImage
from torch import Tensor

from fgvc_fast.data.augment import Compose, SeededAugmentation, default_augmentation
from fgvc_fast.data.cache import ViewCache
from fgvc_fast.data.images import read_view
from fgvc_fast.data.prefetch import prefetched
from fgvc_fast.data.prepare import Photos
from fgvc_fast.data.rows import BOX
from fgvc_fast.errors import InputError
from fgvc_fast.nn.boxes import to_source
from fgvc_fast.recipes import Recipe


class Photo(NamedTuple):
    """One labelled row. The box is in fractions of the upright photo, and NaN when unknown."""

    path: str
    label: str
    trim: int
    box: tuple[float, ...]


def as_items(table: pd.DataFrame) -> list[Photo]:
    """The rows of a verified table."""
    return list(map(Photo, table.path, table.label, table.trim, table[BOX].itertuples(index=False, name=None)))


class PhotoSet:
    """Rows of the table, or paths, images and arrays without labels. Augmented while `split_idx` is 0, as in fastai."""

    n_inp = 1

    def __init__(self, items: Sequence, classes: list[str], side: int) -> None:
        self.items, self.vocab, self.cache = items, CategoryMap(classes, sort=False), ViewCache(side)
        self.augment: SeededAugmentation | None = None
        self.labelled, self.split_idx = True, 1
        self.seed = self.epoch = 0

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, row: int) -> tuple:
        image = TensorImage(torch.from_numpy(self.pixels(row, self.epoch).copy()).permute(2, 0, 1))
        return (image, TensorCategory(self.labels([row])[0])) if self.labelled else (image,)

    def pixels(self, row: int, epoch: int) -> np.ndarray:
        """One source view (S, S, 3). Its augmentation derives from the seed, the epoch and the row alone."""
        item = self.items[row]
        try:
            view = (
                self.cache.read(item.path, item.trim) if isinstance(item, Photo) else read_view(item, self.cache.side)
            )
        except InputError as error:
            raise InputError(f"{getattr(item, 'path', item)!s:.300}: {error}") from None
        if self.split_idx != 0 or self.augment is None:
            return view.pixels
        return self.augment(view.pixels, self.seed << 64 | epoch << 32 | row)

    def labels(self, rows: Iterable[int]) -> Tensor:
        """Class indices."""
        return torch.tensor([self.vocab.o2i[self.items[row].label] for row in rows])

    def with_items(self, items: Sequence, **changes: Any) -> "PhotoSet":
        """The same reading of other items."""
        other = copy.copy(self)
        vars(other).update(items=items, **changes)
        return other

    def new_empty(self) -> "PhotoSet":
        """What an exported learner keeps."""
        return self.with_items([])

    def decode(self, sample: tuple, full: bool = True) -> tuple:
        """A sample as fastai shows it."""
        return (TensorImage(sample[0]), *(Category(self.vocab[int(label)]) for label in sample[1:]))

    @contextmanager
    def set_split_idx(self, split_idx: int) -> Iterator["PhotoSet"]:
        """Switch augmentation on (0) or off (1) for a while; `tta` does."""
        before, self.split_idx = self.split_idx, split_idx
        try:
            yield self
        finally:
            self.split_idx = before


class PhotoLoader(TfmdDL):
    """Builds batches in threads, as bytes, and converts them on the device."""

    window = slice(None)  # the batches of this epoch that are still to do
    rank, ranks = 0, 1  # this process's share of the batches

    def _one_pass(self) -> None:
        self._n_inp, self._types = 1, {tuple: [TensorImage, TensorCategory]}

    def shuffle_fn(self, idxs: list[int]) -> list[int]:
        return np.random.default_rng([self.dataset.seed, self.dataset.epoch]).permutation(idxs).tolist()

    def _batch_numbers(self) -> range:
        return range(self.rank, super().__len__() // self.ranks * self.ranks, self.ranks)[self.window]

    def __len__(self) -> int:
        return len(self._batch_numbers())

    def __iter__(self) -> Iterator[tuple]:
        photos, rows, epoch = self.dataset, self.get_idxs(), self.dataset.epoch
        device, side = self.device or torch.device("cpu"), photos.cache.side
        photos.epoch += self.shuffle or photos.split_idx == 0

        def build(number: int) -> list[Tensor]:
            chosen, pinned = rows[number * self.bs : (number + 1) * self.bs], device.type == "cuda"
            pixels = torch.empty(len(chosen), side, side, 3, dtype=torch.uint8, pin_memory=pinned)
            for slot, row in zip(pixels.numpy(), chosen, strict=True):
                slot[:] = photos.pixels(row, epoch)
            labels = [photos.labels(chosen)] if photos.labelled else []
            return [pixels, *(label.pin_memory() if pinned else label for label in labels)]

        self.before_iter()
        for built in prefetched(build, self._batch_numbers(), ahead=4, threads=4):
            pixels, *labels = (part.to(device, non_blocking=True) for part in built)
            yield self.after_batch((TensorImage(to_source(pixels)), *map(TensorCategory, labels)))


class PhotoLoaders(DataLoaders):
    """The training and validation loaders of `photos`, the verified table. An exported copy holds no table."""

    photos: Photos | None = None
    batch_size: int | None = None  # the user's own choices, which a recipe does not override
    own_augmentation: Compose | None = None

    @classmethod
    def from_photos(
        cls, photos: Photos, batch_size: int | None, augment: Compose | None, device: torch.device
    ) -> "PhotoLoaders":
        """Loaders for the train and valid rows."""
        train, valid = (as_items(photos.table[photos.table.split == split]) for split in ("train", "valid"))
        plain = PhotoSet(valid, photos.classes, photos.side)
        shuffled = PhotoLoader(plain.with_items(train, split_idx=0), shuffle=True, drop_last=True, num_workers=0)
        loaders = cls(shuffled, PhotoLoader(plain, num_workers=0), device=device)
        loaders.photos, loaders.batch_size, loaders.own_augmentation = photos, batch_size, augment
        return loaders

    def follow(self, recipe: Recipe) -> None:
        """Take the recipe's seed, batch size and augmentation."""
        compose = self.own_augmentation or default_augmentation(self.valid_ds.cache.side, recipe.min_crop)
        for loader in self.loaders:
            loader.dataset.seed, loader.dataset.augment = recipe.seed, SeededAugmentation(compose)
        self.set_batch_size(recipe.batch_size)

    def set_batch_size(self, batch_size: int) -> None:
        """Set it for both loaders, but never above what leaves every process one training batch."""
        self.train.bs = self.valid.bs = max(1, min(batch_size, self.train.n // self.train.ranks))

    def test_dl(
        self, test_items: Iterable, rm_type_tfms: None = None, with_labels: bool = False, **kwargs: Any
    ) -> PhotoLoader:
        """A loader without augmentation for paths, PIL images or arrays; with labels, for rows of the table."""
        return self.valid.new(self.valid_ds.with_items(list(test_items), labelled=with_labels, split_idx=1), **kwargs)
