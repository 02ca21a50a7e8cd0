"""The encoder in plain PyTorch, with the learned biases added as a competent user would."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import by_distance
from .biases import BIAS_NAMES, Enhance, starting_biases


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    rel_bias: Tensor | None = None,
    enhance_bias: Tensor | None = None,
    enhance_rel_bias: Tensor | None = None,
    sdpa: bool = True,
    window: int | None = None,
) -> Tensor:
    """SDPA with the bias as a mask, plus one product for the enhancement; or the eager formula.

    Dropout acts on the sum of both terms, so with an enhancement it leaves only the formula.
    Fewer queries than keys stand for the last tokens.
    """
    queries, keys = q.shape[2], k.shape[2]
    offset = keys - queries
    bias = (
        None if rel_bias is None else by_distance(rel_bias, queries, keys, offset)[None].to(q.dtype)
    )
    if enhance_rel_bias is not None:
        enhance_bias = by_distance(enhance_rel_bias, queries, keys, offset)
    boost = None if enhance_bias is None else F.softplus(enhance_bias[..., -queries:, :])
    if window is not None:
        near = (
            q.new_ones(queries, keys, dtype=torch.bool).tril(offset + window).triu(offset - window)
        )
        bias = torch.where(near, q.new_zeros(()) if bias is None else bias, -torch.inf)
        boost = None if boost is None else boost * near
    if sdpa and (boost is None or dropout_p == 0):
        out = F.scaled_dot_product_attention(q, k, v, bias, dropout_p)
        if boost is not None:
            out = out + torch.einsum(
                "ij,bhjd->bhid" if boost.ndim == 2 else "hij,bhjd->bhid", boost.to(v.dtype), v
            )
    else:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        weights = (scores if bias is None else scores + bias).softmax(-1)
        out = F.dropout(weights if boost is None else weights + boost.to(v.dtype), dropout_p) @ v
    return out if boost is None else out / (1 + boost.sum(-1, keepdim=True)).to(out.dtype)


class SelfAttention(nn.MultiheadAttention):
    """Batch-first self-attention, as a PyTorch user would add the biases to it."""

    window: int | None = None

    def biases(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in BIAS_NAMES if hasattr(self, name)}

    def _for_last_token(self, x: Tensor) -> Tensor:
        """One query needs no keys or values: their weights go onto it and onto its result."""
        to_q, to_k, to_v = self.in_proj_weight.unflatten(0, (3, self.num_heads, -1))
        q_bias, _, v_bias = self.in_proj_bias.unflatten(0, (3, self.num_heads, -1))
        q = (torch.einsum("bd,hed->bhe", x[:, -1], to_q) + q_bias) * self.head_dim**-0.5
        scores = torch.einsum("bhe,hed->bhd", q, to_k) @ x.mT
        if hasattr(self, "rel_bias"):
            scores = (
                scores + by_distance(self.biases()["rel_bias"], 1, x.shape[1], x.shape[1] - 1)[:, 0]
            )
        weights = F.dropout(scores.softmax(-1), self.dropout, self.training)
        out = torch.einsum("bhd,hed->bhe", weights @ x, to_v)
        return (out + weights.sum(-1, keepdim=True) * v_bias).flatten(1)[:, None]

    def forward(  # type: ignore[override]
        self, x: Tensor, last: int | None = None, qkv: Tensor | None = None
    ) -> Tensor:
        """`qkv` is the projection of `x`, if the caller has a cheaper way to it."""
        weight, bias, size = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        if last == 1 and self.biases().keys() <= {"rel_bias"}:
            near = x if self.window is None else x[:, -1 - self.window :]
            return self.out_proj(self._for_last_token(near))
        if last is None:
            parts = (F.linear(x, weight, bias) if qkv is None else qkv).chunk(3, -1)
        else:
            queries = F.linear(x[:, -last:], weight[:size], bias[:size])
            parts = queries, *F.linear(x, weight[size:], bias[size:]).chunk(2, -1)
        q, k, v = (part.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for part in parts)
        dropout_p = self.dropout * self.training
        out = plain_attention(q, k, v, dropout_p, window=self.window, **self.biases())
        return self.out_proj(out.transpose(1, 2).flatten(2))


class EncoderLayer(nn.TransformerEncoderLayer):
    """A post-norm layer over `[B, N, d]`."""

    def __init__(
        self,
        *args: Any,
        max_distance: int | None = None,
        enhance: Enhance = None,
        window: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        attention: Any = self.self_attn
        attention.__class__, attention.window = SelfAttention, window
        biases = starting_biases(attention.num_heads, max_distance, enhance, self.linear1.weight)
        for name, bias in biases.items():
            attention.register_parameter(name, bias)

    def forward(  # type: ignore[override]
        self, x: Tensor, last: int | None = None, qkv: Tensor | None = None
    ) -> Tensor:
        """With `last`, only that many tokens from the end are computed."""
        update = self.dropout1(self.self_attn(x, last, qkv))
        x = self.norm1((x if last is None else x[:, -last:]) + update)
        return self.norm2(x + self._ff_block(x))


class Encoder(nn.Module):
    """A stack of post-norm GELU layers."""

    def __init__(self, layer_type: Any, layers: int, *sizes: Any, **biases: Any) -> None:
        """`sizes` are the model's width, the heads, the hidden width and the dropout."""
        super().__init__()
        self.layers = nn.ModuleList(
            layer_type(*sizes, activation="gelu", batch_first=True, **biases) for _ in range(layers)
        )

    def forward(self, x: Tensor, last: int | None = None, qkv: Tensor | None = None) -> Tensor:
        """`qkv` goes to the first layer, and `last` to the last."""
        for number, layer in enumerate(self.layers, 1):
            x = layer(x, last if number == len(self.layers) else None, qkv if number == 1 else None)
        return x
