"""`fgvc demo`: the whole job on a generated data set."""

import filecmp
import shutil
import tempfile
from pathlib import Path
from typing import Any, Unpack

from fgvc_fast.data.photo import sample
from fgvc_fast.data.synthetic import make_demo_data
from fgvc_fast.errors import InputError
from fgvc_fast.files import RUN_FILES, claim, claim_folder, replacing
from fgvc_fast.inference.evaluate import evaluate
from fgvc_fast.learner import fine_tune
from fgvc_fast.options import ComputeKeywords
from fgvc_fast.progress import say
from fgvc_fast.training.results import draw_results

_SIGNATURE = "fgvc demo"  # in the picture's metadata, by which it is told from a user's


def run_demo(out: str | Path, *, overwrite: bool = False, **options: Unpack[ComputeKeywords]) -> dict[str, Any]:
    """Draw photos into `out`/data, train a run in `out`, draw its crops there, and give its figures."""
    with claim_folder(out) as folder, claim(folder / "crops.png", own=_is_signed) as picture:
        if not (overwrite or (folder / "data").exists()) and any((folder / name).exists() for name in RUN_FILES):
            raise InputError(f"{folder} holds another run's files. Choose another --out, or add --overwrite.")
        say("Drawing four kinds of bird that differ only in a badge on the wing.")
        table = _draw_data(folder / "data", overwrite)
        recipe: dict[str, Any] = {"preset": "fast", "size": 112, "epochs": 2, "batch_size": 8}
        learn = fine_tune(table, out=folder, overwrite=overwrite, **recipe, **options)
        if learn.interrupted:
            raise KeyboardInterrupt
        figures = evaluate(folder, table, **options)
        with replacing(picture) as partial:
            figure = draw_results(learn, sample(learn.dls.valid.items, 8))
            figure.savefig(partial, format="png", metadata={"Software": _SIGNATURE})
    say(f"The model is in {out}, and {picture} shows where it looks.")
    return figures


def _is_signed(picture: Path) -> bool:
    with open(picture, "rb") as file:
        return f"Software\0{_SIGNATURE}".encode() in file.read(1000)


def _draw_data(folder: Path, overwrite: bool) -> Path:
    """Put the generated set in `folder`, once it is certain that every file in its way may be replaced."""
    with tempfile.TemporaryDirectory() as scratch:
        table = make_demo_data(scratch)
        drawn = {folder / file.relative_to(scratch): file for file in Path(scratch).rglob("*.*")}
        for place, file in drawn.items():
            if place.exists() and not filecmp.cmp(place, file, shallow=False):
                with claim(place, overwrite=overwrite):
                    pass
        for place, file in drawn.items():
            with replacing(place) as partial:
                shutil.copyfile(file, partial)
    return folder / table.name
