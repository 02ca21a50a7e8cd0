"""Reading, writing and multiplying a tile's tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import Value


class Span(NamedTuple):
    """A tile's rows or columns: the tokens `start + n`."""

    b: Value  # one number, or under PACKED one for each token
    h: Value
    start: Value
    n: Value
    ok: Value


@triton.jit
def span_at(
    a: Value, c: tl.constexpr, b: Value, h: Value, start: Value, count: Value, SIZE: tl.constexpr
) -> Span:
    """Under PACKED, `b` counts packs."""
    n = tl.arange(0, SIZE)
    start = tl.cast(start, tl.int32) & -SIZE  # it is a multiple, and this tells the compiler
    if c.PACKED:
        samples = b * (SIZE >> a.slot_bits) + (n >> a.slot_bits)
        n = n & ((1 << a.slot_bits) - 1)
        return Span(samples, h, start, n, (n < count) & (samples < a.batch))
    else:
        return Span(tl.cast(b, tl.int32), tl.cast(h, tl.int32), start, n, n < count - start)


@triton.jit
def restricted(span: Span, ok: Value) -> Span:
    return Span(span.b, span.h, span.start, span.n, ok)


@triton.jit
def among(a: Value, c: tl.constexpr, span: Span, count: Value) -> Span:
    """The same places in a sequence of `count` tokens."""
    exists = span.n < count - span.start
    if c.PACKED:
        exists &= span.b < a.batch
    return restricted(span, exists)


@triton.jit
def queries_and_keys(c: tl.constexpr, rows: Value, columns: Value) -> tuple[Value, Value]:
    if c.BY_KEY:
        return columns, rows
    else:
        return rows, columns


@triton.jit
def by_query(c: tl.constexpr, x: Value) -> Value:
    """A number for each query, shaped to meet a tile."""
    return tl.expand_dims(x, 0 if c.BY_KEY else 1)


@triton.jit
def by_key(c: tl.constexpr, x: Value) -> Value:
    return tl.expand_dims(x, 1 if c.BY_KEY else 0)


@triton.jit
def per_query(a: Value, c: tl.constexpr, ptr: Value, queries: Span, field: tl.constexpr) -> Value:
    """Pointers into the stats or the row sums, which are both `[B, H, 3, Nq]`, padded along Nq."""
    head = queries.b.to(c.INDEX) * a.heads + queries.h
    return ptr + ((head * 3 + field) * a.stats_row * 4 + queries.start) + queries.n


@triton.jit
def _places(
    c: tl.constexpr, x: Value, span: Span, d: Value, SIZE: tl.constexpr
) -> tuple[Value, Value]:
    first = span.b.to(c.INDEX) * x.strides[0] + span.h.to(c.INDEX) * x.strides[1]
    first += span.start.to(c.INDEX) * x.strides[2]
    rows = (first + span.n.to(c.INDEX) * x.strides[2]) * c.ALIGN
    offsets = rows[:, None] + (d.to(c.INDEX) * x.strides[3])[None, :]
    return x.ptr + offsets, span.ok[:, None] & (d < SIZE)[None, :]


@triton.jit
def _load(c: tl.constexpr, x: Value, span: Span, d: Value, SIZE: tl.constexpr) -> Value:
    pointers, ok = _places(c, x, span, d, SIZE)
    return tl.load(pointers, ok, 0.0)


@triton.jit
def load_k(c: tl.constexpr, x: Value, span: Span) -> Value:
    """`[tokens, KEY_BLOCK]` of a tensor like q or k."""
    return _load(c, x, span, tl.arange(0, c.KEY_BLOCK), c.KEY_SIZE)


@triton.jit
def load_v(c: tl.constexpr, x: Value, span: Span) -> Value:
    """`[tokens, VALUE_BLOCK]` of a tensor like v or out."""
    return _load(c, x, span, tl.arange(0, c.VALUE_BLOCK), c.VALUE_SIZE)


@triton.jit
def store_tokens(c: tl.constexpr, x: Value, span: Span, tile: Value, SIZE: tl.constexpr) -> None:
    pointers, ok = _places(c, x, span, tl.arange(0, tile.shape[1]), SIZE)
    tl.store(pointers, tile, ok)


@triton.jit
def _halves(x: Value) -> tuple[Value, Value]:
    """The nearest TF32 number, and the rest."""
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def _product(c: tl.constexpr, left: Value, right: Value, total: Value, SWAP: tl.constexpr) -> Value:
    """`total + left @ right`. With SWAP it has the bits of the transposed product."""
    if c.PRECISION == "tf32x3":  # Triton's own spends more on infinities than on the products
        left_high, left_low = _halves(left)
        right_high, right_low = _halves(right)
        if SWAP:
            total = tl.dot(left_high, right_low, total, input_precision="tf32")
        total = tl.dot(left_low, right_high, total, input_precision="tf32")
        if not SWAP:
            total = tl.dot(left_high, right_low, total, input_precision="tf32")
        return tl.dot(left_high, right_high, total, input_precision="tf32")
    else:
        return tl.dot(left, right, total, input_precision=c.PRECISION)


@triton.jit
def _pairs(
    c: tl.constexpr, tiles: Value, tensors: Value, rows: Span, columns: Span, SIZE: tl.constexpr
) -> Value:
    """Each row's token against each column's, from their `tiles` or else from their `tensors`.

    Where the head is too wide to stay in registers, it is read again in pieces, and the compiler
    drops the tiles.
    """
    total = tl.zeros((c.ROWS, c.COLUMNS), tl.float32)
    if c.PIECE == 0:
        total = _product(c, tiles[0], tl.trans(tiles[1]), total, c.BY_KEY)
    else:
        for start in tl.range(0, SIZE, c.PIECE, num_stages=1):
            d = start + tl.arange(0, c.PIECE)
            left, right = (
                _load(c, tensors[0], rows, d, SIZE),
                _load(c, tensors[1], columns, d, SIZE),
            )
            total = _product(c, left, tl.trans(right), total, c.BY_KEY)
    return total


@triton.jit
def key_products(a: Value, c: tl.constexpr, tiles: Value, rows: Span, columns: Span) -> Value:
    """q . k"""
    return _pairs(c, tiles, (a.k, a.q) if c.BY_KEY else (a.q, a.k), rows, columns, c.KEY_SIZE)


@triton.jit
def value_products(a: Value, c: tl.constexpr, tiles: Value, rows: Span, columns: Span) -> Value:
    """dout . v"""
    grad = a.grads.out
    return _pairs(c, tiles, (a.v, grad) if c.BY_KEY else (grad, a.v), rows, columns, c.VALUE_SIZE)


@triton.jit
def _evens_first(x: Value) -> Value:
    """Each eight columns in the order 0, 2, 4, 6, 1, 3, 5, 7."""
    eights = tl.reshape(x, (x.shape[0], x.shape[1] // 8, 4, 2))
    return tl.reshape(tl.permute(eights, (0, 1, 3, 2)), x.shape)


@triton.jit
def mix(a: Value, c: tl.constexpr, weights: Value, tokens: Value, total: Value) -> Value:
    """`total + weights @ tokens`."""
    if c.PACKED:  # keep a sample's NaN or infinity from the others, whose zeros would take it up
        finite = tl.abs(tokens.to(tl.float32)) < float("inf")
        sample = tl.arange(0, c.ROWS) >> a.slot_bits
        spoilt = weights + tl.sum(tl.where(finite, 0.0, float("nan")), 1)[None, :]
        weights = tl.where(sample[:, None] == sample[None, :], spoilt, 0.0)
        tokens = tl.where(finite, tokens, tl.zeros_like(tokens))
    if c.PRECISION != "ieee":
        # In this order a thread already holds the weights that a TF32 product asks of it.
        weights, tokens = _evens_first(weights), tl.trans(_evens_first(tl.trans(tokens)))
    return _product(c, weights.to(tokens.dtype), tokens, total, False)


@triton.jit
def folded(tile: Value) -> Value:
    """`[rows, 8]` with the tile's row sums: as much of them as each thread can add up alone."""
    return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 8, 8)), 1)
