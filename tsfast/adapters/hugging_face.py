"""The time-series models of transformers, and attention for any of its models."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._registration import IMPLEMENTATION
from ..nn.biases import LearnedBiases
from ..nn.parts import norm_of, project
from ..ops import block, compat
from ..ops.attention import Options, attend
from . import time_series_library
from .base import Adapter, Layer, Upstream, flaw, is_tiny
from .weights import (
    LAYER_NORM,
    LINEAR,
    OPTIONAL_DROPOUT,
    SEQUENCE,
    activation_of,
    layer_norm_of,
    linear_of,
    rate_of,
    stacked,
    wide_norm,
)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """What `attn_implementation="tsfast"` calls. It gets the masks of eager attention."""
    for name in ("softcap", "s_aux"):
        if options.get(name) is not None:
            raise ValueError(f'attn_implementation="tsfast" has no {name}; use "eager"')
    if (repeats := query.shape[1] // key.shape[1]) > 1:  # grouped queries
        key, value = (x.repeat_interleave(repeats, 1) for x in (key, value))
    query, key, value = (
        x.expand(max(len(query), len(key)), -1, -1, -1) for x in (query, key, value)
    )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    is_causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    mask = attention_mask
    if position_bias is not None and mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, position_bias, -torch.inf)
    elif position_bias is not None:
        mask = position_bias if mask is None else position_bias + mask
    # transformers collects the weights through hooks.
    wanted = bool(options.get("output_attentions") or compat.hooks_of(module))
    out, weights = attend(query, key, value, Options(mask, dropout, is_causal, scaling), wanted)
    return out.transpose(1, 2).contiguous(), weights


_PROJECTIONS = {f"{name}_proj": LINEAR for name in ("q", "k", "v", "out")}


class PatchAttention(Adapter, LearnedBiases):
    _upstream = Upstream(("PatchTSTAttention", "PatchTSMixerAttention"), ("4cb4e7985c0c2de7",))

    def _gains_nothing(self, first: Tensor) -> bool:
        return self.config._attn_implementation == "sdpa" and is_tiny(first) and not self.biases()

    def _options(self, keys: Tensor, mask: Tensor | None = None) -> Options:
        self.check_tokens(keys.shape[-2])
        p, causal = self.dropout if self.training else 0.0, self.is_causal and mask is None
        return Options(mask, p, causal, self.scaling, **self.biases())

    def _fused(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        output_attentions: bool | None = False,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        context = hidden_states if key_value_states is None else key_value_states
        inputs = (self.q_proj, hidden_states), (self.k_proj, context), (self.v_proj, context)
        q, k, v = (
            project(layer, x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for layer, x in inputs
        )
        # Eager attention always returns its weights, which a hook may read.
        hooked = self.config._attn_implementation == "eager" and compat.hooks_of(self)
        options = self._options(context, attention_mask)
        out, weights = attend(q, k, v, options, bool(output_attentions or hooked))
        return project(self.out_proj, out.transpose(1, 2).flatten(2)), weights


class PatchNorm(Adapter):
    _upstream = Upstream(
        ("PatchTSTBatchNorm",), ("3e0b2646da036751",), {"batchnorm": (nn.BatchNorm1d,)}, inner=True
    )


class PatchLayer(Layer):
    _upstream = Upstream(
        ("PatchTSTEncoderLayer",),
        ("60c5af8f92665034",),
        {
            "self_attn": (PatchAttention,),
            **{f"self_attn.{name}": kinds for name, kinds in _PROJECTIONS.items()},
            **dict.fromkeys(("norm_sublayer1", "norm_sublayer3"), (PatchNorm, nn.LayerNorm)),
            **dict.fromkeys(("dropout_path1", "dropout_path3", "ff.2"), OPTIONAL_DROPOUT),
            **dict.fromkeys(("ff.0", "ff.3"), LINEAR),
            "ff": SEQUENCE,
        },
    )

    def _unsuited(self) -> str | None:
        if self.channel_attention and (
            flaw(self.norm_sublayer2, PatchNorm, nn.LayerNorm)
            or flaw(self.dropout_path2, *OPTIONAL_DROPOUT)
        ):
            return "a part of its attention across channels is replaced or hooked"
        return wide_norm(self) if len(self.ff) == 4 else "ff has further steps"

    def _attention(self, x: Tensor, norm: Any, dropout: nn.Module) -> Tensor:
        """Along the third of four dimensions."""
        heads, tokens = self.self_attn, x.flatten(0, 1)
        q, k, v, out = (linear_of(getattr(heads, name)) for name in _PROJECTIONS)
        kind, weights = norm_of(getattr(norm, "batchnorm", norm))
        spec = block.Spec(heads.num_heads, kind, self.pre_norm, attention=heads._options(tokens))
        spec = spec._replace(attention_out_dropout=rate_of(dropout))
        qkv = stacked((q, k, v), tokens)
        tokens = block.attention_sublayer(tokens, block.Attention(qkv, out, weights), spec)
        return tokens.reshape(x.shape)

    def _fused(self, hidden_state: Tensor, output_attentions: bool | None = None) -> Any:
        if output_attentions:
            return NotImplemented
        x = self._attention(hidden_state, self.norm_sublayer1, self.dropout_path1)
        if self.channel_attention:
            x = self._attention(x.transpose(1, 2), self.norm_sublayer2, self.dropout_path2)
            x = x.transpose(1, 2)
        up, activation, dropout, down = self.ff
        kind, norm = norm_of(getattr(self.norm_sublayer3, "batchnorm", self.norm_sublayer3))
        spec = block.Spec(
            heads=1,
            norm=kind,
            pre_norm=self.pre_norm,
            activation=activation_of(activation),
            hidden_dropout=rate_of(dropout),
            output_dropout=rate_of(self.dropout_path3),
        )
        weights = block.FeedForward(linear_of(up), linear_of(down), norm)
        return (block.feed_forward_sublayer(x.flatten(0, 1), weights, spec).reshape(x.shape),)


class Patchify(Adapter):
    _upstream = Upstream(("PatchTSTPatchify", "PatchTSMixerPatchify"), ("ab406df8d8fe6174",))

    def _fused(self, past_values: Tensor) -> Any:
        unused = (self.sequence_length - self.patch_length) % self.patch_stride
        fits = past_values.ndim == 3 and past_values.shape[1] == self.sequence_length
        if not (fits and past_values.is_floating_point() and self.sequence_start == unused):
            return NotImplemented
        return ops.patchify(past_values.mT, self.patch_length, self.patch_stride, align="end")


class Masking(Adapter):
    _upstream = Upstream(("PatchTSTMasking", "PatchTSMixerMasking"), ("a7b72b55b31a6e8d",))

    def _fused(self, patch_input: Tensor) -> Any:
        """Draws as the original does, so that a seed gives the same mask."""
        batch, channels, patches, length = patch_input.shape
        plain = self.mask_type == "random" and self.unmasked_channel_indices is None
        if not (plain and 0 <= self.random_mask_ratio < 1):
            return NotImplemented
        rows = (batch, 1 if self.channel_consistent_masking else channels, patches)
        hidden = patches - int(patches * (1 - self.random_mask_ratio))
        hide = torch.rand(rows, device=patch_input.device).topk(hidden, sorted=False).indices
        mask = patch_input.new_zeros(batch, channels, patches, dtype=torch.bool)
        masked = ops.patchify(patch_input.flatten(2), length, hide=hide, fill=self.mask_value)
        return masked, mask.scatter_(2, hide.expand(batch, channels, -1), True)


class CachedAttention(Adapter):
    """It keeps its own code, which manages the cache, and is only pointed at our attention."""

    _upstream = Upstream(
        ("TimeSeriesTransformerAttention", "InformerAttention"),
        ("930329a294ecbba0", "0c652294ff7dbd3b"),  # 5.27; 5.16 to 5.20
    )

    config: Any

    def _prepare(self) -> None:
        if self.config is not None and self.config._attn_implementation == "eager":
            self.config = copy.copy(self.config)  # other models may share the original
            self.config._attn_implementation = IMPLEMENTATION


_LAYER_PARTS = {
    **dict.fromkeys(("fc1", "fc2"), LINEAR),
    **dict.fromkeys(("self_attn_layer_norm", "final_layer_norm"), LAYER_NORM),
}


class EncoderLayer(Layer):
    _upstream = Upstream(
        ("TimeSeriesTransformerEncoderLayer", "InformerEncoderLayer"),
        ("a3c596808ff99270", "bcacd937b050fd2e"),  # 5.27; 5.16 to 5.20
        _LAYER_PARTS,
    )

    def _unsuited(self) -> str | None:
        drops_all = 1 in (self.dropout, self.activation_dropout)
        return "it drops everything" if drops_all else wide_norm(self)

    def _add(self, update: Tensor, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        p = self.dropout if self.training else 0.0
        return block.add_norm(update, x, layer_norm_of(norm), "layer", p)

    def _feed_forward(self, x: Tensor) -> Tensor:
        spec = block.Spec(heads=1, activation=activation_of(self.activation_fn))
        if self.training:
            spec = spec._replace(
                hidden_dropout=self.activation_dropout, output_dropout=self.dropout
            )
        layers, norm = (linear_of(self.fc1), linear_of(self.fc2)), self.final_layer_norm
        return block.feed_forward_sublayer(x, block.FeedForward(*layers, layer_norm_of(norm)), spec)

    def _fused(self, hidden_states: Tensor, attention_mask: Tensor | None, **options: Any) -> Any:
        if hidden_states.dtype == torch.float16:  # the original clamps what overflows
            return NotImplemented
        update, _ = self.self_attn(hidden_states, attention_mask=attention_mask, **options)
        return self._feed_forward(self._add(update, hidden_states, self.self_attn_layer_norm))


class DecoderLayer(EncoderLayer):
    _upstream = Upstream(
        ("TimeSeriesTransformerDecoderLayer", "InformerDecoderLayer"),
        ("e8908d3eabe6b615", "bbe4a6814c267ab1"),  # 5.27; 5.16 to 5.20
        _LAYER_PARTS | {"encoder_attn_layer_norm": LAYER_NORM},
    )

    def _fused(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        *others: Any,
        use_cache: bool | None = True,
        **options: Any,
    ) -> Any:
        """`options` hold the cache, whose keyword differs between versions."""
        if others or encoder_hidden_states is None:
            return NotImplemented
        update, _ = self.self_attn(hidden_states, attention_mask=attention_mask, **options)
        x = self._add(update, hidden_states, self.self_attn_layer_norm)
        update, _ = self.encoder_attn(
            x,
            key_value_states=encoder_hidden_states,
            attention_mask=encoder_attention_mask,
            **options,
        )
        return self._feed_forward(self._add(update, x, self.encoder_attn_layer_norm))


class Decomposition(time_series_library.MovingAverage):
    _upstream = time_series_library.MovingAverage._upstream._replace(
        names=("AutoformerSeriesDecompositionLayer",), fingerprints=("dec4aa7098f2e128",)
    )

    def _fused(self, x: Tensor) -> tuple[Tensor, Tensor]:
        trend = super()._fused(x)
        return x - trend, trend


ADAPTERS: tuple[type[Adapter], ...] = (
    PatchAttention,
    PatchNorm,
    PatchLayer,
    Patchify,
    Masking,
    CachedAttention,
    EncoderLayer,
    DecoderLayer,
    Decomposition,
)
