"""How well `unknown` flags what the model was never taught.

    python tests/benchmarks/unknown.py DATA OTHER_PHOTOS "fast size=224 epochs=0"

Trains without every fifth class of DATA, then scores its test split and a folder of something else altogether.
"""

import sys
import tempfile

from accuracy import parse
from sklearn.metrics import roc_auc_score
from subsets import rows_of

import fgvc_fast
from fgvc_fast.inference.evaluate import score

if __name__ == "__main__":
    table = rows_of(sys.argv[1]).assign(trim=0)
    known = ~table.label.isin(sorted(set(table.label))[4::5])
    for run in sys.argv[3:]:
        _, preset, options = parse(f"- {run}")
        with tempfile.TemporaryDirectory() as out:
            fgvc_fast.fine_tune(table.loc[known, ["path", "label", "split"]], preset=preset, out=out, **options)
            model = fgvc_fast.load(out)
        scored = score(model, table.assign(known=known)[table.split == "test"])
        figures = {
            "auroc": roc_auc_score(scored.known, scored.familiarity),
            "known_passed": 1 - scored.unknown[scored.known].mean(),
            "held_out_flagged": scored.unknown[~scored.known].mean(),
            "others_flagged": model.predict(sys.argv[2]).unknown.mean(),
        }
        print(run, {name: round(float(value), 3) for name, value in figures.items()}, flush=True)
