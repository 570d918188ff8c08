"""What the commands that take a run share: its model, and the name under which it claims an output."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fgvc_fast.errors import InputError
from fgvc_fast.files import expanded
from fgvc_fast.inference.model import Model, Run, as_model
from fgvc_fast.inference.predicting import fingerprint


def scoring_model(run: Run, compute: Mapping[str, Any]) -> Model:
    """`as_model` for work on stored features, whose one pass is never compiled."""
    if compute.get("compile"):
        raise InputError("--compile (compile=) has no effect here: it is for training and predicting. Leave it out.")
    return as_model(run, compute)


def folder_of(run: Run) -> str | Path | None:
    """The run's folder, if it is known to have one."""
    return run if isinstance(run, str | Path) else getattr(run, "run_folder", None)


def maker_of(kind: str, run: Run, model: Model) -> str:
    """The `maker` of `files.claim`. A run goes by its folder, so that it is the same run after it is trained again."""
    folder = folder_of(run)
    return f"{kind} {os.path.realpath(expanded(folder)) if folder else fingerprint(model)}"


def check_overwrite(out: str | Path | None, overwrite: bool) -> None:
    """Refuse an `out` that is no path, and `overwrite` without one."""
    if out is not None and not (out and isinstance(out, str | os.PathLike)):
        raise InputError(f"--out (out=) is {out!r:.60}. Set it to a path.")
    if overwrite and out is None:
        raise InputError("--overwrite (overwrite=True) is for the file of --out (out=), and none is named.")
