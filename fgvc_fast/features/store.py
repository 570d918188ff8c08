"""Features on the local disk, keyed by a photo's content and by all that produced them."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence

import safetensors.torch
import torch
from torch import Tensor

from fgvc_fast.data.cache import READER_VERSION, VIEW_SHARE, DiskCache
from fgvc_fast.data.photo import Photo

STEPS_VERSION = 4  # raise it whenever the same weights and settings give other features


def checksum(tensors: Iterable[Tensor], *settings: object) -> str:
    """A name for some weights and settings, which is the same on every device."""
    sums = [
        zlib.crc32(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data) for tensor in tensors
    ]
    return hashlib.sha256(ascii((sums, settings)).encode()).hexdigest()[:32]


class FeatureStore:
    """A row of tensors for each photo. `producer` names what computes them; with None, nothing is kept."""

    def __init__(self, producer: str | None) -> None:
        self._producer, self._disk = producer, DiskCache("features", 1 - VIEW_SHARE)

    def begin_run(self) -> None:
        """From now on, entries that are not used again may make room for new ones."""
        self._disk.begin_run()

    def _key(self, photo: Photo | None) -> str:
        content = photo and (photo.digest, int(photo.trim))
        return checksum([], STEPS_VERSION, READER_VERSION, self._producer, content)

    def has(self, photo: Photo) -> bool:
        """Whether a photo's row is there."""
        return bool(self._producer) and self._disk.has(self._key(photo))

    def get(self, photo: Photo | None) -> list[Tensor] | None:
        """A photo's row, if it is there. None stands for what the producer keeps apart from any photo."""
        content = self._producer and self._disk.get(self._key(photo))
        if not content:
            return None
        try:
            tensors = safetensors.torch.load(bytes(content))
        except safetensors.SafetensorError:
            return None
        return [tensors[str(column)] for column in range(len(tensors))]

    def put(self, photo: Photo | None, row: Sequence[Tensor]) -> None:
        """Keep a row, if there is room."""
        if self._producer:
            tensors = {str(column): tensor.detach().cpu().contiguous().clone() for column, tensor in enumerate(row)}
            self._disk.put(self._key(photo), safetensors.torch.save(tensors))
