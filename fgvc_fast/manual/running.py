"""A working folder with data in it, settings that suit a CPU, and ways to run an example."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib_inline.backend_inline import set_matplotlib_formats

import fgvc_fast
from fgvc_fast import cli
from fgvc_fast.errors import InputError

# Settings that a CPU gets through in seconds. TINY is untrained, and serves only to show the machinery.
SMALL = {"preset": "fast", "size": 112, "epochs": 0, "precision": "fp32"}
BIRDS = SMALL | {"find_by": "labels", "raw_size": 140, "size": 84, "parts": 0}  # enough to learn the generated ones
TINY = {"backbone": "test_resnet", "pretrained": False, "size": 96, "batch_size": 8, "precision": "fp32"}

_HOME, _SCRATCH = Path.cwd(), tempfile.TemporaryDirectory()


def begin(data: str | Path | None, **demo: Any) -> str | Path:
    """Move to a working folder, and give the source to train on: `data`, or generated birds if that is empty.

    Generated data gets a temporary folder and cache. Real data gets `runs/manual`, which outlasts the notebook.
    """
    pyplot.switch_backend("inline")
    set_matplotlib_formats("jpeg", pil_kwargs={"quality": 85})
    pd.set_option("display.max_colwidth", None, "display.precision", 3)
    torch.manual_seed(0)
    if not data:
        os.chdir(_SCRATCH.name)
        os.environ["FGVC_CACHE"] = str(Path("cache").resolve())
        return fgvc_fast.make_demo_data("birds", **{"large_badges": True} | demo)
    path, folder = _HOME / Path(str(data).strip()).expanduser(), _HOME / "runs" / "manual"
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    return path if path.exists() else data


def fgvc(arguments: str) -> None:
    """Run the `fgvc` command in this process."""
    assert cli.main(shlex.split(arguments)) == 0


@contextmanager
def refused(pattern: str) -> Iterator[None]:
    """Expect an `InputError` whose message matches `pattern`, and print it."""
    try:
        yield
    except InputError as error:
        assert re.search(pattern, str(error)), error
        print(f"InputError: {error}")
    else:
        raise AssertionError("nothing was refused")


def panels(columns: int, rows: int = 1, side: float = 2.4) -> list[Axes]:
    """The axes of a new figure, in reading order."""
    size = (side * columns, side * rows + 0.3)
    return list(pyplot.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)[1].flat)
