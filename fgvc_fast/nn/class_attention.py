"""Class attention: a ViT's block for its class token alone."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class ClassAttention(nn.Module):
    """Starts as a copy of `block`, and gives that block's output for the class token.

    With one query, the key projection can be applied to the query and the value projection to the pooled token, so
    no other token is ever multiplied by a weight matrix. That makes a training step cheap.
    """

    def __init__(self, block: Any) -> None:
        super().__init__()
        attention, width = block.attn, block.attn.qkv.in_features
        weights = attention.qkv.weight.detach().unflatten(0, (3, attention.num_heads, -1))
        queries, keys, values = weights.clone()
        biases = weights.new_zeros(weights.shape[:3]) if attention.qkv.bias is None else attention.qkv.bias.detach()
        query_bias, _, value_bias = biases.view(3, -1).clone()  # the keys' bias is the same for every token
        self.query = nn.utils.skip_init(nn.Linear, width, len(query_bias), device=weights.device)
        self.query.weight, self.query.bias = nn.Parameter(queries.flatten(0, 1)), nn.Parameter(query_bias)
        self.keys = nn.Parameter(keys.clone())  # heads, head width, D
        self.values, self.value_bias = nn.Parameter(values.mT.contiguous()), nn.Parameter(value_bias)
        self.norm, self.scale = copy.deepcopy(block.norm1), attention.scale
        self.project = copy.deepcopy(nn.Sequential(attention.norm, attention.proj, block.ls1))
        self.mlp = copy.deepcopy(nn.Sequential(block.norm2, block.mlp, block.ls2))

    def forward(self, first: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """The class token (B, D) after attending to itself and `others` (B, T, D), and its attention (B, T) to them."""
        tokens = self.norm(torch.cat([first[:, None], others], 1))
        queries = self.query(tokens[:, 0]).unflatten(1, (len(self.keys), -1)) * self.scale
        logits = (queries.transpose(0, 1) @ self.keys).transpose(0, 1) @ tokens.mT  # B, heads, 1 + T
        attention = logits.softmax(2)
        pooled = attention @ tokens
        mixed = (pooled.transpose(0, 1) @ self.values).transpose(0, 1).flatten(1) + self.value_bias
        first = first + self.project(mixed)
        return first + self.mlp(first), attention[..., 1:].float().mean(1)
