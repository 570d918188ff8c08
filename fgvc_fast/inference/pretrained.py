"""Pretrained backbone weights, by name or from a file, loaded whole or not at all."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from timm.models import load_state_dict

from fgvc_fast.errors import InputError
from fgvc_fast.nn.backbone import Backbone

_HEADS = ("head.", "fc.", "classifier.", "pre_logits.")  # what the adapter removes


def cached_weights(backbone: Backbone) -> str | None:
    """The backbone's published weights, if they are on this machine."""
    repository = backbone.net.pretrained_cfg.get("hf_hub_id")
    file = repository and try_to_load_from_cache(repository, "model.safetensors")
    return file if isinstance(file, str) else None


def weights_file(backbone: Backbone) -> str:
    """The backbone's weights in the Hugging Face cache. The network is used only if they are not there yet."""
    repository = backbone.net.pretrained_cfg.get("hf_hub_id")
    if not repository:
        raise InputError(f"timm names no pretrained weights for {backbone.name!r}. Give a file with --weights.")
    try:
        return cached_weights(backbone) or hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise InputError(
            f"The weights of {backbone.name!r} could not be downloaded ({str(error).strip().splitlines()[0]}). "
            "Connect to the network once, or give a local file with --weights."
        ) from error


def load_pretrained(backbone: Backbone, file: str | Path | None = None) -> None:
    """Fill the backbone from `file`, or from its published weights."""
    file = Path(file or weights_file(backbone)).expanduser()
    if not file.is_file():
        raise InputError(f"The weights file {file} does not exist.")
    wrong = f"{file} does not hold the weights of {backbone.name!r}"
    try:
        state = load_state_dict(str(file))
        convert = getattr(sys.modules[type(backbone.net).__module__], "checkpoint_filter_fn", None)
        state = convert(state, backbone.net) if convert else state
        missing, extra = backbone.net.load_state_dict(state, strict=False)
    except Exception as error:  # each file format and each timm converter fails in its own way
        raise InputError(f"{wrong}: {' '.join(str(error).split())[:200]}") from error
    extra = [name for name in extra if not name.startswith(_HEADS)]
    if missing or extra:
        raise InputError(
            f"{wrong}: {len(missing)} tensors are missing and {len(extra)} extra, such as {[*missing, *extra][0]}."
        )
    backbone.copy_statistics()
