"""A cheap object pass for a ViT: only the object's tokens go through, and the class token has blocks of its own."""

import copy

import torch
from timm.layers import Attention
from timm.models import VisionTransformer
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from fgvc_fast.errors import InputError
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.nn.class_attention import ClassAttention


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

        `scores` (B, H, W) ranks the views' cells; without it, all are kept.
        """
        net = backbone.net
        with backbone.computing(images.device):
            tokens = net._pos_embed(net.patch_embed(backbone.normalise(images)))
            if scores is not None and self.share < 1:
                tokens = _pick(tokens, net.num_prefix_tokens, scores.flatten(1), self.share)
            entering = [net.blocks[: self.split](net.norm_pre(tokens))]
            for block in net.blocks[self.split : -1]:
                entering.append(block(entering[-1]))
        return torch.stack(entering, 1)

    def patches(self, backbone: Backbone, tokens: Tensor) -> Tensor:
        """Of `enter`'s tokens, the patches (B, T, D) before the last two blocks, which trade detail for context."""
        return tokens[:, max(0, tokens.shape[1] - 2), backbone.net.num_prefix_tokens :]

    def leave(self, backbone: Backbone, tokens: Tensor) -> Tensor:
        """Their pooled features (B, D)."""
        first = tokens[:, 0, 0].float()
        with backbone.computing(tokens.device):
            for reader, entering in zip(self.readers, tokens.unbind(1), strict=False):
                first = reader(first, entering[:, 1:])
            return self.norm(first).float()
