"""Answers become the table that `predict` returns."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from fgvc_fast.data.rows import BOX
from fgvc_fast.heads.ranks import lowest_sure_taxon
from fgvc_fast.inference.answers import Answer, record_type
from fgvc_fast.inference.inputs import Inputs
from fgvc_fast.options import PredictOptions

if TYPE_CHECKING:
    from fgvc_fast.inference.model import Model


def _text(values: Iterable[str | None]) -> pd.Series:
    """A column of pandas' own type for text. On pandas 2, `dtype="str"` alone would turn None into "None"."""
    column = pd.Series(list(values), dtype=object)
    return column.astype("str").where(column.notna())


class Framer:
    """Makes the successive frames of one prediction."""

    def __init__(self, model: "Model", inputs: Inputs, wanted: PredictOptions) -> None:
        self._model, self._inputs, self._wanted, self._start = model, inputs, wanted, 0
        self._carried = inputs.carried
        if "path" in self._carried and self._carried["path"].astype("string").fillna("").tolist() == inputs.paths():
            self._carried = self._carried.drop(columns="path")
        self._ranks = ["label", *model.ranks]
        lineages = [
            model.classes,
            *([taxa.get(name) or None for name in model.classes] for taxa in model.ranks.values()),
        ]
        self._parents, self._taxa = zip(*(pd.factorize(pd.Series(names)) for names in lineages), strict=True)

    def __call__(self, answers: Sequence[Answer]) -> pd.DataFrame:
        read = {row: answer.values for row, answer in enumerate(answers) if answer.values is not None}
        kind = next(iter(read.values())).dtype if read else record_type(len(self._model.classes), 0)
        records = np.frombuffer(b"".join(values.tobytes() for values in read.values()), kind)
        frame = pd.DataFrame(self._columns(records)).set_axis(list(read)).reindex(range(len(answers)))
        frame.insert(0, "path", pd.Series([answer.photo.name for answer in answers], dtype=object))
        frame.insert(8, "error", _text(answer.error for answer in answers))
        if len(self._carried.columns):
            carried = self._carried.reindex([answer.photo.row for answer in answers]).reset_index(drop=True)
            frame = pd.concat([frame, _renamed(carried, set(frame))], axis=1)
        start, self._start = self._start, self._start + len(frame)
        index = self._inputs.index
        return frame.set_axis(pd.RangeIndex(start, self._start) if index is None else index[start : self._start])

    def _columns(self, records: np.ndarray) -> dict[str, pd.Series]:
        classes, probabilities = self._model.classes, torch.tensor(records["probabilities"].copy())
        if self._wanted.equal_shares:
            probabilities = probabilities / self._model.class_shares.cpu()
            probabilities = probabilities / probabilities.sum(1, keepdim=True)
        shares, order = probabilities.topk(min(self._wanted.top_k, len(classes)))

        def likeliest(place: int, ending: str) -> dict[str, pd.Series]:
            labels = _text(classes[index] for index in order[:, place].tolist())
            return {f"label{ending}": labels, f"confidence{ending}": _decimals(shares[:, place].numpy())}

        columns = likeliest(0, "") | {"unknown": pd.Series(records["unknown"], dtype="boolean")}
        columns |= {name: pd.Series(edge, dtype="Int64") for name, edge in zip(BOX, records["box"].T, strict=True)}
        for place in range(1, order.shape[1]):
            columns |= likeliest(place, f"_{place + 1}")
        if self._wanted.embeddings:
            columns["embedding"] = pd.Series(list(records["embedding"].copy()), dtype=object)
        columns["unknown_score"] = _decimals(-records["familiarity"])
        columns["object_found"] = pd.Series(records["found"], dtype="boolean")
        columns["several_objects"] = pd.Series(records["several"], dtype="boolean")
        if self._model.ranks:
            ranks, taxa = lowest_sure_taxon(probabilities, [torch.tensor(parent) for parent in self._parents])
            pairs = list(zip(ranks.tolist(), taxa.tolist(), strict=True))
            columns["taxon"] = _text(self._taxa[rank][taxon] if rank >= 0 else None for rank, taxon in pairs)
            columns["rank"] = _text(self._ranks[rank] if rank >= 0 else None for rank, _ in pairs)
        return columns


def _decimals(values: np.ndarray) -> pd.Series:
    """Single-precision numbers as doubles that print with no more digits than they have."""
    return pd.Series(values.astype(str).astype(float))


def with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """An index that has a name is the user's data, and a sheet keeps it as a column."""
    named = [level for level, name in enumerate(frame.index.names) if name is not None]
    index = frame.index.to_frame(index=False).iloc[:, named]
    return pd.concat([frame.reset_index(drop=True), _renamed(index, set(frame))], axis=1)


def _renamed(carried: pd.DataFrame, taken: set[str]) -> pd.DataFrame:
    """The user's columns, with `given_` before each name that the prediction uses too."""
    names, used = {}, taken | set(carried)
    for name in (name for name in carried if name in taken):
        names[name] = name
        while names[name] in used:
            names[name] = f"given_{names[name]}"
        used.add(names[name])
    return carried.rename(columns=names)
