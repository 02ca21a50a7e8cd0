"""The forward kernel of CPU attention."""

from ..compiler import inline, subroutine
from ..functions import dropout_keeps, exp
from ..runtime import Kernel, share
from ..simd import (
    LANES,
    Pointer,
    floats_at,
    fma,
    load,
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
    groups_of,
    row_keys,
    score_chunk,
    start_block,
    start_stretch,
    stats_of,
    write_result,
)
from .ranges import BLOCK, Args, Block, Stretch, block_at, stretch_at


@inline
def _softmax(a: Args, block: Block, lane: int, totals: Pointer) -> None:
    """Turns scores into unnormalised probabilities; with a boost, blocked keys get -1."""
    scores, keys = block.memory + (a.at.scores + lane), block.keys
    even = odd = splat(BLOCKED)
    for j in range(0, keys, 2):
        even = maximum(load(scores + j * BLOCK), even)
        odd = maximum(load(scores + min(j + 1, keys - 1) * BLOCK), odd)
    top = maximum(even, odd)
    top = where(top == BLOCKED, 0.0, top)
    boosted = a.boost.address | a.boost_table.address
    total = splat(0.0)
    for start in range(0, keys, CHUNK):
        chunk_total = splat(0.0)
        for j in range(start, min(start + CHUNK, keys)):
            score = load(scores + j * BLOCK)
            p = exp(score - top)
            chunk_total += p
            store(scores + j * BLOCK, where(score == BLOCKED, -1.0, p) if boosted else p)
        total += chunk_total
    store(totals + lane, total)
    store_first(stats_of(a, block) + lane, top, block.size - lane)


@inline
def _weigh(a: Args, block: Block, start: int, totals: Pointer, boosts: Pointer) -> Pointer:
    """Adds the boost to a chunk of probabilities, on their scale, and drops some."""
    tile, keys = block.memory + (a.at.scores + start * BLOCK), min(CHUNK, block.keys - start)
    boosted, dropout, threshold = a.boost.address | a.boost_table.address, a.seed, a.threshold
    if not (boosted or dropout):
        return tile
    boost, step = boost_tile(a, block, start, keys)
    columns = block.memory + (a.at.column_keys + block.packed + start)
    for lane in range(0, block.size, LANES):
        total, rows = load(totals + lane), row_keys(a, block, lane)
        added = recent = splat(0.0)
        for j in range(keys):
            weight = load(tile + (j * BLOCK + lane))
            if boosted:
                extra = where(weight < 0.0, 0.0, load(boost + (j * step + lane)))
                added, recent = add_in_runs(added, recent + extra, j)
                weight = fma(extra, total, maximum(0.0, weight))
            if dropout:
                weight = where(dropout_keeps(rows, column_key(columns, j), threshold), weight, 0.0)
            store(tile + (j * BLOCK + lane), weight)
        store(boosts + lane, load(boosts + lane) + (added + recent))
    return tile


@subroutine
def _attend(a: Args, block: Block) -> None:
    totals, boosts = stack_vectors(BLOCK // LANES), stack_vectors(BLOCK // LANES)
    for start in range(0, block.keys, CHUNK):
        score_chunk(a, block, start, min(CHUNK, block.keys - start))
    for lane in range(0, block.size, LANES):
        _softmax(a, block, lane, totals)
        store(boosts + lane, 0.0)
    for start in range(0, block.keys, CHUNK):
        weights = _weigh(a, block, start, totals, boosts)
        add_product(a, block, a.at.values, a.value_size, weights, BLOCK, start)
    stats = stats_of(a, block)
    for lane in range(0, block.size, LANES):
        total = load(totals + lane)
        inverse = where(total == 0.0, 0.0, 1.0 / total)
        norm = 1.0 / (load(boosts + lane) + 1.0)
        store_first(stats + (a.queries + lane), inverse, block.size - lane)
        store_first(stats + (2 * a.queries + lane), norm, block.size - lane)
        store(totals + lane, inverse * norm * a.gain)
    write_result(a, block, a.out, a.value_size, totals)


@inline
def _attend_stretch(a: Args, stretch: Stretch, query_group: int) -> None:
    start_stretch(a, stretch)
    for start in range(stretch.start + query_group * BLOCK, stretch.stop, a.query_groups * BLOCK):
        block = block_at(a, stretch, start)
        start_block(a, block)
        _attend(a, block)


@Kernel
def attention_forward(a: Args, part: int, parts: int) -> None:
    memory = floats_at(a.memory.address) + part * a.memory.s0
    for item in range(*share(a.batch_groups * a.head_groups * a.query_groups, part, parts)):
        batch_group, head_group, query_group = groups_of(a, item)
        for b in range(*share(a.batch, batch_group, a.batch_groups)):
            for h in range(*share(a.heads, head_group, a.head_groups)):
                for first in range(0, a.queries, a.stretch):
                    _attend_stretch(a, stretch_at(a, memory, b, h, first), query_group)
