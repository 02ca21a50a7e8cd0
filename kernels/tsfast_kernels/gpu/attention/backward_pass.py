"""The backward kernels of GPU attention, in the notation of docs/attention.md.

`attention_dq` runs first. When one tile holds all keys it also gives dk and dv; otherwise
`attention_dkv` does. `attention_dterm` gives the gradient of a dense mask or boost.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import Value
from .partial_sums import add_dense, add_diagonals, add_ends, own_copy
from .scores import (
    Span,
    boost_tile,
    erase_unseen,
    kept,
    keys_needed,
    load_k,
    load_v,
    mask_tile,
    mix,
    pairs,
    per_query,
    score_tile,
    span_at,
    store_tokens,
)


class Grads(NamedTuple):
    out: Value
    row_sums_ptr: Value  # [B, H, 2, Nq]: rowsum(P * u) and g . out
    split: Value = None  # groups of samples, heads and query tiles; attention_dterm adds keys'
    q: Value = None
    k: Value = None
    v: Value = None
    bias: Value = None
    boost_table: Value = None
    mask: Value = None
    boost: Value = None


@triton.jit
def _stats(a: Value, c: tl.constexpr, rows: Span) -> Value:
    top = tl.load(a.stats_ptr + per_query(a, rows, 0, 3), rows.ok, float("inf"))
    inverse = tl.load(a.stats_ptr + per_query(a, rows, 1, 3), rows.ok, 0.0)
    return top, inverse, tl.load(a.stats_ptr + per_query(a, rows, 2, 3), rows.ok, 0.0)


@triton.jit
def _row_sum(a: Value, rows: Span, field: tl.constexpr) -> Value:
    return tl.load(a.grads.row_sums_ptr + per_query(a, rows, field, 2), rows.ok, 0.0)


@triton.jit
def _weigh(a: Value, c: tl.constexpr, tile: Value, norm: Value, rows: Span, columns: Span) -> Value:
    """M * tile / (1 + r)."""
    if c.BOOSTED:
        tile *= norm[:, None]
    if a.dropout is not None:
        tile = tl.where(kept(a, rows, columns), tile * a.dropout.gain, 0.0)
    return tile


@triton.jit
def _recompute(
    a: Value,
    c: tl.constexpr,
    tokens: Value,
    stats: Value,
    rows: Span,
    columns: Span,
    corner: Value,
) -> Value:
    """P, S, u and the allowed keys of one tile."""
    q, k, v, grad = tokens
    scores, allowed = score_tile(a, c, q, k, rows, columns, corner)
    p = tl.exp(scores - stats[0][:, None]) * stats[1][:, None]
    u = _weigh(a, c, pairs(c, grad, v), stats[2], rows, columns)
    if a.mask is not None or c.PACK > 1:  # a blocked value may be NaN
        u = tl.where(allowed, u, 0.0)
    boost = tl.zeros_like(p)
    if c.BOOSTED:
        boost = boost_tile(a, c, rows, columns, corner, allowed)
    return p, boost, u, allowed


@triton.jit
def _add_key_grads(
    a: Value, c: tl.constexpr, sums: Value, tiles: Value, tokens: Value, rows: Span, columns: Span
) -> Value:
    dk, dv = sums
    p, boost, ds, norm = tiles
    q, _, _, grad = tokens
    if a.grads.v is not None:
        if c.BOOSTED:
            p += boost
        weights = _weigh(a, c, p, norm, rows, columns).to(grad.dtype)
        dv = mix(c, tl.trans(weights), grad, dv)
    if a.grads.k is not None:
        dk = mix(c, tl.trans(ds.to(q.dtype)), q, dk)
    return dk, dv


@triton.jit
def _no_key_grads(c: tl.constexpr) -> Value:
    return tl.zeros((c.BLOCK_N, c.BLOCK_K), tl.float32), tl.zeros(
        (c.BLOCK_N, c.BLOCK_V), tl.float32
    )


@triton.jit
def _store_key_grads(
    a: Value, c: tl.constexpr, sums: Value, b: Value, h: Value, start: Value
) -> None:
    columns = span_at(a, c, b, h, start, a.keys, c.BLOCK_N)
    if a.grads.k is not None:
        store_tokens(c, a.grads.k, columns, sums[0] * a.scale, c.KEY_SIZE)
    if a.grads.v is not None:
        store_tokens(c, a.grads.v, columns, sums[1], c.VALUE_SIZE)


@triton.jit
def _query_tile(
    a: Value, c: tl.constexpr, groups: Value, b: Value, h: Value, first: Value, key_sums: Value
) -> Value:
    g = a.grads
    rows = span_at(a, c, b, h, first, a.queries, c.BLOCK_M)
    q, grad, stats = load_k(c, a.q, rows), load_v(c, g.out, rows), _stats(a, c, rows)
    zeros = tl.zeros((c.BLOCK_M,), tl.float32)
    delta, g_out, bias_ends, boost_ends = zeros, zeros, (zeros, zeros), (zeros, zeros)
    if not c.ONE_TILE:
        g_out = tl.sum(grad.to(tl.float32) * load_v(c, a.out, rows).to(tl.float32), 1) * stats[2]
        delta = g_out
        if c.BOOSTED:
            delta = tl.sum(grad.to(tl.float32) * load_v(c, a.softmax_out, rows), 1) * stats[2]
    dq = tl.zeros((c.BLOCK_M, c.BLOCK_K), tl.float32)
    if c.ONE_TILE or g.q is not None or g.bias is not None or g.boost_table is not None:
        for start in range(0, keys_needed(a, c, first), c.BLOCK_N):
            columns = span_at(a, c, b, h, start, a.reach, c.BLOCK_N)
            corner = first + a.q_offset - start
            tokens = (q, load_k(c, a.k, columns), load_v(c, a.v, columns), grad)
            p, boost, u, allowed = _recompute(a, c, tokens, stats, rows, columns, corner)
            if c.ONE_TILE:
                delta = tl.sum(p * u, 1)
                if c.BOOSTED:
                    g_out = (delta + tl.sum(boost * u, 1)) * stats[2]
            ds = p * (u - delta[:, None])
            if g.q is not None:
                dq = mix(c, ds, erase_unseen(a, tokens[1], allowed, rows), dq)
            if c.ONE_TILE:
                tiles = (p, boost, ds, stats[2])
                key_sums = _add_key_grads(a, c, key_sums, tiles, tokens, rows, columns)
            if g.bias is not None:
                table_ptr, radius = own_copy(g.bias, groups, b, h), a.bias.radius
                bias_ends = add_diagonals(
                    a, c, table_ptr, radius, ds, rows, columns, corner, bias_ends
                )
            if g.boost_table is not None:
                table_ptr, radius = own_copy(g.boost_table, groups, b, h), a.boost_table.radius
                dboost = tl.where(allowed, u - g_out[:, None], 0.0)
                boost_ends = add_diagonals(
                    a, c, table_ptr, radius, dboost, rows, columns, corner, boost_ends
                )
    if g.q is not None:
        store_tokens(c, g.q, rows, dq * a.scale, c.KEY_SIZE)
    if g.bias is not None:
        add_ends(own_copy(g.bias, groups, b, h), a.bias.radius, bias_ends)
    if g.boost_table is not None:
        add_ends(own_copy(g.boost_table, groups, b, h), a.boost_table.radius, boost_ends)
    if g.row_sums_ptr is not None:
        tl.store(g.row_sums_ptr + per_query(a, rows, 0, 2), delta, rows.ok)
        tl.store(g.row_sums_ptr + per_query(a, rows, 1, 2), g_out, rows.ok)
    return key_sums


@triton.jit
def _groups(split: Value, program: Value) -> Value:
    rest = program.to(tl.int64) // split[2]
    return rest // split[1], rest % split[1], (program % split[2]).to(tl.int64)


@triton.jit
def attention_dq(args: Value, c: tl.constexpr) -> None:
    """A program takes its groups' tiles of queries through all keys."""
    a = args
    split = a.grads.split
    groups = _groups(split, tl.program_id(0))
    for b in range(groups[0], tl.cdiv(a.batch, c.PACK), split[0]):
        for h in range(groups[1], a.heads, split[1]):
            sample, head = tl.cast(b, tl.int64), tl.cast(h, tl.int64)
            key_sums = _no_key_grads(c)
            for first in range(groups[2].to(tl.int32) * c.BLOCK_M, a.queries, split[2] * c.BLOCK_M):
                key_sums = _query_tile(a, c, groups, sample, head, first, key_sums)
            if c.ONE_TILE:
                _store_key_grads(a, c, key_sums, sample, head, 0)


@triton.jit
def attention_dkv(args: Value, c: tl.constexpr) -> None:
    """A program takes one tile of keys through all queries."""
    a = args
    tiles = tl.cdiv(a.keys, c.BLOCK_N)
    head, start = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * c.BLOCK_N
    b, h = head // a.heads, head % a.heads
    columns = span_at(a, c, b, h, start, a.reach, c.BLOCK_N)
    k, v, sums = load_k(c, a.k, columns), load_v(c, a.v, columns), _no_key_grads(c)
    earliest = 0
    if c.CAUSAL:
        earliest = tl.maximum(start - a.q_offset, 0) // c.BLOCK_M * c.BLOCK_M
    for first in range(earliest, a.queries, c.BLOCK_M):
        rows = span_at(a, c, b, h, first, a.queries, c.BLOCK_M)
        tokens, stats = (
            (load_k(c, a.q, rows), k, v, load_v(c, a.grads.out, rows)),
            _stats(a, c, rows),
        )
        p, boost, u, _ = _recompute(a, c, tokens, stats, rows, columns, first + a.q_offset - start)
        ds = p * (u - _row_sum(a, rows, 0)[:, None])
        sums = _add_key_grads(a, c, sums, (p, boost, ds, stats[2]), tokens, rows, columns)
    _store_key_grads(a, c, sums, b, h, start)


@triton.jit
def attention_dterm(args: Value, c: tl.constexpr) -> None:
    """A program sums one tile of one term's gradient over its samples and heads, in registers."""
    a = args
    g, split = a.grads, a.grads.split
    groups = _groups(split, tl.program_id(0) // split[3])
    first = groups[2].to(tl.int32) * c.BLOCK_M
    for start in range(tl.program_id(0) % split[3] * c.BLOCK_N, a.reach, split[3] * c.BLOCK_N):
        total = tl.zeros((c.BLOCK_M, c.BLOCK_N), tl.float32)
        for b in range(groups[0], a.batch, split[0]):
            for h in range(groups[1], a.heads, split[1]):
                sample, head = tl.cast(b, tl.int64), tl.cast(h, tl.int64)
                rows = span_at(a, c, sample, head, first, a.queries, c.BLOCK_M)
                columns = span_at(a, c, sample, head, start, a.reach, c.BLOCK_N)
                v, grad, stats = load_v(c, a.v, columns), load_v(c, g.out, rows), _stats(a, c, rows)
                if g.boost is not None:  # needs no softmax
                    allowed, _ = mask_tile(a, c, rows, columns)
                    u = _weigh(a, c, pairs(c, grad, v), stats[2], rows, columns)
                    total += tl.where(allowed, u - _row_sum(a, rows, 1)[:, None], 0.0)
                else:
                    tokens = (load_k(c, a.q, rows), load_k(c, a.k, columns), v, grad)
                    corner = first + a.q_offset - start
                    p, _, u, _ = _recompute(a, c, tokens, stats, rows, columns, corner)
                    total += p * (u - _row_sum(a, rows, 0)[:, None])
        own_rows = span_at(a, c, groups[0], groups[1], first, a.queries, c.BLOCK_M)
        own_columns = span_at(a, c, groups[0], groups[1], start, a.reach, c.BLOCK_N)
        add_dense(c, g.mask if g.boost is None else g.boost, groups, total, own_rows, own_columns)
