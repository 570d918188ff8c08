"""From a learner to the saved format, and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgvc_fast.callbacks.crops import ObjectCrop
from fgvc_fast.errors import InputError
from fgvc_fast.inference.format import Saved
from fgvc_fast.inference.predictor import Predictor
from fgvc_fast.nn.boxes import to_source
from fgvc_fast.nn.network import Network
from fgvc_fast.progress import say
from fgvc_fast.training.passes import collect, sample

DESCRIBED_PHOTOS = 1000  # training photos from which the classes' means are taken, for `unknown`


def check_rebuildable(learn: Any) -> None:
    """Refuse a learner whose predictions depend on a step that `load` would not have."""
    foreign = [cb for cb in learn.cbs if not cb.__module__.startswith(("fgvc_fast", "fastai"))]
    custom = [cb for cb in foreign if isinstance(cb, ObjectCrop)]
    suspects = [cb for cb in foreign if any(hasattr(type(cb), event) for event in ("before_batch", "after_pred"))]
    suspects += [step for step in learn.dls.valid.after_batch.fs if step.name != "noop"]
    if suspects and not custom:
        items = learn.dls.valid.items[:4]
        actual, _ = learn.get_preds(dl=learn.dls.test_dl(items))
        with torch.no_grad():
            source = to_source(
                torch.from_numpy(np.stack([learn.dls.valid_ds.pixels(row, 0) for row in range(len(items))]))
            )
            expected = learn.network.output(learn.network.infer(source.to(learn.dls.device), learn.crops)).softmax(1)
        tolerance = 0.02 if learn.execution(False).half else 1e-4
        custom = (
            []
            if actual.shape == expected.shape and torch.allclose(actual, expected.cpu(), atol=tolerance)
            else suspects
        )
    if custom:
        raise InputError(
            f"{', '.join(type(step).__name__ for step in custom)} changes predictions, and `load` cannot rebuild it. "
            "Remove it before saving a run folder, or keep the whole learner with `learn.export`."
        )


def to_saved(
    learn: Any,
    held_out: Tensor,
    *,
    frozen: tuple[Tensor, Tensor] | None = None,
    most_photos: int = DESCRIBED_PHOTOS,
    run: dict | None = None,
) -> Saved:
    """Learn what the classes look like, from `frozen` features if they are still current, and what passes for known.

    `held_out` holds the validation photos' embeddings, from `calibrate`.
    """
    network, classes = learn.network, list(learn.dls.vocab)
    items = sample(learn.dls.train.items, max(most_photos, 3 * len(classes)))
    _, embed = network.probes(learn.crops)[-1]
    embeddings, labels = frozen or collect(learn, items, embed, "Describing the classes", quick=True)
    predictor = Predictor(network, learn.crops)
    predictor.familiarity.fit(embeddings, labels, held_out)
    return Saved(
        predictor, learn.recipe, classes, learn.dls.valid_ds.cache.side, learn.fitted, learn.history, learn.tuned, run
    )


def validate_on_unseen(dls: Any, fitted: set[str]) -> None:
    """Leave out of validation the photos that the starting model was fitted on, which would flatter its calibration."""
    table = dls.photos.table
    seen = set(table.path[table.digest.isin(fitted)])
    unseen = [photo for photo in dls.valid.items if photo.path not in seen]
    if len(unseen) < dls.valid.n:
        fate = "they are left out of validation" if unseen else "its accuracy and confidence will look too high"
        say(f"The --start model was fitted on {dls.valid.n - len(unseen):,} of the validation photos, so {fate}.")
        dls.valid = dls.test_dl(unseen or dls.valid.items, with_labels=True)


def adopt(network: Network, classes: list[str], saved: Saved) -> None:
    """Give a network a saved model's weights. Classes that both know keep their rows; new ones stay random."""
    if saved.recipe.backbone != network.backbone.name:
        raise InputError(
            f"--start holds a {saved.recipe.backbone}, not a {network.backbone.name}. Drop --backbone and --preset."
        )
    network.backbone.net.load_state_dict(saved.predictor.network.backbone.net.state_dict())
    network.backbone.copy_statistics()
    old, state = saved.predictor.network, network.state_dict()
    index = {label: row for row, label in enumerate(saved.classes)}
    new_rows = [row for row, label in enumerate(classes) if label in index]
    old_rows = [index[classes[row]] for row in new_rows]
    by_class = {name for name, layer in old.named_modules() if layer in old.classifiers()}
    for name, value in old.state_dict().items():
        if name.rpartition(".")[0] in by_class and name in state and state[name].shape[1:] == value.shape[1:]:
            state[name][new_rows] = value[old_rows]
        elif name in state and state[name].shape == value.shape:
            state[name].copy_(value)
