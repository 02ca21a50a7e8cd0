"""The encoder in plain PyTorch, with the learned biases added as a competent user would."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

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
) -> Tensor:
    """SDPA with the bias as a mask, plus one product for the enhancement; or the eager formula.

    Dropout acts on the sum of both terms, so with an enhancement it leaves only the formula.
    """
    queries, keys = q.shape[2], k.shape[2]
    bias = None if rel_bias is None else by_distance(rel_bias, queries, keys)[None].to(q.dtype)
    if enhance_rel_bias is not None:
        enhance_bias = by_distance(enhance_rel_bias, queries, keys)
    boost = None if enhance_bias is None else F.softplus(enhance_bias)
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

    def biases(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in BIAS_NAMES if hasattr(self, name)}

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        qkv = F.linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(
            -1, (3, self.num_heads, -1)
        )
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        out = plain_attention(q, k, v, dropout_p=self.dropout * self.training, **self.biases())
        return self.out_proj(out.transpose(1, 2).flatten(2))


class EncoderLayer(nn.TransformerEncoderLayer):
    """A post-norm layer over `[B, N, d]`."""

    def __init__(
        self, *args: Any, max_distance: int | None = None, enhance: Enhance = None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.self_attn.__class__ = SelfAttention
        heads, like = self.self_attn.num_heads, self.linear1.weight
        for name, bias in starting_biases(heads, max_distance, enhance, like).items():
            self.self_attn.register_parameter(name, bias)

    def forward(self, x: Tensor, last: int | None = None) -> Tensor:  # type: ignore[override]
        """With `last`, only that many tokens from the end are returned."""
        x = self.norm1(x + self.dropout1(self.self_attn(x)))
        x = self.norm2(x + self._ff_block(x))
        return x if last is None else x[:, x.shape[1] - last :]


class Encoder(nn.Module):
    """A stack of post-norm GELU layers. With `checkpointing`, each is recomputed in backward."""

    def __init__(self, layer_type: Any, layers: int, *sizes: Any, **biases: Any) -> None:
        """`sizes` are the model's width, the heads, the hidden width and the dropout."""
        super().__init__()
        self.checkpointing = False
        self.layers = nn.ModuleList(
            layer_type(*sizes, activation="gelu", batch_first=True, **biases) for _ in range(layers)
        )

    def forward(self, x: Tensor, last: int | None = None, **options: Any) -> Tensor:
        for number, layer in enumerate(self.layers, 1):
            own = {"last": last if number == len(self.layers) else None, **options}
            if self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, use_reentrant=False, **own)
            else:
                x = layer(x, **own)
        return x
