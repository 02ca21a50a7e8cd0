"""The backward kernel of CPU attention, in the notation of docs/attention.md."""

import math

from ..compiler import inline, subroutine
from ..functions import dropout_keeps, exp
from ..matrix import TILE_ROWS, clear, matmul, transpose, unpack
from ..runtime import Kernel, View, share, vectors
from ..simd import (
    LANES,
    Pointer,
    first_lanes,
    floats_at,
    fma,
    lane_sum,
    load,
    load_first,
    maximum,
    splat,
    stack_vectors,
    store,
    store_first,
    where,
)
from .blocks import (
    BLOCKED,
    CHUNK,
    add_in_runs,
    add_product,
    boost_tile,
    column_key,
    fill_tile,
    groups_of,
    pack_rows,
    packed_rows,
    padded,
    row_keys,
    score_chunk,
    start_block,
    start_stretch,
    stats_of,
    turn,
    write_result,
)
from .ranges import BLOCK, Args, Block, Stretch, block_at, diagonals, stretch_at

# Gradient tiles keep a vector of zeros between rows, so that diagonals can be read as vectors.
SKEWED = BLOCK + LANES
Groups = tuple[int, int, int]


@inline
def _own_copy(view: View, groups: Groups, b: int, h: int) -> Pointer:
    copy = groups[0] * view.s0 + groups[1] * view.s1 + groups[2] * view.s2
    return floats_at(view.address) + (copy + b * view.s3 + h * view.s4)


@subroutine
def _add_diagonals(a: Args, block: Block, line: Pointer, tile: Pointer, start: int) -> None:
    keys, lanes = min(CHUNK, block.keys - start), vectors(block.size) * LANES
    if lanes < BLOCK:
        for j in range(keys):
            store(tile + (j * SKEWED + lanes), 0.0)
    line += block.diagonal - start
    for shift in range(1 - keys, lanes, LANES):  # the diagonals i - j = shift + lane
        total = splat(0.0)
        for j in range(max(0, 1 - LANES - shift), min(keys, lanes - shift)):
            total += load(tile + (j * (SKEWED + 1) + shift))
        store(line + shift, load(line + shift) + total)


@subroutine
def _add_dense(
    a: Args, block: Block, view: View, groups: Groups, tile: Pointer, start: int
) -> None:
    keys, row_stride, stride = min(CHUNK, block.keys - start), view.s5, view.s6
    target = _own_copy(view, groups, block.b, block.h)
    target += block.start * row_stride + (block.key + start) * stride
    staging = block.memory + a.at.staging
    transpose(staging, CHUNK, tile, SKEWED, keys, block.size, True)
    for i in range(block.size):
        row = target + i * row_stride
        for j in range(0, keys, LANES):
            value = load(staging + (i * CHUNK + j))
            if stride:
                store_first(row + j, load_first(row + j, keys - j) + value, keys - j)
            else:
                row[0] += lane_sum(value)


@subroutine
def _fold_line(a: Args, stretch: Stretch, line: Pointer, table: Pointer, radius: int) -> None:
    """Moves sums by diagonal into the table's gradient."""
    count, first = diagonals(a, stretch)
    low = min(max(1 - radius - first, 0), count)
    high = min(max(radius - first, low), count)
    below = above = 0.0
    for at in range(low):
        below += line[at]
    for at in range(low, high):
        table[first + at + radius] += line[at]
    for at in range(high, count):
        above += line[at]
    table[0] += below
    table[2 * radius] += above
    clear(line, count)


@inline
def _add_key_product(
    a: Args,
    block: Block,
    sums: int,
    tile: Pointer,
    ld: int,
    rows: Pointer,
    size: int,
    start: int,
) -> None:
    """`sums[start:] += tile @ rows` for one chunk of keys."""
    wide, keys = vectors(size), min(CHUNK, block.keys - start)
    if (
        block.packed + start + keys == block.packed_keys
    ):  # what follows is padding, not other keys' sums
        keys = padded(keys)
    width, target = wide * LANES, packed_rows(block, sums, size, start)
    matmul(target, width, tile, ld, 1, rows, width, keys, wide, block.size, True)


@subroutine
def _first_sweep(a: Args, block: Block, start: int, deltas: Pointer, boosts: Pointer) -> None:
    """P and u of a chunk, rowsum(P * u), rowsum(S * u) and dv. Blocked keys get P = -1."""
    memory, keys, size = block.memory, min(CHUNK, block.keys - start), a.value_size
    scores, us = score_chunk(a, block, start, keys), memory + (a.at.u + start * BLOCK)
    weights = memory + (a.at.skewed + LANES)
    fill_tile(block, us, a.at.values, a.at.g_rows, a.at.g_columns, size, start, 0)
    boosted, dropout, threshold = a.boost.address | a.boost_table.address, a.seed, a.threshold
    boost, step = boost_tile(a, block, start, keys)
    columns, stats = memory + (a.at.column_keys + block.packed + start), stats_of(a, block)
    for lane in range(0, block.size, LANES):
        count, rows = block.size - lane, row_keys(a, block, lane)
        top = where(first_lanes(count), load_first(stats + lane, count), math.inf)
        inverse = load_first(stats + (a.queries + lane), count)
        delta = boost_delta = recent = splat(0.0)
        for j in range(keys):
            at = j * BLOCK + lane
            score, u = load(scores + at), load(us + at)
            p = weight = exp(score - top) * inverse
            extra = splat(0.0)
            if boosted:
                extra = where(score == BLOCKED, 0.0, load(boost + (j * step + lane)))
                weight += extra
            if dropout:
                keep = dropout_keeps(rows, column_key(columns, j), threshold)
                u, weight = where(keep, u, 0.0), where(keep, weight, 0.0)
                store(us + at, u)
            delta = fma(p, u, delta)
            if boosted:
                boost_delta, recent = add_in_runs(boost_delta, fma(extra, u, recent), j)
                p = where(score == BLOCKED, -1.0, p)
            store(scores + at, p)
            store(weights + (j * SKEWED + lane), weight)
        store(deltas + lane, load(deltas + lane) + delta)
        store(boosts + lane, load(boosts + lane) + (boost_delta + recent))
    if a.dv.address:
        _add_key_product(a, block, a.at.dv, weights, SKEWED, memory + a.at.g_rows, size, start)


@subroutine
def _second_sweep(
    a: Args, block: Block, groups: Groups, start: int, deltas: Pointer, boosts: Pointer
) -> None:
    """ds and dS of a chunk, and all that follows from them."""
    memory, keys = block.memory, min(CHUNK, block.keys - start)
    ps, us = memory + (a.at.scores + start * BLOCK), memory + (a.at.u + start * BLOCK)
    tile = memory + (a.at.skewed + LANES)
    if a.dq.address | a.dk.address | a.dbias.address | a.dmask.address:
        for lane in range(0, block.size, LANES):
            delta = load(deltas + lane)
            for j in range(keys):
                p, u = load(ps + (j * BLOCK + lane)), load(us + (j * BLOCK + lane))
                store(tile + (j * SKEWED + lane), maximum(0.0, p) * (u - delta))
    if a.dq.address:
        add_product(a, block, a.at.keys, a.key_size, tile, SKEWED, start)
    if a.dk.address:
        q = memory + a.at.q_rows
        _add_key_product(a, block, a.at.dk, tile, SKEWED, q, a.key_size, start)
    if a.dbias.address:
        _add_diagonals(a, block, memory + a.at.dbias_line, tile, start)
    if a.dmask.address:
        _add_dense(a, block, a.dmask, groups, tile, start)
    if a.dboost.address | a.dboost_table.address:
        for lane in range(0, block.size, LANES):
            norm = load_first(stats_of(a, block) + (2 * a.queries + lane), block.size - lane)
            g_out = (load(deltas + lane) + load(boosts + lane)) * norm
            for j in range(keys):
                p, u = load(ps + (j * BLOCK + lane)), load(us + (j * BLOCK + lane))
                store(tile + (j * SKEWED + lane), where(p < 0.0, 0.0, u - g_out))
        if a.dboost.address:
            _add_dense(a, block, a.dboost, groups, tile, start)
        else:
            _add_diagonals(a, block, memory + a.at.dboost_line, tile, start)


@subroutine
def _differentiate(a: Args, block: Block, groups: Groups) -> None:
    deltas, boosts = stack_vectors(BLOCK // LANES), stack_vectors(BLOCK // LANES)
    clear(deltas, BLOCK)
    clear(boosts, BLOCK)
    memory, size = block.memory, a.value_size
    g, width = memory + a.at.g_rows, vectors(size) * LANES
    pack_rows(g, a.grad, block.b, block.h, block.start, block.size, size, a.gain)
    if a.boost.address | a.boost_table.address:
        norms = stats_of(a, block) + 2 * a.queries
        for i in range(block.size):
            for at in range(i * width, (i + 1) * width, LANES):
                store(g + at, load(g + at) * norms[i])
    turn(block, memory + a.at.g_columns, g, size)
    for start in range(0, block.keys, CHUNK):
        _first_sweep(a, block, start, deltas, boosts)
    for start in range(0, block.keys, CHUNK):
        _second_sweep(a, block, groups, start, deltas, boosts)
    if a.dq.address:
        for lane in range(0, block.size, LANES):
            store(deltas + lane, a.scale)
        write_result(a, block, a.dq, a.key_size, deltas)


@subroutine
def _move_sums(a: Args, stretch: Stretch, view: View, offset: int, size: int, group: int) -> None:
    """Banded stretches share keys, so they add to gradients that start at zero."""
    if not view.address:
        return
    sums, width = stretch.memory + offset, vectors(size) * LANES
    target = floats_at(view.address) + (group * view.s0 + stretch.b * view.s1 + stretch.h * view.s2)
    target += stretch.key * view.s3
    for j in range(stretch.keys if a.banded else 0):
        for d in range(0, size, LANES):
            at = sums + (j * width + d)
            store(at, load(at) + load_first(target + (j * view.s3 + d), size - d))
    unpack(target, view.s3, sums, width, stretch.keys, size)
    clear(sums, (stretch.keys + TILE_ROWS) * width)


@inline
def _differentiate_stretch(a: Args, stretch: Stretch, groups: Groups) -> None:
    start_stretch(a, stretch)
    for start in range(stretch.start + groups[2] * BLOCK, stretch.stop, a.query_groups * BLOCK):
        block = block_at(a, stretch, start)
        start_block(a, block)
        _differentiate(a, block, groups)
    _move_sums(a, stretch, a.dk, a.at.dk, a.key_size, groups[2])
    _move_sums(a, stretch, a.dv, a.at.dv, a.value_size, groups[2])
    if a.dbias.address:
        table = _own_copy(a.dbias, groups, stretch.b, stretch.h)
        _fold_line(a, stretch, stretch.memory + a.at.dbias_line, table, a.bias_radius)
    if a.dboost_table.address:
        table = _own_copy(a.dboost_table, groups, stretch.b, stretch.h)
        _fold_line(a, stretch, stretch.memory + a.at.dboost_line, table, a.boost_radius)


@Kernel
def attention_backward(a: Args, part: int, parts: int) -> None:
    memory = floats_at(a.memory.address) + part * a.memory.s0
    for item in range(*share(a.batch_groups * a.head_groups * a.query_groups, part, parts)):
        groups = groups_of(a, item)
        for b in range(*share(a.batch, groups[0], a.batch_groups)):
            for h in range(*share(a.heads, groups[1], a.head_groups)):
                for first in range(0, a.queries, a.stretch):
                    _differentiate_stretch(a, stretch_at(a, memory, b, h, first), groups)
