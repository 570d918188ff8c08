"""Which photos are scored, and the figures against plain references."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import loaded_probabilities, tiny_run, valid_paths
from scipy.stats import binomtest
from sklearn import metrics
from torchvision.ops import box_iou

from fgvc_fast import InputError, evaluate, load
from fgvc_fast.inference.evaluate import FOUND_BOX, share_of, summarise

BOX = ["x0", "y0", "x1", "y1"]


def plain_ece(confidence, correct):
    bins = [(confidence > low / 15) & (confidence <= (low + 1) / 15) for low in range(15)]
    return sum(abs(confidence[inside].sum() - correct[inside].sum()) for inside in bins) / len(correct)


def without_intervals(figures):
    return {name: value for name, value in figures.items() if not name.endswith(("_low", "_high"))}


def plain_pcp(found, true):
    ious = box_iou(*(torch.tensor(boxes.to_numpy(float)) for boxes in (found, true))).diagonal()
    return (ious > 0.5).double().mean().item()


def test_the_figures_follow_from_the_predictions(trained, rows):
    rows = rows.drop([10, 11, 12])  # classes of unequal size
    test = rows[rows.split == "test"]
    found = load(trained.run_folder).predict(test.path)
    confidence = loaded_probabilities(trained.run_folder, test.path).amax(1).numpy()
    figures = evaluate(trained.run_folder, rows)
    interval = binomtest(round(13 * figures["accuracy"]), 13).proportion_ci(method="wilson")
    assert (figures["accuracy_low"], figures["accuracy_high"]) == pytest.approx(interval, abs=1e-6)
    assert without_intervals(figures) == pytest.approx(
        {
            "images": 13,
            "accuracy": metrics.accuracy_score(test.label, found.label),
            "balanced_accuracy": metrics.balanced_accuracy_score(test.label, found.label),
            "top5": 1,
            "ece": plain_ece(confidence, test.label.to_numpy() == found.label.to_numpy()),
            "pcp": plain_pcp(found[BOX], test[BOX]),
        },
        abs=1e-4,
    )


def test_the_summary_of_random_scores_matches_plain_references():
    rng = np.random.default_rng(0)
    label = rng.choice(5, 900, p=[0.5, 0.2, 0.1, 0.1, 0.1])
    predicted = np.where(rng.random(900) < 0.5 + label / 10, label, rng.choice(5, 900))
    confidence, true = np.r_[1, rng.random(899)], rng.random((900, 4)) * 0.4 + [0, 0, 0.6, 0.6]
    scored = pd.DataFrame(
        {"label": label, "confidence": confidence, "correct": label == predicted, "in_top5": label > 0}
    )
    scored[BOX], scored[FOUND_BOX] = true, true + rng.uniform(-0.2, 0.2, (900, 1))
    scored.loc[:99, BOX] = np.nan
    assert without_intervals(summarise(scored.assign(unit=range(900)))) == pytest.approx(
        {
            "images": 900,
            "accuracy": metrics.accuracy_score(label, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(label, predicted),
            "top5": (label > 0).mean(),
            "ece": plain_ece(confidence, label == predicted),
            "pcp": plain_pcp(scored[FOUND_BOX][100:], scored[BOX][100:]),
        }
    )


def test_repeating_photos_does_not_narrow_an_interval():
    hits, units = pd.Series([True] * 30 + [False] * 10), pd.Series(range(40))
    repeated = (column.repeat(5).reset_index(drop=True) for column in (hits, units))
    assert share_of("accuracy", *repeated) == pytest.approx(share_of("accuracy", hits, units))


def test_an_epochs_row_agrees_with_eval_on_the_validation_photos(table, rows, tmp_path):
    trained = tiny_run(table, tmp_path, refit=False)  # a refit replaces the classifier after the last row
    figures = evaluate(trained.run_folder, rows[rows.path.isin(valid_paths(trained))].drop(columns="split"))
    assert [figures["accuracy"], figures["pcp"]] == pytest.approx([trained.history[-1][n] for n in ("accuracy", "pcp")])


def test_fitted_photos_are_left_out_by_content(trained, rows, tmp_path, capsys):
    for number, (path, label) in enumerate(zip(rows.path, rows.label, strict=True)):
        (tmp_path / label).mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / label / f"{number}.jpg")
    figures, fitted = evaluate(trained.run_folder, tmp_path), trained.dls.train.n
    assert figures["images"] == len(rows) - fitted and figures["pcp"] is None
    assert f"left out {fitted} that the model was fitted on" in capsys.readouterr().err


def test_scoring_only_fitted_photos_is_refused(trained, rows):
    fitted = rows[rows.path.isin([photo.path for photo in trained.dls.train.items])]
    with pytest.raises(InputError, match=f"fitted on all {len(fitted)} photos"):
        evaluate(trained.run_folder, fitted)


def test_a_class_new_to_the_model_counts_as_errors_and_is_named(trained, rows, capsys):
    assert evaluate(trained.run_folder, rows.replace("sky", "sea"))["top5"] == 0.75
    assert "count as errors, such as 'sea'" in capsys.readouterr().err
