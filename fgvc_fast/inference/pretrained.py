"""Pretrained backbone weights, by name or from a file. timm loads them; here they are taken whole or not at all."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fgvc_fast.errors import InputError
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.runtime.initialisation import SkipInit
from fgvc_fast.runtime.timm_models import cached_file, create, local_folder, reason


def cached_weights(backbone: Backbone) -> str | None:
    """The file or folder of the backbone's published weights, if they are on this machine."""
    cfg, folder = backbone.net.pretrained_cfg, local_folder(backbone.name)
    if folder:
        return str(folder) if folder.is_dir() else None
    if not cfg.get("hf_hub_id"):
        return None
    published = cfg.get("hf_hub_filename") or "pytorch_model.bin"
    safe = Path(published.replace("pytorch_model", "model")).with_suffix(".safetensors").as_posix()
    return cached_file(cfg["hf_hub_id"], safe) or cached_file(cfg["hf_hub_id"], published)


@contextmanager
def _mismatches() -> Iterator[list[Any]]:
    """Gathers `load_state_dict`'s result for the networks built in this block, which timm would only log."""
    results: list[Any] = []
    thread, log = threading.get_ident(), logging.getLogger("timm")

    def watch(parent: nn.Module, _name: str, _child: nn.Module | None) -> None:
        if threading.get_ident() == thread:
            parent.register_load_state_dict_post_hook(lambda _module, result: results.append(result))

    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with register_module_module_registration_hook(watch):
            yield results
    finally:
        log.setLevel(level)


def _is_spare(net: Any, key: str) -> bool:
    """Whether a tensor belongs to the classifier, or to a branch that the network leaves out, as Inception's second."""
    classifiers = net.pretrained_cfg.get("classifier") or ()
    heads = {"head", *(name.split(".")[0] for name in ([classifiers] if isinstance(classifiers, str) else classifiers))}
    top, _, rest = key.partition(".")
    return top in heads or (bool(rest) and getattr(net, top, False) is None)


def load_pretrained(backbone: Backbone, file: str | Path | None = None) -> None:
    """Fill the backbone from `file`, or from its published weights. The network is used only if they are not cached."""
    cfg, file = backbone.net.pretrained_cfg, file or cached_weights(backbone)
    source: dict[str, Any] = {"num_classes": 1}  # unlike the network's 0, so timm drops the file's classifier
    if file:
        file = Path(file).expanduser()
        if not file.exists():
            raise InputError(f"The weights file {file} does not exist.")
        source |= {"file": str(file), "source": "local-dir" if file.is_dir() else None}
        source |= {"custom_load": file.suffix == ".npz"}
        problem, mend = f"{file} does not hold the weights of {backbone.name!r}", ""
    elif cfg.get("hf_hub_id") or cfg.get("url"):
        problem = f"The weights of {backbone.name!r} could not be downloaded"
        mend = " Connect to the network once, or give a local file with --weights (weights=)."
    else:
        raise InputError(f"timm names no pretrained weights for {backbone.name!r}. Give a file: --weights (weights=).")
    try:
        with torch.random.fork_rng(devices=[]), SkipInit(), _mismatches() as results:
            state = create(backbone.name, backbone.config, source).state_dict()
    except Exception as error:  # each file format, each timm converter and the hub's client fail in their own ways
        raise InputError(f"{problem}: {reason(error).rstrip('.')}.{mend}") from error
    wanted = backbone.net.state_dict()
    missing = [key for result in results[-1:] for key in result.missing_keys if key in wanted]
    extra = [key for result in results[-1:] for key in result.unexpected_keys if not _is_spare(backbone.net, key)]
    if missing or extra:
        raise InputError(
            f"{file or 'The download'} does not hold the weights of {backbone.name!r}: "
            f"{len(missing)} tensors are missing and {len(extra)} extra, such as {[*missing, *extra][0]}."
        )
    backbone.net.load_state_dict({key: state[key] for key in wanted})
    backbone.copy_statistics()
