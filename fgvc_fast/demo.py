"""`fgvc demo`: what the crops gain, on generated photos of small objects."""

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
from fgvc_fast.recipes import PRESETS
from fgvc_fast.training.results import draw_results

PHOTOS: dict[str, Any] = {"train": 19, "test": 10, "side": 336, "small_objects": True}
WITH_CROPS: dict[str, Any] = {"preset": "fast", "raw_size": 168, "size": 112, "epochs": 0}
# The same backbone, with about as many tokens in its one view as those two have together.
WITHOUT_CROPS: dict[str, Any] = {"preset": "plain", "backbone": PRESETS["fast"].backbone, "size": 210, "epochs": 0}
_SIGNATURE = "fgvc demo"  # in the picture's metadata, by which it is told from a user's


def run_demo(out: str | Path, *, overwrite: bool = False, **options: Unpack[ComputeKeywords]) -> dict[str, Any]:
    """Draw photos into `out`/data, train a run in `out` and one without crops, and give both accuracies."""
    with claim_folder(out) as folder, claim(folder / "crops.png", own=_is_signed) as picture:
        if not (overwrite or (folder / "data").exists()) and any((folder / name).exists() for name in RUN_FILES):
            raise InputError(f"{folder} holds another run's files. Choose another --out, or add --overwrite.")
        say("Drawing four kinds of small bird that differ only in a badge on the wing, each beside a loud balloon.")
        table = make_demo_data(folder / "data", overwrite=overwrite, **PHOTOS)
        learn = fine_tune(table, out=folder, overwrite=overwrite, **WITH_CROPS, **options)
        say("Training again on the whole photos, at the same cost.")
        fine_tune(table, out=folder / "without_crops", overwrite=overwrite, **WITHOUT_CROPS, **options)
        scoring = options | {"compile": False}
        cropped, whole = (evaluate(run, table, **scoring) for run in (folder, folder / "without_crops"))
        with replacing(picture) as partial:
            figure = draw_results(learn, sample(learn.dls.valid.items, 8), parts=0)
            figure.savefig(partial, format="png", metadata={"Software": _SIGNATURE})
    say(f"The model is in {out}, and {picture} shows where it looks.")
    figures = {"images": cropped["images"]}
    for name, scores in (("accuracy", cropped), ("without_crops", whole)):
        figures |= {name + end: scores[f"accuracy{end}"] for end in ("", "_low", "_high")}
    return figures


def _is_signed(picture: Path) -> bool:
    with open(picture, "rb") as file:
        return f"Software\0{_SIGNATURE}".encode() in file.read(1000)
