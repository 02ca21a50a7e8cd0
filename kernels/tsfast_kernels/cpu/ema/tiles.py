"""One vector of an EMA: several steps of a few columns, or one step of many.

Lanes follow the result's memory, so results are always stored whole. An input's lanes are
loaded, picked from a window, or gathered, as its strides allow.
"""

import math
from typing import NamedTuple

from ..compiler import inline
from ..runtime import Address, Struct
from ..simd import (
    Ints,
    Mask,
    Pointer,
    Vec,
    absolute,
    floats_at,
    fma,
    gather_first,
    lane_numbers,
    load_first,
    load_longs,
    longs_at,
    permute,
    prefetch,
    splat,
    store_first,
    where,
)

DENSE, WINDOW, GATHER = range(3)
BLOCK_VECTORS = 64  # of columns, whose carries one work item holds


class Operand(Struct):
    """Strides of one tensor."""

    outer: Address  # all but the last outer axis, inner first
    row: int
    step: int
    wide: int
    narrow: int
    lanes: Address  # each lane's offset
    span: int  # of those offsets
    mode: int


class Plan(Struct):
    out: Operand
    x: Operand
    alpha: Operand
    grad: Operand
    outer_sizes: Address
    outer_axes: int
    last_outer: int  # the size of the last outer axis
    steps: int
    wide: int  # the two inner sizes, and what a tile holds of each
    narrow: int
    tile_wide: int
    tile_narrow: int
    tile_steps: int
    column_of_lane: Address
    narrow_vectors: int
    vectors: int  # across all columns
    block_vectors: int
    blocks: int
    chunk_steps: int
    chunks: int
    rows: int
    ahead: int  # how far to prefetch: masked accesses alone leave the memory bus half idle


class Args(Struct):
    plan: Plan
    out: Address
    x: Address
    alpha: Address
    initial: Address
    summaries: Address  # [rows, chunks, 3, columns]: rate, value, first valid input
    grad: Address
    y: Address
    dalpha: Address
    dinitial: Address
    repair: int  # this is the second pass over chunks
    rate: float


class Column(NamedTuple):
    """The columns of one vector, in one row."""

    row: int
    wide: int
    narrow: int
    first: int
    lanes: int


@inline
def item_at(p: Plan, item: int, chunks: int) -> tuple[int, int, int]:
    """Row, block of columns and chunk of time."""
    if p.blocks * chunks == 1:
        return item, 0, 0
    return item // (p.blocks * chunks), item // chunks % p.blocks, item % chunks


@inline
def column_at(p: Plan, row: int, vector: int, levels: int) -> Column:
    if levels:
        return Column(row, 0, 0, 0, p.wide * p.narrow)
    across = 0 if p.wide == 1 else vector // p.narrow_vectors
    wide, narrow = across * p.tile_wide, (vector - across * p.narrow_vectors) * p.tile_narrow
    count = min(p.tile_wide, p.wide - wide) * min(p.tile_narrow, p.narrow - narrow)
    return Column(row, wide, narrow, wide * p.narrow + narrow, count)


@inline
def offset(p: Plan, operand: Operand, column: Column) -> int:
    inner = column.wide * operand.wide + column.narrow * operand.narrow
    if p.outer_axes == 0:
        return inner + column.row * operand.row
    rest, total = column.row // p.last_outer, column.row % p.last_outer * operand.row
    for axis in range(p.outer_axes):
        size = longs_at(p.outer_sizes)[axis]
        total += rest % size * longs_at(operand.outer)[axis]
        rest //= size
    return inner + total


@inline
def state_offset(p: Plan, column: Column, slot: int, slots: int) -> int:
    """Into a contiguous `[rows, slots, columns]`."""
    return (column.row * slots + slot) * p.wide * p.narrow + column.first


@inline
def read(at: Pointer, operand: Operand, count: int, whole: int, dense: bool) -> Vec:
    """The first `count` lanes of a tile that has `whole`."""
    if dense or operand.mode == DENSE:
        return load_first(at, count)
    if operand.mode == WINDOW and count == whole:
        return permute(load_first(at, operand.span), load_longs(longs_at(operand.lanes)))
    return gather_first(at, longs_at(operand.lanes), count)


@inline
def stream_in(
    at: Pointer, operand: Operand, count: int, whole: int, dense: bool, ahead: int
) -> Vec:
    prefetch(at + ahead)
    return read(at, operand, count, whole, dense)


@inline
def stream_out(at: Pointer, value: Vec, count: int, ahead: int) -> None:
    prefetch(at + ahead)
    store_first(at, value, count)


@inline
def column_lanes(p: Plan) -> Ints:
    """Picks the first step's lanes for every step."""
    return load_longs(longs_at(p.column_of_lane))


@inline
def read_state(address: int, at: int, column: Column, columns: Ints) -> Vec:
    return permute(load_first(floats_at(address) + at, column.lanes), columns)


@inline
def summary(a: Args, column: Column, chunk: int, field: int, columns: Ints) -> Vec:
    at = state_offset(a.plan, column, chunk * 3 + field, a.plan.chunks * 3)
    return read_state(a.summaries, at, column, columns)


@inline
def store_summary(a: Args, column: Column, chunk: int, field: int, value: Vec) -> None:
    at = state_offset(a.plan, column, chunk * 3 + field, a.plan.chunks * 3)
    store_first(floats_at(a.summaries) + at, value, column.lanes)


@inline
def before_first(a: Args, column: Column, columns: Ints, skip: bool, dense: bool) -> Vec:
    """y[-1]. Without `initial`, x[0] stands in for it; when skipping, NaN marks its absence."""
    p = a.plan
    if a.initial:
        return read_state(a.initial, state_offset(p, column, 0, 1), column, columns)
    if skip:
        return splat(math.nan)
    x = floats_at(a.x) + offset(p, p.x, column)
    if p.wide * p.narrow == 1:
        return splat(x[0])
    return permute(read(x, p.x, column.lanes, -1, dense), columns)


@inline
def constant_rate(a: Args, column: Column, columns: Ints) -> Vec:
    p = a.plan
    if a.alpha == 0:
        return splat(a.rate)
    at = floats_at(a.alpha) + offset(p, p.alpha, column)
    if p.alpha.span == 1:
        return splat(at[0])
    return permute(read(at, p.alpha, column.lanes, p.tile_wide * p.tile_narrow, False), columns)


@inline
def is_finite(x: Vec) -> Mask:
    return absolute(x) < math.inf


@inline
def or_else(x: Vec, fallback: Vec) -> Vec:
    return where(x == x, x, fallback)


@inline
def advance(y: Vec, rate: Vec, value: Vec) -> Vec:
    return fma(-rate, y, y) + value


@inline
def advance_lagged(y: Vec, older: Vec, rate: Vec, value: Vec) -> Vec:
    """`advance` with one operation after `y`: the decay's rounding is repaid a hop late."""
    decay = 1.0 - rate
    return fma(decay, y, fma((1.0 - decay) - rate, older, value))


@inline
def shifted(x: Vec, lanes: int, whole: int, backward: bool, fill: Vec) -> Vec:
    """Each lane gets the one that is `lanes` earlier in the order of the scan."""
    if backward:
        return where(lane_numbers() < whole - lanes, permute(x, lane_numbers() + lanes), fill)
    return where(lane_numbers() >= lanes, permute(x, lane_numbers() - lanes), fill)


@inline
def scan_tile(
    rate: Vec, value: Vec, levels: int, width: int, whole: int, backward: bool
) -> tuple[Vec, Vec]:
    """Composes each step with those before it in the tile. A step is `width` lanes."""
    for level in range(levels):
        decay, lanes = 1.0 - rate, width << level
        value = fma(decay, shifted(value, lanes, whole, backward, 0.0), value)
        rate = fma(decay, shifted(rate, lanes, whole, backward, 0.0), rate)
    return rate, value
