"""From the verified table to fastai batches of source views."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import fastai.vision.data  # noqa: F401 (teaches show_batch to draw images)
import numpy as np
import torch
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import Category, CategoryMap
from fastai.torch_core import TensorCategory, TensorImage
from torch import Tensor

from fgvc_fast.data.augment import Compose, SeededAugmentation, default_augmentation
from fgvc_fast.data.batches import cached_view, file_of, read_batches
from fgvc_fast.data.cache import ViewCache
from fgvc_fast.data.images import View
from fgvc_fast.data.photo import as_photos
from fgvc_fast.data.prepare import Photos
from fgvc_fast.nn.boxes import to_source
from fgvc_fast.nn.network import Closeups
from fgvc_fast.recipes import Recipe


class PhotoSet:
    """Rows of the table, or paths, images and arrays without labels. Augmented while `split_idx` is 0, as in fastai."""

    n_inp = 1
    small_objects = False  # then the object's crop is augmented, and the photo that it is found in stays whole

    def __init__(self, items: Sequence, classes: list[str], side: int) -> None:
        self.items, self.vocab, self.cache = items, CategoryMap(classes, sort=False), ViewCache(side)
        self.augment: SeededAugmentation | None = None
        self.labelled, self.split_idx = True, 1
        self.seed = self.epoch = 0

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, row: int) -> tuple:
        image = TensorImage(torch.from_numpy(self.view(row, self.epoch).pixels.copy()).permute(2, 0, 1))
        return (image, TensorCategory(self.labels([row])[0])) if self.labelled else (image,)

    def view(self, row: int, epoch: int) -> View:
        """One source view."""
        view = cached_view(self.cache, self.items[row])
        return view if self.small_objects else replace(view, pixels=self.augmented(view.pixels, row, epoch))

    def augmented(self, pixels: np.ndarray, row: int, epoch: int) -> np.ndarray:
        """An augmentation that derives from the seed, the epoch and the row alone."""
        if self.split_idx != 0 or self.augment is None:
            return pixels
        return self.augment(pixels, self.seed << 64 | epoch << 32 | row)

    def labels(self, rows: Iterable[int]) -> Tensor:
        """Class indices."""
        return torch.tensor([self.vocab.o2i[self.items[row].label] for row in rows], dtype=torch.long)

    def with_items(self, items: Sequence, **changes: Any) -> "PhotoSet":
        """The same reading of other items."""
        other = copy.copy(self)
        vars(other).update(items=items, **changes)
        return other

    def new_empty(self) -> "PhotoSet":
        """The same reading of no items."""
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
    _latest: tuple[int, Closeups | None] = (0, None)

    def _one_pass(self) -> None:
        self._n_inp, self._types = 1, {tuple: [TensorImage, TensorCategory]}

    def shuffle_fn(self, idxs: list[int]) -> list[int]:
        return np.random.default_rng([self.dataset.seed, self.dataset.epoch]).permutation(idxs).tolist()

    def _batch_numbers(self) -> range:
        return range(self.rank, super().__len__() // self.ranks * self.ranks, self.ranks)[self.window]

    def __len__(self) -> int:
        return len(self._batch_numbers())

    def __iter__(self) -> Iterator[tuple]:
        photos, order, epoch = self.dataset, self.get_idxs(), self.dataset.epoch
        photos.epoch += self.shuffle or photos.split_idx == 0
        rows = [row for number in self._batch_numbers() for row in order[number * self.bs : (number + 1) * self.bs]]
        self.before_iter()
        try:
            for chosen, inputs in self._inputs(rows, epoch, torch.device(self.device or "cpu")):
                labels = [photos.labels(chosen)] if photos.labelled else []
                labels = [(label.pin_memory() if inputs.is_cuda else label) for label in labels]
                labels = [TensorCategory(label.to(inputs.device, non_blocking=inputs.is_cuda)) for label in labels]
                yield self.after_batch((inputs, *labels))
        finally:
            self._latest = (0, None)

    def _inputs(self, rows: list[int], epoch: int, device: torch.device) -> Iterator[tuple[list[int], Tensor]]:
        photos = self.dataset
        augmenting = photos.split_idx == 0 and photos.augment is not None
        augment = (lambda pixels, row: photos.augmented(pixels, row, epoch)) if augmenting else None
        for batch in read_batches(rows, lambda row: photos.view(row, epoch), photos.cache.side, self.bs, device):
            source, moved = to_source(batch.pixels), augmenting and not photos.small_objects
            closeups = None if moved else batch.closeups(lambda row: file_of(photos.items[row]), augment)
            self._latest = source.data_ptr(), closeups
            yield batch.items, TensorImage(source)

    def closeups_for(self, source: Tensor) -> Closeups | None:
        """The latest batch's close-ups, unless something has changed its pixels since."""
        address, closeups = self._latest
        return closeups if source.data_ptr() == address else None


class PhotoLoaders(DataLoaders):
    """The training and validation loaders of `photos`, the verified table. An exported copy holds no table."""

    photos: Photos | None = None
    given: Photos | None = None  # as they were read, before a learner fitted them to its recipe
    batch_size: int | None = None  # the user's own choices, which a recipe does not override
    own_size: int | None = None
    own_seed = 0
    own_augmentation: Compose | None = None
    taken = False  # by a learner

    @classmethod
    def empty(cls, classes: list[str], side: int, device: torch.device) -> "PhotoLoaders":
        """Loaders without photos."""
        plain = PhotoSet([], classes, side)
        shuffled = PhotoLoader(plain.with_items([], split_idx=0), shuffle=True, drop_last=True, num_workers=0)
        return cls(shuffled, PhotoLoader(plain, num_workers=0), device=device)

    def take(self, photos: Photos, classes: list[str] | None = None) -> None:
        """Serve the train and valid rows of `photos`."""
        self.photos, vocab = photos, CategoryMap(classes, sort=False) if classes else self.vocab
        for loader, split in zip(self.loaders, ("train", "valid"), strict=False):
            items = as_photos(photos.table[photos.table.split == split])
            loader.dataset = loader.dataset.with_items(items, vocab=vocab, cache=ViewCache(photos.side))
            loader.n = len(items)

    def for_learner(self) -> "PhotoLoaders":
        """These loaders for the first learner that asks, and a copy for each later one."""
        loaders = self
        if self.taken:
            loaders = copy.copy(self)
            loaders.loaders = [
                loader.new(loader.dataset.with_items([], small_objects=False, epoch=0)) for loader in self.loaders
            ]
            loaders.train.rank, loaders.train.ranks = self.train.rank, self.train.ranks
        loaders.taken = True
        return loaders

    def follow(self, recipe: Recipe) -> None:
        """Take the recipe's seed, batch size and augmentation."""
        compose = self.own_augmentation or default_augmentation(self.valid_ds.cache.side, recipe.min_crop)
        for loader in self.loaders:
            loader.dataset.seed, loader.dataset.augment = recipe.seed, SeededAugmentation(compose)
        self.set_batch_size(recipe.batch_size)

    def set_batch_size(self, batch_size: int) -> None:
        """Set it for both loaders, but never above what leaves every process one training batch."""
        self.train.bs = self.valid.bs = max(1, min(batch_size, self.train.n // self.train.ranks or batch_size))

    def test_dl(
        self, test_items: Iterable, rm_type_tfms: None = None, with_labels: bool = False, **kwargs: Any
    ) -> PhotoLoader:
        """A loader without augmentation for paths, PIL images or arrays; with labels, for rows of the table."""
        return self.valid.new(self.valid_ds.with_items(list(test_items), labelled=with_labels, split_idx=1), **kwargs)
