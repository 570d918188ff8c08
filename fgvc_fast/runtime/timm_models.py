"""From a backbone's name to timm's network: a name in its registry, `hf-hub:OWNER/REPO`, or `local-dir:FOLDER`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from timm.models._hub import load_model_config_from_path

from fgvc_fast.errors import InputError

_ANY_SIZE: tuple[dict[str, bool], ...] = ({"strict_img_size": False}, {"dynamic_img_size": True})  # Swin's, ViT's
_KEPT = ("input_size", "fixed_input_size", "mean", "std", "license", "classifier", "hf_hub_filename")
_TIMM, _OPEN_CLIP = "config.json", "open_clip_config.json"
_TOWER = {"image_size": 224, "patch_size": 16, "width": 768, "layers": 12, "head_width": 64, "mlp_ratio": 4.0}


class Config(TypedDict):
    """What rebuilds a network from the hub or a folder without either. It is plain JSON and holds no path."""

    architecture: str
    model_args: dict[str, Any]
    pretrained_cfg: dict[str, Any]


def reason(error: Exception) -> str:
    """A library's own words, on one short line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def local_folder(name: str) -> Path | None:
    """The folder that a `local-dir:` name gives."""
    source, _, place = name.partition(":")
    return Path(place).expanduser() if source == "local-dir" else None


def cached_file(repository: str, filename: str) -> str | None:
    """A file of `OWNER/REPO[@REVISION]`, if the Hugging Face cache has it."""
    repository, _, revision = repository.partition("@")
    file = try_to_load_from_cache(repository, filename, revision=revision or None)
    return file if isinstance(file, str) else None


def _timm_config(file: Path) -> Config | None:
    if "architecture" not in json.loads(file.read_bytes()):  # another library's file of the same name
        return None
    cfg, architecture, args = load_model_config_from_path(file.parent)
    if size := args.get("img_size"):
        cfg["input_size"] = [3, size, size] if isinstance(size, int) else [3, *size]
    return Config(architecture=architecture, model_args=args, pretrained_cfg={k: cfg[k] for k in _KEPT if k in cfg})


def _open_clip_config(file: Path) -> Config:
    """open_clip's own ViT as timm's, which reads its weights. The pooled vector is taken before CLIP's projection."""
    content = json.loads(file.read_bytes())
    model, preprocessing = content["model_cfg"], content.get("preprocess_cfg", {})
    tower = _TOWER | model["vision_cfg"]
    if unknown := sorted(key for key in tower.keys() - {*_TOWER, "patch_dropout"} if tower[key] is not None):
        raise ValueError(f"its image tower sets {unknown[0]}; give the tower's timm name, and its file as --weights")
    side = tower["image_size"]
    args = {"img_size": side, "patch_size": tower["patch_size"], "embed_dim": tower["width"], "depth": tower["layers"]}
    args |= {"num_heads": tower["width"] // tower["head_width"], "mlp_ratio": tower["mlp_ratio"]}
    cfg = {"input_size": [3, side, side], "classifier": "head", "hf_hub_filename": "open_clip_pytorch_model.bin"}
    cfg |= {"mean": preprocessing.get("mean", OPENAI_CLIP_MEAN), "std": preprocessing.get("std", OPENAI_CLIP_STD)}
    architecture = "vit_base_patch16_clip_quickgelu_224" if model.get("quick_gelu") else "vit_base_patch16_clip_224"
    return Config(architecture=architecture, model_args=args, pretrained_cfg=cfg)


def _read(file: str | Path | None) -> Config | None:
    if not (file and Path(file).is_file()):
        return None
    return (_timm_config if Path(file).name == _TIMM else _open_clip_config)(Path(file))


def _download(repository: str, filename: str) -> str | None:
    repository, _, revision = repository.partition("@")
    try:
        return hf_hub_download(repository, filename, revision=revision or None)
    except LocalEntryNotFoundError:  # the hub is out of reach, which is not to say that it lacks the file
        raise
    except EntryNotFoundError:
        return None


def resolve(name: str) -> Config | None:
    """The config behind a `hf-hub:` or `local-dir:` name, from the network only if need be. None for other names."""
    (source, _, repository), folder = name.partition(":"), local_folder(name)
    if not folder and source not in ("hf-hub", "hf_hub"):
        return None
    try:
        for find in [lambda _, filename: folder / filename] if folder else [cached_file, _download]:
            if config := _read(find(repository, _TIMM)) or _read(find(repository, _OPEN_CLIP)):
                config["pretrained_cfg"] |= {} if folder else {"hf_hub_id": repository}
                return json.loads(json.dumps(config))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise InputError(f"The backbone {name!r} cannot be read: {reason(error)}") from error
    raise InputError(
        f"The backbone {name!r} has neither timm's {_TIMM} nor {_OPEN_CLIP}. Check --backbone (backbone=)."
    )


def create(name: str, config: Config | None, weights: dict[str, Any] | None = None) -> Any:
    """The network without its classifier, taking any input size if it can.

    `weights` is laid over its pretrained config, and has timm load the weights that this then names.
    """
    args: dict[str, Any] = {**(config["model_args"] if config else {}), "num_classes": 0}

    def attempt(options: dict[str, Any]) -> Any:
        return timm.create_model(
            config["architecture"] if config else name,
            pretrained=weights is not None,
            pretrained_cfg=config["pretrained_cfg"] if config else None,
            pretrained_cfg_overlay=weights,
            checkpoint_path=None,  # so that a config's arguments cannot name one
            **args | options,
        )

    for options in _ANY_SIZE:
        with suppress(TypeError):  # a constructor without that argument
            return attempt(options)
    return attempt({})
