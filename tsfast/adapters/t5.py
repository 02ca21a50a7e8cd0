"""The layers of transformers' T5, of which Chronos-Bolt is made and Chronos-2 has copies."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops import block
from ..ops.attention import Options
from ..ops.encoder import activation_dropout
from ..ops.linear import linear
from .base import Adapter, Upstream
from .weights import DROPOUT, LINEAR, activation_of, linear_of, rate_of


def _released(name: str, parts: Mapping[str, tuple[type, ...]]) -> Upstream:
    """T5's code changes with most releases of transformers, and what it computes never does."""
    return Upstream((name,), parts=parts, released_in="transformers", inner=True)


class RMSNorm(Adapter):
    _upstream = Upstream(
        ("T5LayerNorm", "Chronos2LayerNorm"),
        ("c8187b99f00c0e02",),
        released_in="transformers",
        inner=True,
    )

    def _norm(self) -> block.Norm:
        return block.Norm(self.weight, eps=self.variance_epsilon)

    def _fused(self, hidden_states: Tensor) -> Tensor:
        if hidden_states.dtype != self.weight.dtype:
            return NotImplemented
        return block.normalize(hidden_states, self._norm(), "rms")


class Dense(Adapter):
    _upstream = Upstream(
        ("T5DenseActDense", "MLP"),
        ("3b7d03d011afeb41", "9d919ad088953bfb"),
        {"wi": LINEAR, "wo": LINEAR, "dropout": DROPOUT},
        released_in="transformers",
        inner=True,
    )

    def _unsuited(self) -> str | None:
        # In fp16, transformers keeps `wo` in fp32 and clamps what overflows.
        dtypes = {self.wi.weight.dtype, self.wo.weight.dtype}
        return "it is in float16" if len(dtypes) > 1 or torch.float16 in dtypes else None


class FeedForward(Adapter):
    _upstream = _released(
        "T5LayerFF", {"DenseReluDense": (Dense,), "layer_norm": (RMSNorm,), "dropout": DROPOUT}
    )

    def _dense(self) -> Dense:
        return self.DenseReluDense

    def _fused(self, hidden_states: Tensor) -> Tensor:
        dense = self._dense()
        spec = block.Spec(
            heads=1,
            norm="rms",
            pre_norm=True,
            activation=activation_of(dense.act),
            hidden_dropout=rate_of(dense.dropout),
            output_dropout=rate_of(self.dropout),
        )
        layers = linear_of(dense.wi), linear_of(dense.wo)
        weights = block.FeedForward(*layers, self.layer_norm._norm())
        return block.feed_forward_sublayer(hidden_states, weights, spec)


PROJECTIONS = dict.fromkeys("qkvo", LINEAR)


def sublayer(layer: Any, heads: Any, options: Options) -> tuple[block.Attention, block.Spec]:
    """The block's view of an attention layer, whose projections are in `heads`."""
    q, k, v, out = (linear_of(part) for part in (heads.q, heads.k, heads.v, heads.o))
    options = options._replace(dropout_p=heads.dropout if heads.training else 0.0, scale=1.0)
    rate = rate_of(layer.dropout)
    spec = block.Spec(heads.n_heads, "rms", True, attention=options, attention_out_dropout=rate)
    return block.Attention((q, k, v), out, layer.layer_norm._norm()), spec


def attend_to_itself(x: Tensor, weights: block.Attention, spec: block.Spec) -> Tensor:
    """The sublayer for tokens that each see only themselves: the softmax of one score is 1."""
    query, key, value = block.split_qkv(weights.qkv)
    norm, out, p = weights.norm, weights.out, spec.attention.dropout_p
    assert norm is not None
    assert norm.weight is not None
    if torch.is_grad_enabled():
        # Their gradients are zero. Optimisers and DDP treat a missing gradient differently.
        unused = (*query, *key, spec.attention.rel_bias)
        zero = sum(0 * t.flatten()[0] for t in unused if t is not None)
        norm = norm._replace(weight=norm.weight + zero)
    normalised = block.normalize(x, norm, spec.norm)
    tokens = x.numel() // x.shape[-1]
    if p == 0 and value.bias is None and tokens > 2 * x.shape[-1]:
        mixed, out = normalised, block.Linear(linear(out.weight, value.weight.T), out.bias)
    else:
        mixed = linear(normalised, *value).unflatten(-1, (spec.heads, -1))
        if p:
            mixed = mixed * activation_dropout(mixed.new_ones(mixed.shape[:-1]), p)[..., None]
        mixed = mixed.flatten(-2)
    return block.project_add(mixed, out, x, None, spec.norm, spec.attention_out_dropout)


class Attention(Adapter):
    _upstream = _released("T5Attention", PROJECTIONS)

    def _unsuited(self) -> str | None:
        return None if self.k.bias is None and self.v.bias is None else "k or v has a bias"

    def _table(self, tokens: int) -> Tensor:
        """Its bucketed bias as `rel_bias`. Buckets count from the query to the key; we, back."""
        embedding, farthest = self.relative_attention_bias, self.relative_attention_max_distance
        radius = min(tokens - 1, farthest)
        distances = torch.arange(radius, -radius - 1, -1, device=embedding.weight.device)
        buckets = self._relative_position_bucket(
            distances, not self.is_decoder, self.relative_attention_num_buckets, farthest
        )
        return embedding(buckets).T


class SelfAttention(Adapter):
    _upstream = _released(
        "T5LayerSelfAttention",
        {"SelfAttention": (Attention,), "layer_norm": (RMSNorm,), "dropout": DROPOUT},
    )


class CrossAttention(Adapter):
    _upstream = _released(
        "T5LayerCrossAttention",
        {"EncDecAttention": (Attention,), "layer_norm": (RMSNorm,), "dropout": DROPOUT},
    )

    def _one_query(self, x: Tensor, memory: Tensor, allowed: Tensor) -> Tensor:
        """The query goes through the keys' projection, and the mixture through the values'.

        That spares projecting all of `memory` twice in every layer.
        """
        weights, spec = sublayer(self, self.EncDecAttention, Options())
        query, key, value = block.split_qkv(weights.qkv)
        by_head = (spec.heads, -1)
        q = linear(block.normalize(x[:, 0], weights.norm, "rms"), *query)
        probes = torch.einsum(
            "bhe,hed->bhd", q.unflatten(1, by_head), key.weight.unflatten(0, by_head)
        )
        scores = probes @ memory.mT
        scores = scores.masked_fill(~allowed[:, None], torch.finfo(scores.dtype).min)
        mixtures = activation_dropout(scores.softmax(-1), spec.attention.dropout_p) @ memory
        mixed = torch.einsum("bhd,hed->bhe", mixtures, value.weight.unflatten(0, by_head))
        rate = spec.attention_out_dropout
        return block.project_add(mixed.flatten(1)[:, None], weights.out, x, None, "rms", rate)


class Block(Adapter):
    _upstream = _released("T5Block", {"layer.*": (SelfAttention, CrossAttention, FeedForward)})

    def _unsuited(self) -> str | None:
        if self.training and getattr(self, "gradient_checkpointing", False):
            return "it uses gradient checkpointing"
        kinds = (SelfAttention, CrossAttention) if self.is_decoder else (SelfAttention,)
        expected = len(self.layer) == len(kinds) + 1
        if not (expected and all(map(isinstance, self.layer, (*kinds, FeedForward)))):
            return "its layers are rearranged"
        return None


class Stack(Adapter):
    _upstream = _released(
        "T5Stack", {"block.*": (Block,), "final_layer_norm": (RMSNorm,), "dropout": DROPOUT}
    )

    def _unsuited(self) -> str | None:
        if self.config.output_attentions or self.config.output_hidden_states:
            return "its config asks for every layer's outputs"
        if not hasattr(self.block[0].layer[0].SelfAttention, "relative_attention_bias"):
            return "its first layer has no relative bias"
        return None

    def _bias(self, tokens: int) -> Tensor:
        """All layers share the first one's."""
        return self.block[0].layer[0].SelfAttention._table(tokens)

    def _fused(self, *args: Any, **inputs: Any) -> Any:
        """The encoder, called as Chronos-Bolt calls it."""
        if self.is_decoder or args or inputs.keys() != {"attention_mask", "inputs_embeds"}:
            return NotImplemented
        x, mask = inputs["inputs_embeds"], inputs["attention_mask"]
        if mask is None or mask.ndim != 2:
            return NotImplemented
        from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

        options = Options(mask.bool()[:, None, None], rel_bias=self._bias(x.shape[1]))
        x = self.dropout(x)
        for each in self.block:
            attention, feed_forward = each.layer
            x = block.attention_sublayer(x, *sublayer(attention, attention.SelfAttention, options))
            x = feed_forward._fused(x)
        x = self.dropout(self.final_layer_norm(x))
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=x)

    def _decode_one(self, tokens: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        """The decoder on `[B, 1]` tokens, with no cache."""
        x, allowed = self.dropout(self.embed_tokens(tokens)), mask.bool()
        options = Options(rel_bias=self._bias(1))
        for each in self.block:
            attention, cross_attention, feed_forward = each.layer
            x = attend_to_itself(x, *sublayer(attention, attention.SelfAttention, options))
            x = feed_forward._fused(cross_attention._one_query(x, memory, allowed))
        return self.dropout(self.final_layer_norm(x))


ADAPTERS: tuple[type[Adapter], ...] = (
    RMSNorm,
    Dense,
    FeedForward,
    Attention,
    SelfAttention,
    CrossAttention,
    Block,
    Stack,
)
