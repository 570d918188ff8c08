"""DMCFN's two training stages.

"Multi-feature fusion of convolutional neural networks for Fine-Grained ship classification",
doi:10.3233/JIFS-179071, algorithm 1.
"""

from fastai.callback.core import Callback

ALONE_SHARE = 0.5  # of a fit


class AlternatingFusion(Callback):
    """First each network learns alone. Then all learn together, and Psi is solved again after each gradient step."""

    run_valid = False

    def before_batch(self) -> None:
        self.network.joint = self.pct_train >= ALONE_SHARE

    def after_step(self) -> None:
        if self.network.joint and self.network.fusion:
            self.network.fusion.update_psi()
