"""What every attention kernel does to one tile: biases, masks and dropout."""

import math

import triton
import triton.language as tl

from ..dropout import draws_of, hashed
from ..runtime import Value
from .instructions import laid_like, load_in_place, zero_below
from .tokens import Span, by_key, by_query, key_products, per_query, queries_and_keys
from .walk import PARTIAL, in_range

LOG2_E = tl.constexpr(math.log2(math.e))
# The row sums of a query, which the first backward kernel leaves for the others.
SOFTMAX_SUM, WHOLE_SUM, QUERY_HASH = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
LOWEST = tl.constexpr(-3.4e38)  # below every score, and finite


@triton.jit
def _dealt(c: tl.constexpr, queries: Span, keys: Span) -> tuple[Value, Value]:
    """The places of both in two parts: one that differs between threads, and one that does not.

    Tensor cores deal a tile out by some bits of its rows and columns. With those bits added to an
    address first, the rest are constants, which cost no instruction.
    """
    bits = queries_and_keys(c, 16 * c.WARPS - 9, 6)
    i, j = by_query(c, queries.n), by_key(c, keys.n)
    return (i & bits[0], i & ~bits[0]), (j & bits[1], j & ~bits[1])


@triton.jit
def _relative(a: Value, c: tl.constexpr, table: Value, queries: Span, keys: Span) -> Value:
    corner, limit = queries.start + a.q_offset - keys.start, a.radius + c.SQUARE
    corner = tl.minimum(tl.maximum(corner, -limit), limit)
    corner_ptr = a.stats_ptr + (table.centre + queries.h.to(c.INDEX) * table.stride + corner)
    i, j = _dealt(c, queries, keys)
    return load_in_place(c, corner_ptr + (i[0] - j[0]) + (i[1] - j[1]))


@triton.jit
def _dense(
    c: tl.constexpr,
    KIND: tl.constexpr,
    term: Value,
    queries: Span,
    keys: Span,
    BY_QUERY: tl.constexpr,
) -> Value:
    """In place of a token that does not exist, it reads the first."""
    down = keys.h.to(c.INDEX) * term.strides[1] + queries.b.to(c.INDEX) * term.strides[0]
    if BY_QUERY:
        down += (queries.start + queries.n).to(c.INDEX) * term.strides[2]
        down = by_query(c, tl.where(queries.ok, down, 0))
    elif c.PACKED:
        down = by_query(c, tl.where(queries.ok, down, 0))
    if KIND == PARTIAL or c.BY_KEY:
        across = tl.where(keys.ok, keys.start + keys.n, 0).to(c.INDEX)
        return load_in_place(c, term.ptr + down + by_key(c, across * term.strides[3]))
    else:
        j = _dealt(c, queries, keys)[1]
        thread_ptr = term.ptr + (down + (keys.start + j[0]).to(c.INDEX) * term.strides[3])
        return load_in_place(c, thread_ptr + j[1].to(c.INDEX) * term.strides[3])


@triton.jit
def mask_tile(
    a: Value, c: tl.constexpr, KIND: tl.constexpr, rows: Span, columns: Span
) -> tuple[Value, Value]:
    """Which pairs are allowed, and what a float mask adds to their scores."""
    queries, keys = queries_and_keys(c, rows, columns)
    allowed = tl.full((c.ROWS, c.COLUMNS), True, tl.int1)
    added = tl.zeros((1, 1), tl.float32)
    if KIND == PARTIAL and not (c.SUMS and not c.OF_BOOST):
        allowed &= in_range(a, c, rows, columns)
    if a.mask is not None:
        mask = _dense(c, KIND, a.mask, queries, keys, c.MASK_BY_QUERY)
        if a.blocked_at is None:
            allowed &= mask != 0
        else:
            added = mask.to(tl.float32)
            allowed &= ~(added <= a.blocked_at)
    return allowed, added


@triton.jit
def erase_masked(
    a: Value, c: tl.constexpr, tokens: Value, scores: Value, allowed: Value, rows: Span
) -> Value:
    """Keys that the mask hides from all of a tile's queries may hold NaN, and 0 * NaN is NaN."""
    if a.mask is not None:
        sees = laid_like(c, (allowed & rows.ok[:, None]).to(tl.float32), scores)
        tokens = tl.where(tl.max(sees, 0)[:, None] > 0, tokens, tl.zeros_like(tokens))
    return tokens


@triton.jit
def score_tile(
    a: Value, c: tl.constexpr, KIND: tl.constexpr, tokens: Value, rows: Span, columns: Span
) -> tuple[Value, Value]:
    """The scores of `tokens`, the rows' and the columns', -inf where blocked; and what is allowed.

    Every kernel must get the same bits for a score, and subtract the largest from the rounded
    value. Otherwise the rounding of a huge score would overflow the exponential.
    """
    queries, keys = queries_and_keys(c, rows, columns)
    allowed, added = mask_tile(a, c, KIND, rows, columns)
    bias = tl.zeros((1, 1), tl.float32)
    if a.bias is not None:
        bias = _relative(a, c, a.bias, queries, keys)
    if c.SUMS:  # in the bias, the range is applied once for all samples
        bias = tl.where(in_range(a, c, rows, columns), bias, -float("inf"))
    products, bias = tl.broadcast(key_products(a, c, tokens, rows, columns), bias)
    scores = tl.fma(products, tl.zeros_like(products) + a.scale, bias)
    if a.blocked_at is not None:
        scores += tl.maximum(added * LOG2_E, LOWEST / 2, tl.PropagateNan.ALL)
    return tl.where(allowed, scores, -float("inf")), allowed


@triton.jit
def boost_tile(
    a: Value, c: tl.constexpr, KIND: tl.constexpr, rows: Span, columns: Span, allowed: Value
) -> Value:
    queries, keys = queries_and_keys(c, rows, columns)
    if a.boost is not None:
        boost = _dense(c, KIND, a.boost, queries, keys, True)
    else:
        boost = _relative(a, c, a.boost_table, queries, keys)
    return tl.where(allowed, boost, 0.0)


@triton.jit
def hashes(a: Value, c: tl.constexpr, span: Span, OF_KEYS: tl.constexpr) -> Value:
    """Dropout's, for the tokens that stay the same through a kernel's loop."""
    numbers = span.start + span.n
    if a.dropout is None:
        return numbers
    elif OF_KEYS:
        return hashed(a.dropout, numbers, 1)
    else:
        head = span.b.to(c.INDEX) * a.heads + span.h
        return hashed(a.dropout, head * a.queries + numbers, 0)


@triton.jit
def draws_tile(a: Value, c: tl.constexpr, fixed: Value, rows: Span, columns: Span) -> Value:
    """Dropout's draws, given the `fixed` tokens' hashes. An earlier kernel stored the others'."""
    if a.dropout is None:
        return fixed
    else:
        queries, keys = queries_and_keys(c, rows, columns)
        if c.BY_KEY or c.SUMS:
            pointers = per_query(a, c, a.grads.row_sums_ptr, queries, QUERY_HASH)
            stored = tl.load(pointers, queries.ok, 0.0).to(tl.int32, bitcast=True)
            of_rows, of_columns = queries_and_keys(c, stored, fixed)
        elif c.ONE_TILE:
            of_rows, of_columns = fixed, hashes(a, c, keys, True)
        else:
            pointers = a.stats_ptr + (a.hashes.to(c.INDEX) * 4 + keys.start) + keys.n
            of_rows, of_columns = fixed, tl.load(pointers).to(tl.int32, bitcast=True)
        return draws_of(of_rows, of_columns)


@triton.jit
def dropped(a: Value, c: tl.constexpr, draws: Value, weights: Value) -> Value:
    """The weights after dropout, but for its gain."""
    if a.dropout is not None:
        weights = zero_below(c, weights, draws, a.dropout.threshold)
    return weights


@triton.jit
def gained(a: Value, x: Value) -> Value:
    if a.dropout is not None:
        x *= a.dropout.gain
    return x
