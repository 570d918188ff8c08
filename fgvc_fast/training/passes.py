"""The first step of a fit, on its own, for stepping through the method."""

from fgvc_fast.data.photo import sample
from fgvc_fast.nn.three_branch import ThreeBranch
from fgvc_fast.training.learner import FgvcLearner
from fgvc_fast.training.locating import fit_without_choice

__all__ = ["fit_readout", "sample"]


def fit_readout(learn: FgvcLearner) -> None:
    """Fit CAOLM's readout to the backbone's saliency on a sample of the training photos, unless it is fitted."""
    network = learn.network
    if isinstance(network, ThreeBranch) and network.readout and not network.readout.fitted:
        fit_without_choice(learn.extractor(), network, learn.dls.train.items)
