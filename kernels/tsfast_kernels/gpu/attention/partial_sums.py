"""Adding a tile's gradient to a program's own copy of a term's, without atomics."""

import triton
import triton.language as tl

from ..runtime import Value
from .scores import Span, distances


@triton.jit
def own_copy(term: Value, groups: Value, b: Value, h: Value) -> Value:
    copy = groups[0] * term.strides[0] + groups[1] * term.strides[1] + groups[2] * term.strides[2]
    return term.ptr + copy + b * term.strides[3] + h * term.strides[4]


@triton.jit
def _add(pointers: Value, values: Value, ok: Value) -> None:
    # Another thread of this program may have written there last.
    tl.debug_barrier()
    tl.store(pointers, tl.load(pointers, ok, 0.0) + values, ok)


@triton.jit
def add_diagonals(
    a: Value,
    c: tl.constexpr,
    table_ptr: Value,
    radius: Value,
    tile: Value,
    rows: Span,
    columns: Span,
    corner: Value,
    ends: Value,
) -> Value:
    """Adds the diagonals inside the radius. The rest go to `ends`: per query, below and above."""
    below, above = ends
    edge = tl.maximum(radius, 1)
    if corner - c.BLOCK_N < -radius:
        below += tl.sum(tl.where(distances(a, rows, columns) <= -radius, tile, 0.0), 1)
    if corner + c.BLOCK_M > edge:
        above += tl.sum(tl.where(distances(a, rows, columns) >= edge, tile, 0.0), 1)
    if (corner - c.BLOCK_N < radius) & (corner + c.BLOCK_M > -radius):
        # Rolling row i left by i turns diagonals into columns; each column holds parts of two.
        shift = tl.arange(0, c.BLOCK_N)
        source = tl.arange(0, c.BLOCK_M)[:, None] + shift[None, :]
        rolled = tl.gather(tile, source % c.BLOCK_N, 1)
        for lap in tl.static_range((c.BLOCK_M - 1) // c.BLOCK_N + 2):
            sums = tl.sum(tl.where(source // c.BLOCK_N == lap, rolled, 0.0), 0)
            distance = corner + lap * c.BLOCK_N - shift
            _add(table_ptr + radius + distance, sums, tl.abs(distance) < radius)
    return below, above


@triton.jit
def add_ends(table_ptr: Value, radius: Value, ends: Value) -> None:
    _add(table_ptr, tl.sum(ends[0]), True)
    _add(table_ptr + 2 * radius, tl.sum(ends[1]), True)


@triton.jit
def add_dense(
    c: tl.constexpr, term: Value, groups: Value, tile: Value, rows: Span, columns: Span
) -> None:
    pointers = own_copy(term, groups, groups[0], groups[1]) + tl.zeros((1, 1), tl.int64)
    ok = tl.full((1, 1), True, tl.int1)
    if c.SUM_QUERIES:
        tile = tl.sum(tile, 0, keep_dims=True)
    else:
        pointers += (rows.n.to(tl.int64) * term.strides[5])[:, None]
        ok &= rows.ok[:, None]
    if c.SUM_KEYS:
        tile = tl.sum(tile, 1, keep_dims=True)
    else:
        pointers += columns.n[None, :]
        ok &= columns.ok[None, :]
    _add(pointers, tile, ok)
