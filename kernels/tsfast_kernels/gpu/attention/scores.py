"""What every attention kernel does to one tile of queries and keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..dropout import keeps
from ..runtime import Value


class Args(NamedTuple):
    """Strides of q, k, v and their like are in units of ALIGN, all but the last."""

    q: Value
    k: Value
    v: Value
    out: Value
    softmax_out: Value  # with a boost and several tiles per row
    stats_ptr: Value
    mask: Value
    boost: Value
    bias: Value
    boost_table: Value
    dropout: Value
    batch: Value
    heads: Value
    queries: Value
    keys: Value
    reach: Value  # the keys that causality leaves to the last query
    q_offset: Value
    scale: Value
    blocked_at: Value
    grads: Value = None


class Table(NamedTuple):
    ptr: Value
    strides: Value
    radius: Value


class Constants(NamedTuple):
    BLOCK_M: Value  # queries
    BLOCK_N: Value  # keys
    KEY_SIZE: Value
    VALUE_SIZE: Value
    BLOCK_K: Value  # those two, padded
    BLOCK_V: Value
    PACK: Value  # samples that share a tile, on its diagonal
    ONE_TILE: Value  # all keys fit in it
    RAGGED: Value  # some tile has keys past `reach`
    CAUSAL: Value
    BOOSTED: Value
    ALIGN: Value
    PRECISION: Value
    MASK_BY_QUERY: Value  # else it is read once per key
    SUM_QUERIES: Value = False  # the term whose gradient is wanted lacks that dimension
    SUM_KEYS: Value = False


class Span(NamedTuple):
    """A tile's queries or keys."""

    b: Value  # one number, or with packing one per token
    h: Value
    n: Value
    ok: Value


@triton.jit
def span_at(
    a: Value, c: tl.constexpr, b: Value, h: Value, start: Value, count: Value, SIZE: tl.constexpr
) -> Span:
    """With packing, `b` counts packs."""
    n = tl.arange(0, SIZE)
    if c.PACK > 1:
        samples = b * c.PACK + n // (SIZE // c.PACK)
        n = n % (SIZE // c.PACK)
        return Span(samples, h, n, (n < count) & (samples < a.batch))
    else:
        return Span(b, h, start + n, start + n < count)


@triton.jit
def _tokens(
    c: tl.constexpr, x: Value, span: Span, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[Value, Value]:
    rows = span.b * x.strides[0] + span.h * x.strides[1] + span.n.to(tl.int64) * x.strides[2]
    d = tl.arange(0, BLOCK)
    pointers = x.ptr + (rows * c.ALIGN)[:, None] + (d.to(tl.int64) * x.strides[3])[None, :]
    return pointers, span.ok[:, None] & (d < SIZE)[None, :]


@triton.jit
def load_k(c: tl.constexpr, x: Value, span: Span) -> Value:
    """`[tokens, BLOCK_K]` of a tensor like q or k."""
    pointers, ok = _tokens(c, x, span, c.KEY_SIZE, c.BLOCK_K)
    return tl.load(pointers, ok, 0.0)


@triton.jit
def load_v(c: tl.constexpr, x: Value, span: Span) -> Value:
    """`[tokens, BLOCK_V]` of a tensor like v or out."""
    pointers, ok = _tokens(c, x, span, c.VALUE_SIZE, c.BLOCK_V)
    return tl.load(pointers, ok, 0.0)


@triton.jit
def store_tokens(c: tl.constexpr, x: Value, span: Span, tile: Value, SIZE: tl.constexpr) -> None:
    pointers, ok = _tokens(c, x, span, SIZE, tile.shape[1])
    tl.store(pointers, tile, ok)


@triton.jit
def pairs(c: tl.constexpr, left: Value, right: Value) -> Value:
    """Each token of `left` against each of `right`."""
    return tl.dot(left, tl.trans(right), input_precision=c.PRECISION)


@triton.jit
def mix(c: tl.constexpr, weights: Value, tokens: Value, total: Value) -> Value:
    """`total + weights @ tokens`."""
    if c.PACK > 1:  # keep a sample's NaN or infinity from the others, whose zeros would take it up
        finite = tl.abs(tokens.to(tl.float32)) < float("inf")
        sample = tl.arange(0, c.BLOCK_M) // (c.BLOCK_M // c.PACK)
        spoilt = weights + tl.sum(tl.where(finite, 0.0, float("nan")), 1)[None, :]
        weights = tl.where(sample[:, None] == sample[None, :], spoilt, 0.0)
        tokens = tl.where(finite, tokens, tl.zeros_like(tokens))
    return tl.dot(weights.to(tokens.dtype), tokens, total, input_precision=c.PRECISION)


@triton.jit
def per_query(a: Value, rows: Span, field: tl.constexpr, FIELDS: tl.constexpr) -> Value:
    """Offsets into `[B, H, FIELDS, Nq]`."""
    return ((rows.b * a.heads + rows.h) * FIELDS + field) * a.queries + rows.n


@triton.jit
def kept(a: Value, rows: Span, columns: Span) -> Value:
    return keeps(a.dropout, per_query(a, rows, 0, 1), columns.n)


@triton.jit
def keys_needed(a: Value, c: tl.constexpr, first_query: Value) -> Value:
    """Where the loop over keys ends. Causal attention skips the blocked tiles."""
    if c.ONE_TILE:
        return 1
    elif c.CAUSAL:
        return tl.minimum(a.reach, first_query + c.BLOCK_M + a.q_offset)
    else:
        return a.reach


@triton.jit
def distances(a: Value, rows: Span, columns: Span) -> Value:
    return (rows.n + a.q_offset)[:, None] - columns.n[None, :]


@triton.jit
def _relative(
    a: Value, c: tl.constexpr, table: Value, rows: Span, columns: Span, corner: Value
) -> Value:
    """`corner` is the distance of the tile's first query from its first key."""
    centre = table.ptr + rows.h * table.strides[0] + table.radius * table.strides[1]
    if (corner - c.BLOCK_N >= table.radius) | (corner + c.BLOCK_M <= -table.radius):
        edge = tl.load(
            centre + tl.where(corner > 0, table.radius, -table.radius) * table.strides[1]
        )
        tile = tl.zeros((c.BLOCK_M, c.BLOCK_N), tl.float32) + edge
    else:
        clamped = tl.minimum(tl.maximum(distances(a, rows, columns), -table.radius), table.radius)
        tile = tl.load(centre + clamped * table.strides[1])
    return tile


@triton.jit
def _dense(term: Value, rows: Span, columns: Span, BY_QUERY: tl.constexpr) -> Value:
    across = columns.b * term.strides[0] + columns.h * term.strides[1]
    across += columns.n.to(tl.int64) * term.strides[3]
    if not BY_QUERY:
        return tl.load(term.ptr + across, columns.ok, 0)[None, :]
    else:
        pointers = term.ptr + (rows.n.to(tl.int64) * term.strides[2])[:, None] + across[None, :]
        return tl.load(pointers, rows.ok[:, None] & columns.ok[None, :], 0)


@triton.jit
def mask_tile(a: Value, c: tl.constexpr, rows: Span, columns: Span) -> tuple[Value, Value]:
    """Which keys are allowed, and what a float mask adds to their scores."""
    allowed = tl.full((c.BLOCK_M, c.BLOCK_N), True, tl.int1)
    added = tl.zeros((1, 1), tl.float32)
    if c.RAGGED:
        allowed &= columns.ok[None, :]
    if c.PACK > 1:
        allowed &= rows.b[:, None] == columns.b[None, :]
    if c.CAUSAL:
        allowed &= distances(a, rows, columns) >= 0
    if a.mask is not None:
        if a.blocked_at is None:
            allowed &= _dense(a.mask, rows, columns, c.MASK_BY_QUERY) != 0
        else:
            added = _dense(a.mask, rows, columns, c.MASK_BY_QUERY).to(tl.float32)
            allowed &= ~(added <= a.blocked_at)
    return allowed, added


@triton.jit
def erase_unseen(a: Value, tokens: Value, allowed: Value, rows: Span) -> Value:
    """Keys that no query of the tile sees may hold NaN, and 0 * NaN is NaN."""
    if a.mask is not None:
        seen = tl.max((allowed & rows.ok[:, None]).to(tl.int32), 0) > 0
        tokens = tl.where(seen[:, None], tokens, tl.zeros_like(tokens))
    return tokens


@triton.jit
def score_tile(
    a: Value, c: tl.constexpr, q: Value, k: Value, rows: Span, columns: Span, corner: Value
) -> tuple[Value, Value]:
    """The scores, -inf at blocked keys, and which keys are allowed."""
    allowed, added = mask_tile(a, c, rows, columns)
    scores = pairs(c, q, k) * a.scale
    if a.bias is not None:
        scores += _relative(a, c, a.bias, rows, columns, corner)
    if a.blocked_at is not None:
        scores += added
    return tl.where(allowed, scores, -float("inf")), allowed


@triton.jit
def boost_tile(
    a: Value, c: tl.constexpr, rows: Span, columns: Span, corner: Value, allowed: Value
) -> Value:
    if a.boost is not None:
        boost = _dense(a.boost, rows, columns, True)
    else:
        boost = _relative(a, c, a.boost_table, rows, columns, corner)
    return tl.where(allowed, boost, 0.0)
