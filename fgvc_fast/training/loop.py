"""fastai's Learner, fitted to these networks."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import fastai.vision.learner  # noqa: F401 (teaches plot_top_losses to draw images)
import torch
from fastai.callback.core import CancelEpochException, CancelFitException
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.schedule import LRFinder
from fastai.learner import Learner
from fastai.torch_core import get_model
from fastcore.foundation import L

from fgvc_fast.callbacks.branches import ClassLoss
from fgvc_fast.callbacks.checkpoint import save_atomically
from fgvc_fast.callbacks.crops import ObjectCrop
from fgvc_fast.callbacks.scaling import LossScaling
from fgvc_fast.data.loaders import PhotoLoaders
from fgvc_fast.errors import InputError
from fgvc_fast.nn.network import Network
from fgvc_fast.options import ComputeOptions
from fgvc_fast.progress import is_first_process, is_watched, say_row
from fgvc_fast.recipes import Recipe
from fgvc_fast.runtime.execution import Execution, current_execution, executing
from fgvc_fast.runtime.graphs import TrainingGraphs
from fgvc_fast.runtime.precision import half_type
from fgvc_fast.training.distributed import parallel
from fgvc_fast.training.optimizer import DepthOptimizer, no_weight_decay, rate_shares, split_by_depth
from fgvc_fast.training.passes import calibrate, fit_readout


class NetworkLearner(Learner):
    """Gives every kind of fit the fast paths, and a calibration at its end."""

    fitting = False  # inside a fit, its validation included
    tuned = False  # gradient steps have been taken
    classifier_fitted = False
    first_epoch = 0
    views = None
    dls: Any
    opt: Any
    model_dir: str | Path
    _stop: BaseException | None

    def __init__(
        self, dls: PhotoLoaders, network: Network, recipe: Recipe, compute: ComputeOptions, **kwargs: Any
    ) -> None:
        self.recipe, self.compute = recipe, compute
        self.history: list[dict[str, Any]] = []
        self.fitted: set[str] = set()  # the hashes of the photos trained on
        super().__init__(
            dls,
            network,
            loss_func=ClassLoss(recipe.label_smoothing),
            opt_func=partial(
                DepthOptimizer,
                kind=recipe.optimizer,
                shares=rate_shares(recipe, network.backbone),
                spared=no_weight_decay(network),
            ),
            splitter=split_by_depth,
            lr=recipe.lr,
            wd=recipe.weight_decay,
            wd_bn_bias=True,
            train_bn=False,
            **kwargs,
        )
        if not (is_watched() and is_first_process()):  # a bar would fill a log with its redrawing
            self.remove_cb(ProgressCallback)
            self.logger = say_row

    @property
    def network(self) -> Any:
        """The model, without DDP's wrapper."""
        return get_model(self.model)

    @property
    def crops(self) -> bool:
        """Whether the object step is active."""
        return any(isinstance(cb, ObjectCrop) for cb in self.cbs)

    def record_fitting(self, *, tuned: bool) -> None:
        """Note that the network has now seen the training photos."""
        table = self.dls.photos.table
        self.fitted |= set(table.digest[table.split == "train"])
        self.tuned, self.classifier_fitted = self.tuned or tuned, True

    def check_steps(self, epochs: int) -> None:
        """Refuse a fit that would report an accuracy without having trained."""
        if epochs < 1 or not len(self.dls.train):
            raise InputError(
                "This fit would take no step: it needs an epoch and a batch. For the classifier alone: fine_tune(0)."
            )

    def execution(self, training: bool) -> Execution:
        """How the backbone's passes run, in the training precision or in that of prediction."""
        norms = training and self.network.training and self.network.backbone.learning_norms
        return Execution(half_type(self.compute.precision, self.dls.device, training, norms))

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """CUDA graphs, where they apply: DDP needs its own hooks on the gradients."""
        if current_execution().replay or not self.compute.graphs or self.dls.train.ranks > 1:
            yield
            return
        with closing(TrainingGraphs(self.network.backbone)) as graphs, executing(Execution(replay=graphs)):
            yield

    def run_epochs(self, n_epoch: int, *args: Any, reset_opt: bool = False, **kwargs: Any) -> None:
        """fastai's `fit` with the fast paths. Whatever stops it, the callbacks clean up before it is raised."""
        device, self._stop = self.dls.device, None
        if reset_opt or not self.opt:
            self.create_opt()  # before DDP's wrapper hides the network from the splitter
        half = half_type(self.compute.precision, device, True, self.network.backbone.learning_norms)
        with ExitStack() as stack:
            stack.enter_context(torch.autocast(device.type, enabled=False))  # a stop in mid-batch must not leave it on
            stack.enter_context(self.replaying())
            if self.dls.train.ranks > 1:
                stack.enter_context(parallel(self))
            if half == torch.float16 and not hasattr(self, "mixed_precision"):
                scaling = LossScaling() if isinstance(self.opt, DepthOptimizer) else MixedPrecision()
                stack.enter_context(self.added_cbs(scaling))
            stack.callback(setattr, self, "fitting", False)
            self.fitting = True
            super().fit(n_epoch, *args, **kwargs)
        stop, self._stop = self._stop, None
        if isinstance(stop, InputError):
            stop.args = (stop.args[0].split("`:\n\t", 1)[-1],)  # without fastai's preface about the callback
        if stop:
            raise stop

    def one_batch(self, i: int, b: Any) -> None:
        """torch drops autocast's copies of the weights only when its outermost block ends, here the whole fit's."""
        torch.clear_autocast_cache()
        compiled, replay = self.compute.compile and self.training, current_execution().replay
        with executing(Execution(self.execution(self.training).half, compiled, replay)):
            super().one_batch(i, b)

    def _do_fit(self) -> None:
        try:
            for self.epoch in range(self.first_epoch, self.n_epoch):  # noqa: B020
                self._with_events(self._do_epoch, "epoch", CancelEpochException)
        except CancelFitException:
            raise
        except (Exception, KeyboardInterrupt) as error:
            self._stop = error
            raise CancelFitException from None
        finally:
            self.opt.zero_grad()

    def fit(self, n_epoch: int, lr: Any = None, wd: float | None = None, cbs: Any = None, **kwargs: Any) -> None:
        """fastai's `fit`, which `fit_one_cycle` and `lr_find` call too."""
        self.check_steps(n_epoch)
        fit_readout(self)
        for_real = not any(isinstance(cb, LRFinder) for cb in L(cbs))
        if for_real:
            self.record_fitting(tuned=True)
        self.run_epochs(n_epoch, lr, wd, cbs, **kwargs)
        if for_real:
            calibrate(self)

    def lr_find(self, *args: Any, **kwargs: Any) -> Any:
        """fastai's `lr_find`. Its rates are those of the new layers, and its scratch file is temporary."""
        if self.dls.train.ranks > 1:
            raise InputError("lr_find restores its weights in one process only. Run it without the launcher.")
        with tempfile.TemporaryDirectory() as scratch:
            model_dir, self.model_dir = self.model_dir, scratch
            try:
                return super().lr_find(*args, **kwargs)
            finally:
                self.model_dir = model_dir

    def export(self, fname: str | Path = "export.pkl", pickle_module: Any = pickle, pickle_protocol: int = 4) -> None:
        """Save for fastai's `load_learner`, at the path given, without photos, in a form that other Pythons open."""
        if not is_first_process():
            return
        self._end_cleanup()
        kept = self.dls, self.opt
        try:
            self.dls, self.opt = self.dls.new_empty(), None
            with self.removed_cbs([cb for cb in self.cbs if isinstance(cb, CSVLogger)]):  # it holds an open file
                options = {"pickle_module": pickle_module, "pickle_protocol": pickle_protocol}
                save_atomically(self, Path(fname).expanduser(), **options)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"This learner cannot be exported: {error}. Remove the callback, metric or augmentation that holds "
                "it, or define that at the top level of a module."
            ) from error
        finally:
            self.dls, self.opt = kept
