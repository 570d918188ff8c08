"""Two checks of a run on real photos: ONNX against `load`, and the search for wrong labels against known flips.

python tests/benchmarks/deployment.py RUN DATA [--only onnx|labels] [--features FILE]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from fgvc_fast import export_onnx, load
from fgvc_fast.data.images import read_view
from fgvc_fast.data.prepare import prepare
from fgvc_fast.report.passes import pooled_features
from fgvc_fast.report.suspects import rank_labels, untuned_backbone

PHOTOS, FLIPPED_SHARE, SEEDS = 200, 0.05, 5


def onnx_agreement(model, table):
    """Compare onnxruntime with `load` on the same source views."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, file := Path(folder) / "model.onnx")
        session = onnxruntime.InferenceSession(file, settings)
    rows, side, pairs = table.sample(min(PHOTOS, len(table)), random_state=0), model.saved.source_side, []
    for _, views, expected in model.batches(rows.itertuples(), lambda row: read_view(row.path, side, row.trim)):
        actual = session.run(["probabilities", "box"], {"pixels": np.stack([view.pixels for view in views])})
        pairs.append((*actual, expected.probabilities.numpy(), expected.box.numpy()))
    probabilities, boxes, their_probabilities, their_boxes = map(np.concatenate, zip(*pairs, strict=True))
    return {
        "photos": len(rows),
        "same_labels": int((probabilities.argmax(1) == their_probabilities.argmax(1)).sum()),
        "same_boxes": int((np.abs(boxes - their_boxes).max(1) < 1e-6).sum()),
        "largest_probability_difference": float(np.abs(probabilities - their_probabilities).max()),
    }


def flips_found(features, labels):
    """For each seed, the share of randomly flipped labels that are among as many top suspects."""
    classes, true = np.unique(labels, return_inverse=True)
    count, shares = round(FLIPPED_SHARE * len(true)), []
    for random in map(np.random.default_rng, range(SEEDS)):
        noisy, flipped = true.copy(), random.choice(len(true), count, replace=False)
        noisy[flipped] = (true[flipped] + random.integers(1, len(classes), count)) % len(classes)
        shares.append(round(float(np.isin(flipped, rank_labels(features, classes[noisy]).index[:count]).mean()), 3))
    return {"photos": len(true), "flipped": count, "found": shares}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data", help="a source with a test split")
    parser.add_argument("--only", choices=("onnx", "labels"))
    parser.add_argument("--features", type=Path, help="keeps the frozen features and their labels between calls")
    given = parser.parse_args()
    model = load(given.run, device="cpu")
    table = prepare(given.data, side=model.saved.source_side, make_split=False).table
    test, train = table[table.split == "test"], table[table.split != "test"]
    if given.only != "labels":
        print(json.dumps(onnx_agreement(model, test)), flush=True)
    if given.only != "onnx":
        if given.features and given.features.exists():
            features, labels = torch.load(given.features)
        else:
            backbone = untuned_backbone(model) or parser.error("the backbone's pretrained weights are not cached")
            features, labels = pooled_features(model, backbone, train), train.label.tolist()
            if given.features:
                torch.save((features, labels), given.features)
        print(json.dumps(flips_found(features, labels)))


if __name__ == "__main__":
    main()
