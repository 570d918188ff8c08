"""Augmentation of source views. This is the only module that imports albumentations."""

import copy
import os
import threading
from typing import TypeAlias

import cv2
import numpy as np

from fgvc_fast.errors import InputError

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or its import asks the network for a newer version
import albumentations as A

Compose: TypeAlias = A.Compose


def default_augmentation(side: int, min_crop: float) -> Compose:
    """Flips, and crops that keep at least `min_crop` of the area. Colours stay, since they often are the class."""
    crops = [A.RandomResizedCrop((side, side), scale=(min_crop, 1))] if min_crop < 1 else []
    return Compose([*crops, A.HorizontalFlip()])


def check_augmentation(augment: object) -> Compose | None:
    """A user's `augment` as a `Compose`. One albumentations transform, or a list of them, will do."""
    if augment is None or isinstance(augment, A.Compose):
        return augment
    steps = list(augment) if isinstance(augment, list | tuple) else [augment]
    for step in steps:
        if not isinstance(step, A.BasicTransform | A.BaseCompose):
            raise InputError(
                f"augment= takes albumentations transforms, not a {type(step).__name__}. In place of fastai's "
                "aug_transforms(), give A.Compose([A.HorizontalFlip(), A.Affine(rotate=(-10, 10))])."
            )
    return Compose(steps)


class SeededAugmentation:
    """Applies a `Compose` as a pure function of a view and a seed, from any number of threads."""

    def __init__(self, compose: Compose) -> None:
        self.compose, self._threads = compose, threading.local()

    def __reduce__(self) -> tuple:
        return SeededAugmentation, (self.compose,)

    def __call__(self, pixels: np.ndarray, seed: int) -> np.ndarray:
        if not hasattr(self._threads, "compose"):
            self._threads.compose = copy.deepcopy(self.compose)
        self._threads.compose.set_random_seed(seed)
        result = self._threads.compose(image=pixels)["image"]
        if not isinstance(result, np.ndarray) or result.dtype != np.uint8 or result.shape[2:] != (3,):
            raise InputError(
                "`augment` must give 8-bit RGB arrays. Leave out Normalize, ToFloat and ToTensorV2: "
                "the backbone normalises its own input."
            )
        return result if result.shape == pixels.shape else cv2.resize(result, pixels.shape[:2])
