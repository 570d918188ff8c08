"""What a run says of itself."""

from pathlib import Path

import torch

from fgvc_fast.callbacks.schedule import Plan
from fgvc_fast.data.prepare import Photos
from fgvc_fast.heads.calibration import with_interval
from fgvc_fast.progress import say
from fgvc_fast.recipes import Recipe, preset_name
from fgvc_fast.training.planning import duration

PROBLEMS_SHOWN = 10


def announce(photos: Photos, listed_in: Path | None, device: torch.device, recipe: Recipe, suited: bool) -> None:
    """The data and its problems, the device and the recipe."""
    say(f"Data: {photos.summary()}.")
    for problem in photos.problems[:PROBLEMS_SHOWN]:
        say(f"  {problem}")
    if len(photos.problems) > PROBLEMS_SHOWN:
        say(f"  and {len(photos.problems) - PROBLEMS_SHOWN:,} more, in {listed_in or '`fgvc check`'}")
    threads = torch.get_num_threads()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{threads} thread{'s' * (threads > 1)}"
    say(f"Device: {device} ({name}). Recipe{', chosen to suit it' if suited else ''}: {preset_name(recipe)}.")


def announce_plan(plan: Plan, done: int, seconds: float) -> None:
    """The steps, and the time of the whole call."""
    work = "the frozen stage only"
    if plan.steps:
        work = f"{plan.steps:,} steps of {plan.batch_size} photos in {plan.epochs} epoch{'s' * (plan.epochs > 1)}"
    say(f"Plan: {work}{f', resuming at step {done:,}' if done else ''}; about {duration(seconds)} in all.")


def announce_score(score: dict[str, int], of: int, refitted: bool) -> None:
    """The final figure, and why it may differ from the last epoch's."""
    if not score["photos"]:
        say("No photo is left to score the model on. `fgvc eval` scores it on others.")
        return
    others = f"; the other {of - score['photos']:,} calibrated it" if score["photos"] < of else ""
    refit = " The classifier was refitted after the last epoch's row." if refitted else ""
    accuracy = with_interval(score["correct"], score["photos"])
    say(f"Validation accuracy: {accuracy} on {score['photos']:,} photos{others}.{refit}")
