"""Attention's arguments, and their validation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import checks, compat
from .bridge import autocast_dtype

# Positions, and the sums of two, fit in an int32.
_MAX_DISTANCE = 2**30


class Options(NamedTuple):
    """The arguments of `attention` after q, k and v."""

    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    rel_bias: Tensor | None = None
    enhance_bias: Tensor | None = None
    enhance_rel_bias: Tensor | None = None
    q_offset: int = 0
    window: int | None = None
    segments: Tensor | None = None


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.check_float("q", q)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x is not q:
            checks.check_float(name, x, q)
            if x.dtype != q.dtype and autocast_dtype(x) != autocast_dtype(q):
                raise checks.invalid(name, f"of q's dtype, {q.dtype}", x)
        if x.ndim != 4:
            raise checks.invalid(name, "of shape [batch, heads, tokens, head size]", x)
    (batch, heads, _, size), keys = q.shape, k.shape[2]
    checks.check_shape("k", k, (batch, heads, keys, size), "[B, H, Nk, D]")
    checks.check_shape("v", v, (batch, heads, keys, v.shape[3]), "[B, H, Nk, Dv]")
    if size == 0:
        raise checks.invalid("q", "of a head size of at least 1", q)


def _check_segments(q: Tensor, k: Tensor, segments: Tensor) -> None:
    batch, _, tokens, _ = q.shape
    checks.check_tensor("segments", segments, q)
    if k.shape[2] != tokens:
        raise ValueError(
            f"segments need as many keys as queries; got {k.shape[2]} keys and {tokens} queries"
        )
    if segments.is_floating_point() or segments.is_complex() or segments.dtype == torch.bool:
        raise checks.invalid("segments", "an integer tensor", segments)
    if segments.shape not in ((1, tokens), (batch, tokens)):
        raise checks.invalid("segments", f"of shape [{batch} or 1, {tokens}]", segments)
    rule = "segments must not decrease along the tokens"
    ordered = (segments[:, 1:] >= segments[:, :-1]).all()
    if compat.is_transforming():
        return
    if not (segments.is_cpu and checks.is_readable(segments)):
        compat.assert_on_device(ordered, rule)
    elif not ordered:
        raise ValueError(rule)


def check_options(q: Tensor, k: Tensor, options: Options) -> None:
    batch, heads, queries, _ = q.shape
    scores = batch, heads, queries, k.shape[2]
    if (mask := options.attn_mask) is not None:
        checks.check_tensor("attn_mask", mask, q)
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise checks.invalid("attn_mask", "a bool or floating-point tensor", mask)
        checks.check_broadcasts("attn_mask", mask, scores, "[B, H, Nq, Nk]")
    if options.enhance_bias is not None:
        if options.enhance_rel_bias is not None:
            raise ValueError("pass enhance_bias or enhance_rel_bias, not both")
        checks.check_float("enhance_bias", options.enhance_bias, q)
        checks.check_broadcasts("enhance_bias", options.enhance_bias, scores[1:], "[H, Nq, Nk]")
    for name, table in (
        ("rel_bias", options.rel_bias),
        ("enhance_rel_bias", options.enhance_rel_bias),
    ):
        if table is not None:
            checks.check_float(name, table, q)
            if table.ndim != 2 or table.shape[0] not in (1, scores[1]) or table.shape[1] % 2 == 0:
                raise checks.invalid(name, f"of shape [{scores[1]} or 1, 2R + 1]", table)
    checks.check_fraction("dropout_p", options.dropout_p)
    checks.check_int("q_offset", options.q_offset)
    if abs(options.q_offset) >= _MAX_DISTANCE:
        raise checks.invalid("q_offset", "smaller than 2**30 in size", options.q_offset)
    if options.window is not None:
        checks.check_int("window", options.window, 0)
        if options.window >= _MAX_DISTANCE:
            raise checks.invalid("window", "smaller than 2**30", options.window)
    if options.segments is not None:
        _check_segments(q, k, options.segments)
    if not isinstance(options.is_causal, bool):
        raise checks.invalid("is_causal", "True or False", options.is_causal)
    if options.scale is not None:
        checks.check_number("scale", options.scale)
        if not -math.inf < options.scale < math.inf:
            raise checks.invalid("scale", "finite", options.scale)
