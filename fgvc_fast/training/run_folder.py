"""What a run folder already holds, and whether it belongs to this call."""

import hashlib
import os
import pickle
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from fgvc_fast.data.prepare import Photos
from fgvc_fast.data.rows import BOX
from fgvc_fast.data.sources import Source
from fgvc_fast.errors import InputError
from fgvc_fast.features.store import checksum
from fgvc_fast.files import recover, remove
from fgvc_fast.inference.format import FORMAT, SETTINGS, WEIGHTS, read_settings, settings_file
from fgvc_fast.inference.sheets import write_sheet
from fgvc_fast.nn.network import Network
from fgvc_fast.options import flag
from fgvc_fast.recipes import PRESETS, Recipe

CHECKPOINT, PROBLEMS = "checkpoint.pt", "problems.csv"
START_AGAIN = "Choose another --out, or start again with --overwrite (overwrite=True)."
_CHECKPOINT_KEYS = {"format", "identity", "plan", "done", "history", "network", "optimizer"}
_NAMES = {
    "data": "the data (photos, labels or split)",
    "augment": "the augmentation",
    "weights": "the starting weights",
    "state": "the starting weights",
    "start": "--start or --replace-classes",
    "crops": "the crop callbacks",
    "callbacks": "the callbacks",
    "functions": "loss_func or opt_func",
    "ranks": "--ranks",
}


def choose_folder(out: str | Path | None, source: Source | Photos) -> Path:
    """`out`, or runs/<data name>; never a place among the photos."""
    folder = Path(out or Path("runs") / source.name).expanduser()
    places = {*map(os.path.dirname, filter(None, source.table.path)), *filter(None, [source.folder])}
    homes = {Path(home).resolve() for home in places}
    inside = [home for home in (folder.resolve(), *folder.resolve().parents) if home in homes]
    if inside and out:
        raise InputError(
            f"--out {out} is inside the photo folder {inside[-1]}, where nothing is written. Choose a place outside it."
        )
    return inside[-1].parent / folder if inside else folder


def data_digest(table: pd.DataFrame, boxes: bool = False) -> str:
    """A name for the photos that a run learns from. They count by content, so they may move."""
    columns = ["digest", "label", "split", "trim", *(BOX if boxes else [])]
    rows = table.loc[table.split != "test", columns].to_csv(index=False)
    return hashlib.sha256(rows.encode(errors="replace")).hexdigest()


def trained_state(network: Network) -> str:
    """A name for the weights that any gradient step or fitted head changes."""
    parts = [*network.pretrained_parts(), network.deciding_classifier(crops=True)]
    return checksum(weight for part in parts for weight in part.parameters())


def _model_files(folder: Path) -> list[Path]:
    return [file for file in (settings_file(folder), recover(folder / WEIGHTS)) if file.exists()]


def check_replaceable(folder: Path, overwrite: bool, own_crc32: int | None) -> None:
    """Refuse a folder with a run's files, unless they are the caller's own model."""
    taken = _model_files(folder) or [file for file in [recover(folder / CHECKPOINT)] if file.exists()]
    if taken and not overwrite and not (own_crc32 and read_settings(folder)["weights_crc32"] == own_crc32):
        raise InputError(f"{folder} holds another run's {taken[0].name}. {START_AGAIN}")


class RunFolder:
    """A run folder as a call finds it. With `overwrite`, files that cannot be read count as another run's."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder, self.overwrite, self.checkpoint_file = folder, overwrite, folder / CHECKPOINT
        files = _model_files(folder)  # beside a checkpoint, weights alone are what a kill left of a first save
        self.has_model = settings_file(folder) in files or bool(files and not recover(self.checkpoint_file).exists())
        self.run: dict[str, Any] | None = None  # how its model came about
        try:
            self.run = self._read_run()
        except InputError:
            if not overwrite:
                raise

    def _read_run(self) -> dict[str, Any] | None:
        if not self.has_model:
            return None
        if not settings_file(self.folder).exists():
            raise InputError(f"{self.folder} holds a {WEIGHTS} without a {SETTINGS}, so of no run. {START_AGAIN}")
        return read_settings(self.folder)["run"]

    def read_checkpoint(self, *, lazily: bool = False) -> dict[str, Any] | None:
        """The checkpoint, whichever call it belongs to. `lazily` leaves its tensors on the disk."""
        file = recover(self.checkpoint_file)
        if not file.exists():
            return None
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True, mmap=lazily)
        except (RuntimeError, OSError, EOFError, LookupError, ValueError, pickle.UnpicklingError):
            saved = None
        if not isinstance(saved, dict) or not saved.keys() >= _CHECKPOINT_KEYS:
            if self.overwrite:
                return None
            raise InputError(f"{self.checkpoint_file} is damaged, or another program's. {START_AGAIN}")
        if saved["format"] > FORMAT and not self.overwrite:
            raise InputError(f"{self.checkpoint_file} is from a newer release. Upgrade fgvc_fast.")
        return saved

    def earlier_identity(self) -> dict[str, Any] | None:
        """The identity of the latest call here: an unfinished one's, else the model's."""
        earlier = None if self.overwrite else self.read_checkpoint(lazily=True) or self.run
        return earlier and earlier["identity"]

    def suited_recipe(self) -> Recipe | None:
        """The recipe that an earlier call without a preset began from, and that holds on any device."""
        identity = self.earlier_identity()
        if not identity:
            return None
        return PRESETS["best"] if "suited" not in identity else identity["suited"] and Recipe(**identity["suited"])

    def later_fields(self) -> dict[str, Any]:
        """The recipe fields that are newer than the run here, at the values that it had in effect."""
        identity = self.earlier_identity()
        return {name: value for name, value in asdict(Recipe()).items() if identity and name not in identity}

    def is_finished(self, identity: dict[str, Any]) -> bool:
        """Whether this very call has already ended here."""
        ended = self.run and self.run["finished"] and not self.overwrite
        return bool(ended and self.run and not differences(self.run["identity"], identity))

    def holds_own_model(self, identity: dict[str, Any]) -> bool:
        """Whether the model here is only what an earlier try of this call left."""
        unfinished = self.run and not self.run["finished"]
        return bool(unfinished and self.run and not differences(self.run["identity"], identity, resuming=True))

    def resumable(self, identity: dict[str, Any]) -> dict[str, Any] | None:
        """This call's checkpoint, if there is one. Another run's files are refused, unless they are to be replaced."""
        saved = self.read_checkpoint()
        own = saved and not differences(saved["identity"], identity, resuming=True)
        replacing_a_model = self.has_model and not self.holds_own_model(identity)
        if own and (replacing_a_model or not self.overwrite):  # a stopped --overwrite goes on too
            return saved
        if self.overwrite:
            return None
        if self.has_model and not self.run:
            raise InputError(f"{self.folder} holds a model saved by `save_run`. {START_AGAIN}")
        for earlier in filter(None, (self.run, saved)):
            if changes := differences(earlier["identity"], identity, resuming=not earlier.get("finished")):
                raise InputError(f"{self.folder} holds a run that differs in {', '.join(changes)}. {START_AGAIN}")
        return None

    def list_problems(self, photos: Photos) -> Path | None:
        """Record the skipped and doubtful files, unless the folder has such a file of its own. Gives the place.

        A run folder may be published, so each file is named from the data's own folder down.
        """
        file, frame = self.folder / PROBLEMS, pd.DataFrame(photos.problems)
        paths = [path for path in (*photos.table.path, *frame.get("path", ())) if os.path.isabs(path)]
        with suppress(ValueError):  # none, or on several drives
            above = os.path.join(os.path.commonpath([*map(os.path.dirname, paths)]), "")
            frame = frame.map(lambda text: re.sub(rf"(?<!\S){re.escape(above)}", "", text))
        if file.exists() and not file.read_text("utf-8-sig", "replace").startswith("path,reason"):
            return None
        remove(file) if frame.empty else write_sheet([frame], file)
        return file


def differences(earlier: dict[str, Any], now: dict[str, Any], resuming: bool = False) -> list[str]:
    """In what an earlier call differs. A run may resume with other callbacks, such as without one that stopped it."""
    ignored = {"suited", *(["callbacks"] if resuming else [])}
    changes = [
        _NAMES.get(name) or f"{name if name == 'processes' else flag(name)} (was {was}, is now {now.get(name)})"
        for name, was in (asdict(Recipe()) | earlier).items()
        if name not in ignored and now.get(name) != was
    ]
    return list(dict.fromkeys(changes))
