"""Train a list of recipes and print their table.

    python tests/benchmarks/accuracy.py --data FOLDER "cub50 best seed=1" "ships/train.csv plain size=224"
    python tests/benchmarks/accuracy.py --data FOLDER @tests/benchmarks/lists/headline.txt --jobs 4

A run is a source under FOLDER, a preset (or `default`), and options of `fine_tune`. One more option is the
benchmark's own: `subset=` names functions in subsets.py, joined by "+". Scores are from the last epoch,
on the test split, or on the validation split where there is none. With --tune they are from 30% of the training
split, and no test photo is used.
"""

import argparse
import ast
import gc
import json
import multiprocessing
import re
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path

import pandas as pd
import subsets
import torch

import fgvc_fast


def parse(run):
    data, preset, *pairs = run.split()
    options = dict(pair.split("=") for pair in pairs)
    for name, value in options.items():
        with suppress(ValueError, SyntaxError):
            options[name] = ast.literal_eval(value)
    return data, preset, options


def measure(run, folder, tune):
    data, preset, options = parse(run)
    data, changes = str(Path(folder, data)), ["tuning_slice"] * tune + options.pop("subset", "").split("+")
    with tempfile.TemporaryDirectory() as out, redirect_stderr(StringIO()):
        if any(changes):
            data = subsets.apply("+".join(filter(None, changes)), data, folder)
        began = time.monotonic()
        learn = fgvc_fast.fine_tune(data, preset=None if preset == "default" else preset, out=out, **options)
        history, seconds, choice = learn.history, time.monotonic() - began, learn.network.choice
        del learn
        figures = fgvc_fast.evaluate(out, data)
    gc.collect()
    torch.cuda.empty_cache()
    way = choice and f"{choice.way} {choice.raw_side}"
    return {"run": run, **figures, "way": way, "seconds": seconds, "history": history}


def table(results):
    frame = pd.DataFrame(results).set_index("run")
    shown = (
        frame[["accuracy", "accuracy_low", "accuracy_high", "balanced_accuracy", "pcp", "ece"]].astype(float) * 100
    ).round(1)
    last = frame.history.map(
        lambda rows: " ".join(f"{k}={v:.3f}" for k, v in rows[-1].items() if isinstance(v, float)) if rows else ""
    )
    return shown.assign(
        photos=frame.images, way=frame.way, seconds=frame.seconds.round(), last_validation=last
    ).to_string()


def over_seeds(results):
    """The mean and range of runs that differ only in their seed."""
    frame = pd.DataFrame(results)
    runs = (frame[["accuracy", "pcp"]].astype(float) * 100).groupby(
        frame.run.map(lambda run: re.sub(r" seed=\d+", "", run))
    )
    return runs.agg(["mean", "min", "max"]).assign(seeds=runs.size())[runs.size() > 1].round(1)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, fromfile_prefix_chars="@"
    )
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--data", default=".")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; their seconds then mean little")
    parser.add_argument("--log", type=Path, help="append each result, with its epochs, as a line of JSON")
    given = parser.parse_args()
    runs, results = [run for run in given.runs if run.strip() and not run.startswith("#")], []
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        started = {pool.submit(measure, run, given.data, given.tune): run for run in runs}
        for future in as_completed(started):
            if error := future.exception():
                print(f"FAILED {started[future]}\n{''.join(traceback.format_exception(error))}", flush=True)
                continue
            results.append(future.result())
            if given.log:
                with given.log.open("a") as log:
                    print(json.dumps(results[-1]), file=log)
    print(table(sorted(results, key=lambda result: runs.index(result["run"]))))
    if len(means := over_seeds(results)):
        print(means.to_string())
    return len(results) != len(runs)


if __name__ == "__main__":
    raise SystemExit(main())
