"""The regularised fusion layer of DMCFN.

"Multi-feature fusion of convolutional neural networks for Fine-Grained ship classification",
doi:10.3233/JIFS-179071, equations 2, 3 and 5.
"""

import torch
from torch import Tensor, nn

EPSILON = 1e-4  # the least eigenvalue of Psi, as a share of its trace


def best_psi(weights: Tensor) -> Tensor:
    """The M x M matrix of trace 1 that minimises tr(W Psi^-1 W^T), for W (N, M): sqrt(W^T W) over its trace."""
    columns = weights.detach().float()
    values, vectors = torch.linalg.eigh(columns.T @ columns)
    roots = values.clamp(min=0).sqrt()
    roots = roots + EPSILON * roots.sum() + 1e-20  # keeps Psi invertible when W has low rank
    return (vectors * (roots / roots.sum())) @ vectors.T


def correlation_penalty(weights: Tensor, psi: Tensor) -> Tensor:
    """tr(W Psi^-1 W^T) / 2."""
    with torch.autocast(weights.device.type, enabled=False):
        return ((weights.T @ weights) * torch.linalg.inv_ex(psi).inverse).sum() / 2


class RegularisedFusion(nn.Module):
    """sigmoid(sum of W_m y_m + b) over M features of one width, with Psi, their learned correlation."""

    psi: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features * width, width)
        self.register_buffer("psi", torch.eye(features) / features)

    def columns(self) -> Tensor:
        """W (width * width, M): column m is W_m, flattened."""
        return self.linear.weight.unflatten(1, (len(self.psi), -1)).transpose(1, 2).flatten(0, 1)

    def update_psi(self) -> None:
        """The closed-form half of the alternating update."""
        self.psi.copy_(best_psi(self.columns()))

    def penalty(self) -> Tensor:
        """The term that gradient steps lower while Psi is fixed."""
        return correlation_penalty(self.columns(), self.psi)

    def forward(self, joined: Tensor) -> Tensor:
        return self.linear(joined).sigmoid()
