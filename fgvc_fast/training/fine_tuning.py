"""`fine_tune` from end to end: find the objects, plan, fit the head, take the steps, save."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from fastai.callback.core import Callback

from fgvc_fast.errors import DivergedError, InputError
from fgvc_fast.features.extractor import Extractor
from fgvc_fast.files import claim_folder, remove
from fgvc_fast.inference.format import read, read_settings
from fgvc_fast.options import RunOptions
from fgvc_fast.progress import is_first_process, say
from fgvc_fast.training import identity, saving, stages
from fgvc_fast.training.announcing import announce, announce_score
from fgvc_fast.training.distributed import barrier
from fgvc_fast.training.fitting import Call, Outcome, train
from fgvc_fast.training.old_split import with_old_split
from fgvc_fast.training.run_folder import RunFolder, choose_folder, trained_state

if TYPE_CHECKING:
    from fgvc_fast.training.learner import FgvcLearner


def run_fine_tuning(learn: "FgvcLearner", options: RunOptions, cbs: list[Callback], began: float) -> None:
    """Train `learn` by its recipe. With `options.out`, checkpoint there, resume from there and save there."""
    recipe, photos, call = learn.recipe, learn.photos, Call(options, cbs, began)
    if steps := recipe.epochs + recipe.freeze_epochs:
        learn._check_steps(steps)
    if learn.dls.train.ranks > 1 and steps and (recipe.freeze_epochs or recipe.tuned_blocks):
        raise InputError("--freeze-epochs and --tuned-blocks work in one process only. Run without the launcher.")
    stages.check_start(learn, steps=bool(steps))
    extractor = learn.extractor()
    if not options.out:
        announce(photos, None, extractor.device, recipe, learn.suited is not None)
        return _finish(learn, call, train(learn, extractor, call))
    saving.check_rebuildable(extractor)
    with held_folder(choose_folder(options.out, photos), learn) as folder:
        run = _open(learn, folder, call)
        if run.is_finished(call.identity):
            return _reopen(learn, extractor, call, run)
        call.checkpoint = run.resumable(call.identity)
        barrier()
        listed = run.list_problems(photos) if is_first_process() else None
        announce(learn.photos, listed, extractor.device, recipe, learn.suited is not None)
        _finish(learn, call, train(learn, extractor, call))


@contextmanager
def held_folder(folder: Path, learn: "FgvcLearner") -> Iterator[Path]:
    """Claim the run folder, in the one process that writes."""
    if learn.start and folder.resolve() == learn.start.folder:
        raise InputError(f"--out is the --start folder, {folder}, whose model would be lost. Choose another.")
    with claim_folder(folder, inputs=learn.photos.files) if is_first_process() else nullcontext():
        yield folder


def _open(learn: "FgvcLearner", folder: Path, call: Call) -> RunFolder:
    """Read the folder, and work out what call this is."""
    call.run = run = RunFolder(folder, call.options.overwrite)
    learn.run_folder, own = folder, learn.saves.get(folder.resolve())
    unchanged = own and own.origin and own.state == trained_state(learn.network)
    began_as = own.origin if own and own.origin and unchanged else identity.origin(learn)
    earlier = run.earlier_identity()
    if (
        earlier
        and "state" not in earlier
        and (photos := with_old_split(learn.photos, learn.recipe.seed, earlier["data"]))
    ):
        learn.dls.take(photos)
    call.identity = identity.identify(learn, began_as, call.cbs, call.options.minutes)
    return run


def _reopen(learn: "FgvcLearner", extractor: Extractor, call: Call, run: RunFolder) -> None:
    saved = read(run.folder)
    network = saved.predictor.network
    stages.follow(learn, extractor, network.choice)
    learn.network.load_state_dict(network.state_dict())
    learn.network.takes_closeups = network.takes_closeups
    learn.fitted, learn.calibrated, learn.tuned = saved.fitted, saved.calibrated, saved.tuned
    learn.history, learn.interrupted = saved.history, False
    _note_save(learn, call, run, read_settings(run.folder)["weights_crc32"])
    say(f"{run.folder} already holds this run, finished; using its model. --overwrite (overwrite=True) starts again.")


def _note_save(learn: "FgvcLearner", call: Call, run: RunFolder, checksum: int | None) -> None:
    began_as = {name: call.identity[name] for name in identity.ORIGIN}
    learn.saves[run.folder.resolve()] = saving.Save(checksum, trained_state(learn.network), began_as)


def _finish(learn: "FgvcLearner", call: Call, outcome: Outcome) -> None:
    extractor, stop, run = outcome.extractor, outcome.stop, call.run
    learn.interrupted = isinstance(stop, KeyboardInterrupt)
    if stop:
        learn.opt = None
        stages.free_memory()
    if learn.interrupted:
        say("Interrupted. Keeping the model as it is now; the same call resumes from the last checkpoint.")
    if learn.tuned and (stop or not stages.earlier_bank(learn)):
        stages.calibrate(learn, extractor)
    announce_score(saving.validation_score(learn, extractor), learn.dls.valid.n, outcome.refitted)
    if run and is_first_process():
        _save(learn, call, run, extractor, finished=stop is None)
    if isinstance(stop, DivergedError):
        raise stop
    if stop is None:
        barrier()


def _save(learn: "FgvcLearner", call: Call, run: RunFolder, extractor: Extractor, finished: bool) -> None:
    if not finished and run.has_model and not run.holds_own_model(call.identity):
        say(f"The earlier model in {run.folder} stays until this run has finished.")
        return _note_save(learn, call, run, None)
    saved = saving.to_saved(learn, extractor, hurried=not finished)
    saved.run = {"identity": call.identity, "finished": finished}
    _note_save(learn, call, run, saving.write_run(saved, run.folder))
    if finished:
        remove(run.checkpoint_file)
    say(f"Saved the model in {run.folder}.")
