"""A run's ONNX graphs on real test photos: size, speed on one thread, accuracy, and agreement with `load`.

python tests/benchmarks/deployment.py RUN DATA [--photos N] [--keep FOLDER]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from fgvc_fast import export_onnx, load
from fgvc_fast.data.images import read_view
from fgvc_fast.data.sources import read_source
from fgvc_fast.options import DataOptions

CHECKED = 20  # photos on which the fp32 graph is compared with `load`


def measure(model, files, rows):
    """The graphs take turns, a photo at a time, so that a busy machine slows both alike."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    sessions = {name: onnxruntime.InferenceSession(file, settings) for name, file in files.items()}
    answers, seconds, gaps = {name: [] for name in files}, {name: [] for name in files}, []
    for row in rows.itertuples():
        pixels = read_view(row.path, model.saved.source_side, row.trim).pixels[None]
        for name, session in sessions.items():
            began = time.thread_time()
            answers[name].append(session.run(["probabilities"], {"pixels": pixels})[0][0])
            seconds[name].append(time.thread_time() - began)
        if len(gaps) < CHECKED:
            gaps.append(np.abs(model(torch.tensor(pixels)).probabilities.numpy() - answers["fp32"][-1]).max())
    labels = {name: np.array(model.classes)[np.argmax(found, 1)] for name, found in answers.items()}
    figures = {
        name: {
            "megabytes": round(file.stat().st_size / 1e6, 1),
            "cpu_ms_per_photo": round(1000 * np.mean(seconds[name]), 1),
            "right": int((labels[name] == rows.label.to_numpy()).sum()),
            "same_as_fp32": int((labels[name] == labels["fp32"]).sum()),
        }
        for name, file in files.items()
    }
    return {"photos": len(rows), "largest_probability_difference_from_load": float(max(gaps)), **figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data", help="a source with a test split")
    parser.add_argument("--photos", type=int, default=200)
    parser.add_argument("--keep", type=Path, help="keeps fp32.onnx and int8.onnx between calls")
    given = parser.parse_args()
    model, table = load(given.run, device="cpu", precision="fp32"), read_source(given.data, DataOptions()).table
    rows = table[table.split == "test"].sample(frac=1, random_state=0)[: given.photos]
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: Path(given.keep or scratch, f"{name}.onnx") for name in ("fp32", "int8")}
        for name, file in files.items():
            if not file.exists():
                export_onnx(model, file, int8=name == "int8")
        print(json.dumps(measure(model, files, rows)))


if __name__ == "__main__":
    main()
