"""Finding a run folder, on this machine or on the Hugging Face Hub."""

from pathlib import Path

from fgvc_fast.errors import InputError
from fgvc_fast.files import expanded
from fgvc_fast.inference.format import SETTINGS, WEIGHTS

_SCHEME = "hf://"


def local_folder(run: str | Path) -> Path:
    """The folder of a run. Of `hf://user/name` or `hf://user/name@revision`, the model's two files are downloaded."""
    if not (isinstance(run, str) and run.startswith(_SCHEME)):
        return expanded(run)
    from huggingface_hub import hf_hub_download

    name, _, revision = run.removeprefix(_SCHEME).rstrip("/").partition("@")
    try:
        folder = Path(hf_hub_download(name, SETTINGS, revision=revision or None)).parent
        hf_hub_download(name, WEIGHTS, revision=folder.name)  # the same commit, whatever is uploaded meanwhile
    except Exception as error:  # the Hub's client lets through those of its HTTP library, which varies by release
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{run} could not be downloaded ({reason}). Check its name and the network; "
            "a private model needs `hf auth login`."
        ) from None
    return folder
