"""Loading, prediction and start-up on a CPU, each beside stock fastai or the bare passes. Run it on idle cores.

python tests/benchmarks/cpu_speed.py DATA SECTION...

The sections are relabelled, stock, start_up, batches, crop_share, predictions, dmcfn, index and scale.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from peers import stock_learner, stock_loaders
from PIL import Image
from subsets import rows_of

import fgvc_fast
from fgvc_fast.data.sources import read_source
from fgvc_fast.data.split import choose_valid
from fgvc_fast.heads.discriminant import fit_classifier
from fgvc_fast.nn.build import build_network
from fgvc_fast.options import DataOptions
from fgvc_fast.recipes import make_recipe

SCRATCH = tempfile.TemporaryDirectory()
os.environ["FGVC_CACHE"] = f"{SCRATCH.name}/cache"
RESNET = "resnet18.a1_in1k"


def seconds(work, repeats=1):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def some(data, count):
    """A few rows of two classes, a tenth of them as the test split."""
    paths = rows_of(data).path.sample(count, random_state=0).tolist()
    return pd.DataFrame(
        {"path": paths, "label": np.resize(["a", "b"], count), "split": np.resize(["train"] * 9 + ["test"], count)}
    )


@cache
def large_photos(data):
    """Photos enlarged to 12 megapixels, with sensor-like noise so that the files have a phone's size."""
    table, noise = some(data, 90), np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    os.mkdir(f"{SCRATCH.name}/large")
    for row, path in table.path.items():
        pixels = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000))) + noise
        table.loc[row, "path"] = f"{SCRATCH.name}/large/{row}.jpg"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(table.path[row], quality=90)
    return table


def start_up(_data):
    commands = {"import": ["-c", "import fgvc_fast"], "help": ["-m", "fgvc_fast", "--help"]}
    return {
        name: seconds(lambda words=words: subprocess.run([sys.executable, *words], capture_output=True, check=True), 5)
        for name, words in commands.items()
    }


def batches(data):
    """Training photos a second at 448 pixels, after the first epoch. Stock fastai only resizes; ours also augments."""

    def rate(loader, repeats):
        return len(loader) * loader.bs / seconds(lambda: sum(1 for _ in loader), repeats)

    figures = {}
    for name, table in (("small", data), ("12mp", large_photos(data))):
        ours = fgvc_fast.image_loaders(table, size=224, batch_size=32, device="cpu")
        assert ours.train_ds.cache.side == 448
        figures[name] = rate(ours.train, 3)
        figures[f"{name}_stock"] = rate(stock_loaders(table, 448, workers=2, augment=False).train, 2)
    return figures


def crop_share(data):
    """The share of a training step and of a prediction that is not the backbone's passes, for `fast`."""
    learn = fgvc_fast.fgvc_learner(fgvc_fast.image_loaders(some(data, 24), device="cpu"), "fast", batch_size=8)
    learn.fine_tune(0)
    network, source = learn.network, learn.dls.one_batch()[0].as_subclass(torch.Tensor)
    spent = []
    network.backbone.register_forward_pre_hook(lambda *_: spent.append(-time.perf_counter()))
    network.backbone.register_forward_hook(lambda *_: spent.append(time.perf_counter()))

    def share(training):
        spent.clear()
        began = time.perf_counter()
        with torch.set_grad_enabled(training):
            views = network.train(training).infer(source, True)
            if training:
                network.see_parts(views, network.propose_parts(views))
                network.localiser.loss(views.scores, views.scores.detach() + 1).backward()
        ours = time.perf_counter() - began - sum(spent)
        if training:
            sum(logits.logsumexp(-1).mean() for logits in views.logits.values()).backward()
        return ours / (time.perf_counter() - began)

    return {
        name: float(np.median([share(name == "training") for _ in range(3)])) for name in ("training", "prediction")
    }


@torch.no_grad()
def predictions(data):
    """Photos a second. Large photos: `plain` beside fastai's loop. Small ones: `fast` beside its bare passes."""
    large, small = large_photos(data), some(data, 64)
    fgvc_fast.fine_tune(large, preset="plain", backbone=RESNET, size=224, epochs=0, out=f"{SCRATCH.name}/plain")
    fgvc_fast.fine_tune(small[:16], preset="fast", size=224, epochs=0, out=f"{SCRATCH.name}/fast")
    plain, fast, stock = (
        fgvc_fast.load(f"{SCRATCH.name}/plain"),
        fgvc_fast.load(f"{SCRATCH.name}/fast"),
        stock_learner(large, RESNET, 224, 0),
    )
    net, views = fast.predictor.network.backbone, torch.rand(4, 3, 224, 224)
    return {
        "12mp": len(large) / seconds(lambda: plain.predict(large.path)),
        "12mp_stock": 30 / seconds(lambda: [stock.predict(path) for path in large.path[:30]]),
        "small": len(small) / seconds(lambda: fast.predict(small.path), 2),
        "small_bare": len(small) / seconds(lambda: [net(views) for _ in range(len(small) // 2)], 2),
    }


@torch.no_grad()
def dmcfn(_data):
    """Seconds for eight photos through DMCFN on VGG-16, and through the plain backbone."""
    source, figures = torch.rand(8, 3, 224, 224), {}
    for preset in ("dmcfn", "plain"):
        network = build_network(make_recipe(preset, backbone="vgg16", size=224), 5).eval()
        network.place(torch.device("cpu"))
        figures[preset] = seconds(partial(network.infer, source, preset == "dmcfn"), 5)
    return figures


def index(_data):
    """Reading and splitting a table of 500,000 rows and 10,000 classes. The files exist, and are not opened."""
    folder, rows = Path(SCRATCH.name, "many"), np.arange(500_000)
    folder.mkdir()
    table = pd.DataFrame({"path": [f"{row}.jpg" for row in rows], "label": rows % 10_000})
    for name in table.path:
        (folder / name).touch()
    table.to_csv(folder / "labels.csv", index=False)

    def work():
        found = read_source(folder / "labels.csv", DataOptions()).table
        assert choose_valid(found.assign(unit=found.index), 0.2, 0, barred=np.zeros(len(found), bool)).any()

    return {"seconds": seconds(work)}


def scale(_data):
    """Seconds and peak memory as the photos grow tenfold, then the frozen stage on 500,000 x 384 features."""
    figures, options = {}, {"preset": "fast", "backbone": "test_resnet", "pretrained": False, "size": 96, "epochs": 1}
    for count in (10, 100, 1000):  # the first only warms up
        table = fgvc_fast.make_demo_data(Path(SCRATCH.name, f"{count}"), train=count, test=1, side=96)
        figures[f"{4 * count}_seconds"] = seconds(
            lambda table=table: fgvc_fast.fine_tune(table, out=table.parent / "run", **options)
        )
        figures[f"{4 * count}_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    labels = torch.arange(500_000) % 10_000
    features = torch.randn(500_000, 384)
    features.view(50, 10_000, 384).add_(torch.randn(10_000, 384) / 3)
    figures["frozen_seconds"] = seconds(lambda: fit_classifier(features, labels, 10_000, torch.arange(500_000)))
    return figures | {"frozen_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}


def relabelled(data):
    """Training `fast` at epochs=0 on 300 photos with an empty cache, and again after one label has changed."""
    table, os.environ["FGVC_CACHE"] = (
        rows_of(data).query("split == 'train'")[:300].copy(),
        tempfile.mkdtemp(dir=SCRATCH.name),
    )
    train = partial(
        fgvc_fast.fine_tune, table, preset="fast", size=224, epochs=0, out=f"{SCRATCH.name}/run", overwrite=True
    )
    first = seconds(train)
    table.loc[table.index[0], "label"] = table.label[table.label != table.label.iloc[0]].iloc[0]
    return {"first": first, "again": seconds(train)}


def stock(data):
    """Stock fastai's fine_tune(3) on ResNet-18."""
    learn = stock_learner(data, RESNET, 224, workers=2)
    return {"seconds": seconds(lambda: learn.fine_tune(3)), "accuracy": learn.final_record[-1]}


if __name__ == "__main__":
    for name in sys.argv[2:]:
        figures = globals()[name](sys.argv[1])
        print(name, {key: round(value, 3) for key, value in figures.items() if value is not None}, flush=True)
