"""What the model says of each photo, and of the photos of one observation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import torch

from fgvc_fast.data.images import View, read_view
from fgvc_fast.errors import InputError
from fgvc_fast.inference.inputs import Inputs, Photo

if TYPE_CHECKING:
    from fgvc_fast.inference.model import Model


class Answer(NamedTuple):
    """A photo with its `values` (a record of `record_type`), or with the reason why it has none."""

    photo: Photo
    values: np.ndarray | None = None
    error: str | None = None


def record_type(classes: int, features: int) -> np.dtype:
    """The fields of a `Prediction` for one photo, with the box in pixels."""
    flags = [(name, "?") for name in ("unknown", "found", "several")]
    vectors = [("box", "<f4", (4,)), ("probabilities", "<f4", (classes,)), ("embedding", "<f4", (features,))]
    return np.dtype([*flags, ("familiarity", "<f4"), *vectors])


def answer(model: "Model", photos: Iterable[Photo], batch_size: int | None, embeddings: bool) -> Iterator[Answer]:
    """Run the model. If listing the photos fails, those already listed are answered before the error is raised."""
    failures: list[InputError] = []

    def view_of(photo: Photo) -> View:
        if isinstance(photo.item, str) and not photo.item:
            raise InputError("no photo is named")
        return read_view(photo.item, model.saved.source_side)

    for batch, views, prediction in model.batches(
        until_failure(photos, failures), view_of, batch_size, lambda photo: (photo.item, 0)
    ):
        columns = prediction._replace(embedding=prediction.embedding if embeddings else prediction.embedding[:, :0])
        records = np.zeros(len(batch), record_type(len(model.classes), columns.embedding.shape[1]))
        for name in records.dtype.names or ():
            records[name] = getattr(columns, name).float().numpy()
        for photo, view, values in zip(batch, views, records[:, None], strict=True):
            if isinstance(view, InputError):
                yield Answer(photo, error=str(view))
            else:
                values["box"] = (values["box"] * ((view.width, view.height) * 2)).round()
                yield Answer(photo, values)
    if failures:
        raise failures[0]


def until_failure(photos: Iterable[Photo], failures: list[InputError]) -> Iterator[Photo]:
    """The photos, ending early at a bad input, whose error goes to `failures`. Reading ahead then loses nothing."""
    try:
        yield from photos
    except InputError as error:
        failures.append(error)


def observations(inputs: Inputs, column: str) -> np.ndarray:
    """A number for the observation of each row of the tables, or -1 where the cell is blank."""
    names = {str(name).casefold(): name for name in inputs.carried}
    found = column if column in inputs.carried else names.get(str(column).casefold())
    if found is None:
        mend = f"Choose from: {', '.join(map(str, inputs.carried)):.300}" if names else "Give a table that has it"
        raise InputError(f"--pool-by (pool_by=) is {column!r}, and no input has that column. {mend}.")
    cells = inputs.carried[found].astype("string").str.strip()
    return pd.factorize(cells.replace("", pd.NA))[0]


def pooled(answers: Iterable[Answer], groups: np.ndarray) -> Iterator[Answer]:
    """Give the photos of each observation one answer. Each keeps its own box and embedding.

    Photos of one animal are not independent evidence, so their log probabilities are averaged and not summed. An
    observation is unknown if most of its photos are.
    """
    answers, members = list(answers), defaultdict(list)
    for photo, values, _ in answers:
        if values is not None and photo.row >= 0 and groups[photo.row] >= 0:
            members[groups[photo.row]].append(values)
    for group in members.values():
        records = np.concatenate(group)
        logs = torch.tensor(np.log(records["probabilities"].clip(np.finfo(np.float32).tiny)))
        shared = logs.mean(0).softmax(0).numpy(), records["familiarity"].mean(), records["unknown"].mean() > 0.5
        for values in group:
            values["probabilities"], values["familiarity"], values["unknown"] = shared
    yield from answers
