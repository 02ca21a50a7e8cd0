"""The gradient of a table: sums along the diagonals of the scores' gradient, with no atomics.

Each program writes sums of its own, and `attention_table` adds them up in a fixed order.
The sums lie in one buffer:

- Far tiles belong to the table's two ends, and give `[H, B * tiles of queries, 2]`.
- Near tiles follow, as `[H, groups, diagonals of tiles, 2 * side]`: sums by distance.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import Value
from .tokens import Span, folded
from .walk import near_columns


@triton.jit
def store_diagonals(sums_ptr: Value, tile: Value) -> None:
    """Entry `side + d` gets the sum of the square tile where the row less the column is d."""
    SIDE: tl.constexpr = tile.shape[0]
    n = tl.arange(0, SIDE)
    # Column x of the rolled tile holds diagonal x from row x down, and diagonal x - side above it.
    source = n[:, None] - n[None, :]
    rolled = tl.gather(tile, source & (SIDE - 1), 1)
    own_ptr = sums_ptr + tl.program_id(0).to(tl.int64) * 2 * SIDE + n
    tl.store(own_ptr, tl.sum(tl.where(source < 0, rolled, 0.0), 0))
    tl.store(own_ptr + SIDE, tl.sum(tl.where(source < 0, 0.0, rolled), 0))


@triton.jit
def add_far(
    a: Value, c: tl.constexpr, ends: Value, tile: Value, rows: Span, columns: Span
) -> tuple[Value, Value]:
    """Later keys belong to the table's first entry, and earlier ones to its last."""
    near_start, near_stop = near_columns(a, c, rows)
    sums = folded(tile)
    first = ends[0] + sums * (columns.start >= near_stop).to(tl.float32)
    return first, ends[1] + sums * (columns.start < near_start).to(tl.float32)


@triton.jit
def store_far(a: Value, c: tl.constexpr, sums_ptr: Value, ends: Value, rows: Span) -> None:
    tiles = tl.cdiv(a.queries, c.ROWS)
    own = (rows.h.to(tl.int64) * a.batch + rows.b) * tiles + rows.start // c.ROWS
    tl.store(sums_ptr + 2 * own, tl.sum(tl.sum(ends[0], 1)))
    tl.store(sums_ptr + 2 * own + 1, tl.sum(tl.sum(ends[1], 1)))


class TableArgs(NamedTuple):
    """Counts are for one row of the table, which may serve all heads."""

    sums_ptr: Value
    out_ptr: Value
    near_start: Value
    groups: Value
    diagonals: Value
    far_count: Value
    side: Value
    first_distance: Value  # of entry 0 on the first diagonal
    radius: Value
    gain: Value


class TableConstants(NamedTuple):
    GROUPS: Value  # those read at once
    ENTRIES: Value


@triton.jit
def _inner_entries(
    a: Value, c: tl.constexpr, near_ptr: Value, out_ptr: Value, block: Value
) -> None:
    entries = 1 + block * c.ENTRIES + tl.arange(0, c.ENTRIES)
    place = entries - a.radius - a.first_distance
    total = tl.zeros((c.GROUPS, c.ENTRIES), tl.float32)
    for lap in tl.static_range(2):  # a distance lies on two diagonals of tiles
        diagonal = place // a.side - lap
        ok = (place >= 0) & (diagonal >= 0) & (diagonal < a.diagonals)
        column_ptr = near_ptr + (place + diagonal * a.side)[None, :]
        for first in range(0, a.groups, c.GROUPS):
            groups = first + tl.arange(0, c.GROUPS)[:, None]
            pointers = column_ptr + groups.to(tl.int64) * (a.diagonals * 2 * a.side)
            total += tl.load(pointers, (groups < a.groups) & ok[None, :], 0.0)
    tl.store(out_ptr + entries, tl.sum(total, 0) * a.gain, entries < 2 * a.radius)


@triton.jit
def _ends(a: Value, c: tl.constexpr, near_ptr: Value, far_ptr: Value, out_ptr: Value) -> None:
    first = tl.zeros((c.GROUPS, c.ENTRIES), tl.float32)
    last = tl.zeros((c.GROUPS, c.ENTRIES), tl.float32)
    rows, entries = tl.arange(0, c.GROUPS)[:, None], tl.arange(0, c.ENTRIES)[None, :]
    for diagonal in range(a.diagonals):
        for start in range(0, 2 * a.side, c.ENTRIES):
            nearest = a.first_distance + diagonal * a.side + start
            if (nearest <= -a.radius) | (nearest + c.ENTRIES > a.radius):
                for group in range(0, a.groups, c.GROUPS):
                    line = (group + rows).to(tl.int64) * a.diagonals + diagonal
                    pointers = near_ptr + line * 2 * a.side + start + entries
                    sums = tl.load(pointers, group + rows < a.groups, 0.0)
                    is_first = nearest + entries <= -a.radius
                    first += tl.where(is_first, sums, 0.0)
                    last += tl.where(~is_first & (nearest + entries >= a.radius), sums, 0.0)
    for start in range(0, a.far_count, c.GROUPS * c.ENTRIES):
        n = start + rows * c.ENTRIES + entries
        first += tl.load(far_ptr + 2 * n, n < a.far_count, 0.0)
        last += tl.load(far_ptr + 2 * n + 1, n < a.far_count, 0.0)
    at_first, at_last = tl.sum(first) * a.gain, tl.sum(last) * a.gain
    tl.store(out_ptr, tl.where(a.radius == 0, at_first + at_last, at_first))
    tl.store(out_ptr + 2 * a.radius, at_last, a.radius > 0)


@triton.jit
def attention_table(args: Value, c: tl.constexpr) -> None:
    """A program sums a block of one row's entries; the row's first program takes its two ends."""
    a = args
    blocks = 1 + tl.cdiv(2 * a.radius, c.ENTRIES)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    near_ptr = a.sums_ptr + a.near_start + row * a.groups * a.diagonals * 2 * a.side
    out_ptr = a.out_ptr + row * (2 * a.radius + 1)
    if block == 0:
        _ends(a, c, near_ptr, a.sums_ptr + row * a.far_count * 2, out_ptr)
    else:
        _inner_entries(a, c, near_ptr, out_ptr, block - 1)
