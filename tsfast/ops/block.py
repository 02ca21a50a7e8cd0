"""The Transformer block as a function of `(x, weights, spec)`, and its parts.

Layers, models and adapters only gather their weights for it. All parts route their own work, so
they serve any size, type and device.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference.attention import by_distance
from . import checks
from .attention import Options, attend, packed_attention
from .dense import dense, suits_dense
from .encoder import activation_dropout, dropout_add_norm
from .linear import linear

NormKind = Literal["layer", "rms", "batch"]
Activation = Literal["identity", "relu", "gelu"] | Callable[[Tensor], Tensor]


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None = None
    eps: float = 1e-5
    # Only for BatchNorm, which takes the tokens of all samples as its batch. See `F.batch_norm`.
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    momentum: float = 0.1
    training: bool = True


class Attention(NamedTuple):
    qkv: Linear | tuple[Linear, Linear, Linear]  # stacked, as in torch.nn, or apart
    out: Linear
    norm: Norm | None


class FeedForward(NamedTuple):
    up: Linear
    down: Linear
    norm: Norm | None
    gate: Linear | None = None  # multiplies the activated `up`


class Weights(NamedTuple):
    attention: Attention
    feed_forward: FeedForward


class Spec(NamedTuple):
    """Dropout rates are those of this call: zero in evaluation."""

    heads: int
    norm: NormKind = "layer"
    pre_norm: bool = False
    activation: Activation = "gelu"
    attention: Options = Options()  # the masks, the biases, the window and the weights' dropout
    attention_out_dropout: float = 0.0
    hidden_dropout: float = 0.0
    output_dropout: float = 0.0
    batch_first: bool = True  # else tokens are `[N, B, d]`
    # Takes the place of attention: q, k and v, each `[B, H, N, D]`, and the options.
    attend: Callable[[Tensor, Tensor, Tensor, Options], Tensor] | None = None


def normalize(x: Tensor, norm: Norm | None, kind: NormKind) -> Tensor:
    """Over the last dimension; BatchNorm over all others."""
    if norm is None:
        return x
    if kind == "batch":
        weight, bias, eps, mean, variance, momentum, training = norm
        rows = x.reshape(-1, x.shape[-1])
        return F.batch_norm(rows, mean, variance, weight, bias, training, momentum, eps).view(
            x.shape
        )
    if norm.weight is not None:
        return dropout_add_norm(None, x, norm.weight, norm.bias, 0.0, norm.eps, kind == "layer")
    scaled = (F.layer_norm if kind == "layer" else F.rms_norm)(x, x.shape[-1:], eps=norm.eps)
    return scaled if norm.bias is None else scaled + norm.bias


def _for_kernels(
    norm: Norm | None, kind: NormKind
) -> tuple[Tensor, Tensor | None, float, bool] | None:
    """The norm as the fused steps take it, if they do."""
    if norm is None or norm.weight is None or kind == "batch":
        return None
    return norm.weight, norm.bias, norm.eps, kind == "layer"


def add_norm(
    update: Tensor, residual: Tensor, norm: Norm | None, kind: NormKind, p: float
) -> Tensor:
    """`norm(residual + dropout(update))`."""
    fused = _for_kernels(norm, kind)
    if fused is None or update.shape != residual.shape:
        return normalize(residual + activation_dropout(update, p), norm, kind)
    weight, bias, eps, centres = fused
    return dropout_add_norm(update, residual, weight, bias, p, eps, centres)


def project_add(
    x: Tensor, layer: Linear, residual: Tensor, norm: Norm | None, kind: NormKind, p: float
) -> Tensor:
    """`norm(residual + dropout(layer(x)))`."""
    fused, parameters = _for_kernels(norm, kind), (*layer, *(norm or ())[:2])
    same_tokens = residual.shape[:-1] == x.shape[:-1]
    if not (same_tokens and suits_dense(x, layer.weight.numel(), residual, *parameters)):
        return add_norm(linear(x, *layer), residual, norm, kind, p)
    out = dense(x, *layer, residual, p, norm=fused)
    return out if fused else normalize(out, norm, kind)


def project_heads(x: Tensor, layer: Linear, heads: int) -> Tensor:
    """`[B, N, d]` to `[B, H, N, D]`."""
    return linear(x, *layer).unflatten(-1, (heads, -1)).transpose(1, 2)


def split_qkv(qkv: Linear | tuple[Linear, Linear, Linear]) -> tuple[Linear, ...]:
    if not isinstance(qkv, Linear):
        return qkv
    biases = [None] * 3 if qkv.bias is None else qkv.bias.chunk(3)
    return tuple(Linear(*pair) for pair in zip(qkv.weight.chunk(3), biases, strict=True))


def multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    qkv: Linear | tuple[Linear, Linear, Linear],
    spec: Spec,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The heads' outputs side by side, in the layout of the inputs, and perhaps their weights."""

    def by_sample(x: Tensor) -> Tensor:
        return x if spec.batch_first else x.transpose(0, 1)

    weights, stacked = None, isinstance(qkv, Linear) and query is key is value
    if stacked and spec.attend is None and not need_weights:
        packed = by_sample(linear(query, *qkv)).unflatten(-1, (3, spec.heads, -1))
        out = packed_attention(packed, spec.attention)
    else:
        pairs = zip((query, key, value), split_qkv(qkv), strict=True)
        projected = [by_sample(linear(x, *layer)) for x, layer in pairs]
        q, k, v = [x.unflatten(-1, (spec.heads, -1)).transpose(1, 2) for x in projected]
        if spec.attend is None:
            out, weights = attend(q, k, v, spec.attention, need_weights)
        else:
            out = spec.attend(q, k, v, spec.attention)
    return by_sample(out.transpose(1, 2)).flatten(2), weights


def last_tokens(x: Tensor, last: int | None, batch_first: bool = True) -> Tensor:
    if last is None:
        return x
    dim = 1 if batch_first else 0
    checks.check_int("last", last, 0)
    if last > x.shape[dim]:
        raise checks.invalid("last", f"at most the number of tokens, {x.shape[dim]}", last)
    return x.narrow(dim, x.shape[dim] - last, last)


def for_last_queries(options: Options, last: int, tokens: int) -> Options:
    """The options of `tokens` queries, as those of the last ones."""

    def rows(term: Tensor | None) -> Tensor | None:
        # A term keeps a row even for no queries, which it then broadcasts to.
        return term if term is None or term.ndim < 2 else term[..., -max(last, 1) :, :]

    return options._replace(
        attn_mask=rows(options.attn_mask),
        enhance_bias=rows(options.enhance_bias),
        q_offset=options.q_offset + tokens - last,
    )


def _suits_one_query(qkv: Linear | tuple[Linear, Linear, Linear], spec: Spec) -> bool:
    o = spec.attention
    plain = o.attn_mask is None and o.enhance_bias is None and o.enhance_rel_bias is None
    simple = plain and o.q_offset == 0 and spec.attend is None and spec.batch_first
    return simple and isinstance(qkv, Linear)


def _attend_from_last_token(x: Tensor, qkv: tuple[Linear, ...], spec: Spec) -> Tensor:
    """One query needs no keys or values: their layers fold into it and into its result.

    The keys' bias adds the same to all of its scores, and so changes nothing.
    """
    o, (to_q, to_k, to_v), by_head = spec.attention, qkv, (spec.heads, -1)
    near = x if o.window is None else x[:, -1 - o.window :]
    q = linear(x[:, -1], *to_q).unflatten(1, by_head)
    q = q * (q.shape[2] ** -0.5 if o.scale is None else o.scale)
    scores = torch.einsum("bhe,hed->bhd", q, to_k.weight.unflatten(0, by_head)) @ near.mT
    if o.rel_bias is not None:
        scores = scores + by_distance(o.rel_bias, 1, near.shape[1], near.shape[1] - 1)[:, 0]
    weights = activation_dropout(scores.softmax(-1), o.dropout_p)
    out = torch.einsum("bhd,hed->bhe", weights @ near, to_v.weight.unflatten(0, by_head))
    if to_v.bias is not None:
        out = out + weights.sum(-1, keepdim=True) * to_v.bias.unflatten(0, by_head)
    return out.flatten(1)[:, None]


def _couples_tokens(norm: Norm | None, spec: Spec) -> bool:
    return spec.norm == "batch" and norm is not None and norm.training


def attention_sublayer(
    x: Tensor,
    weights: Attention,
    spec: Spec,
    memory: Tensor | None = None,
    last: int | None = None,
    source: Tensor | None = None,
) -> Tensor:
    """Attention with its residual and its norm.

    Args:
        memory: the keys and values of cross-attention.
        last: only that many tokens from the end are computed and returned.
        source: what `qkv` reads in place of `x`, if the caller has folded a layer into it.
    """
    needs_all = spec.attention.segments is not None or _couples_tokens(weights.norm, spec)
    if last is not None and needs_all:
        whole = attention_sublayer(x, weights, spec, memory, None, source)
        return last_tokens(whole, last, spec.batch_first)
    before, after = (weights.norm, None) if spec.pre_norm else (None, weights.norm)
    queries = normalize(x, before, spec.norm) if source is None else source
    context = queries if memory is None else memory
    tokens = x.shape[1 if spec.batch_first else 0]
    x, queries = (
        last_tokens(x, last, spec.batch_first),
        last_tokens(queries, last, spec.batch_first),
    )
    if last == 1 and memory is None and _suits_one_query(weights.qkv, spec):
        mixed = _attend_from_last_token(context, split_qkv(weights.qkv), spec)
    else:
        if last is not None:
            spec = spec._replace(attention=for_last_queries(spec.attention, last, tokens))
        mixed, _ = multi_head(queries, context, context, weights.qkv, spec)
    return project_add(mixed, weights.out, x, after, spec.norm, spec.attention_out_dropout)


def feed_forward_sublayer(x: Tensor, weights: FeedForward, spec: Spec) -> Tensor:
    """The two layers with their residual and their norm."""
    before, after = (weights.norm, None) if spec.pre_norm else (None, weights.norm)
    inputs, function = normalize(x, before, spec.norm), spec.activation
    up, down = weights.up, weights.down
    count, parameters = up.weight.numel() + down.weight.numel(), (*up, *down, *(after or ())[:2])
    simple = isinstance(function, str) and weights.gate is None
    if simple and suits_dense(inputs, count, x, *parameters):
        fused = _for_kernels(after, spec.norm)
        hidden_layer = {"up": up, "activation": function, "hidden_p": spec.hidden_dropout}
        out = dense(inputs, *down, x, spec.output_dropout, norm=fused, **hidden_layer)  # type: ignore[arg-type]
        return out if fused else normalize(out, after, spec.norm)
    hidden = linear(inputs, *up)
    if not isinstance(function, str):
        hidden, function = function(hidden), "identity"
    hidden = activation_dropout(hidden, spec.hidden_dropout, function)
    if weights.gate is not None:  # dropout commutes with this product
        hidden = hidden * linear(inputs, *weights.gate)
    return project_add(hidden, down, x, after, spec.norm, spec.output_dropout)


def block(
    x: Tensor,
    weights: Weights,
    spec: Spec,
    last: int | None = None,
    source: Tensor | None = None,
) -> Tensor:
    """Self-attention, then the feed-forward layers. See `attention_sublayer` for the options."""
    if last is not None and _couples_tokens(weights.feed_forward.norm, spec):
        return last_tokens(block(x, weights, spec, None, source), last, spec.batch_first)
    x = attention_sublayer(x, weights.attention, spec, None, last, source)
    return feed_forward_sublayer(x, weights.feed_forward, spec)
