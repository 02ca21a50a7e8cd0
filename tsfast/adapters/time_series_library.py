"""Time-Series-Library, and the projects that copy its layers.

Those include iTransformer, Autoformer, LTSF-Linear and NeuralForecast. Their layers hold width-1
convolutions, which are linear layers between two transposes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..nn.biases import LearnedBiases
from ..ops import block
from ..ops.attention import Options, attend
from ..ops.encoder import activation_dropout
from ..ops.linear import linear
from .base import Adapter, Layer, Upstream, flaw
from .weights import (
    CONVOLUTION,
    DROPOUT,
    LAYER_NORM,
    LINEAR,
    activation_of,
    is_pointwise,
    layer_norm_of,
    linear_of,
    rate_of,
    stacked,
    wide_norm,
)

Attended = tuple[Tensor, Tensor | None]


class FullAttention(Adapter, LearnedBiases):
    _upstream = Upstream(
        ("FullAttention",),
        (
            "fb41162a25ee1ebd",  # Time-Series-Library, iTransformer, NeuralForecast 3.0
            "a45aee149dc3feb2",  # without tau and delta: Autoformer, LTSF-Linear, PatchTST
            "22a12274a9fc6faa",  # examples/itransformer.py
        ),
    )

    def _masking(self, attn_mask: Any) -> tuple[Tensor | None, bool]:
        """The allowed keys, and whether attention is causal."""
        if not self.mask_flag:
            return None, False
        return (None, True) if attn_mask is None else (~attn_mask.mask, False)

    def _options(self, attn_mask: Any, keys: Tensor) -> Options:
        self.check_tokens(keys.shape[1])
        mask, causal = self._masking(attn_mask)
        scale = self.scale or None
        return Options(mask, rate_of(self.dropout), causal, scale, **self.biases())

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: Options) -> Attended:
        q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
        if flaw(self.dropout, nn.Dropout) is None:
            out, weights = attend(q, k, v, options, bool(self.output_attention))
        else:  # its owner reads or changes the weights there
            weights = self.dropout(attend(q, k, v, options._replace(dropout_p=0.0), True)[1])
            out = weights @ v
        return out.transpose(1, 2).contiguous(), weights if self.output_attention else None

    def _fused(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Any,
        tau: Tensor | None = None,
        delta: Tensor | None = None,
    ) -> Attended:
        return self._attend(queries, keys, values, self._options(attn_mask, keys))


class DSAttention(FullAttention):
    """Its scores are `scale * (tau * q @ k + delta)`: a factor on q, and an additive mask."""

    _upstream = Upstream(("DSAttention",), ("2752ffa2d14ace5e",))

    def _fused(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Any,
        tau: Tensor | None = None,
        delta: Tensor | None = None,
    ) -> Attended:
        options = self._options(attn_mask, keys)
        if tau is not None:  # [B, 1]
            queries = queries * tau[:, None, None].to(queries.dtype)
        if delta is not None:  # [B, keys]
            added = delta[:, None, None] * (self.scale or queries.shape[-1] ** -0.5)
            if options.attn_mask is not None:
                added = torch.where(options.attn_mask, added, -torch.inf)
            options = options._replace(attn_mask=added)
        return self._attend(queries, keys, values, options)


class AttentionLayer(Layer):
    """The four projections around an inner attention."""

    _upstream = Upstream(
        ("AttentionLayer",),
        (
            "744547c9cc880240",  # Time-Series-Library, iTransformer
            "ef265c42c555b8ce",  # NeuralForecast 3
            "e06078835c74684f",  # without tau and delta
        ),
        {f"{name}_projection": LINEAR for name in ("query", "key", "value", "out")}
        | {"inner_attention": (FullAttention,)},
    )

    def _weights(self, norm: block.Norm | None, own: Tensor | None = None) -> block.Attention:
        """`own` are the tokens, if they attend to themselves."""
        qkv = self.query_projection, self.key_projection, self.value_projection
        q, k, v = (linear_of(layer) for layer in qkv)
        return block.Attention(
            (q, k, v) if own is None else stacked((q, k, v), own),
            linear_of(self.out_projection),
            norm,
        )

    def _fused(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Any,
        tau: Tensor | None = None,
        delta: Tensor | None = None,
    ) -> Attended:
        weights = self._weights(None)
        pairs = zip((queries, keys, values), block.split_qkv(weights.qkv), strict=True)
        q, k, v = (linear(x, *layer).unflatten(-1, (self.n_heads, -1)) for x, layer in pairs)
        out, attention = self.inner_attention._fused(q, k, v, attn_mask, tau, delta)
        return linear(out.flatten(2), *weights.out), attention


class _Layer(Layer):
    """The steps of every encoder and decoder layer."""

    def _unsuited(self) -> str | None:
        if not (is_pointwise(self.conv1) and is_pointwise(self.conv2)):
            return "its convolutions are not of width 1"
        if self.activation is not F.relu and self.activation is not F.gelu:
            return "its activation is neither F.relu nor F.gelu"
        return wide_norm(self)

    def _factors(self, tau: Tensor | None, delta: Tensor | None) -> dict[str, Tensor | None]:
        """What the original passes on to its attention."""
        return {"tau": tau, "delta": delta}

    def _spec(self, heads: int = 1, options: Options = Options()) -> block.Spec:  # noqa: B008
        p = rate_of(self.dropout)
        return block.Spec(
            heads,
            activation=activation_of(self.activation),
            attention=options,
            attention_out_dropout=p,
            hidden_dropout=p,
            output_dropout=p,
        )

    def _feed_forward(self, norm: nn.LayerNorm | None) -> block.FeedForward:
        after = None if norm is None else layer_norm_of(norm)
        return block.FeedForward(linear_of(self.conv1), linear_of(self.conv2), after)

    def _block_spec(self, attention: Any, mask: Any, keys: Tensor) -> block.Spec | None:
        """None unless the block can do all that this attention does."""
        if flaw(attention, AttentionLayer):
            return None
        inner = attention.inner_attention
        if (
            inner.output_attention
            or isinstance(inner, DSAttention)
            or flaw(inner.dropout, nn.Dropout)
        ):
            return None
        return self._spec(attention.n_heads, inner._options(mask, keys))

    def _attend(
        self,
        attention: Any,
        norm: nn.LayerNorm,
        x: Tensor,
        memory: Tensor | None,
        mask: Any,
        factors: dict[str, Tensor | None],
    ) -> Attended:
        """`norm(x + dropout(attention(x, memory)))`; with no memory, self-attention."""
        context = x if memory is None else memory
        after, spec = layer_norm_of(norm), self._block_spec(attention, mask, context)
        if spec is not None:
            own = attention._weights(after, x if memory is None else None)
            return block.attention_sublayer(x, own, spec, memory), None
        update, weights = attention(x, context, context, attn_mask=mask, **factors)[:2]
        return block.add_norm(update, x, after, "layer", rate_of(self.dropout)), weights


def _layer_parts(norms: int) -> dict[str, tuple[type, ...]]:
    parts = {"conv1": CONVOLUTION, "conv2": CONVOLUTION, "dropout": DROPOUT}
    return parts | {f"norm{number + 1}": LAYER_NORM for number in range(norms)}


class EncoderLayer(_Layer):
    _upstream = Upstream(("EncoderLayer",), ("f689318fd90f09b2",), _layer_parts(2))

    def _fused(
        self,
        x: Tensor,
        attn_mask: Any = None,
        tau: Tensor | None = None,
        delta: Tensor | None = None,
    ) -> Attended:
        feed_forward = self._feed_forward(self.norm2)
        spec = self._block_spec(self.attention, attn_mask, x)
        if spec is not None:
            attention = self.attention._weights(layer_norm_of(self.norm1), x)
            return block.block(x, block.Weights(attention, feed_forward), spec), None
        factors = self._factors(tau, delta)
        x, weights = self._attend(self.attention, self.norm1, x, None, attn_mask, factors)
        return block.feed_forward_sublayer(x, feed_forward, self._spec()), weights


class DecoderLayer(_Layer):
    _upstream = Upstream(("DecoderLayer",), ("1985a4a43e04a80b",), _layer_parts(3))

    def _cross(self, x: Tensor, cross: Tensor, mask: Any, factors: dict[str, Any]) -> Tensor:
        return self._attend(self.cross_attention, self.norm2, x, cross, mask, factors)[0]

    def _fused(
        self,
        x: Tensor,
        cross: Tensor,
        x_mask: Any = None,
        cross_mask: Any = None,
        tau: Tensor | None = None,
        delta: Tensor | None = None,
    ) -> Tensor:
        factors = self._factors(tau, None)
        x, _ = self._attend(self.self_attention, self.norm1, x, None, x_mask, factors)
        x = self._cross(x, cross, cross_mask, self._factors(tau, delta))
        return block.feed_forward_sublayer(x, self._feed_forward(self.norm3), self._spec())


class _Early(_Layer):
    """From before `tau` and `delta`, as in Autoformer's repository and NeuralForecast."""

    def _factors(self, tau: Tensor | None, delta: Tensor | None) -> dict[str, Tensor | None]:
        return {}


class EarlyEncoderLayer(_Early, EncoderLayer):
    _upstream = Upstream(
        ("EncoderLayer", "TransEncoderLayer"), ("a9f232efab792a62",), _layer_parts(2)
    )


class EarlyDecoderLayer(_Early, DecoderLayer):
    _upstream = Upstream(
        ("DecoderLayer", "TransDecoderLayer"), ("5aaf54aa6ab9ad8b",), _layer_parts(3)
    )


class TimeXerLayer(DecoderLayer):
    """A decoder layer in which only the last token of each series attends to the memory."""

    _upstream = Upstream(("EncoderLayer",), ("7d4a27cf1896176f",), _layer_parts(3))

    def _cross(self, x: Tensor, cross: Tensor, mask: Any, factors: dict[str, Any]) -> Tensor:
        patches, last = x.split([x.shape[1] - 1, 1], 1)
        by_sample = last.reshape(cross.shape[0], -1, x.shape[-1])
        updated = super()._cross(by_sample, cross, mask, factors)
        return torch.cat([patches, updated.reshape(last.shape)], 1)


class AutoformerEncoderLayer(_Layer):
    """Also FEDformer's. Decompositions stand where the norms would."""

    _upstream = Upstream(("EncoderLayer",), ("ef98ea09fa3a450d",), _layer_parts(0))

    def _fused(self, x: Tensor, attn_mask: Any = None) -> Attended:
        update, weights = self.attention(x, x, x, attn_mask=attn_mask)
        x, _ = self.decomp1(x + self.dropout(update))
        x = block.feed_forward_sublayer(x, self._feed_forward(None), self._spec())
        return self.decomp2(x)[0], weights


class AutoformerDecoderLayer(_Layer):
    _upstream = Upstream(("DecoderLayer",), ("710974243920895d",), _layer_parts(0))

    def _fused(
        self, x: Tensor, cross: Tensor, x_mask: Any = None, cross_mask: Any = None
    ) -> tuple[Tensor, Tensor]:
        update = self.self_attention(x, x, x, attn_mask=x_mask)[0]
        x, first = self.decomp1(x + self.dropout(update))
        update = self.cross_attention(x, cross, cross, attn_mask=cross_mask)[0]
        x, second = self.decomp2(x + self.dropout(update))
        x = block.feed_forward_sublayer(x, self._feed_forward(None), self._spec())
        x, third = self.decomp3(x)
        return x, self.projection((first + second + third).mT).mT


class PatchEmbedding(Layer):
    _upstream = Upstream(
        ("PatchEmbedding",), ("13650fc3f5b30541",), {"value_embedding": LINEAR, "dropout": DROPOUT}
    )

    def _fused(self, x: Tensor) -> tuple[Tensor, int]:
        series = self.padding_patch_layer(x).flatten(0, 1)
        positions = self.position_embedding(series.unfold(-1, self.patch_len, self.stride))
        weight, bias = linear_of(self.value_embedding)
        if positions.ndim == 3 and positions.shape[0] == 1:
            tokens = ops.patch_embed(series, weight, bias, positions[0], stride=self.stride)
        else:
            tokens = ops.patch_embed(series, weight, bias, stride=self.stride) + positions
        return activation_dropout(tokens, rate_of(self.dropout)), x.shape[1]


class MovingAverage(Adapter):
    """Over the second dimension."""

    _upstream = Upstream(
        ("moving_avg", "MovingAvg"),
        (
            "300d45b07f9482fa",  # Autoformer, DLinear and their copies
            "5570dabab245a3ce",  # FEDformer's, which differs for even sizes only
            "a4c1d4783ba63cde",  # NeuralForecast's DLinear, on [B, T]
        ),
        {"avg": (nn.AvgPool1d,)},
    )

    def _unsuited(self) -> str | None:
        pool, size = self.avg, self.kernel_size
        geometry = pool.kernel_size, pool.stride, pool.padding
        if type(size) is not int or size % 2 == 0 or geometry != ((size,), (1,), (0,)):
            return "its window is not of an odd size with a stride of 1"
        return None

    def _fused(self, x: Tensor) -> Any:
        return ops.moving_average(x, self.kernel_size, dim=1)


ADAPTERS: tuple[type[Adapter], ...] = (
    FullAttention,
    DSAttention,
    AttentionLayer,
    EncoderLayer,
    DecoderLayer,
    EarlyEncoderLayer,
    EarlyDecoderLayer,
    TimeXerLayer,
    AutoformerEncoderLayer,
    AutoformerDecoderLayer,
    PatchEmbedding,
    MovingAverage,
)
