"""Stock fastai, as its tutorials set it up."""

from fastai.metrics import accuracy
from fastai.vision.augment import Resize, aug_transforms
from fastai.vision.data import ImageDataLoaders
from fastai.vision.learner import vision_learner

from fgvc_fast.data.sources import read_source
from fgvc_fast.options import DataOptions


def stock_loaders(data, size, workers, augment=True):
    """Loaders that train on the train split and validate on the test split."""
    table = read_source(data, DataOptions()).table
    table = table[["path", "label"]].assign(is_valid=table.split == "test")
    return ImageDataLoaders.from_df(
        table,
        "/",
        valid_col="is_valid",
        item_tfms=Resize(size, "squish"),
        batch_tfms=aug_transforms() if augment else None,
        bs=32,
        num_workers=workers,
    )


def stock_learner(data, backbone, size, workers):
    learn = vision_learner(stock_loaders(data, size, workers), backbone, metrics=accuracy)
    learn.remove_cb(learn.progress).logger = lambda _: None
    return learn
