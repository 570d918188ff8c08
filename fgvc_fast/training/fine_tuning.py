"""`fine_tune` from end to end: resume or begin, plan, frozen stage, steps, save."""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from fastai.callback.core import Callback

from fgvc_fast.callbacks.checkpoint import Checkpoint, Restore
from fgvc_fast.callbacks.schedule import Plan, Schedule
from fgvc_fast.errors import DivergedError, InputError
from fgvc_fast.files import remove
from fgvc_fast.inference.format import read, write
from fgvc_fast.options import RunOptions
from fgvc_fast.progress import is_first_process, say
from fgvc_fast.training.distributed import agreed
from fgvc_fast.training.passes import calibrate, fit_classifiers, fit_readout
from fgvc_fast.training.planning import duration, fit_batch_to_memory, make_plan
from fgvc_fast.training.run_folder import PROBLEMS, RunFolder, choose_folder, identify
from fgvc_fast.training.saving import DESCRIBED_PHOTOS, check_rebuildable, to_saved

PROBLEMS_SHOWN = 20


def run_fine_tuning(learn: Any, options: RunOptions, cbs: list[Callback], began: float) -> None:
    """Train `learn` by its recipe. With `options.out`, checkpoint there, resume from there and save there."""
    recipe, photos = learn.recipe, learn.dls.photos
    run = checkpoint = None
    if recipe.epochs:
        learn.check_steps(recipe.epochs)
    if options.out:
        check_rebuildable(learn)
        run = RunFolder(choose_folder(options.out, photos), identify(learn, recipe, options.minutes))
        if run.folder.resolve() == learn.started_from:
            raise InputError(f"--out is the --start folder, {run.folder}, whose model would be lost. Choose another.")
        learn.run_folder = run.folder
        if options.overwrite and is_first_process():
            run.clear()
        agreed(None)
        if run.finished():
            return _reopen(learn, run)
        checkpoint = run.read_checkpoint()
        agreed(None)
        if is_first_process():
            run.list_problems(photos)
    _announce(learn, run.folder if run else None)

    fixed, done = (Plan(**checkpoint["plan"]), checkpoint["done"]) if checkpoint else (None, 0)
    if fixed:
        learn.dls.set_batch_size(fixed.batch_size)
    else:
        fit_readout(learn)
    learn.freeze_to(recipe.frozen_groups)
    if recipe.epochs and not fixed:
        fit_batch_to_memory(learn)
    frozen_stage = not checkpoint and (recipe.warm_start or not recipe.epochs)
    # Later probes read layers that are still random, which serves only a run without steps.
    probes = learn.network.probes(learn.crops)[: 1 if recipe.epochs else None] if frozen_stage else []
    passed = learn.dls.train.n * len(probes)
    if recipe.epochs:
        passed += learn.dls.train.n if recipe.refit else min(learn.dls.train.n, DESCRIBED_PHOTOS) * bool(run)

    frozen, stop = None, None
    with learn.replaying() if recipe.epochs else nullcontext():
        left = options.minutes and options.minutes * 60 - (time.monotonic() - began)
        plan, seconds = make_plan(learn, recipe.epochs, passed, left, fixed, done)
        _announce_plan(plan, done, seconds, learn.dls.device)
        if probes:
            frozen = fit_classifiers(learn, probes, recipe.label_smoothing if plan.steps else 0)
        learn.record_fitting(tuned=bool(plan.steps))
        if plan.steps:
            frozen, cbs = None, [Schedule(plan, recipe, done), *cbs, *([Restore(checkpoint)] if checkpoint else [])]
            if run and is_first_process():
                cbs.append(Checkpoint(run.checkpoint, run.identity, options.checkpoint_seconds, began))
            del checkpoint
            torch.manual_seed(recipe.seed)
            try:
                learn.run_epochs(plan.epochs, lr=recipe.lr, cbs=cbs, reset_opt=True)
                if recipe.refit:
                    frozen = fit_classifiers(learn, learn.network.probes(learn.crops)[-1:])
            except (KeyboardInterrupt, DivergedError) as error:
                stop = error
    _finish(learn, run, frozen, stop)


def _finish(learn: Any, run: RunFolder | None, frozen: Any, stop: BaseException | None) -> None:
    learn.interrupted = isinstance(stop, KeyboardInterrupt)
    if learn.interrupted:
        say("Interrupted. Keeping the model as it is now; the same call resumes from the last checkpoint.")
    held_out, accuracy = calibrate(learn)
    say(f"Validation accuracy: {accuracy:.1%} on {len(held_out):,} photos.")
    if run and is_first_process():
        about = {"identity": run.identity, "finished": stop is None}
        write(
            to_saved(learn, held_out, frozen=frozen, most_photos=100 if stop else DESCRIBED_PHOTOS, run=about),
            run.folder,
        )
        if stop is None:
            remove(run.checkpoint)
        say(f"Saved the model in {run.folder}.")
    if isinstance(stop, DivergedError):
        raise stop
    if stop is None:
        agreed(None)


def _reopen(learn: Any, run: RunFolder) -> None:
    saved = read(run.folder)
    learn.network.load_state_dict(saved.predictor.network.state_dict())
    learn.record_fitting(tuned=saved.tuned)
    learn.history, learn.interrupted = saved.history, False
    if is_first_process():
        remove(run.checkpoint)
    say(f"{run.folder} already holds this run, finished; using its model. --overwrite (overwrite=True) starts again.")


def _announce(learn: Any, folder: Path | None) -> None:
    photos, device = learn.dls.photos, learn.dls.device
    say(f"Data: {photos.summary()}.")
    for problem in photos.problems[:PROBLEMS_SHOWN]:
        say(f"  {problem}")
    if len(photos.problems) > PROBLEMS_SHOWN:
        where = folder / PROBLEMS if folder else "`fgvc check`"
        say(f"  and {len(photos.problems) - PROBLEMS_SHOWN:,} more, in {where}")
    threads = torch.get_num_threads()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{threads} thread{'s' * (threads > 1)}"
    say(f"Device: {device} ({name}). Backbone: {learn.recipe.backbone}.")


def _announce_plan(plan: Plan, done: int, seconds: float, device: torch.device) -> None:
    work = (
        f"{plan.steps:,} steps of {plan.batch_size} photos in {plan.epochs} epoch{'s' * (plan.epochs > 1)}"
        if plan.steps
        else "the frozen stage only"
    )
    say(f"Plan: {work}{f', resuming at step {done:,}' if done else ''}; about {duration(seconds)}.")
    if plan.steps and device.type == "cpu":
        say("On a CPU, --preset fast --epochs 0 gives a useful model far sooner.")
