"""A model in the style of iTransformer and Time-Series-Library, upgraded to enhanced attention."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

import tsfast
from tsfast.reference.transformer import plain_attention

from .compare import DEVICE, compare


class FullAttention(nn.Module):
    """The inner attention, with the interface that those projects share."""

    def __init__(
        self,
        mask_flag: bool = True,
        scale: float | None = None,
        attention_dropout: float = 0.1,
        output_attention: bool = False,
    ) -> None:
        super().__init__()
        self.mask_flag, self.scale, self.output_attention = mask_flag, scale, output_attention
        self.dropout = nn.Dropout(attention_dropout)

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Any,
        tau: Any = None,
        delta: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
        scores = q @ k.mT * (self.scale or q.shape[-1] ** -0.5)
        if self.mask_flag:
            future = torch.ones_like(scores, dtype=torch.bool).triu(1)
            scores = scores.masked_fill(future if attn_mask is None else attn_mask.mask, -torch.inf)
        weights = self.dropout(scores.softmax(-1))
        return (weights @ v).transpose(
            1, 2
        ).contiguous(), weights if self.output_attention else None


class EnhancedByHand(nn.Module):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.enhance_bias = nn.Parameter(torch.zeros(tokens, tokens))

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Any
    ) -> tuple[Tensor, None]:
        q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
        out = plain_attention(q, k, v, 0.1 * self.training, enhance_bias=self.enhance_bias)
        return out.transpose(1, 2).contiguous(), None


class AttentionLayer(nn.Module):
    def __init__(self, width: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads, self.inner_attention = n_heads, FullAttention(mask_flag=False)
        self.inputs, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.inputs(x).unflatten(2, (3, self.n_heads, -1)).unbind(2)
        return self.output(self.inner_attention(q, k, v, None)[0].flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = AttentionLayer(width, heads)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(x + self.attention(x))
        return self.norm2(x + self.mlp(x))


class Inverted(nn.Module):
    """Each variable's whole history is one token."""

    def __init__(self, lookback: int, horizon: int, width: int, heads: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(lookback, width), nn.Linear(width, horizon)
        self.layers = nn.Sequential(Block(width, heads), Block(width, heads))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(x.mT))).mT


if __name__ == "__main__":
    original = Inverted(96, 96, 128, 8)

    upgraded = tsfast.convert(copy.deepcopy(original), enhance=321)

    plain: Any = copy.deepcopy(original)
    for block in plain.layers:
        block.attention.inner_attention = EnhancedByHand(321)
    x, y = torch.randn(2, 8, 96, 321, device=DEVICE)
    models = {"original": original, "plain PyTorch": plain, "tsfast": upgraded}
    compare(models, lambda model: (model(x) - y).square().mean())
