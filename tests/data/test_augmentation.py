"""Order and augmentation derive from the seed, the epoch and the row."""

import shutil

import numpy as np
import pytest
import torch
from helpers import OnEvent, differing, tiny_learner, tiny_run, weights_of

from fgvc_fast import InputError, image_loaders
from fgvc_fast.data.augment import A


def epochs_of(dls, count=2):
    return [torch.cat([source for source, _ in dls.train]) for _ in range(count)]


def test_epochs_differ_and_repeat_by_seed(rows):
    given_split = rows.replace({"split": {"test": "valid"}})
    first, again, other = (epochs_of(image_loaders(given_split, size=64, seed=seed)) for seed in (1, 1, 2))
    assert all(map(torch.equal, first, again)) and not torch.equal(first[0], other[0])
    sums = [set(epoch.sum((1, 2, 3)).round().tolist()) for epoch in first]
    assert len(sums[0] & sums[1]) < len(sums[0]) / 4  # other crops, not only another order


def test_rows_with_the_same_photo_are_augmented_apart(rows, tmp_path):
    for row in range(6):
        rows.loc[row, "path"] = str(shutil.copy(rows.path[0], tmp_path / f"{row}.jpg"))
    photos = image_loaders(rows, size=64).train_ds
    copies = [row for row, photo in enumerate(photos.items) if photo.path.startswith(str(tmp_path))]
    assert len({photos.view(row, 0).pixels.tobytes() for row in copies}) == 6


def test_a_users_compose_reaches_training_and_not_validation(table):
    seen = []
    learn = tiny_learner(table, "plain", augment=A.Compose([A.ToGray(p=1), A.CenterCrop(50, 70)]))
    learn.fine_tune(1, cbs=OnEvent("after_pred", lambda learn: seen.append(learn.x)))
    plain = learn.dls.valid.one_batch()[0]
    assert len(seen) == 4 and all(torch.equal(x[:, 0], x[:, 1]) and x.shape[1:] == plain.shape[1:] for x in seen)
    assert not torch.equal(plain[:, 0], plain[:, 1])


def test_a_compose_that_normalises_is_refused(table):
    with pytest.raises(InputError, match="Leave out Normalize"):
        tiny_learner(table, augment=A.Compose([A.Normalize()])).fine_tune(1)


def test_the_seed_alone_decides_the_weights(table, tmp_path):
    def weights(seed, global_seed):
        torch.manual_seed(global_seed)
        np.random.seed(global_seed)
        out = tmp_path / f"{seed} {global_seed}"
        return weights_of(tiny_run(table, out, mixup=0.4, seed=seed, size=64, find_by="saliency"))

    first = weights(1, 10)
    assert differing(first, weights(1, 11)) == [] and "classifier.weight" in differing(first, weights(2, 10))
