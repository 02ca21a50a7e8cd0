"""What both passes of CPU attention do to one head and one block of queries.

A block of queries meets all keys, so the softmax is exact in one go and needs memory linear in
the length. Tiles are stored transposed, `[key, query]`: a vector holds one key's scores for LANES
queries, which turns every sum over keys into plain vector additions at any head size.
A block of FEW queries would leave those vectors half empty, so its products run along the head.
"""

import math
from typing import NamedTuple

from ..compiler import inline, subroutine
from ..functions import dropout_keys
from ..matrix import (
    FEW,
    TILE_ROWS,
    clear,
    dot_rows,
    matmul,
    matmul_onto,
    pack,
    transpose,
)
from ..runtime import Address, Struct, View, vectors
from ..simd import (
    LANES,
    Ints,
    Pointer,
    Vec,
    any_lane,
    as_floats,
    as_ints,
    bytes_at,
    first_lanes,
    floats_at,
    lane_numbers,
    load,
    splat,
    store,
    store_first,
    where,
)

BLOCK = 48  # queries: one or two register tiles
CHUNK = 96  # keys whose tiles are worked on together, in the first-level cache
BLOCKED = -math.inf


class Scratch(Struct):
    """Offsets into a thread's working memory."""

    keys: int  # [Nk, key_width]
    values: int  # [Nk, value_width]
    q_rows: int  # [BLOCK, key_width], scaled
    q_columns: int  # [D, BLOCK]
    result: int  # [D or Dv, BLOCK]; for FEW queries, [FEW, width]
    scores: int  # [Nk, BLOCK]
    staging: int  # [BLOCK, CHUNK]
    tile: int  # [CHUNK, BLOCK]
    bias_line: int  # [Nq + Nk], by diagonal
    boost_line: int
    column_keys: int  # [Nk], for dropout
    g_rows: int  # the rest serves the backward pass
    g_columns: int
    u: int
    skewed: int
    dk: int
    dv: int
    dbias_line: int
    dboost_line: int


class Args(Struct):
    results = ("out", "dq", "dk", "dv")
    q: View
    k: View
    v: View
    out: View
    stats: Address
    mask: View
    boost: View
    bias: View
    boost_table: View
    grad: View
    dq: View
    dk: View  # [query group, B, H, Nk, D], as is dv
    dv: View
    dmask: View
    dboost: View
    dbias: View
    dboost_table: View
    memory: View
    at: Scratch
    batch: int
    heads: int
    queries: int
    keys: int
    key_size: int
    value_size: int
    batch_groups: int
    head_groups: int
    query_groups: int
    bias_radius: int
    boost_radius: int
    mask_is_bool: int
    causal: int
    q_offset: int
    dropout: int
    threshold: int
    row_seed: int
    column_seed: int
    gain: float
    scale: float
    blocked_at: float


class Block(NamedTuple):
    memory: Pointer
    b: int
    h: int
    start: int  # the first query
    size: int  # queries
    keys: int  # those that causality leaves it


@inline
def head(view: View, b: int, h: int) -> Pointer:
    return floats_at(view.address) + (b * view.s0 + h * view.s1)


@inline
def padded(count: int) -> int:
    """`count` rows, rounded up to whole register tiles. Scratch arrays have the room."""
    return (count + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS


@inline
def add_in_runs(total: Vec, recent: Vec, count: int) -> tuple[Vec, Vec]:
    """Sums in two levels: the boost's gradient is a small difference of sums over all keys."""
    return (total + recent, splat(0.0)) if count & 7 == 7 else (total, recent)


@inline
def groups_of(a: Args, item: int) -> tuple[int, int, int]:
    rest = item // a.query_groups
    return rest // a.head_groups, rest % a.head_groups, item % a.query_groups


@inline
def block_at(a: Args, memory: Pointer, b: int, h: int, start: int) -> Block:
    size = min(BLOCK, a.queries - start)
    keys = max(0, min(a.keys, start + size + a.q_offset)) if a.causal else a.keys
    return Block(memory, b, h, start, size, keys)


@inline
def stats_of(a: Args, block: Block) -> Pointer:
    return floats_at(a.stats) + ((block.b * a.heads + block.h) * 3 * a.queries + block.start)


@inline
def diagonal(a: Args, block: Block, key: int) -> int:
    """Where a line holds the block's first query against `key`. Later keys lie before it."""
    return block.start + a.keys - 1 - key


@inline
def distance(a: Args, at: int) -> int:
    """`i + q_offset - j` on the diagonal `at` of a line."""
    return at - (a.keys - 1) + a.q_offset


@inline
def row_keys(a: Args, block: Block, lane: int) -> Ints:
    row = (block.b * a.heads + block.h) * a.queries + block.start + lane
    return dropout_keys(row, a.row_seed)


@inline
def column_key(keys: Pointer, j: int) -> Ints:
    return as_ints(splat(keys[j]))


@subroutine
def start_thread(a: Args, part: int) -> Pointer:
    memory = floats_at(a.memory.address) + part * a.memory.s0
    if a.dropout:
        for j in range(0, a.keys, LANES):
            store(memory + (a.at.column_keys + j), as_floats(dropout_keys(j, a.column_seed)))
    return memory


@subroutine
def _spread_table(a: Args, line: Pointer, table: View, h: int, radius: int) -> None:
    row, stride, first = floats_at(table.address) + h * table.s0, table.s1, distance(a, 0)
    for at in range(a.queries + a.keys - 1):
        line[at] = row[(min(max(first + at, -radius), radius) + radius) * stride]


@subroutine
def start_head(a: Args, memory: Pointer, h: int) -> None:
    if a.bias.address:
        _spread_table(a, memory + a.at.bias_line, a.bias, h, a.bias_radius)
    if a.boost_table.address:
        _spread_table(a, memory + a.at.boost_line, a.boost_table, h, a.boost_radius)


@subroutine
def pack_rows(
    target: Pointer, view: View, block: Block, start: int, rows: int, size: int, factor: float
) -> None:
    source = head(view, block.b, block.h) + start * view.s2
    pack(target, vectors(size) * LANES, source, view.s2, view.s3, rows, size, factor)


@inline
def turn(block: Block, columns: Pointer, rows: Pointer, size: int) -> None:
    """Prepares the block's rows, of q or of the gradient, for `fill_tile`."""
    if block.size > FEW:
        transpose(columns, BLOCK, rows, vectors(size) * LANES, block.size, size, True)


@inline
def fill_tile(
    block: Block,
    tile: Pointer,
    source: Pointer,
    rows: int,
    columns: int,
    size: int,
    start: int,
    line: int,
) -> None:
    """`tile = source[start:] @ rows.T` for one chunk of keys or values, plus a `line` if not 0."""
    width, keys = vectors(size) * LANES, padded(min(CHUNK, block.keys - start))
    chunk, memory = source + start * width, block.memory
    if block.size > FEW:
        wide = vectors(block.size)
        bias, step = memory + line, -1 if line else 0
        matmul_onto(
            tile, BLOCK, bias, step, chunk, width, 1, memory + columns, BLOCK, keys, wide, size
        )
        return
    dot_rows(tile, BLOCK, chunk, memory + rows, width, keys, block.size)
    for j in range(keys if line else 0):
        store(tile + j * BLOCK, load(tile + j * BLOCK) + load(memory + (line - j)))


@subroutine
def start_block(a: Args, block: Block, first: bool) -> None:
    memory = block.memory
    if first or a.mask.address:  # a mask may have erased keys
        pack_rows(memory + a.at.keys, a.k, block, 0, a.keys, a.key_size, 1.0)
        pack_rows(memory + a.at.values, a.v, block, 0, a.keys, a.value_size, 1.0)
    pack_rows(memory + a.at.q_rows, a.q, block, block.start, block.size, a.key_size, a.scale)
    turn(block, memory + a.at.q_columns, memory + a.at.q_rows, a.key_size)


@subroutine
def _load_tile(a: Args, block: Block, view: View, is_bool: int, start: int, keys: int) -> Pointer:
    """A dense term as a `[keys, BLOCK]` tile; booleans become 0 and -inf."""
    tile, staging = block.memory + a.at.tile, block.memory + a.at.staging
    row_stride, stride = view.s2, view.s3
    offset = block.b * view.s0 + block.h * view.s1 + block.start * row_stride + start * stride
    rows = block.size if row_stride else 1
    source, ld = staging, CHUNK
    if is_bool:
        for i in range(rows):
            flags, row = bytes_at(view.address) + (offset + i * row_stride), staging + i * CHUNK
            for j in range(keys):
                row[j] = 0.0 if flags[j * stride] else BLOCKED
    elif stride == 1:
        source, ld = floats_at(view.address) + offset, row_stride
    else:
        pack(staging, CHUNK, floats_at(view.address) + offset, row_stride, stride, rows, keys, 1.0)
    if row_stride:
        transpose(tile, BLOCK, source, ld, rows, keys, True)
    else:
        for j in range(keys):
            for lane in range(0, BLOCK, LANES):
                store(tile + (j * BLOCK + lane), source[j])
    return tile


@inline
def boost_tile(a: Args, block: Block, start: int, keys: int) -> tuple[Pointer, int]:
    """The boost of a chunk of keys in either form, and the step from key to key."""
    if a.boost.address:
        return _load_tile(a, block, a.boost, 0, start, keys), BLOCK
    return block.memory + (a.at.boost_line + diagonal(a, block, start)), -1


@subroutine
def _apply_mask(a: Args, block: Block, scores: Pointer, start: int, keys: int) -> None:
    """Also erases keys that no query of the block sees: they may hold NaN, and 0 * NaN is NaN."""
    tile = _load_tile(a, block, a.mask, a.mask_is_bool, start, keys)
    key_width, value_width = vectors(a.key_size) * LANES, vectors(a.value_size) * LANES
    blocked_at = a.blocked_at
    for j in range(keys):
        first_query = start + j - a.q_offset - block.start if a.causal else 0
        seen = False
        for lane in range(0, block.size, LANES):
            at = j * BLOCK + lane
            term = load(tile + at)
            allowed = ~(term <= blocked_at) & ~first_lanes(max(first_query - lane, 0))
            allowed &= first_lanes(block.size - lane)
            store(scores + at, where(allowed, load(scores + at) + term, BLOCKED))
            seen |= any_lane(allowed)
        if not seen:
            clear(block.memory + (a.at.keys + (start + j) * key_width), key_width)
            clear(block.memory + (a.at.values + (start + j) * value_width), value_width)


@subroutine
def score_chunk(a: Args, block: Block, start: int, keys: int) -> Pointer:
    """The scores of `keys` keys from `start` on, BLOCKED where a key is not allowed."""
    memory = block.memory
    scores = memory + (a.at.scores + start * BLOCK)
    line = a.at.bias_line + diagonal(a, block, start) if a.bias.address else 0
    k = memory + a.at.keys
    fill_tile(block, scores, k, a.at.q_rows, a.at.q_columns, a.key_size, start, line)
    if a.mask.address:
        _apply_mask(a, block, scores, start, keys)
    elif a.causal:
        own_key = block.start + a.q_offset - start  # the first query's last key
        for lane in range(0, block.size, LANES):
            for j in range(max(own_key + lane + 1, 0), keys):
                at = scores + (j * BLOCK + lane)
                store(at, where(lane_numbers() < j - own_key - lane, BLOCKED, load(at)))
    return scores


@inline
def add_product(
    a: Args, block: Block, rows: Pointer, size: int, tile: Pointer, ld: int, start: int
) -> None:
    """Adds `tile.T @ rows[start:]` to the result, for one chunk of keys or values."""
    width, keys = vectors(size) * LANES, min(CHUNK, block.keys - start)
    result, chunk, wide = block.memory + a.at.result, rows + start * width, vectors(block.size)
    if block.size > FEW:
        matmul(result, BLOCK, chunk, 1, width, tile, ld, padded(size), wide, keys, start > 0)
    else:
        matmul(result, width, tile, 1, ld, chunk, width, FEW, vectors(size), keys, start > 0)


@subroutine
def write_result(a: Args, block: Block, view: View, size: int, factors: Pointer) -> None:
    """Stores the result, times each query's factor."""
    result, width = block.memory + a.at.result, vectors(size) * LANES
    if block.keys == 0:
        clear(result, width * BLOCK)
    target, stride = head(view, block.b, block.h) + block.start * view.s2, view.s2
    if block.size > FEW:
        for lane in range(0, block.size, LANES):
            factor = load(factors + lane)
            for at in range(lane, size * BLOCK, BLOCK):
                store(result + at, load(result + at) * factor)
        transpose(target, stride, result, BLOCK, size, block.size, False)
        return
    for i in range(block.size):
        factor = splat(factors[i])
        for d in range(0, size, LANES):
            value = load(result + (i * width + d)) * factor
            store_first(target + (i * stride + d), value, size - d)
