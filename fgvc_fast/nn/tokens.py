"""A cheap object pass for a ViT: only the object's tokens go through, and the class token has blocks of its own."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models import VisionTransformer
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from fgvc_fast.errors import InputError
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.nn.class_attention import ClassAttention

DETAIL_WEIGHT = 0.5  # of a cell's edges in its rank, beside the localiser's score
_FLAT = 0.005  # a mean step between pixels that is only noise


class Summary(NamedTuple):
    """What the class token made of an object's tokens."""

    pooled: Tensor  # B, D
    patches: Tensor  # B, T, D: before the last two blocks, which trade detail for context
    attention: Tensor  # B, T: the class token's to each patch, in the last tuned block; all ones if none is tuned


def rank_cells(images: Tensor, scores: Tensor) -> Tensor:
    """How much each cell (B, H * W) of views (B, 3, S, S) is worth a token, given the localiser's scores (B, H, W).

    The localiser's map is coarse. Edges keep what it blurs away, such as a beak or an aerial, ahead of plain sky.
    """
    grey = images.mean(1, keepdim=True)
    steps = F.pad(grey.diff(dim=3).abs(), (0, 1)) + F.pad(grey.diff(dim=2).abs(), (0, 0, 0, 1))
    edges = (F.avg_pool2d(steps, images.shape[3] // scores.shape[2]) + _FLAT).log()
    located, detailed = (F.layer_norm(cells.flatten(1), [scores[0].numel()]) for cells in (scores, edges))
    return located + DETAIL_WEIGHT * detailed


def _pick(tokens: Tensor, prefix: int, scores: Tensor, share: float) -> Tensor:
    """The prefix tokens of (B, T, D), and the `share` of the others whose scores (B, T - prefix) are highest."""
    best = scores.topk(max(1, round(share * scores.shape[1]))).indices + prefix
    return torch.cat([tokens[:, :prefix], tokens.gather(1, best[..., None].expand(-1, -1, tokens.shape[2]))], 1)


def _is_plain(block: nn.Module) -> bool:
    if type(block) is not Block or type(block.attn) is not Attention:
        return False
    return isinstance(block.attn.k_norm, nn.Identity) and getattr(block.attn, "gate", None) is None


class TokenPass(nn.Module):
    """`enter` runs the backbone's own blocks. In `leave`, the class token goes through copies of the last ones.

    Only those copies are tuned. They read the other tokens as the backbone made them, so these can be stored.
    """

    def __init__(self, backbone: Backbone, share: float, tuned_blocks: int) -> None:
        super().__init__()
        net = backbone.net
        plain = isinstance(net, VisionTransformer) and all(map(_is_plain, net.blocks))
        if not plain or net.global_pool != "token" or tuned_blocks > len(net.blocks):
            raise InputError(
                "--object-tokens, --codewords and --tuned-blocks need a plain ViT that pools its class token and has "
                f"that many blocks, and {backbone.name!r} is not one. Choose another --preset or --backbone."
            )
        self.share, self.split = share, len(net.blocks) - tuned_blocks
        self.readers, self.norm = self._copies(backbone)

    def _copies(self, backbone: Backbone) -> tuple[nn.ModuleList, nn.Module]:
        net = backbone.net
        readers = nn.ModuleList(ClassAttention(block) for block in net.blocks[self.split :])
        return readers, copy.deepcopy(nn.Sequential(net.norm, net.fc_norm))

    def reset(self, backbone: Backbone) -> None:
        """Make the copied blocks the backbone's again."""
        for own, fresh in zip((self.readers, self.norm), self._copies(backbone), strict=True):
            own.load_state_dict(fresh.state_dict())

    def enter(self, backbone: Backbone, images: Tensor, scores: Tensor | None) -> Tensor:
        """The tokens (B, L, T, D) of views as they enter each of the L tuned blocks; without any, as they end.

        `scores` (B, H, W) is the localiser's map of the views; without it, all cells are kept.
        """
        net = backbone.net
        with backbone.computing(images.device):
            tokens = net._pos_embed(net.patch_embed(backbone.normalise(images)))
            if scores is not None and self.share < 1:
                tokens = _pick(tokens, net.num_prefix_tokens, rank_cells(images, scores), self.share)
            entering = [net.blocks[: self.split](net.norm_pre(tokens))]
            for block in net.blocks[self.split : -1]:
                entering.append(block(entering[-1]))
        return torch.stack(entering, 1)

    def leave(self, backbone: Backbone, tokens: Tensor) -> Summary:
        """The rest of the pass, from `enter`'s tokens."""
        first, prefix = tokens[:, 0, 0].float(), backbone.net.num_prefix_tokens
        patches, attention = tokens[:, max(0, tokens.shape[1] - 2), prefix:], torch.ones_like(tokens[:, 0, 1:, 0])
        with backbone.computing(tokens.device):
            for reader, entering in zip(self.readers, tokens.unbind(1), strict=False):
                first, attention = reader(first, entering[:, 1:])
            return Summary(self.norm(first).float(), patches, attention[:, prefix - 1 :].float())
