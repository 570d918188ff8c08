"""A cheap object pass for a ViT: only the object's tokens go through, and the last blocks are a tunable copy."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from fgvc_fast.errors import InputError
from fgvc_fast.nn.backbone import Backbone

TRAINED_SHARE = 0.45  # of the kept tokens, drawn at random, go through the tuned blocks in a training step


def _pick(tokens: Tensor, prefix: int, scores: Tensor, share: float) -> Tensor:
    """The prefix tokens of (B, T, D), and the `share` of the others whose scores (B, T - prefix) are highest."""
    best = scores.topk(max(1, round(share * scores.shape[1]))).indices + prefix
    return torch.cat([tokens[:, :prefix], tokens.gather(1, best[..., None].expand(-1, -1, tokens.shape[2]))], 1)


def _class_token(block: Any, tokens: Tensor) -> Tensor:
    """A block's output for the first token alone (B, 1, D). The others serve only as keys and values."""
    attention, first = block.attn, tokens[:, :1]
    qkv = attention.qkv(block.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1))
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind()
    mixed = F.scaled_dot_product_attention(attention.q_norm(queries[:, :, :1]), attention.k_norm(keys), values)
    first = first + block.ls1(attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2))))
    return first + block.ls2(block.mlp(block.norm2(first)))


class TokenPass(nn.Module):
    """`enter` runs the backbone's own blocks, and `leave` the copied ones. The raw view never sees the copy."""

    def __init__(self, backbone: Backbone, share: float, tuned_blocks: int) -> None:
        super().__init__()
        net = backbone.net
        plain = isinstance(net, VisionTransformer) and all(type(block) is Block for block in net.blocks)
        if not plain or net.global_pool != "token" or tuned_blocks > len(net.blocks):
            raise InputError(
                f"--object-tokens and --tuned-blocks need a plain ViT that pools its class token and has that many "
                f"blocks, and {backbone.name!r} is not one. Choose another --preset or --backbone."
            )
        self.share, self.split = share, len(net.blocks) - max(1, tuned_blocks)
        self.blocks = nn.ModuleList(copy.deepcopy(block) for block in net.blocks[len(net.blocks) - tuned_blocks :])
        self.norm = nn.Sequential(copy.deepcopy(net.norm), copy.deepcopy(net.fc_norm))
        for module in self.modules():
            module._forward_hooks.clear()  # the backbone's taps

    def reset(self, backbone: Backbone) -> None:
        """Make the copied blocks the backbone's again."""
        for own, block in zip(self.blocks, backbone.net.blocks[self.split :], strict=False):
            own.load_state_dict(block.state_dict())
        self.norm.load_state_dict(nn.Sequential(backbone.net.norm, backbone.net.fc_norm).state_dict())

    def enter(self, backbone: Backbone, images: Tensor, scores: Tensor | None) -> Tensor:
        """The tokens (B, T, D) of views. `scores` (B, H, W) ranks their cells; without it, all are kept."""
        net = backbone.net
        with backbone.computing(images.device):
            tokens = net._pos_embed(net.patch_embed(backbone.normalise(images)))
            if scores is not None and self.share < 1:
                tokens = _pick(tokens, net.num_prefix_tokens, scores.flatten(1), self.share)
            return net.blocks[: self.split](net.norm_pre(tokens))

    def leave(self, backbone: Backbone, tokens: Tensor) -> Tensor:
        """Their pooled features (B, D)."""
        net = backbone.net
        *blocks, last = self.blocks or net.blocks[-1:]
        if self.training and self.blocks:
            chance = torch.rand(len(tokens), tokens.shape[1] - net.num_prefix_tokens, device=tokens.device)
            tokens = _pick(tokens, net.num_prefix_tokens, chance, TRAINED_SHARE)
        with backbone.computing(tokens.device):
            for block in blocks:
                tokens = block(tokens)
            return self.norm(_class_token(last, tokens)[:, 0]).float()
