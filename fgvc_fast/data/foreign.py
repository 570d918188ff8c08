"""A user's own fastai DataLoaders as a source: their files, labels and split."""

import os

from fastai.data.core import DataLoaders, Datasets
from fastai.data.transforms import Categorize, IntToFloatTensor, Normalize, ToTensor

from fgvc_fast.data.folders import is_photo
from fgvc_fast.data.rows import clean, make_table
from fgvc_fast.data.sources import Source
from fgvc_fast.errors import InputError


def _path_of(item: object, steps: list) -> str:
    """Follow a DataBlock's getters from an item, such as a DataFrame's row, to its file."""
    for step in [*steps, None]:
        if isinstance(item, str | os.PathLike) and is_photo(os.fspath(item)) and os.path.isfile(item):
            return os.path.abspath(item)
        item = step and step(item)
    raise InputError("fgvc_learner needs DataLoaders of image files. Save the images, and load them by path.")


def read_loaders(dls: DataLoaders) -> tuple[Source, list[str], list[str]]:
    """The source, its classes in the loaders' own order, and the names of the transforms that will not be applied."""
    sets = [getattr(loader, "dataset", None) for loader in getattr(dls, "loaders", [])[:2]]
    labelled = sets and all(isinstance(one, Datasets) and len(one.tls) == 2 for one in sets)
    if not labelled or not any(type(step) is Categorize for step in dls.train_ds.tls[1].tfms.fs):
        raise InputError(
            "fgvc_learner needs the loaders that image_loaders gives, or fastai DataLoaders of image files with one "
            "category each."
        )
    classes, rows = [clean(str(label)) for label in dls.vocab], []
    for loader, split in zip(dls.loaders, ("train", "valid"), strict=False):
        images, labels = loader.dataset.tls
        for row in range(len(images)):
            item = images.items.iloc[row] if hasattr(images.items, "iloc") else images.items[row]
            rows.append((_path_of(item, list(images.tfms.fs)), classes[int(labels[row])], split))
    paths, names, splits = zip(*rows, strict=True)
    table = make_table(paths, names, split=splits if "valid" in splits else "")
    steps = [*dls.train.after_item.fs, *dls.train.after_batch.fs]
    needless = ToTensor | IntToFloatTensor | Normalize  # the reader and the backbone do as much
    skipped = [type(step).__name__ for step in steps if not isinstance(step, needless) and step.name != "noop"]
    return Source(os.path.basename(os.path.abspath(dls.path)), None, table), classes, skipped
