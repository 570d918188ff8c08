"""The run folder: `model.safetensors` and `model.json` hold all that prediction needs, and no pickle, photo or path."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fgvc_fast.errors import InputError
from fgvc_fast.files import replacing
from fgvc_fast.inference.predictor import Predictor
from fgvc_fast.nn.build import build_network
from fgvc_fast.recipes import Recipe

FORMAT = 2
WEIGHTS, SETTINGS = "model.safetensors", "model.json"
_KEYS = ("classes", "recipe", "steps", "source_side", "weights_crc32", "history", "tuned", "run")


@dataclass
class Saved:
    """A trained model, as the run folder holds it."""

    predictor: Predictor
    recipe: Recipe
    classes: list[str]
    source_side: int
    fitted: set[str]  # the SHA-256 of each photo it was trained on
    history: list[dict[str, Any]]  # one row an epoch
    tuned: bool  # whether the backbone has taken gradient steps
    run: dict[str, Any] | None = None  # from `fine_tune`: its data and settings, and whether it finished


def write(saved: Saved, folder: str | Path) -> None:
    """Write both files in full, then put them in place."""
    tensors = {name: value.detach().cpu().contiguous() for name, value in saved.predictor.state_dict().items()}
    tensors["fitted"] = torch.from_numpy(np.frombuffer(bytearray.fromhex("".join(sorted(saved.fitted))), np.uint8))
    weights = safetensors.torch.save(tensors)
    content = {
        "format": FORMAT,
        "classes": saved.classes,
        "recipe": asdict(saved.recipe),
        "steps": ["raw", "object"] if saved.predictor.crops else ["raw"],
        "source_side": saved.source_side,
        "weights_crc32": zlib.crc32(weights),
        "history": saved.history,
        "tuned": saved.tuned,
        "run": saved.run,
    }
    with replacing(Path(folder) / SETTINGS) as settings_file:
        settings_file.write_text(json.dumps(content, indent=1), encoding="utf-8")
        with replacing(Path(folder) / WEIGHTS) as weights_file:
            weights_file.write_bytes(weights)


def read_settings(folder: str | Path) -> dict[str, Any]:
    """The content of `model.json`, with its recipe as a `Recipe`, if this release can read it."""
    file = Path(folder) / SETTINGS
    if not file.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {SETTINGS}. Give the folder that training wrote.")
    try:
        content = json.loads(file.read_bytes())
        if content["format"] <= FORMAT:
            return {key: content[key] for key in _KEYS} | {"recipe": Recipe(**content["recipe"])}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error}). Copy the run folder again.") from None
    raise InputError(
        f"{folder} has the newer format {content['format']}; this release reads {FORMAT}. Upgrade fgvc_fast."
    )


def read(folder: str | Path) -> Saved:
    """The model in a run folder, on the CPU."""
    folder = Path(folder).expanduser()
    content, weights = read_settings(folder), folder / WEIGHTS
    if not weights.is_file():
        raise InputError(f"{weights} is missing. Copy the whole run folder.")
    if zlib.crc32(weights.read_bytes()) != content["weights_crc32"]:
        raise InputError(
            f"{weights} is damaged or from another run: {SETTINGS} has another checksum. Copy the run folder again."
        )
    tensors = safetensors.torch.load_file(weights)
    digests = tensors.pop("fitted").numpy().tobytes().hex(" ", 32).split()
    try:
        recipe, classes = content["recipe"], content["classes"]
        predictor = Predictor(build_network(recipe, len(classes)), "object" in content["steps"]).eval()
        predictor.load_state_dict(tensors)
        return Saved(
            predictor,
            recipe,
            classes,
            content["source_side"],
            set(digests),
            content["history"],
            content["tuned"],
            content["run"],
        )
    except (TypeError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{folder / SETTINGS} is damaged, or does not describe these weights ({reason}).") from None
