"""VLAD: an object's tokens pooled part by part, where the parts are k-means centres of many objects' tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_COMPONENTS = 48  # a token is reduced to an eighth of its width, and no more than this
SHARPNESS = 12  # turns a token's cosines with the codewords into its shares in them
WEIGHT = 0.8  # the code's spread over photos, as a share of the class token's
PRIOR = 3  # a part is pooled as if it had this many more tokens that look as usual
_ROUNDS = 15


class VLAD(nn.Module):
    """For each codeword: how the mean of the tokens near it differs from what is usual there.

    A class token sums up the whole object, and drops much of what tells variants apart, such as the shape of an
    engine. The code keeps each part's looks in columns of its own. A token counts by the attention that it gets, so a
    branch across a wing hardly does. It takes no labels, and is zero until it is fitted.
    """

    centre: Tensor
    components: Tensor
    codewords: Tensor
    means: Tensor  # of the tokens near each codeword: what is usual there
    scale: Tensor

    def __init__(self, num_features: int, codewords: int) -> None:
        super().__init__()
        reduced = min(MOST_COMPONENTS, num_features // 8)
        self.num_features = codewords * reduced
        self.register_buffer("centre", torch.zeros(num_features))
        self.register_buffer("components", torch.zeros(num_features, reduced))
        self.register_buffer("codewords", torch.zeros(codewords, reduced))
        self.register_buffer("means", torch.zeros(codewords, reduced))
        self.register_buffer("scale", torch.zeros(()))

    @property
    def fitted(self) -> bool:
        """Whether `fit` has run."""
        return bool(self.codewords.any())

    @torch.no_grad()
    def fit(self, pooled: Tensor, tokens: Tensor, attention: Tensor) -> None:
        """Learn from some objects, given as to `forward`. Their class tokens, `pooled` (N, D), set the code's scale."""
        cells = F.layer_norm(tokens.float(), tokens.shape[2:]).flatten(0, 1)
        self.centre.copy_(cells.mean(0))
        self.components.copy_(torch.linalg.eigh(cells.T.cov().cpu()).eigenvectors[:, -self.components.shape[1] :])
        reduced = self._reduce(tokens)
        points = reduced.flatten(0, 1)
        self.codewords.copy_(points[torch.linspace(0, len(points) - 1, len(self.codewords)).long()])
        for _ in range(_ROUNDS):
            nearest = F.one_hot((points @ self.codewords.T).argmax(1), len(self.codewords))
            self.codewords.copy_(F.normalize(nearest.to(points).T @ points))
        shares = self._shares(reduced, attention).flatten(0, 1)
        self.means.copy_(shares.T @ points / shares.sum(0)[:, None])
        self.scale.fill_(1)
        own, theirs = (features.var(0, correction=0).sum() for features in (self(tokens, attention), pooled))
        self.scale.copy_(WEIGHT * (theirs / (own + 1e-12)).sqrt())

    def _reduce(self, tokens: Tensor) -> Tensor:
        return F.normalize((F.layer_norm(tokens.float(), self.centre.shape) - self.centre) @ self.components, dim=-1)

    def _shares(self, points: Tensor, attention: Tensor) -> Tensor:
        weights = attention / (attention.mean(1, keepdim=True) + 1e-12)
        return (SHARPNESS * points @ self.codewords.T).softmax(-1) * weights[..., None]

    def forward(self, tokens: Tensor, attention: Tensor) -> Tensor:
        """The code (B, num_features) of patch tokens (B, T, D) with `attention` (B, T). An unseen part is as usual."""
        points = self._reduce(tokens)
        shares = self._shares(points, attention).mT
        counts = shares.sum(2, keepdim=True)
        return (self.scale * (shares @ points - counts * self.means) / (counts + PRIOR)).flatten(1)
