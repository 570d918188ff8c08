"""What a run folder already holds, and whether it belongs to this call."""

import hashlib
import os
import pickle
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from fgvc_fast.callbacks.checkpoint import CHECKPOINT_FORMAT
from fgvc_fast.callbacks.crops import ObjectCrop, PartCrops
from fgvc_fast.data.prepare import Photos
from fgvc_fast.errors import InputError
from fgvc_fast.files import remove
from fgvc_fast.inference.format import SETTINGS, WEIGHTS, read_settings
from fgvc_fast.inference.sheets import write_sheet
from fgvc_fast.options import flag
from fgvc_fast.recipes import Recipe

CHECKPOINT, PROBLEMS = "checkpoint.pt", "problems.csv"
_START_AGAIN = "Choose another --out, or start again with --overwrite (overwrite=True)."


def choose_folder(out: str | Path | None, photos: Photos) -> Path:
    """`out`, or runs/<data name>; never a place among the photos."""
    folder = Path(out or Path("runs") / photos.name).expanduser()
    homes = {
        Path(home).resolve() for home in {*map(os.path.dirname, photos.table.path), *filter(None, [photos.folder])}
    }
    inside = [home for home in (folder.resolve(), *folder.resolve().parents) if home in homes]
    if inside and out:
        raise InputError(
            f"--out {out} is inside the photo folder {inside[-1]}, where nothing is written. Choose a place outside it."
        )
    return inside[-1].parent / folder if inside else folder


def identify(learn: Any, recipe: Recipe, minutes: float | None) -> dict[str, Any]:
    """All that decides a run's result. The photos count by content, so they may move."""
    table = learn.dls.photos.table
    rows = table.loc[table.split != "test", ["digest", "label", "split", "trim"]].to_csv(index=False)
    augment = re.sub(r" at 0x\w+", "", repr(learn.dls.own_augmentation))
    return {
        **asdict(recipe),
        "minutes": minutes,
        "data": hashlib.sha256(rows.encode(errors="replace")).hexdigest(),
        "augment": hashlib.sha256(augment.encode()).hexdigest(),
        "weights": learn.origin,
        "crops": sorted(cb.name for cb in learn.cbs if isinstance(cb, ObjectCrop | PartCrops)),
        "processes": learn.dls.train.ranks,
    }


class RunFolder:
    """One call's view of a run folder."""

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--out {folder} is a file. Give a folder.")
        self.folder, self.identity, self.checkpoint = folder, identity, folder / CHECKPOINT

    def clear(self) -> None:
        """Remove a previous run's files, and nothing else."""
        for name in (SETTINGS, WEIGHTS, CHECKPOINT, PROBLEMS):
            remove(self.folder / name)

    def finished(self) -> bool:
        """Whether this very run has already ended here."""
        if not (self.folder / SETTINGS).exists():
            return False
        run = read_settings(self.folder)["run"]
        if not run:
            raise InputError(f"{self.folder} holds a model saved by `save_run`. {_START_AGAIN}")
        self._check(run["identity"])
        return run["finished"]

    def read_checkpoint(self) -> dict[str, Any] | None:
        """The state to resume from, if there is one."""
        if not self.checkpoint.exists():
            return None
        try:
            saved = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            raise InputError(f"{self.checkpoint} is damaged. {_START_AGAIN}") from None
        if saved["format"] > CHECKPOINT_FORMAT:
            raise InputError(f"{self.checkpoint} is from a newer release. Upgrade fgvc_fast.")
        self._check(saved["identity"])
        return saved

    def list_problems(self, photos: Photos) -> None:
        """Record the skipped and doubtful files. Also shows, before any work, that the folder can be written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if photos.problems:
            write_sheet([pd.DataFrame(photos.problems)], self.folder / PROBLEMS)

    def _check(self, earlier: dict[str, Any]) -> None:
        hashed = {
            "data": "the data (photos, labels or split)",
            "augment": "the augmentation",
            "weights": "the starting weights",
            "crops": "the crop callbacks",
        }
        changes = [
            hashed.get(name)
            or f"{name if name == 'processes' else flag(name)} (was {was}, is now {self.identity.get(name)})"
            for name, was in earlier.items()
            if self.identity.get(name) != was
        ]
        if changes:
            raise InputError(f"{self.folder} holds a run that differs in {', '.join(changes)}. {_START_AGAIN}")
