"""The run folder: `model.safetensors` and `model.json` hold all that prediction needs, and no pickle, photo or path."""

import json
import os
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fgvc_fast.data.copies import Seen
from fgvc_fast.errors import InputError
from fgvc_fast.files import recover, replacing
from fgvc_fast.heads.bank import Bank
from fgvc_fast.heads.unknown import Unknown
from fgvc_fast.inference import format2
from fgvc_fast.inference.predictor import Predictor
from fgvc_fast.nn.build import build_network
from fgvc_fast.nn.locating import Localiser
from fgvc_fast.nn.network import Choice, Network
from fgvc_fast.recipes import Recipe
from fgvc_fast.runtime.initialisation import SkipInit

FORMAT = 3
WEIGHTS, SETTINGS = "model.safetensors", "model.json"
_NEXT = f".{SETTINGS}.next"  # the settings of weights that are being put in place
_KEYS = (
    *("format", "classes", "recipe", "backbone", "choice", "closeups", "steps", "source_side", "weights_crc32"),
    *("ranks", "history", "tuned", "validation", "run"),
)
_SIDES = range(16, 2 * 2048 + 1)


@dataclass
class Saved:
    """A trained model, as the run folder holds it."""

    predictor: Predictor
    recipe: Recipe
    classes: list[str]
    source_side: int
    fitted: Seen  # the photos that it was trained on
    calibrated: Seen = field(default_factory=Seen)  # validation photos that tuned it, and so cannot score it
    bank: Bank | None = None  # None unless it covers all that the model was taught
    ranks: dict[str, dict[str, str]] = field(default_factory=dict)  # rank -> label -> taxon, lowest first
    history: list[dict[str, Any]] = field(default_factory=list)  # one row an epoch
    tuned: bool = False  # whether the backbone has taken gradient steps
    validation: dict[str, int] | None = None  # how many photos it was scored on at the end, and got right
    run: dict[str, Any] | None = None  # from `fine_tune`: its data and settings, and whether it finished


def describe(network: Network, recipe: Recipe, classes: list[str]) -> dict[str, Any]:
    """The plain settings from which `rebuild` makes the same network."""
    return {
        "classes": classes,
        "recipe": asdict(replace(recipe, backbone=network.backbone.public_name)),
        "backbone": network.backbone.config,
        "choice": network.choice and asdict(network.choice),
        "closeups": network.takes_closeups,
    }


def rebuild(settings: dict[str, Any], localiser: Localiser | None = None) -> Network:
    """The network that `describe` described, without its weights."""
    recipe, classes = Recipe(**settings["recipe"]), len(settings["classes"])
    network = build_network(recipe, classes, localiser=localiser, config=settings["backbone"])
    network.takes_closeups = bool(settings["closeups"])
    if settings["choice"]:
        network.follow(Choice(**settings["choice"]))
    return network


def write(saved: Saved, folder: Path) -> int:
    """Put a model in a folder, and give its weights' checksum. At every moment the old or the new one is whole."""
    tensors = dict(saved.predictor.state_dict())
    for name, seen in (("fitted", saved.fitted), ("calibrated", saved.calibrated)):
        tensors |= {f"{name}.{key}": torch.tensor(array) for key, array in seen.to_arrays().items()}
    tensors |= {f"bank.{key}": value for key, value in (saved.bank._asdict() if saved.bank else {}).items()}
    weights = safetensors.torch.save(
        {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    )
    crc = zlib.crc32(weights)
    content = {
        "format": FORMAT,
        **describe(saved.predictor.network, saved.recipe, saved.classes),
        "steps": ["raw", "object"] if saved.predictor.crops else ["raw"],
        "source_side": saved.source_side,
        "weights_crc32": crc,
        "ranks": saved.ranks,
        "history": saved.history,
        "tuned": saved.tuned,
        "validation": saved.validation,
        "run": saved.run,
    }
    if settings_file(folder).name == _NEXT:  # finish what a kill cut short
        os.replace(folder / _NEXT, folder / SETTINGS)
    with replacing(folder / WEIGHTS, recycle=True) as partial:
        partial.write_bytes(weights)
        with replacing(folder / _NEXT) as settings:
            settings.write_text(json.dumps(content, indent=1), encoding="utf-8")
    os.replace(folder / _NEXT, folder / SETTINGS)
    return crc


def settings_file(folder: Path) -> Path:
    """The settings that go with the folder's weights: `model.json`, unless a kill fell between the two renames."""
    pending, weights = folder / _NEXT, recover(folder / WEIGHTS)
    arrived = pending.is_file() and weights.is_file()
    if arrived and _parse(pending)["weights_crc32"] == zlib.crc32(weights.read_bytes()):
        return pending
    return folder / SETTINGS


def read_settings(folder: Path) -> dict[str, Any]:
    """The content of `model.json`, in today's format, if this release can read it."""
    file = settings_file(folder)
    if not file.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {SETTINGS}. Give the folder that training wrote.")
    return _parse(file)


def _parse(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
        if content["format"] <= FORMAT:
            content = format2.upgrade_settings(content) if content["format"] < FORMAT else content
            Recipe(**content["recipe"])
            if type(content["source_side"]) is not int or content["source_side"] not in _SIDES:
                raise ValueError(f"source_side is {content['source_side']!r:.40}")
            return {key: content[key] for key in _KEYS}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is damaged ({error!s:.200}). Copy the run folder again.") from None
    raise InputError(
        f"{file.parent} has the newer format {content['format']}; this release reads {FORMAT}. Upgrade fgvc_fast."
    )


def _part(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """Take out the tensors whose names start with `name`."""
    return {key.partition(".")[2]: tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")}


def read(folder: str | Path) -> Saved:
    """The model in a run folder, on the CPU."""
    folder = Path(folder).expanduser()
    content, file = read_settings(folder), recover(folder / WEIGHTS)
    if not file.is_file():
        raise InputError(f"{file} is missing. Copy the whole run folder.")
    weights = file.read_bytes()
    if zlib.crc32(weights) != content["weights_crc32"]:
        raise InputError(
            f"{file} is damaged or from another run: {SETTINGS} has another checksum. Copy the run folder again."
        )
    try:
        return _assemble(content, safetensors.torch.load(weights))
    except (TypeError, KeyError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{folder / SETTINGS} is damaged, or does not describe these weights ({reason}).") from None


def _assemble(content: dict[str, Any], tensors: dict[str, Tensor]) -> Saved:
    with SkipInit():
        network, classes, crops = rebuild(content), content["classes"], "object" in content["steps"]
    num_features = network.pooled_width(crops)
    if content["format"] < FORMAT:
        predictor = Predictor(network, crops, format2.ClassMeans(num_features, len(classes)))
        tensors = format2.upgrade_tensors(tensors, len(classes))
    else:
        predictor = Predictor(network, crops, Unknown(num_features))
    fitted, calibrated = (
        Seen.from_arrays({key: value.numpy() for key, value in _part(tensors, name).items()})
        for name in ("fitted", "calibrated")
    )
    bank = _part(tensors, "bank")
    predictor.load_state_dict(tensors)
    return Saved(
        predictor.eval(),
        Recipe(**content["recipe"]),
        classes,
        content["source_side"],
        fitted,
        calibrated,
        Bank(**bank) if bank else None,
        *(content[key] for key in ("ranks", "history", "tuned", "validation", "run")),
    )
