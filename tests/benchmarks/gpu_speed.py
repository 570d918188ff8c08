"""Throughput, latency and memory on one GPU, beside bare backbone passes and stock fastai. Run it alone on the card.

    python tests/benchmarks/gpu_speed.py DATA training inference first_model default_call memory stock_fastai

A section may take options of `fine_tune`, as in "training precision=fp16". DATA is a source with a test split.
"""

import gc
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager

import timm
import torch
from accuracy import parse
from fastai.callback.core import Callback, CancelFitException
from peers import stock_learner

import fgvc_fast

RESNET = {"preset": "paper", "backbone": "resnet50.tv_in1k"}


def clock():
    torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work, repeats):
    times = []
    for _ in range(repeats + 3):
        began = clock()
        work()
        times.append(clock() - began)
    return statistics.median(times[3:])


class Rate(Callback):
    """Photos a second over steps 5 to 25 of a real fit, loading and optimiser included."""

    run_valid = False

    def after_batch(self):
        if self.train_iter == 5:
            self.began = clock()
        if self.train_iter == 25:
            self.value = 20 * len(self.y) / (clock() - self.began)
            raise CancelFitException


def fit_rate(data, **options):
    learn, rate = fgvc_fast.fgvc_learner(fgvc_fast.image_loaders(data, size=448), **options), Rate()
    learn.fit(1, cbs=rate)
    return rate.value


def training(data, **options):
    """ResNet-50 at 448/448/7x224, batch 32."""
    return {"photos_a_second": fit_rate(data, **RESNET | {"batch_size": 32} | options)}


def bare_training(_data, half="float16"):
    """Three eager half-precision channels-last passes of those shapes, with a fused SGD step."""
    net = timm.create_model("resnet50").cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), 1e-4, momentum=0.9, fused=True)
    shapes = [(32, 448), (32, 448), (7 * 32, 224)]
    views = [torch.randn(count, side, side, 3, device="cuda").permute(0, 3, 1, 2) for count, side in shapes]

    def step():
        with torch.autocast("cuda", getattr(torch, half)):
            loss = sum(net(view).logsumexp(1).mean() for view in views)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"photos_a_second": 32 / seconds(step, 8)}


def inference(data, **options):
    """Both passes of a loaded model on views already on the device, and `predict` on files."""
    compute = {name: options.pop(name) for name in ("compile", "graphs") if name in options}
    with tempfile.TemporaryDirectory() as out:
        paths = fgvc_fast.fine_tune(data, epochs=0, out=out, **(options or RESNET)).dls.photos.table.path
        model = fgvc_fast.load(out, **compute)
    side = model.saved.source_side
    pixels = torch.randint(256, (32, side, side, 3), dtype=torch.uint8, device="cuda")
    return {
        "photos_a_second": 32 / seconds(lambda: model(pixels), 20),
        "one_image_ms": 1000 * seconds(lambda: model(pixels[:1]), 50),
        "files_a_second": 960 / seconds(lambda: model.predict(paths[:960]), 1),
    }


@contextmanager
def nothing_cached():
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FGVC_CACHE"] = f"{scratch}/cache"
        yield f"{scratch}/run"
    os.environ.clear()
    os.environ.update(before)


def default_call(data, **options):
    """The whole call of `fine_tune`, with nothing cached but the weights. Name it first to include CUDA's start."""
    fine_tune = fgvc_fast.fine_tune
    with nothing_cached() as out:
        began = time.perf_counter()
        fine_tune(data, out=out, **options)
        return {"seconds": clock() - began, **fgvc_fast.evaluate(out, data)}


def first_model(data):
    """The quickest call to a useful model."""
    return default_call(data, preset="fast", size=224, epochs=0)


def memory(data):
    """The default preset in fp16, with the card capped at a T4's 15 GB."""
    torch.cuda.set_per_process_memory_fraction(15e9 / torch.cuda.mem_get_info()[1])
    with tempfile.TemporaryDirectory() as out:
        learn = fgvc_fast.fine_tune(data, out=out, epochs=1, precision="fp16")
    torch.cuda.set_per_process_memory_fraction(1.0)
    return {"batch_size": learn.dls.train.bs, "accuracy": learn.history[-1]["accuracy"]}


def stock_fastai(data):
    """fastai's `vision_learner` on ConvNeXt-T at 448, `fine_tune(10)`."""
    began = time.perf_counter()
    learn = stock_learner(data, "convnext_tiny.fb_in22k", 448, workers=8).to_fp16()
    learn.fine_tune(10)
    return {"seconds": clock() - began, "accuracy": learn.final_record[-1]}


if __name__ == "__main__":
    for section in sys.argv[2:]:
        _, name, options = parse(f"- {section}")
        figures = globals()[name](sys.argv[1], **options) | {"peak_gb": torch.cuda.max_memory_reserved() / 1e9}
        print(section, {name: round(value, 3) for name, value in figures.items() if value is not None}, flush=True)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
