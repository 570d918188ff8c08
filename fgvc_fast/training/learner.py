"""fastai's Learner, fitted to these networks."""

import pickle
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, Unpack

import fastai.vision.learner  # noqa: F401 (teaches plot_top_losses to draw images)
import torch
from fastai.callback.core import Callback, CancelEpochException, CancelFitException
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.progress import ProgressCallback
from fastai.callback.schedule import LRFinder
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastcore.foundation import L

from fgvc_fast.callbacks.crops import ObjectCrop
from fgvc_fast.callbacks.scaling import LossScaling
from fgvc_fast.data.copies import Seen
from fgvc_fast.data.loaders import PhotoLoader, PhotoLoaders
from fgvc_fast.data.photo import sample
from fgvc_fast.data.prepare import Photos
from fgvc_fast.errors import InputError
from fgvc_fast.features.extractor import Extractor
from fgvc_fast.inference.model import Model
from fgvc_fast.nn.network import Network, Views
from fgvc_fast.options import ComputeOptions, RunKeywords, RunOptions, sort_options, takes
from fgvc_fast.progress import is_first_process, is_watched, say, say_row
from fgvc_fast.recipes import Recipe, make_recipe
from fgvc_fast.runtime.execution import Execution, current_execution, executing
from fgvc_fast.runtime.graphs import TrainingGraphs
from fgvc_fast.runtime.precision import half_type
from fgvc_fast.training import exporting, fine_tuning, saving, stages
from fgvc_fast.training.distributed import parallel
from fgvc_fast.training.optimizer import DepthOptimizer, apply_shares, no_weight_decay, rate_shares, split_by_depth
from fgvc_fast.training.results import draw_results
from fgvc_fast.training.starting import Start
from fgvc_fast.training.steps import LearnerSteps, changing_callbacks

Callbacks: TypeAlias = Callback | Sequence[Callback] | None


class FgvcLearner(Learner):
    """A fastai Learner whose `fine_tune` follows its `recipe`. `history` has a row for each epoch so far.

    `fgvc_learner` makes one. Every kind of fit on it gets the fast paths, and a calibration at its end.
    """

    dls: PhotoLoaders
    opt: Any
    model: torch.nn.Module
    model_dir: str | Path
    views: Views | None = None  # of the batch in hand
    run_folder: Path | None = None
    interrupted = False
    start: Start | None = None  # what it took over from an earlier run
    suited: Recipe | None = None  # the recipe that was chosen for it, if no preset was named
    fitting = False  # inside a fit, its validation included
    tuned = False  # gradient steps have changed its features
    first_epoch = 0
    _stop: BaseException | None = None

    def __init__(
        self,
        dls: PhotoLoaders,
        network: Network,
        recipe: Recipe,
        compute: ComputeOptions,
        *,
        loss_func: Callable | None = None,
        opt_func: Callable | None = None,
        **kwargs: Any,
    ) -> None:
        self.recipe, self.compute, self.own_opt_func = recipe, compute, opt_func
        self._default_loss_func = CrossEntropyLossFlat(label_smoothing=recipe.label_smoothing)
        self.history: list[dict[str, Any]] = []
        self.fitted, self.calibrated = Seen(), Seen()  # the photos that trained it, and those that only tuned it
        self.saves: dict[Path, saving.Save] = {}
        super().__init__(
            dls,
            network,
            loss_func=loss_func or self._default_loss_func,
            opt_func=opt_func or self._own_optimizer,
            splitter=split_by_depth,
            lr=recipe.lr,
            wd=recipe.weight_decay,
            wd_bn_bias=True,  # the optimiser spares norms and biases by timm's rule
            train_bn=False,
            **kwargs,
        )
        if not (is_watched() and is_first_process()):  # a bar would fill a log with its redrawing
            self.remove_cb(ProgressCallback)
            self.logger = say_row

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "saves" not in state:  # exported in format 2, which pickled the whole object
            from fgvc_fast.training.assembling import rebuild_learner

            state = dict(vars(rebuild_learner(*exporting.format_2_parts(state))))
        self.__dict__.update(state)
        self.opt_func = self.own_opt_func or self._own_optimizer
        for cb in state["cbs"]:
            cb.learn = self

    @property
    def network(self) -> Network:
        """The model, without any wrapper."""
        network = getattr(self.model, "module", self.model)
        assert isinstance(network, Network)
        return network

    @property
    def crops(self) -> bool:
        """Whether the object step is active."""
        return any(isinstance(cb, ObjectCrop) for cb in self.cbs)

    @property
    def own_loss_func(self) -> Callable | None:
        """The loss, if a user gave it."""
        return None if self.loss_func is self._default_loss_func else self.loss_func

    @property
    def photos(self) -> Photos:
        """The verified photos that it trains on."""
        if self.dls.photos is None:
            raise InputError(
                "An exported learner holds no photos. To train a saved model further, call fine_tune(data, start=RUN)."
            )
        return self.dls.photos

    def _half_type(self, fitting: bool, training: bool = False) -> torch.dtype | None:
        norms = training and self.network.backbone.learning_norms
        return half_type(self.compute.precision, torch.device(self.dls.device), fitting, norms)

    def extractor(self) -> Extractor:
        """What computes and stores its features through its own steps, in the precision that heads are fitted in.

        Example:
            learn.extractor().features(learn.dls.valid.items, "Embedding").box
        """
        steps = LearnerSteps(self, changing_callbacks(self))
        return Extractor(steps, self.dls.valid_ds.cache.side, Execution(self._half_type(fitting=True)))

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        """CUDA graphs, where they apply: DDP needs its own hooks on the gradients. Blocks may nest."""
        if current_execution().replay or not self.compute.graphs or self.dls.train.ranks > 1:
            yield
            return
        with closing(TrainingGraphs(self.network.backbone)) as graphs, executing(Execution(replay=graphs)):
            yield

    def _check_steps(self, epochs: int) -> None:
        if epochs < 1 or not len(self.dls.train):
            raise InputError(
                "This fit would take no step: it needs an epoch and a batch. For the classifier alone: fine_tune(0)."
            )

    def _run_epochs(self, n_epoch: int, *args: Any, reset_opt: bool = False, **kwargs: Any) -> None:
        """fastai's `fit` with the fast paths. Whatever stops it, the callbacks clean up before it is raised."""
        device = torch.device(self.dls.device)
        if reset_opt or not self.opt:
            self.create_opt()
        with ExitStack() as stack:
            stack.enter_context(torch.autocast(device.type, enabled=False))  # a stop in mid-batch must not leave it on
            stack.enter_context(self._replaying())
            if self.dls.train.ranks > 1:
                stack.enter_context(parallel(self))
            if self._half_type(True, True) == torch.float16 and not hasattr(self, "mixed_precision"):
                scaling = LossScaling() if isinstance(self.opt, DepthOptimizer) else MixedPrecision()
                stack.enter_context(self.added_cbs(scaling))
            stack.callback(setattr, self, "fitting", False)
            self.fitting = True
            super().fit(n_epoch, *args, **kwargs)
        try:
            if self._stop:
                raise self._stop
        finally:
            self._stop = None

    def _own_optimizer(self, groups: list[list[torch.nn.Parameter]], lr: float) -> DepthOptimizer:
        shares, spared = rate_shares(self.recipe, self.network.backbone), no_weight_decay(self.network)
        return DepthOptimizer(groups, lr, kind=self.recipe.optimizer, shares=shares, spared=spared)

    def create_opt(self) -> None:
        """fastai's `create_opt`. Any optimiser gets a share of the rate for each depth of the backbone."""
        model, self.model = self.model, self.network
        try:
            super().create_opt()
        finally:
            self.model = model
        apply_shares(self.opt, rate_shares(self.recipe, self.network.backbone), no_weight_decay(self.network))

    def one_batch(self, i: int, b: Any) -> None:
        """fastai's `one_batch`, in the precision of training or of prediction."""
        torch.clear_autocast_cache()  # torch drops its copies of the weights only as the outermost block ends
        half, compiled = self._half_type(self.training, self.training), self.compute.compile and self.training
        with executing(Execution(half, compiled, current_execution().replay)):
            super().one_batch(i, b)

    def _do_fit(self) -> None:
        if self.first_epoch and (bar := getattr(getattr(self, "progress", None), "mbar", None)):
            bar.update(0)  # fastprogress starts its clock only at zero
        try:
            for self.epoch in range(self.first_epoch, self.n_epoch):  # noqa: B020
                while not self._epoch_fits():
                    self._halve_batch()
        except CancelFitException:
            raise
        except (Exception, KeyboardInterrupt) as error:
            self._stop = error
            raise CancelFitException from None
        finally:
            self.opt.zero_grad()

    def _epoch_fits(self) -> bool:
        try:
            self._with_events(self._do_epoch, "epoch", CancelEpochException)
        except torch.OutOfMemoryError:
            return False
        return True

    def _halve_batch(self) -> None:
        if self.dls.train.bs == 1 or self.dls.train.ranks > 1:
            raise InputError(
                f"The GPU ran out of memory with batches of {self.dls.train.bs}. "
                "Lower --batch-size or --size, or choose a smaller --backbone."
            )
        self.dls.set_batch_size(self.dls.train.bs // 2)
        say(f"Out of GPU memory; going on with batches of {self.dls.train.bs}.")
        self.views = self.pred = self.loss = self.loss_grad = None
        self.opt.zero_grad()
        if isinstance(graphs := current_execution().replay, TrainingGraphs):
            graphs.close()
        stages.free_memory()

    def fit(self, n_epoch: int, lr: Any = None, wd: float | None = None, cbs: Callbacks = None, **kwargs: Any) -> None:
        """fastai's `fit`, which `fit_one_cycle` and `lr_find` call too.

        Args:
            n_epoch: passes over the training photos
            lr: the rate of the new layers; the backbone follows at its share
            wd: weight decay
            cbs: callbacks for this fit alone

        Example:
            learn.fit(3, 1e-3)
        """
        self._check_steps(n_epoch)
        for_real = not any(isinstance(cb, LRFinder) for cb in L(cbs))
        stages.check_start(self, steps=True)
        extractor = stages.find_objects(self, self.extractor(), may_recall=False)
        if for_real:
            stages.record_fitting(self, tuned=True)
        self._run_epochs(n_epoch, lr, wd, cbs, **kwargs)
        if for_real:
            stages.calibrate(self, extractor)

    def lr_find(self, *args: Any, **kwargs: Any) -> Any:
        """fastai's `lr_find`. Its rates are those of the new layers, and its scratch file is temporary.

        Args:
            args: as fastai's

        Example:
            learn.fine_tune(6, learn.lr_find().valley)
        """
        if self.dls.train.ranks > 1:
            raise InputError("lr_find restores its weights in one process only. Run it without the launcher.")
        with tempfile.TemporaryDirectory() as scratch:
            model_dir, self.model_dir = self.model_dir, scratch
            try:
                return super().lr_find(*args, **kwargs)
            finally:
                self.model_dir = model_dir

    @takes(RunOptions)
    def fine_tune(
        self,
        epochs: int | None = None,
        base_lr: float | None = None,
        freeze_epochs: int | None = None,
        *,
        wd: float | None = None,
        cbs: Callbacks = None,
        **options: Unpack[RunKeywords],
    ) -> None:
        """Fit the classifier to frozen features, then train. With `out` it checkpoints, resumes and saves there.

        Args:
            epochs: passes over the training photos; like the next three, the recipe's by default
            base_lr: the peak learning rate of the new layers
            freeze_epochs: further epochs, before those, in which only the new layers learn
            wd: weight decay
            cbs: callbacks for this fit alone

        Example:
            learn.fine_tune(3, out="runs/birds")
        """
        (run,) = sort_options(options, RunOptions)
        asked = {"epochs": epochs, "lr": base_lr, "freeze_epochs": freeze_epochs, "weight_decay": wd}
        self.recipe = make_recipe(self.recipe, **{name: value for name, value in asked.items() if value is not None})
        fine_tuning.run_fine_tuning(self, RunOptions(**run), list(L(cbs)), time.monotonic())

    def save_run(self, out: str | Path, *, overwrite: bool = False) -> None:
        """Write the run folder that `load` and the command line read, however this learner was trained.

        Args:
            out: the folder
            overwrite: replace a run that this learner did not save

        Example:
            learn.save_run("runs/birds")
        """
        saving.save_run(self, out, overwrite)

    def to_model(self) -> Model:
        """A copy of it as the `Model` that `load` would give, but with its own prediction steps for scoring.

        Example:
            learn.to_model().predict("new_photos/")
        """
        extractor = self.extractor()
        model = Model(
            saving.copied(saving.to_saved(self, extractor)), replace(self.compute, device=str(self.dls.device))
        )
        if extractor.steps.custom:
            model.extractor = replace(extractor, execution=model.extractor.execution)
        return model

    def show_results(
        self, ds_idx: int = 1, dl: PhotoLoader | None = None, max_n: int = 9, shuffle: bool = True, **kwargs: Any
    ) -> None:
        """Draw photos with their labels, their object box and their two best parts.

        Args:
            ds_idx: 0 for training photos, 1 for validation photos
            dl: a loader to take them from instead
            max_n: how many
            shuffle: spread them over the classes
            kwargs: `parts` (how many to draw), `saliency` (lay the map over them), `ncols` and `figsize`

        Example:
            learn.show_results(max_n=4, parts=7, saliency=True)
        """
        items = (self.dls[ds_idx] if dl is None else dl).items
        draw_results(self, sample(items, max_n) if shuffle and dl is None else items[:max_n], **kwargs)

    def export(
        self,
        fname: str | Path = "export.pkl",
        pickle_module: Any = pickle,
        pickle_protocol: int = 4,
        *,
        overwrite: bool = False,
    ) -> None:
        """Save for fastai's `load_learner`: settings and tensors, without photos or paths, for any later release.

        Args:
            fname: the file, as given and not under `learn.path`
            pickle_module: cloudpickle keeps your own functions inside the file, for this version of Python only
            pickle_protocol: as for `torch.save`
            overwrite: replace a file that is not an exported learner

        Example:
            learn.export("birds.pkl")
        """
        if is_first_process():
            exporting.export(self, fname, pickle_module, pickle_protocol, overwrite)
