"""The embeddings that a head was fitted to. A saved run keeps them, so that an update needs none of its photos."""

from typing import NamedTuple

import torch
from torch import Tensor

HELD_OUT = -1  # the label of a validation photo, which helps only to set the threshold of `unknown`


class Bank(NamedTuple):
    """One row a photo."""

    embeddings: Tensor  # N, D
    labels: Tensor  # N: class indices, or HELD_OUT
    units: Tensor  # N: shared by copies, and by the photos of a group
    photos: Tensor  # N: a number made from each one's content

    def rows(self, chosen: Tensor) -> "Bank":
        """Some of the photos."""
        return Bank(*(column[chosen] for column in self))

    @property
    def training(self) -> "Bank":
        """The photos that teach the classes."""
        return self.rows(self.labels != HELD_OUT)

    @property
    def held_out(self) -> Tensor:
        """The others' embeddings."""
        return self.embeddings[self.labels == HELD_OUT]

    def updated(self, newer: "Bank") -> "Bank":
        """Both banks' photos, on the newer one's device. Where both have a photo, the newer label holds."""
        own = Bank(*(column.to(newer.labels.device) for column in self))
        kept = own.rows(~torch.isin(own.photos, newer.photos))
        return Bank(*map(torch.cat, zip(kept, newer, strict=True)))

    def renamed(self, before: list[str], after: list[str]) -> "Bank":
        """The same photos with their labels as indices into `after`, less those of classes that it lacks."""
        index = {label: row for row, label in enumerate(after)}
        labels = self.labels.new_tensor([*(index.get(label, -2) for label in before), HELD_OUT])[self.labels]
        return self._replace(labels=labels).rows(labels != -2)
