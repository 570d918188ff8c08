"""The call with no settings on a CPU, beside the probe. Run it on idle cores.

python tests/benchmarks/cpu_default.py DATA RUN training accuracy labels_kept prediction

The other sections are probe_accuracy, commands and fast_paths.
`training` writes the run folder RUN and the cache RUN.cache, which the other sections read. DATA has a test split.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext, redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from cpu_speed import SCRATCH, large_photos, seconds
from peers import Probe
from PIL import JpegImagePlugin

import fgvc_fast
from fgvc_fast.data import batches
from fgvc_fast.data.photo import as_photos
from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.sources import read_source
from fgvc_fast.heads.discriminant import fit_classifier
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.options import DataOptions
from fgvc_fast.runtime import onednn
from fgvc_fast.runtime.execution import Execution, executing

HAS_BF16 = torch.cpu._is_avx512_bf16_supported()
PROBE = Probe()


def rows(data, test):
    table = read_source(data, DataOptions()).table
    return table[(table.split == "test") == test]


def folder_of(paths):
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    return folder, [shutil.copy(path, folder / f"{row:04}{Path(path).suffix}") for row, path in enumerate(paths)]


def some_test_photos(data, count):
    return folder_of(rows(data, test=True).path.sample(count, random_state=0))


def in_turns(works, rounds=3):
    """Median seconds of each work. They take turns, so that a busy moment of the machine slows them alike."""
    times = [[seconds(work) for work in works.values()] for _ in range(rounds)]
    return dict(zip(works, np.median(times, 0).tolist(), strict=True))


def under(context, work):
    def run():
        with context:
            return work()

    return run


def without_bf16():
    return mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


def training(data, run):
    """Seconds with an empty cache. The probe learns from the validation photos too."""
    train, fine_tune, said = rows(data, test=False), fgvc_fast.fine_tune, StringIO()
    shutil.rmtree(os.environ["FGVC_CACHE"], ignore_errors=True)
    probe = seconds(lambda: PROBE.fit(train.path, train.label))
    with redirect_stderr(said):
        ours = seconds(lambda: fine_tune(data, out=run, overwrite=True, device="cpu"))
    print(said.getvalue(), file=sys.stderr)
    amount, unit = re.search(r"about ([\d.]+) (s|min|h) in all", said.getvalue()).groups()
    estimate = float(amount) * {"s": 1, "min": 60, "h": 3600}[unit]
    return {"probe_seconds": probe, "seconds": ours, "ratio": ours / probe, "printed_estimate": estimate}


def accuracy(data, run):
    return fgvc_fast.evaluate(run, data, device="cpu")


def probe_accuracy(data, _run):
    train, test = rows(data, test=False), rows(data, test=True)
    if not hasattr(PROBE, "classifier"):
        PROBE.fit(train.path, train.label)
    return {"accuracy": (PROBE.predict(test.path) == test.label).mean()}


def prediction(data, run, count=60, rounds=5):
    """Photos a second on a folder. Where the CPU has bf16: also the probe's in it, and ours with it hidden.

    Each round has other photos, as a user's folders do: the same close calls over and over would sway the audit.
    """
    paths = list(rows(data, test=True).path.sample(count * rounds, random_state=0))
    folders = [folder_of(paths[start::rounds]) for start in range(rounds)]
    model, other = (fgvc_fast.load(run, device="cpu") for _ in range(2))

    def on_each(work, part):
        waiting = iter(folders)
        return lambda: work(next(waiting)[part])

    works = {"probe": on_each(PROBE.features, 1), "predict": on_each(model.predict, 0)}
    if HAS_BF16:
        works["probe_bf16"] = on_each(Probe(half=True).features, 1)
        works["bf16_hidden"] = under(without_bf16(), on_each(other.predict, 0))
    figures = {name: count / spent for name, spent in in_turns(works, rounds).items()}
    return figures | {"ratio": figures["predict"] / figures["probe"]}


def labels_kept(data, run):
    """`predict` on the test photos beside fp32, whose answers `accuracy` has stored."""
    table, model = prepare(data).table, fgvc_fast.load(run, device="cpu")
    test = table[table.split == "test"]
    exact = torch.cat([part.probabilities for part in model.stored_predictions(as_photos(test), "fp32")]).argmax(1)
    labels = model.predict(list(test.path)).label.to_numpy()
    return {
        "kept": (labels == np.array(model.classes)[exact]).mean(),
        "accuracy": (labels == test.label).mean(),
        "gave_way": not model._first_try.inexact,
    }


def commands(data, run, count=90):
    """Seconds in Python and from the shell. After `accuracy`, `eval` and `report` find the features stored."""
    (small, paths), large = some_test_photos(data, count), Path(large_photos(data).path.iloc[0]).parent
    table, page = f"{SCRATCH.name}/found.csv", f"{SCRATCH.name}/report.html"

    def predict(photos):
        words = ["predict", run, photos, "--out", table, "--overwrite"]
        return lambda: fgvc_fast.load(run).predict(photos, out=table, overwrite=True), words

    works = {
        "eval": (partial(fgvc_fast.evaluate, run, data), ["eval", run, data]),
        "report": (
            partial(fgvc_fast.Report, run, data, out=page, overwrite=True),
            ["report", run, data, "--out", page, "--overwrite"],
        ),
        "one_photo": predict(paths[0]),
        f"{count}_small": predict(small),
        f"{count}_of_12mp": predict(large),
    }
    figures = {}
    for name, (work, words) in works.items():
        shell = [sys.executable, "-m", "fgvc_fast", *map(str, words)]
        figures[name] = seconds(work)
        figures[f"{name}_shell"] = seconds(partial(subprocess.run, shell, capture_output=True, check=True))
    return figures


def training_pass(backbone):
    """Forward and backward in bf16, at the object view's size in `fast`."""
    with executing(Execution(torch.bfloat16)):
        backbone(torch.rand(4, 3, 336, 336)).pooled.sum().backward()


def fast_paths(data, run, count=48):
    """How many times as long the work takes with each hand-written path off. Those that this CPU lacks are left out."""
    folder, large = some_test_photos(data, count)[0], large_photos(data).path[:24]
    model, exact = fgvc_fast.load(run, device="cpu"), fgvc_fast.load(run, device="cpu", precision="fp32")
    small, patch, network = partial(model.predict, folder), mock.patch.object, exact.predictor.network
    in_fp32 = partial(exact.predict, folder)
    paths = {
        "token_dropping": (in_fp32, under(patch(network.token_pass, "share", 1), in_fp32)),
        "reduced_decoding": (
            work := partial(model.predict, large),
            under(patch(JpegImagePlugin.JpegImageFile, "draft", lambda *_: None), work),
        ),
        "reading_ahead": (work, under(patch(batches, "prefetched", lambda work, items, **_: map(work, items)), work)),
        "skipped_initialisation": (
            work := partial(fgvc_fast.load, run, device="cpu"),
            under(mock.patch("fgvc_fast.inference.format.SkipInit", nullcontext), work),
        ),
    }
    wide = torch.randn(1300, network.classifier.in_features), torch.arange(1300) % 50, 50, torch.arange(1300)
    paths["span"] = (work := partial(fit_classifier, *wide)), under(patch(torch.Tensor, "is_cpu", False), work)
    paths["int8"] = small, in_fp32
    if HAS_BF16:
        in_bf16 = partial(fgvc_fast.load(run, device="cpu", precision="bf16").predict, folder)
        paths |= {"bf16": (in_bf16, in_fp32), "int8_beside_bf16": (small, in_bf16)}
        work = partial(training_pass, Backbone(model.recipe.backbone))
        paths["bf16_attention"] = work, under(patch(onednn, "_suits_attention", lambda *_: False), work)
    if onednn.linear_gains(torch.float32):
        paths["onednn_linear"] = in_fp32, under(patch(onednn, "linear_gains", lambda _: False), in_fp32)
    timed = {name: in_turns({"on": on, "off": off}) for name, (on, off) in paths.items()}
    return {name: times["off"] / times["on"] for name, times in timed.items()}


if __name__ == "__main__":
    os.environ["FGVC_CACHE"] = f"{sys.argv[2]}.cache"
    for name in sys.argv[3:]:
        figures = globals()[name](*sys.argv[1:3])
        print(name, {key: round(float(value), 3) for key, value in figures.items() if value is not None}, flush=True)
