"""NeuralForecast's own attention, and its PatchTST, which is also that of PatchTST's authors.

Its other Transformers are made of Time-Series-Library's layers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..nn.biases import LearnedBiases
from ..nn.parts import norm_of
from ..ops import block
from ..ops.attention import Options, attend
from . import time_series_library
from .base import Adapter, Layer, Upstream, flaw, is_tiny
from .weights import (
    DROPOUT,
    LINEAR,
    SEQUENCE,
    activation_of,
    is_per_token,
    linear_of,
    rate_of,
    stacked,
)


class FullAttention(time_series_library.FullAttention):
    """From 3.1, it masks as Time-Series-Library does only if it returns the weights."""

    _upstream = Upstream(("FullAttention",), ("7b7ef7cfea71a04a",))

    def _gains_nothing(self, first: Tensor) -> bool:
        """The original's SDPA is as quick as any for a few tokens."""
        plain = not (rate_of(self.dropout) or self.output_attention or self.biases())
        return plain and is_tiny(first.flatten(2))

    def _masking(self, attn_mask: Any) -> tuple[Tensor | None, bool]:
        if self.output_attention:
            return super()._masking(attn_mask)
        # It hands the mask to SDPA as it is, and is not causal without one.
        return attn_mask.mask[:, 0] if self.mask_flag and attn_mask else None, False


class Transpose(Adapter):
    _upstream = Upstream(("Transpose",), ("9a345b898ccffca7",), inner=True)

    def _unsuited(self) -> str | None:
        return None if sorted(self.dims) == [1, 2] else "it does not swap tokens and channels"


class DotProduct(Adapter, LearnedBiases):
    """With `res_attention`, it adds the scores of the layer before, and returns its own."""

    _upstream = Upstream(("_ScaledDotProductAttention",), ("1f65ba3f8407ec3a",))

    def _is_sdpa(self) -> bool:
        return False

    def _gains_nothing(self, first: Tensor) -> bool:
        return not self.biases()

    def _fused(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        prev: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Any:
        """Only for biases in a layer that is not fused: its callers get the whole matrices."""
        self.check_tokens(v.shape[2])
        if self._is_sdpa():
            options = Options(attn_mask, self.attn_dropout.p, **self.biases())
            return attend(q, k.mT, v, options)
        scores = q @ k * self.scale
        if prev is not None:
            scores = scores + prev
        padding = None if key_padding_mask is None else key_padding_mask[:, None, None]
        for mask in (attn_mask, padding):
            if mask is not None:
                is_bool = mask.dtype == torch.bool
                scores = scores.masked_fill(mask, -torch.inf) if is_bool else scores + mask
        options = Options(scores, scale=0.0, **self.biases())
        weights = self.attn_dropout(attend(q, k.mT, v, options, True)[1])
        return (weights @ v, weights, scores)[: 3 if self.res_attention else 2]


class DotProductWithSdpa(DotProduct):
    """From 3.1. SDPA ignores the `scale` parameter, and drops weights even in evaluation."""

    _upstream = Upstream(("_ScaledDotProductAttention",), ("4236ffb06f0e1c21",))

    def _is_sdpa(self) -> bool:
        return not self.res_attention


class Projections(Adapter):
    _upstream = Upstream(
        ("_MultiheadAttention",),
        ("56a7cf5980ebf61e",),
        {
            **dict.fromkeys(("W_Q", "W_K", "W_V", "to_out.0"), LINEAR),
            **dict.fromkeys(("to_out.1", "sdp_attn.attn_dropout"), DROPOUT),
            "to_out": SEQUENCE,
            "sdp_attn": (DotProduct,),
        },
        inner=True,
    )

    def _unsuited(self) -> str | None:
        return None if len(self.to_out) == 2 else "to_out has further steps"


def _norm_inside(norm: Any) -> nn.Module | None:
    """A LayerNorm itself, or the BatchNorm between two transposes; None for anything else."""
    if isinstance(norm, nn.LayerNorm):
        return norm if is_per_token(norm) else None
    kinds = (Transpose, nn.BatchNorm1d, Transpose)
    if len(norm) != len(kinds) or any(flaw(*pair) for pair in zip(norm, kinds, strict=True)):
        return None
    return norm[1]


Earlier = list[tuple[Tensor, Tensor]]  # the scaled queries and the keys of the layers so far


class PatchLayer(Adapter):
    _upstream = Upstream(
        ("TSTEncoderLayer",),
        ("5917432cc53c960b",),
        {
            "self_attn": (Projections,),
            **dict.fromkeys(("norm_attn", "norm_ffn"), (nn.LayerNorm, nn.Sequential)),
            **dict.fromkeys(("dropout_attn", "dropout_ffn", "ff.2"), DROPOUT),
            **dict.fromkeys(("ff.0", "ff.3"), LINEAR),
            "ff": SEQUENCE,
        },
        inner=True,
    )

    def _unsuited(self) -> str | None:
        if self.store_attn:
            return "it stores its attention weights"
        if _norm_inside(self.norm_attn) is None or _norm_inside(self.norm_ffn) is None:
            return "a norm is replaced or hooked"
        return None if len(self.ff) == 4 else "ff has further steps"

    def _start(
        self, x: Tensor, module: nn.Module
    ) -> tuple[Tensor, block.NormKind, block.Norm | None]:
        """A sublayer's input, and its closing norm. With `pre_norm` the residual is normed too."""
        kind, norm = norm_of(_norm_inside(module))
        return (block.normalize(x, norm, kind), kind, None) if self.pre_norm else (x, kind, norm)

    def _attention(self, x: Tensor, earlier: Earlier) -> Tensor:
        heads, product = self.self_attn, self.self_attn.sdp_attn
        product.check_tokens(x.shape[1])
        query, key, value = (linear_of(layer) for layer in (heads.W_Q, heads.W_K, heads.W_V))
        if product._is_sdpa():
            options = Options(None, product.attn_dropout.p, **product.biases())
        else:  # the scale is a parameter
            options = Options(None, rate_of(product.attn_dropout), scale=1.0, **product.biases())
            bias = None if query.bias is None else query.bias * product.scale
            query = block.Linear(query.weight * product.scale, bias)

        def attend_with_earlier(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
            # The sum of each layer's q @ k is one product of all their q with all their k.
            earlier.append((q, k))
            if len(earlier) > 1:
                q, k = (torch.cat(side, -1) for side in zip(*earlier, strict=True))
            return attend(q, k, v, options)[0]

        # Two dropouts in a row are one, which keeps what both keep.
        kept = (1 - rate_of(heads.to_out[1])) * (1 - rate_of(self.dropout_attn))
        x, kind, norm = self._start(x, self.norm_attn)
        spec = block.Spec(heads.n_heads, kind, attention=options, attention_out_dropout=1 - kept)
        qkv = (query, key, value) if self.res_attention else stacked((query, key, value), x)
        if self.res_attention:
            spec = spec._replace(attend=attend_with_earlier)
        weights = block.Attention(qkv, linear_of(heads.to_out[0]), norm)
        return block.attention_sublayer(x, weights, spec)

    def _feed_forward(self, x: Tensor) -> Tensor:
        up, activation, dropout, down = self.ff
        x, kind, norm = self._start(x, self.norm_ffn)
        spec = block.Spec(
            heads=1,
            norm=kind,
            activation=activation_of(activation),
            hidden_dropout=rate_of(dropout),
            output_dropout=rate_of(self.dropout_ffn),
        )
        weights = block.FeedForward(linear_of(up), linear_of(down), norm)
        return block.feed_forward_sublayer(x, weights, spec)


class PatchEncoder(Layer):
    """Residual attention with no matrix of scores, which takes all the layers together."""

    _upstream = Upstream(("TSTEncoder",), ("7f3e78e702ba87d2",), {"layers.*": (PatchLayer,)})

    def _fused(
        self, src: Tensor, key_padding_mask: Tensor | None = None, attn_mask: Tensor | None = None
    ) -> Tensor:
        if key_padding_mask is not None or attn_mask is not None:  # PatchTST passes neither
            return NotImplemented
        earlier: Earlier = []
        for layer in self.layers:
            src = layer._feed_forward(layer._attention(src, earlier))
        return src


ADAPTERS: tuple[type[Adapter], ...] = (
    FullAttention,
    Transpose,
    DotProduct,
    DotProductWithSdpa,
    Projections,
    PatchLayer,
    PatchEncoder,
)
