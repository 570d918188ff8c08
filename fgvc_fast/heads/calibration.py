"""Making a confidence mean what it says, and saying how sure an accuracy is."""

import math

from torch import Tensor


def fit_log_temperature(
    logits: Tensor, labels: Tensor, spread: float, log_prior: Tensor | float = 0.0
) -> tuple[float, float]:
    """The log temperature of least Brier score under a N(0, spread^2) prior, and that score.

    Log loss would let a few gross errors make every other answer timid. The prior keeps the temperature finite when
    every photo is classified right. `log_prior` is added after the temperature.
    """
    from scipy.optimize import minimize_scalar  # slow to import, and no prediction needs it

    logits = logits.detach().float()

    def loss(log_temperature: float) -> float:
        chances = (logits * math.exp(-log_temperature) + log_prior).softmax(1)
        brier = chances.square().sum() - 2 * chances.gather(1, labels[:, None]).sum() + len(labels)
        return 2 * brier.item() + (log_temperature / spread) ** 2 / 2

    best = minimize_scalar(loss, bounds=(-3, 3), method="bounded", options={"xatol": 5e-3})
    return float(best.x), float(best.fun)


def fit_offsets(logits: Tensor, labels: Tensor, spread: float) -> Tensor:
    """What to add to each class's logit so that its probabilities sum to its count, under a N(0, spread^2) prior."""
    counts, offsets = labels.bincount(minlength=logits.shape[1]), logits.new_zeros(logits.shape[1])
    for _ in range(20):  # Newton's method a class at a time, halved because rival classes move at once
        chances = (logits + offsets).softmax(1)
        expected = chances.sum(0)
        curvature = expected - chances.square().sum(0) + spread**-2
        offsets += ((counts - expected - offsets / spread**2) / curvature / 2).clamp(-1, 1)
    return offsets


def wilson_interval(correct: float, photos: int, z: float = 1.959964) -> tuple[float, float]:
    """The 95% interval of an accuracy, or that of `z` standard errors. With no photos it is 0 to 1."""
    middle = (correct + z * z / 2) / (photos + z * z)
    half = z * math.sqrt(correct * (photos - correct) / max(photos, 1) + z * z / 4) / (photos + z * z)
    return 0.0 if correct == 0 else middle - half, 1.0 if correct == photos else middle + half


def with_interval(correct: float, photos: int) -> str:
    """An accuracy as it is printed, such as "91.3% (95% interval 85.7% to 94.9%)"."""
    low, high = wilson_interval(correct, photos)
    return f"{correct / photos:.1%} (95% interval {low:.1%} to {high:.1%})"
