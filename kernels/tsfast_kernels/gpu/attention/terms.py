"""The kernels for the gradients of biases and masks.

A program sums one tile over many samples in its registers, and writes once.
"""

import triton
import triton.language as tl

from ..runtime import Value
from .backward_pass import load_row_sum, load_stats, value_tile, weights_of, without_lone
from .scores import SOFTMAX_SUM, WHOLE_SUM, draws_tile, gained, hashes, mask_tile, score_tile
from .tables import store_diagonals
from .tokens import Span, load_k, load_v, span_at, value_products
from .walk import PARTIAL, reach, with_partners


@triton.jit
def _groups(split: Value) -> tuple[Value, Value, Value, Value]:
    rest, keys = tl.program_id(0) // split.keys, tl.program_id(0) % split.keys
    rest, queries = rest // split.queries, rest % split.queries
    return rest // split.samples, rest % split.samples, queries, keys


@triton.jit
def _gradient(a: Value, c: tl.constexpr, key_hashes: Value, rows: Span, columns: Span) -> Value:
    columns = with_partners(a, columns, True)
    stats = load_stats(a, c, rows)
    if c.OF_BOOST:  # needs no softmax
        allowed, _ = mask_tile(a, c, PARTIAL, rows, columns)
    else:
        tokens = load_k(c, a.q, rows), load_k(c, a.k, columns)
        scores, allowed = score_tile(a, c, PARTIAL, tokens, rows, columns)
        p = weights_of(a, scores, stats)
    values = load_v(c, a.grads.out, rows), load_v(c, a.v, columns)
    products = value_products(a, c, values, rows, columns)
    row_sum = load_row_sum(a, c, rows, WHOLE_SUM if c.OF_BOOST else SOFTMAX_SUM)
    draws = draws_tile(a, c, key_hashes, rows, columns)
    excess = value_tile(a, c, products, allowed, draws, row_sum)
    if c.OF_BOOST:
        return tl.where(allowed, excess * stats.norm, 0.0)
    else:
        return without_lone(a, c, PARTIAL, p * excess, rows)


@triton.jit
def _add_samples(
    a: Value, c: tl.constexpr, total: Value, group: Value, h: Value, first: Value, start: Value
) -> Value:
    """Adds the tile at query `first` and key `start`, for a group of samples."""
    key_hashes = hashes(a, c, span_at(a, c, group, h, start, a.keys, c.COLUMNS), True)
    for b in range(group, a.batch, a.grads.split.samples):
        rows = span_at(a, c, b, h, first, a.queries, c.ROWS)
        columns = span_at(a, c, b, h, start, a.keys, c.COLUMNS)
        if a.segments is None:
            total += _gradient(a, c, key_hashes, rows, columns)
        else:
            bounds = reach(a, c, rows)
            if (start >= bounds[0]) & (start < bounds[3]):
                total += _gradient(a, c, key_hashes, rows, columns)
    return total


@triton.jit
def attention_dtable(args: Value, c: tl.constexpr) -> None:
    """A program walks along one diagonal of squares, which all meet the same entries of a table.

    Where a square is too much for its registers, it takes the same strip of columns from each.
    """
    a = args
    g, split = a.grads, a.grads.split
    STRIPS: tl.constexpr = c.ROWS // c.COLUMNS
    h, samples, part, diagonal = _groups(split)
    step, strip = part // STRIPS, part % STRIPS
    shift = g.first_diagonal + diagonal * c.ROWS
    start, stop = tl.maximum(shift, 0), tl.minimum(a.queries, a.keys + shift - strip * c.COLUMNS)
    total = tl.zeros((c.ROWS, c.COLUMNS), tl.float32)
    for first in range(start + step * c.ROWS, stop, split.queries // STRIPS * c.ROWS):
        total = _add_samples(a, c, total, samples, h, first, first - shift + strip * c.COLUMNS)
    square = tl.where(tl.arange(0, STRIPS)[None, :, None] == strip, total[:, None, :], 0.0)
    sums_ptr = g.boost_table_ptr if c.OF_BOOST else g.bias_ptr
    store_diagonals(sums_ptr + g.near_start, tl.reshape(square, (c.ROWS, c.ROWS)))


@triton.jit
def _store_dense(a: Value, c: tl.constexpr, groups: Value, start: Value, tile: Value) -> None:
    """Writes the tile to this program's own copy of the term; see `PartialSums`."""
    term, h, b, query_tile = a.grads.term, groups[0], groups[1], groups[2]
    own = b.to(tl.int64) * term.strides[0] + h.to(tl.int64) * term.strides[1]
    own += query_tile.to(tl.int64) * term.strides[2]
    pointers, ok = term.ptr + own + tl.zeros((1, 1), tl.int64), tl.full((1, 1), True, tl.int1)
    if c.SUM_QUERIES:
        tile = tl.sum(tile, 0, keep_dims=True)
    else:
        queries = query_tile * c.ROWS + tl.arange(0, c.ROWS)[:, None]
        pointers += queries.to(tl.int64) * term.strides[3]
        ok &= queries < a.queries
    if c.SUM_KEYS:
        tile = tl.sum(tile, 1, keep_dims=True)
    else:
        keys = start + tl.arange(0, c.COLUMNS)[None, :]
        pointers += keys
        ok &= keys < a.keys
    tl.store(pointers, gained(a, tile), ok)


@triton.jit
def attention_dterm(args: Value, c: tl.constexpr) -> None:
    """A program takes one tile of a dense term. Under SUM_KEYS it takes a whole row of tiles."""
    a = args
    split = a.grads.split
    groups = _groups(split)
    first, own_start = groups[2] * c.ROWS, groups[3] * c.COLUMNS
    start, stop = own_start, a.keys
    if a.band is not None:
        lowest = (first + a.band.behind) & -c.COLUMNS
        start = tl.maximum(start, lowest) if c.SUM_KEYS else tl.where(start < lowest, stop, start)
        stop = tl.minimum(stop, first + c.ROWS + a.band.ahead)
    total = tl.zeros((c.ROWS, c.COLUMNS), tl.float32)
    for key in range(start, stop, split.keys * c.COLUMNS):
        for h in range(groups[0], a.heads, split.heads):
            total = _add_samples(a, c, total, groups[1], h, first, key)
    _store_dense(a, c, groups, own_start, total)
