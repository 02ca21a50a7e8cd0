"""What both passes of CPU attention do to one head and one block of queries.

A block of queries meets all its keys, so the softmax is exact in one go and needs memory linear in
the length. Tiles are stored transposed, `[key, query]`: a vector holds one key's scores for LANES
queries, which turns every sum over keys into plain vector additions at any head size.
A block of FEW queries would leave those vectors half empty, so its products run along the head.
"""

import math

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
from ..runtime import View, vectors
from ..simd import (
    LANES,
    Ints,
    Mask,
    Pointer,
    Vec,
    any_lane,
    as_floats,
    as_ints,
    bytes_at,
    first_lanes,
    floats_at,
    ints_at,
    load,
    splat,
    store,
    store_first,
    where,
)
from .ranges import BLOCK, Args, Block, Stretch, diagonals, is_limited, key_ranges, store_key_ranges

CHUNK = 96  # keys whose tiles are worked on together, in the first-level cache
BLOCKED = -math.inf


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
def stats_of(a: Args, block: Block) -> Pointer:
    return floats_at(a.stats) + ((block.b * a.heads + block.h) * 3 * a.queries + block.start)


@inline
def row_keys(a: Args, block: Block, lane: int) -> Ints:
    row = (block.b * a.heads + block.h) * a.queries + block.start + lane
    return dropout_keys(row, ints_at(a.seed)[0] if a.seed else 0)


@inline
def column_key(keys: Pointer, j: int) -> Ints:
    return as_ints(splat(keys[j]))


@subroutine
def _spread_table(a: Args, stretch: Stretch, line: Pointer, table: View, radius: int) -> None:
    row, stride = floats_at(table.address) + stretch.h * table.s0, table.s1
    count, first = diagonals(a, stretch)
    for at in range(count):
        line[at] = row[(min(max(first + at, -radius), radius) + radius) * stride]


@subroutine
def pack_rows(
    target: Pointer, view: View, b: int, h: int, start: int, rows: int, size: int, factor: float
) -> None:
    source = head(view, b, h) + start * view.s2
    pack(target, vectors(size) * LANES, source, view.s2, view.s3, rows, size, factor)


@inline
def packed_rows(block: Block, offset: int, size: int, start: int) -> Pointer:
    """A scratch array with a row for each key of the stretch, from the block's key `start` on."""
    return block.memory + (offset + (block.packed + start) * vectors(size) * LANES)


@inline
def _erases_keys(a: Args) -> bool:
    """Whether a block's range can hold a key that none of its queries sees."""
    return a.mask.address != 0 or (a.segments.address != 0 and a.q_offset != 0)


@subroutine
def start_stretch(a: Args, stretch: Stretch) -> None:
    memory, b, h, key, keys = stretch.memory, stretch.b, stretch.h, stretch.key, stretch.keys
    if not _erases_keys(a):
        pack_rows(memory + a.at.keys, a.k, b, h, key, keys, a.key_size, 1.0)
        pack_rows(memory + a.at.values, a.v, b, h, key, keys, a.value_size, 1.0)
    if a.bias.address:
        _spread_table(a, stretch, memory + a.at.bias_line, a.bias, a.bias_radius)
    if a.boost_table.address:
        _spread_table(a, stretch, memory + a.at.boost_line, a.boost_table, a.boost_radius)
    for j in range(0, keys if a.seed else 0, LANES):
        columns = dropout_keys(key + j, ints_at(a.seed)[1])
        store(memory + (a.at.column_keys + j), as_floats(columns))


@inline
def turn(block: Block, columns: Pointer, rows: Pointer, size: int) -> None:
    """Prepares the block's rows, of q or of the gradient, for `fill_tile`."""
    if block.size > FEW:
        transpose(columns, BLOCK, rows, vectors(size) * LANES, block.size, size, True)


@inline
def fill_tile(
    block: Block,
    tile: Pointer,
    source: int,
    rows: int,
    columns: int,
    size: int,
    start: int,
    line: int,
) -> None:
    """`tile = source[start:] @ rows.T` for one chunk of keys or values, plus a `line` if not 0."""
    width, keys = vectors(size) * LANES, padded(min(CHUNK, block.keys - start))
    chunk, memory = packed_rows(block, source, size, start), block.memory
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
def start_block(a: Args, block: Block) -> None:
    memory, b, h = block.memory, block.b, block.h
    if _erases_keys(a):
        k, v = (
            packed_rows(block, a.at.keys, a.key_size, 0),
            packed_rows(block, a.at.values, a.value_size, 0),
        )
        pack_rows(k, a.k, b, h, block.key, block.keys, a.key_size, 1.0)
        pack_rows(v, a.v, b, h, block.key, block.keys, a.value_size, 1.0)
    if is_limited(a):
        store_key_ranges(a, block)
    pack_rows(memory + a.at.q_rows, a.q, b, h, block.start, block.size, a.key_size, a.scale)
    turn(block, memory + a.at.q_columns, memory + a.at.q_rows, a.key_size)


@subroutine
def _load_tile(a: Args, block: Block, view: View, is_bool: int, start: int, keys: int) -> Pointer:
    """A dense term as a `[keys, BLOCK]` tile; booleans become 0 and -inf."""
    tile, staging = block.memory + a.at.tile, block.memory + a.at.staging
    row_stride, stride = view.s2, view.s3
    offset = block.b * view.s0 + block.h * view.s1 + block.start * row_stride
    offset += (block.key + start) * stride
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
    return block.memory + (a.at.boost_line + block.diagonal - start), -1


@inline
def _in_range(a: Args, block: Block, lane: int, key: int) -> Mask:
    firsts = as_ints(load(block.memory + (a.at.firsts + lane)))
    return (firsts <= key) & (as_ints(load(block.memory + (a.at.stops + lane))) > key)


@subroutine
def _apply_mask(a: Args, block: Block, scores: Pointer, start: int, keys: int) -> None:
    """Also erases keys that no query of the block sees: they may hold NaN, and 0 * NaN is NaN."""
    masked, limited, blocked_at = a.mask.address, is_limited(a), a.blocked_at
    tile = _load_tile(a, block, a.mask, a.mask_is_bool, start, keys) if masked else scores
    for j in range(keys):
        seen = False
        for lane in range(0, block.size, LANES):
            at = j * BLOCK + lane
            term = load(tile + at) if masked else splat(0.0)
            allowed = ~(term <= blocked_at) & first_lanes(block.size - lane)
            if limited:
                allowed &= _in_range(a, block, lane, start + j)
            store(scores + at, where(allowed, load(scores + at) + term, BLOCKED))
            seen |= any_lane(allowed)
        if not seen:
            for offset, size in ((a.at.keys, a.key_size), (a.at.values, a.value_size)):
                clear(packed_rows(block, offset, size, start + j), size)


@subroutine
def _apply_ranges(a: Args, block: Block, scores: Pointer, start: int, keys: int) -> None:
    """Visits only the keys at the edges, which some queries of a vector see and some do not."""
    firsts, stops = key_ranges(a, block)
    for lane in range(0, block.size, LANES):
        early = min(max(firsts[lane + LANES - 1] - start, 0), keys)
        for low, high in ((0, early), (max(stops[lane] - start, early), keys)):
            for j in range(low, high):
                at = scores + (j * BLOCK + lane)
                store(at, where(_in_range(a, block, lane, start + j), load(at), BLOCKED))


@subroutine
def score_chunk(a: Args, block: Block, start: int, keys: int) -> Pointer:
    """The scores of `keys` keys from `start` on, BLOCKED where a key is not allowed."""
    scores = block.memory + (a.at.scores + start * BLOCK)
    line = a.at.bias_line + block.diagonal - start if a.bias.address else 0
    fill_tile(block, scores, a.at.keys, a.at.q_rows, a.at.q_columns, a.key_size, start, line)
    if _erases_keys(a):
        _apply_mask(a, block, scores, start, keys)
    elif is_limited(a):
        _apply_ranges(a, block, scores, start, keys)
    return scores


@inline
def add_product(
    a: Args, block: Block, source: int, size: int, tile: Pointer, ld: int, start: int
) -> None:
    """Adds `tile.T @ source[start:]` to the result, for one chunk of keys or values."""
    width, keys = vectors(size) * LANES, min(CHUNK, block.keys - start)
    result, wide = block.memory + a.at.result, vectors(block.size)
    chunk = packed_rows(block, source, size, start)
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
