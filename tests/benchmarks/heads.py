"""How well the heads do on frozen features: accuracy, calibration, `unknown`, wrong labels and picks.

    python tests/benchmarks/heads.py DATA --unrelated OTHER_PHOTOS
    python tests/benchmarks/heads.py --features cub50.npz --unrelated ships.npz --only unknown relatives
    python tests/benchmarks/heads.py --only speed

An .npz file holds `features`, `labels` and `split`. Heads are fitted on every row outside the test split and scored
on the test split; where there is none, on every third row.
"""

import argparse
import resource
import tempfile
import time

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from fgvc_fast.heads.discriminant import fit_classifier, out_of_fold
from fgvc_fast.heads.picks import pick_next
from fgvc_fast.heads.ranks import lowest_sure_taxon
from fgvc_fast.heads.selection import fit_raw_weight
from fgvc_fast.heads.suspects import rank_suspects
from fgvc_fast.heads.unknown import Unknown

SEEDS = range(5)
CUB_RELATIVES = (9, 23, 25, 27, 29, 30, 31, 33), (11, 24, 26, 32)  # known and new, numbered from 1


def halves(features, labels, split):
    """Training features and class numbers, then the test's."""
    features, labels = torch.as_tensor(features).float(), torch.as_tensor(np.unique(labels, return_inverse=True)[1])
    test = torch.as_tensor(np.asarray(split) == "test")
    if not test.any():
        test = torch.arange(len(labels)) % 3 == 0
    return features[~test], labels[~test], features[test], labels[test]


def chances(x, y, queries, prior=True):
    fitted = fit_classifier(x, y, int(y.max()) + 1, torch.arange(len(y)))
    return F.linear(queries, fitted.weight, fitted.bias + prior * fitted.log_prior).softmax(1)


def mean(values):
    return float(torch.as_tensor(values).float().mean())


def accuracy(x, y, test_x, test_y):
    return mean(chances(x, y, test_x).argmax(1) == test_y)


def draw(labels, count, seed):
    """A mask of `count` rows of each class, or `count[label]`."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    rank = F.one_hot(labels[order]).cumsum(0).gather(1, labels[order, None])[:, 0]
    return (rank <= torch.as_tensor(count).expand(int(labels.max()) + 1)[labels[order]])[order.argsort()]


def classifier(features, labels, split):
    """Accuracy and mean confidence."""
    x, y, test_x, test_y = halves(features, labels, split)
    confidence, predicted = chances(x, y, test_x).max(1)
    return {"accuracy": mean(predicted == test_y), "confidence": mean(confidence)}


def rare(features, labels, split, share=0.05):
    """Confidence and precision of the last class's answers, thinned to `share` (or a fifth of itself, if less)."""
    x, y, test_x, test_y = halves(features, labels, split)
    counts, last, found = y.bincount(), int(y.max()), []
    counts[last] = min(counts[last] // 5, round(int(counts[:last].sum()) * share / (1 - share)))
    test_share = mean(test_y == last)
    weights = torch.where(test_y == last, counts[last] / counts[:last].sum() * (1 - test_share) / test_share, 1)
    for seed in SEEDS:
        kept = draw(y, counts, seed)
        confidence, predicted = chances(x[kept], y[kept], test_x).max(1)
        found.append(
            torch.stack([confidence, test_y == last, torch.ones_like(weights)]) @ (weights * (predicted == last))
        )
    confidence, right, answers = sum(found).tolist()
    answers = answers or float("nan")
    return {
        "share": float(counts[last] / counts.sum()),
        "confidence": confidence / answers,
        "precision": right / answers,
    }


def open_set(x, y, test_x, test_y, known, new, unrelated):
    known, new = torch.as_tensor(known), torch.as_tensor(new)
    rows, head = torch.isin(y, known), Unknown(x.shape[1])
    head.fit(x[rows], y[rows].unique(return_inverse=True)[1], torch.arange(int(rows.sum())))
    scores = {"known": head(test_x[torch.isin(test_y, known)]), "new": head(test_x[torch.isin(test_y, new)])}
    both = torch.cat(list(scores.values()))
    if unrelated is not None:
        scores["unrelated"] = head(torch.as_tensor(unrelated))
    flagged = {f"{name}_flagged": mean(score < head.threshold) for name, score in scores.items()}
    return {"auroc": roc_auc_score(torch.arange(len(both)) < len(scores["known"]), both), **flagged}


def unknown(features, labels, split, unrelated=None):
    """Every fifth class is new."""
    data = halves(features, labels, split)
    classes = data[1].unique()
    return open_set(*data, classes[classes % 5 != 4], classes[4::5], unrelated)


def relatives(features, labels, split, unrelated=None):
    """On CUB: eight close species are known, and four of their relatives new."""
    known, new = (torch.tensor(numbers) - 1 for numbers in CUB_RELATIVES)
    return open_set(*halves(features, labels, split), known, new, unrelated)


def ranks(features, labels, split):
    """On CUB, with a name's last word for its genus: how often each rank answers, and how often it is right."""
    x, y, test_x, test_y = halves(features, labels, split)
    genera = np.unique([name.split("_")[-1].split(".")[-1] for name in np.unique(labels)], return_inverse=True)[1]
    parents = [torch.arange(len(genera)), torch.as_tensor(genera)]
    (rank, taxon), figures = lowest_sure_taxon(chances(x, y, test_x), parents), {}
    for place, name in enumerate(("label", "genus")):
        rows = rank == place
        figures |= {f"{name}_share": mean(rows), f"{name}_right": mean((taxon == parents[place][test_y])[rows])}
    return figures


def few_photos(features, labels, split, draws=20):
    """The mean and the worst share of known photos flagged at five a class, by the number of classes."""
    x, y, test_x, test_y = halves(features, labels, split)
    total, figures = int(y.max()) + 1, {}
    for classes in sorted({2, 3, min(10, total), total}):
        flagged = []
        for seed in range(draws):
            known = torch.randperm(total, generator=torch.Generator().manual_seed(seed))[:classes]
            rows, head = draw(y, 5, seed) & torch.isin(y, known), Unknown(x.shape[1])
            head.fit(x[rows], y[rows].unique(return_inverse=True)[1], torch.arange(int(rows.sum())))
            flagged.append(mean(head(test_x[torch.isin(test_y, known)]) < head.threshold))
        figures |= {f"mean_{classes}": mean(flagged), f"worst_{classes}": max(flagged)}
    return figures


def suspects(features, labels, split):
    """Flip 5% of the labels, then mend those among the first 10% of the suspects."""
    x, y, *test = halves(features, labels, split)
    classes, trials = int(y.max()) + 1, []
    for seed in SEEDS:
        torch.manual_seed(seed)
        flipped, given = torch.randperm(len(y))[: len(y) // 20], y.clone()
        given[flipped] = (y[flipped] + torch.randint_like(flipped, 1, classes)) % classes
        reviewed, mended = rank_suspects(x, given, classes, torch.arange(len(y)))[0][: len(y) // 10], given.clone()
        mended[reviewed] = y[reviewed]
        trials.append((accuracy(x, given, *test), accuracy(x, mended, *test), mean(mended[flipped] == y[flipped])))
    clean, (noisy, mended, found) = accuracy(x, y, *test), np.mean(trials, 0)
    recovered = (mended - noisy) / (clean - noisy)
    return {"clean": clean, "noisy": noisy, "mended": mended, "found": found, "recovered": recovered}


def picks(features, labels, split, rounds=6):
    """From three photos a class, label one more a class each round: picked, or at random.

    `labels_saved` is the share of the added labels that picking does without, to reach the random picks' last score.
    """
    x, y, *test = halves(features, labels, split)
    count, curves = int(y.max()) + 1, np.zeros((2, len(SEEDS), rounds + 1))
    for seed in SEEDS:
        torch.manual_seed(seed)
        for picked in (0, 1):
            labelled = draw(y, 3, seed)
            for step in range(rounds + 1):
                pool = (~labelled).nonzero()[:, 0]
                on_pool, on_test = chances(x[labelled], y[labelled], torch.cat([x[pool], test[0]])).tensor_split(
                    [len(pool)]
                )
                curves[picked, seed, step] = mean(on_test.argmax(1) == test[1])
                order = pick_next(x[pool], on_pool, x[labelled], count) if picked else torch.randperm(len(pool))
                labelled[pool[order[:count]]] = True
    random, chosen = curves.mean(1)
    needed = np.interp(random[-1], np.maximum.accumulate(chosen), range(rounds + 1), right=np.nan)
    wins = int((curves[1, :, -1] > curves[0, :, -1]).sum())
    ends = {
        "start": random[0],
        "random_1": random[1],
        "picked_1": chosen[1],
        "random": random[-1],
        "picked": chosen[-1],
    }
    return ends | {"seeds_won": wins, "labels_saved": 1 - needed / rounds}


def speed(rows, classes, width=384):
    """Seconds for each head on generated features, and the process's peak memory."""
    y, units = torch.arange(rows) % classes, torch.arange(rows)
    x = torch.randn(classes, width).mul(0.3)[y].add_(torch.randn(rows, width))
    pool = x[:100_000]
    steps = {
        "classifier": lambda: fit_classifier(x, y, classes, units),
        "unknown": lambda: Unknown(width).fit(x, y, units),
        "raw_weight": lambda: fit_raw_weight(x, x, y, classes, units),
        "picks": lambda: pick_next(pool, pool[:, :50].softmax(1), x[::2], 100),
        "out_of_fold": lambda: out_of_fold(x, y, classes, units),
        "suspects": lambda: rank_suspects(x, y, classes, units),
    }
    seconds = {}
    for name, step in steps.items():
        start = time.process_time()
        step()
        seconds[name] = time.process_time() - start
    return seconds | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def embed(data, unrelated):
    """The features, labels and split of `data` from a frozen run, and the features of the `unrelated` photos."""
    from subsets import rows_of

    import fgvc_fast

    table = rows_of(data)
    with tempfile.TemporaryDirectory() as out:
        fgvc_fast.fine_tune(data, preset="fast", size=224, epochs=0, out=out)
        model = fgvc_fast.load(out)

    def features(photos):
        return np.stack(model.predict(photos, embeddings=True).embedding)

    return (features(list(table.path)), table.label, table.split), unrelated and features(unrelated)


def show(name, figures):
    print(name, {key: round(float(value), 3) for key, value in figures.items()}, flush=True)


def main():
    trials = {f.__name__: f for f in (classifier, rare, unknown, relatives, ranks, few_photos, suspects, picks)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--features")
    parser.add_argument("--unrelated", help="photos of something else; with --features, their .npz file")
    parser.add_argument(
        "--only", nargs="+", choices=[*trials, "speed"], default=[t for t in trials if t not in ("relatives", "ranks")]
    )
    args = parser.parse_args()
    if args.only == ["speed"]:
        for size in ((1500, 50), (500_000, 10_000)):
            show(f"speed {size}", speed(*size))
        return
    if args.features:
        data = [np.load(args.features)[key] for key in ("features", "labels", "split")]
        unrelated = args.unrelated and np.load(args.unrelated)["features"]
    else:
        data, unrelated = embed(args.data, args.unrelated)
    for name in args.only:
        show(name, trials[name](*data, **({"unrelated": unrelated} if name in ("unknown", "relatives") else {})))


if __name__ == "__main__":
    main()
