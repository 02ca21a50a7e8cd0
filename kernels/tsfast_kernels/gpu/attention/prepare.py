"""Work that every tile would otherwise repeat, done once before the forward pass."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..dropout import hashed
from ..runtime import Value
from .scores import LOG2_E


class Source(NamedTuple):
    """A table, and where its copy starts in the stats."""

    ptr: Value
    strides: Value
    rows: Value
    radius: Value
    start: Value


class PrepareArgs(NamedTuple):
    stats_ptr: Value
    bias: Value
    boost_table: Value
    width: Value
    dropout: Value
    hashes: Value  # where they start
    hash_count: Value


class PrepareConstants(NamedTuple):
    BLOCK: Value


@triton.jit
def _copy_table(a: Value, table: Value, n: Value, factor: Value) -> None:
    """With its ends repeated and its factor applied, a tile reads it with no arithmetic."""
    row, place = n // a.width, n % a.width
    entry = tl.minimum(tl.maximum(place - a.width // 2 + table.radius, 0), 2 * table.radius)
    pointers = (
        table.ptr + row.to(tl.int64) * table.strides[0] + entry.to(tl.int64) * table.strides[1]
    )
    ok = row < table.rows
    tl.store(a.stats_ptr + table.start + n, tl.load(pointers, ok) * factor, ok)


@triton.jit
def attention_prepare(args: Value, c: tl.constexpr) -> None:
    a = args
    n = tl.program_id(0).to(tl.int64) * c.BLOCK + tl.arange(0, c.BLOCK)
    if a.bias is not None:
        _copy_table(a, a.bias, n, LOG2_E)
    if a.boost_table is not None:
        _copy_table(a, a.boost_table, n, 1.0)
    if a.dropout is not None:
        bits = hashed(a.dropout, n, 1).to(tl.float32, bitcast=True)
        tl.store(a.stats_ptr + a.hashes + n, bits, n < a.hash_count)
