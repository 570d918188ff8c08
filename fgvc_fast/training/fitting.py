"""The three ways to train: the head alone, the whole network, or the last blocks on stored tokens."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from fastai.callback.core import Callback

from fgvc_fast.callbacks.checkpoint import Checkpoint, Restore
from fgvc_fast.callbacks.schedule import Plan, Schedule
from fgvc_fast.data.photo import Photo, sample
from fgvc_fast.errors import DivergedError
from fgvc_fast.features.extractor import Extracted, Extractor, Steps
from fgvc_fast.features.store import FeatureStore
from fgvc_fast.nn.dmcfn import DMCFN
from fgvc_fast.nn.network import Choice
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.options import RunOptions
from fgvc_fast.progress import is_first_process, say
from fgvc_fast.training import head, planning, stages, tokens
from fgvc_fast.training.announcing import announce_plan
from fgvc_fast.training.run_folder import RunFolder

if TYPE_CHECKING:
    from fgvc_fast.training.learner import FgvcLearner


@dataclass
class Call:
    """One call of `fine_tune`."""

    options: RunOptions
    cbs: list[Callback]
    began: float
    run: RunFolder | None = None
    identity: dict[str, Any] = field(default_factory=dict)
    checkpoint: dict[str, Any] | None = None  # to resume from


class Outcome(NamedTuple):
    """How training ended."""

    extractor: Extractor  # of the steps that are now active
    stop: KeyboardInterrupt | DivergedError | None = None
    refitted: bool = False


def train(learn: "FgvcLearner", extractor: Extractor, call: Call) -> Outcome:
    """Find the objects, then train as the recipe says."""
    recipe = learn.recipe
    steps = recipe.epochs + recipe.freeze_epochs > 0
    on_tokens = steps and recipe.tuned_blocks > 0 and learn.crops
    extractor = replace(extractor, keep_tokens=on_tokens)
    FeatureStore(None).begin_run()
    if saved := call.checkpoint:
        extractor = stages.follow(learn, extractor, saved.get("choice") and Choice(**saved["choice"]))
        learn.network.load_state_dict(saved["network"], strict=False)
        learn.dls.set_batch_size(saved["plan"]["batch_size"])
    else:
        extractor = stages.find_objects(learn, extractor, may_recall=on_tokens or not steps)
    learn.freeze_to(recipe.frozen_groups)
    if not steps:
        return _fit_head_alone(learn, extractor, call)
    return _tune_on_tokens(learn, extractor, call) if on_tokens else _tune(learn, extractor, call)


def _fit_head_alone(learn: "FgvcLearner", extractor: Extractor, call: Call) -> Outcome:
    train, valid = learn.dls.train.items, stages.predicting(learn, extractor).missing(learn.dls.valid.items)
    seconds = planning.seconds_per_photo(extractor, extractor.missing(train))
    _plan(learn, call, len(train), planning.Costs(seconds * (len(extractor.missing(train)) + len(valid))))
    _frozen_stage(learn, extractor, steps_follow=False)
    stages.record_fitting(learn, tuned=False)
    return Outcome(extractor)


def _frozen_stage(learn: "FgvcLearner", extractor: Extractor, *, steps_follow: bool) -> None:
    """Fit the blend of the views and the classifier to the features as they are."""
    network, smoothing = learn.network, learn.recipe.label_smoothing if steps_follow else 0
    if isinstance(network, DMCFN) and learn.crops and not stages.earlier_bank(learn):  # its boxes come from this head
        whole = replace(extractor, steps=Steps(network, crops=False))
        head.fit_head(network, False, stages.training_bank(learn, whole, "Frozen features"), smoothing)
        if steps_follow:  # the later layers are still random
            return
    photos = learn.dls.train.items
    extracted = extractor.features(photos, "Frozen features")
    _fit_blend(learn, extracted, photos)
    bank = stages.to_bank(learn, extractor, extracted, photos)
    if not smoothing or learn.recipe.refit:  # which needs this fit's shrinkage
        stages.fit_discriminant(learn, bank)
    if smoothing:
        head.fit_head(network, learn.crops, bank, smoothing)
    if not learn.tuned:
        network.temperature.fill_(1)


def _fit_blend(learn: "FgvcLearner", extracted: Extracted, photos: Sequence[Photo]) -> None:
    network = learn.network
    if isinstance(network, ThreeBranch) and network.choice and learn.crops and not learn.fitted:
        head.fit_raw_share(network, extracted, photos, list(learn.dls.vocab))


def _may_refit(learn: "FgvcLearner") -> bool:
    """Not on a few new photos: the head that a run started with has learned from many more."""
    return not learn.start or learn.start.complete


def _tune(learn: "FgvcLearner", extractor: Extractor, call: Call) -> Outcome:
    recipe, train, valid = learn.recipe, learn.dls.train, learn.dls.valid
    warm = recipe.warm_start and not call.checkpoint and bool(_may_refit(learn) or stages.earlier_bank(learn))
    refit = recipe.refit and _may_refit(learn)
    photo = planning.seconds_per_photo(replace(extractor, stored=False), train.items)
    with learn._replaying():
        # Validation on a CPU runs in fp32, and with the parts.
        step = planning.dry_run(learn) + 2 * photo * valid.n / len(train)
        passed = train.n * bool(refit or call.run) + valid.n + (len(extractor.missing(train.items)) if warm else 0)
        costs = planning.Costs(photo * passed, step)
        plan = _plan(learn, call, train.n // train.ranks, costs)
        if not plan.steps:
            raise planning.no_time(costs)
        if extractor.device.type == "cpu" and step * plan.steps > 600:
            say("On a CPU, --preset cpu gives a good model far sooner.")
        if warm:
            _frozen_stage(learn, extractor, steps_follow=True)
        if stop := _take_steps(learn, call, plan):
            return Outcome(extractor, stop)
    try:
        if refit:
            stages.fit_discriminant(learn, stages.training_bank(learn, extractor, "Tuned features"))
    except KeyboardInterrupt:
        return Outcome(extractor, KeyboardInterrupt())
    return Outcome(extractor, None, refit)


def _tune_on_tokens(learn: "FgvcLearner", extractor: Extractor, call: Call) -> Outcome:
    """Keeps the tuning only if it beats the frozen model on validation photos."""
    network, plain = learn.network, replace(extractor, keep_tokens=False)
    scoring = stages.predicting(learn, extractor)  # so that the validation photos' one pass also gives the final score
    if call.checkpoint and not learn.start:
        network.backbone_loaded()  # the frozen model is needed again, for the comparison
    photos, others = sample(learn.dls.train.items, tokens.MOST_PHOTOS), sample(learn.dls.valid.items, tokens.MOST_VALID)
    plan = _plan_on_tokens(learn, extractor, call, photos, others)
    train = tokens.Stored(photos, extractor.features(photos, "Frozen features"))
    valid = tokens.Stored(others, stages.predicting(learn, extractor, keep_tokens=True).features(others, "Validating"))
    _fit_blend(learn, train.extracted, photos)
    rows = stages.calibration_rows(learn, others)
    labels = head.class_indices(others, list(learn.dls.vocab), rows.device)[rows]

    def mistakes_after_refit(train: tokens.Stored, valid: tokens.Stored) -> int:
        plain.remember(*train)
        plain.remember(*valid)  # for `review`
        scoring.remember(*valid)
        if _may_refit(learn) or stages.earlier_bank(learn):
            stages.fit_discriminant(learn, stages.to_bank(learn, plain, train.extracted, photos))
        return int((head.predict_logits(plain, valid.extracted).argmax(1).cpu()[rows] != labels).sum())

    before = mistakes_after_refit(train, valid)
    frozen, was_tuned, refitted = copy.deepcopy(network.state_dict()), learn.tuned, False
    if plan.steps and before:
        if learn.recipe.warm_start and _may_refit(learn):
            bank = stages.to_bank(learn, plain, train.extracted, photos)
            head.fit_head(network, True, bank, learn.recipe.label_smoothing)
        stages.record_fitting(learn, tuned=True)
        with tokens.on_tokens(learn, train, valid):
            stop = _take_steps(learn, call, plan)
        if stop:
            return Outcome(plain, stop)
        after = mistakes_after_refit(tokens.finish_tokens(plain, train), tokens.finish_tokens(scoring, valid))
        refitted, fate = after < before, "kept" if after < before else "dropped"
        say(f"Tuning is {fate}: of {len(labels)} validation photos it gets {after} wrong, the frozen model {before}.")
    else:
        say(f"No tuning: {'--minutes leaves no time for it' if before else 'validation shows no mistake to mend'}.")
    if not refitted:
        network.load_state_dict(frozen)
        learn.tuned = was_tuned
    if len(photos) < learn.dls.train.n and _may_refit(learn):
        stages.fit_discriminant(learn, stages.training_bank(learn, plain, "The other photos"))
    stages.record_fitting(learn, tuned=False)
    return Outcome(plain, None, refitted)


def _plan_on_tokens(
    learn: "FgvcLearner", extractor: Extractor, call: Call, photos: Sequence[Photo], valid: Sequence[Photo]
) -> Plan:
    scoring, few = stages.predicting(learn, extractor, keep_tokens=True), photos[: learn.dls.train.bs]
    missing, unscored = extractor.missing(photos), scoring.missing(valid)
    unsampled = learn.dls.train.n + learn.dls.valid.n - len(photos) - len(valid)
    photo = planning.seconds_per_photo(extractor, missing) or planning.seconds_per_photo(scoring, unscored)
    if unsampled and not photo:
        photo = planning.seconds_per_photo(replace(extractor, stored=False), photos[:8])
    batch = tokens.Stored(few, extractor.features(few, "Timing"))
    with tokens.on_tokens(learn, batch, batch):
        step = planning.dry_run(learn)
    finishing = step / 2 / len(few)  # a photo's pass through the tuned blocks
    passes = photo * (len(extractor.missing(missing)) + len(scoring.missing(unscored)) + unsampled)
    passes += finishing * (len(photos) + len(valid))
    return _plan(
        learn, call, len(photos), planning.Costs(passes, step + finishing * len(valid) * len(few) / len(photos))
    )


def _plan(learn: "FgvcLearner", call: Call, photos: int, costs: planning.Costs) -> Plan:
    """The checkpoint's plan, or a new one for `photos` in each process."""
    recipe, minutes, spent = learn.recipe, call.options.minutes, time.monotonic() - call.began
    if call.checkpoint:
        plan, done = Plan(**call.checkpoint["plan"]), call.checkpoint["done"]
    else:
        left, done = minutes and 60 * minutes - spent, 0
        plan = planning.make_plan(learn.dls.train.bs, photos, recipe.epochs, recipe.freeze_epochs, costs, left)
    announce_plan(plan, done, spent + costs.passes + costs.step * (plan.steps - done))
    return plan


def _take_steps(learn: "FgvcLearner", call: Call, plan: Plan) -> KeyboardInterrupt | DivergedError | None:
    """Run the plan. What stopped it comes back without its traceback, which would hold the step's memory."""
    saved, call.checkpoint = call.checkpoint, None
    cbs = [Schedule(plan, learn.recipe, saved["done"] if saved else 0), *call.cbs, *([Restore(saved)] if saved else [])]
    if call.run and is_first_process():
        cbs.append(Checkpoint(call.run.checkpoint_file, call.identity, call.options.checkpoint_seconds, call.began))
    del saved
    if learn.dls.photos:
        stages.record_fitting(learn, tuned=True)
    torch.manual_seed(learn.recipe.seed)
    try:
        learn._run_epochs(plan.epochs, lr=learn.recipe.lr, wd=learn.recipe.weight_decay, cbs=cbs, reset_opt=True)
    except KeyboardInterrupt:
        return KeyboardInterrupt()
    except DivergedError as error:
        return DivergedError(str(error).rpartition("\t")[2])  # without fastai's preface about the callback
    return None
