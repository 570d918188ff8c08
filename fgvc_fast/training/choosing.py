"""Choosing how to find the object, by how well each way's crops classify training photos out of fold."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fgvc_fast.data.photo import Photo, sample
from fgvc_fast.data.split import hashed
from fgvc_fast.errors import InputError
from fgvc_fast.features.extractor import Extractor
from fgvc_fast.heads.calibration import with_interval
from fgvc_fast.heads.discriminant import OutOfFold, out_of_fold
from fgvc_fast.heads.selection import clearly_better, fit_raw_weight
from fgvc_fast.nn.backbone import Features
from fgvc_fast.nn.boxes import box_sides
from fgvc_fast.nn.network import Choice
from fgvc_fast.nn.seeds import fit_to_boxes, fit_to_labels, salient_cells
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.recipes import Recipe

PHOTOS, CLASSES = 240, 20  # the sample: enough photos of each class for its labels to point somewhere
HINTS = 64  # boxes that are used, at most
UNBEATABLE = 0.97  # no other way could be clearly better than this
SMALL = 0.3  # of the photo's side; with a quarter of the objects below it, a random crop of the photo is unsafe
FEW_CELLS = 2.5  # a side: an object that the raw view barely shows
LARGEST_RAW_SIDE = 448
_WAYS = {"saliency": "by saliency", "labels": "by what the labels are about", "boxes": "from the box hints"}


@dataclass(frozen=True)
class Trial:
    """One way of finding the object, and how the sample fares with it."""

    choice: Choice
    readout: dict[str, Tensor]
    raw_share: float
    blended: OutOfFold
    crop_alone: OutOfFold
    box_side: float  # the median

    @property
    def accuracy(self) -> float:
        """Of the blend; 0 if no photo could be judged."""
        return self.choice.accuracy or 0


def choice_sample(photos: Sequence[Photo]) -> Sequence[Photo]:
    """`PHOTOS` photos of `CLASSES` classes, or of as many more as it takes."""
    by_class: dict[str, list[Photo]] = {}
    for photo in photos:
        by_class.setdefault(photo.label, []).append(photo)
    pool: list[Photo] = []
    for count, label in enumerate(sorted(by_class, key=hashed)):
        if count >= CLASSES and len(pool) >= PHOTOS:
            break
        pool += by_class[label]
    return sorted(sample(pool, PHOTOS), key=lambda photo: photo.digest)


class _Trials:
    """Tries ways on one sample. Each trial leaves the network following it."""

    def __init__(self, extractor: Extractor, network: ThreeBranch, train: Sequence[Photo], recipe: Recipe) -> None:
        assert network.readout is not None
        self.extractor, self.network, self.readout, self.recipe = extractor, network, network.readout, recipe
        self.photos, self.hinted = choice_sample(train), sample([photo for photo in train if photo.has_box], HINTS)
        self.unfitted = copy.deepcopy(self.readout.state_dict())
        if recipe.box_hints and not self.hinted:
            raise InputError("--box-hints (box_hints=) needs boxes, and no training row has one. See --box-cols.")
        classes = sorted({photo.label for photo in self.photos})
        self.labels = torch.tensor([classes.index(photo.label) for photo in self.photos], device=extractor.device)
        self.task = self.labels, len(classes), self.labels.new_tensor([photo.unit for photo in self.photos])

    def accuracy(self, answers: OutOfFold) -> float | None:
        hits = (answers.predicted == self.labels)[answers.judged]
        return hits.float().mean().item() if len(hits) else None

    def maps(self, side: int) -> Features:
        self.network.raw_side = side
        return self.extractor.raw_maps(self.photos, "Looking at the photos")

    def _fit(self, way: str, maps: Features) -> None:
        self.readout.load_state_dict(self.unfitted)
        self.readout.least_peak, grids = 0, maps.grid.to(self.extractor.device)
        salient = salient_cells(maps.saliency.to(grids.device), self.network.backbone.kind)
        if way == "labels":
            fit_to_labels(self.readout, grids, self.labels)
        elif way == "saliency":
            self.readout.fit(grids, salient)
        else:
            hinted = self.extractor.raw_maps(self.hinted, "Looking at the hints").grid.to(grids.device)
            fit_to_boxes(self.readout, grids, salient, hinted, grids.new_tensor([photo.box for photo in self.hinted]))

    def attempt(self, way: str, maps: Features, whole_accuracy: float | None) -> Trial:
        self._fit(way, maps)
        least_peak = self.readout.least_peak_for(maps.grid.to(self.extractor.device))
        choice = Choice(way=way, raw_side=self.network.raw_side, least_peak=least_peak)
        self.network.follow(choice)
        seen = self.extractor.features(self.photos, f"Trying crops {_WAYS[way]}", maps)
        raw, crop = self.network.by_view(seen.features.to(self.extractor.device))
        share = fit_raw_weight(raw, crop, *self.task) if self.network.fuse else 0
        crop_alone = out_of_fold(crop, *self.task)
        blended = out_of_fold(crop.lerp(raw, share), *self.task) if share else crop_alone
        sides = box_sides(seen.box[seen.found] if seen.found.any() else seen.box)
        choice = replace(
            choice,
            small=bool(sides.quantile(0.25) < SMALL),
            photos=int(blended.judged.sum()),
            accuracy=self.accuracy(blended),
            whole_accuracy=whole_accuracy,
        )
        return Trial(
            choice, copy.deepcopy(self.readout.state_dict()), share, blended, crop_alone, float(sides.median())
        )

    def best_at(self, side: int, best: Trial | None) -> Trial:
        """The first way, unless `best` is given; then any other that is clearly better."""
        maps = self.maps(side)
        whole = best.choice.whole_accuracy if best else self.accuracy(self.whole(maps))
        ways = ["saliency", "labels"] if self.recipe.find_by == "auto" else [self.recipe.find_by]
        for way in ["boxes"] * self.recipe.box_hints + ways:
            if best is None or self.beatable(best):
                trial = self.attempt(way, maps, whole)
                best = trial if best is None or self.beats(trial.blended, trial.crop_alone, best) else best
        assert best is not None
        return best

    def beatable(self, best: Trial) -> bool:
        return (self.accuracy(best.crop_alone) or 0) < UNBEATABLE

    def beats(self, blended: OutOfFold, alone: OutOfFold, best: Trial) -> bool:
        """Clearly better in the end, or as good where `best` owes its result to the raw view and not to its crops."""
        as_good = (self.accuracy(blended) or 0) >= best.accuracy
        return clearly_better(blended, best.blended, self.labels) or (
            as_good and clearly_better(alone, best.crop_alone, self.labels)
        )

    def whole(self, maps: Features) -> OutOfFold:
        return out_of_fold(maps.pooled.to(self.extractor.device), *self.task)

    def larger_sides(self, side: int) -> Iterator[int]:
        while not self.recipe.raw_size:
            larger = self.network.backbone.fit_side(min(2 * side, self.extractor.side, LARGEST_RAW_SIDE))
            if larger < 1.4 * side:
                return
            yield (side := larger)


def _may_be_hidden(best: Trial, side: int, stride: int, photo_side: float) -> bool:
    """Whether the objects may be too small for a raw view of `side`: their boxes are, or large photos say little."""
    barely_seen = best.box_side * side / stride < FEW_CELLS
    unseen = (best.choice.whole_accuracy or 0) < 0.5 and photo_side >= 4 * side
    return best.choice.accuracy is not None and best.accuracy < 0.9 and (barely_seen or unseen)


def choose(
    extractor: Extractor,
    network: ThreeBranch,
    train: Sequence[Photo],
    recipe: Recipe,
    photo_side: float,
    may_skip: bool,
) -> Trial:
    """The salient object, unless another way is clearly better. With `may_skip`, going without crops is one."""
    trials, side = _Trials(extractor, network, train, recipe), network.raw_side
    best = trials.best_at(side, None)
    for larger in trials.larger_sides(side):
        if not _may_be_hidden(best, network.raw_side, network.backbone.stride, photo_side):
            break
        best = trials.best_at(larger, best)
    if may_skip and recipe.find_by == "auto" and not recipe.box_hints and trials.beatable(best):
        side = side if recipe.raw_size else network.object_side
        whole = trials.whole(trials.maps(side))
        accuracy = trials.accuracy(whole)
        best = replace(best, choice=replace(best.choice, whole_accuracy=accuracy))
        if trials.beats(whole, whole, best):
            return replace(best, choice=replace(best.choice, way="whole", raw_side=side, small=False))
    return best


def tell(choice: Choice) -> str:
    """What was chosen and what the crops gained, in one line."""
    how = "Using the whole photo, without crops" if choice.way == "whole" else f"Finding the object {_WAYS[choice.way]}"
    line = f"{how}, at {choice.raw_side} px"
    if choice.accuracy is None or choice.whole_accuracy is None:
        return f"{line}."
    crops, whole = (
        with_interval(share * choice.photos, choice.photos) for share in (choice.accuracy, choice.whole_accuracy)
    )
    photos = f"{choice.photos} training photos{' (whose labels also taught the localiser)' * (choice.way == 'labels')}"
    return f"{line}: out of fold on {photos}, {crops} with crops and {whole} without."
