"""The stage that readies the localiser and the codewords. It remembers both, so a few mended labels move no crop."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace

import torch
from torch import Tensor

from fgvc_fast.data.photo import Photo, as_photos, sample
from fgvc_fast.data.prepare import Photos
from fgvc_fast.data.split import hashed
from fgvc_fast.features.extractor import Extractor
from fgvc_fast.features.store import FeatureStore
from fgvc_fast.nn.backbone import Features
from fgvc_fast.nn.localisers import CAOLM
from fgvc_fast.nn.network import Choice
from fgvc_fast.nn.seeds import salient_cells
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.progress import say
from fgvc_fast.recipes import Recipe
from fgvc_fast.runtime.execution import executing
from fgvc_fast.training.choosing import choice_sample, choose, tell
from fgvc_fast.training.tokens import Stored, finish_tokens

READOUT_PHOTOS = 128
SAME = 0.8  # of a sample's photos and labels, for an earlier choice to hold
_FILED_UNDER = 8  # photos of its sample


def fit_without_choice(extractor: Extractor, network: ThreeBranch, train: Sequence[Photo]) -> None:
    """Fit the localiser to the backbone's own saliency: its readout, or the paper's two modules."""
    localiser, photos = network.localiser, sample(train, READOUT_PHOTOS)
    assert isinstance(localiser, CAOLM)
    maps = Features(*(part.to(extractor.device) for part in extractor.raw_maps(photos, "Finding the objects")))
    localiser.fit(maps, salient_cells(maps.saliency, network.backbone.kind))


def fit_localiser(
    extractor: Extractor, network: ThreeBranch, photos: Photos, recipe: Recipe, *, may_skip: bool, may_recall: bool
) -> Choice | None:
    """Leave the network finding objects, and give the choice that it made, if the recipe leaves one."""
    train = as_photos(photos.table[photos.table.split == "train"])
    if recipe.localiser != "readout" or not extractor.steps.crops:
        fit_without_choice(extractor, network, train)
        return None
    assert network.readout is not None
    hints = sorted((photo.digest, photo.box) for photo in train if photo.has_box and recipe.box_hints)
    asked = recipe.find_by, recipe.box_hints, hints, recipe.raw_size, recipe.sbblock, may_skip, network.settings(True)
    pooling = recipe.codewords, recipe.tuned_blocks
    memory, chosen_on = extractor.store(f"choice {asked} {pooling}", crops=False), choice_sample(train)
    fitted = network.closed_form_parts()
    if may_recall and (made := _recall(memory, chosen_on, photos)):
        say(f"As an earlier run on nearly these photos and labels chose and measured: {tell(made[0])}")
    else:
        trying = replace(extractor, keep_tokens=True) if network.vlad else extractor
        trial = choose(trying, network, train, recipe, photos.typical_side, may_skip)
        say(tell(trial.choice))
        network.readout.load_state_dict(trial.readout)
        network.follow(trial.choice)
        fit_codewords(extractor, network, train)
        made = trial.choice, trial.raw_share, list(fitted.state_dict().values())
        about = {"choice": asdict(trial.choice), "raw_share": trial.raw_share, "photos": _marks(chosen_on)}
        for photo in chosen_on[:_FILED_UNDER]:
            memory.put(photo, [torch.frombuffer(bytearray(json.dumps(about).encode()), dtype=torch.uint8), *made[2]])
    choice, raw_share, state = made
    fitted.load_state_dict(dict(zip(fitted.state_dict(), state, strict=True)))
    network.set_raw_share(raw_share)
    return choice


def fit_codewords(extractor: Extractor, network: ThreeBranch, train: Sequence[Photo]) -> None:
    """Fit any that are unfitted to the tokens of the choice's sample. Its features are finished from those tokens."""
    if not (network.vlad and network.token_pass and extractor.steps.crops) or network.vlad.fitted:
        return
    photos = choice_sample(train)
    seen = Stored(photos, replace(extractor, keep_tokens=True).features(photos, "Finding the parts"))
    with torch.no_grad(), executing(extractor.execution):
        batches = seen.extracted.tokens.split(extractor.batch_size)
        summaries = [network.token_pass.leave(network.backbone, batch.to(extractor.device)) for batch in batches]
    network.vlad.fit(*map(torch.cat, zip(*summaries, strict=True)))
    extractor.remember(*finish_tokens(extractor, seen))


def _marks(photos: Sequence[Photo]) -> dict[str, int]:
    return {photo.digest: hashed(photo.label) for photo in photos}


def _recall(
    memory: FeatureStore, chosen_on: Sequence[Photo], photos: Photos
) -> tuple[Choice, float, list[Tensor]] | None:
    """An earlier run's choice, if it was made on nearly this sample, and on none of today's test photos."""
    now, table = _marks(chosen_on).items(), photos.table
    for photo in chosen_on[: 2 * _FILED_UNDER]:
        if row := memory.get(photo):
            about = json.loads(row[0].numpy().tobytes())
            then = about["photos"]
            splits = table.split[table.digest.isin(list(then))]
            held_out = (splits == "test").any() or (splits == "valid").sum() > 2  # an edit moves up to two
            if not held_out and len(then.items() & now) >= SAME * max(len(then), len(now)):
                return Choice(**about["choice"]), about["raw_share"], row[1:]
    return None
