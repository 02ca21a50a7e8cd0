"""The arguments of CPU attention, and which keys each of its queries can see.

Causality, a window and segments each give a query a first and a last key, and neither ever falls
from one query to the next. So a run of queries needs the keys from its first query's first to its
last query's last. That holds for a block, and for a stretch: the queries whose keys a thread packs
at once. Without a window or segments a stretch is the whole head.
"""

from typing import NamedTuple

from ..compiler import inline
from ..runtime import Address, Struct, View
from ..simd import Pointer, as_int_pointer, ints_at

BLOCK = 48  # queries: one or two register tiles


class Scratch(Struct):
    """Offsets into a thread's working memory. Nq and Nk are a stretch's; `reach` a block's."""

    keys: int  # [Nk, key_width]
    values: int  # [Nk, value_width]
    q_rows: int  # [BLOCK, key_width], scaled
    q_columns: int  # [D, BLOCK]
    result: int  # [D or Dv, BLOCK]; for FEW queries, [FEW, width]
    scores: int  # [reach, BLOCK]
    staging: int  # [BLOCK, CHUNK]
    tile: int  # [CHUNK, BLOCK]
    bias_line: int  # [Nq + Nk], by diagonal
    boost_line: int
    column_keys: int  # [Nk], for dropout
    firsts: int  # [BLOCK] int32: each query's range of keys
    stops: int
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
    segments: View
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
    window: int
    banded: int  # whether there is a window or segments
    stretch: int  # queries
    seed: Address  # with dropout: two int32, for rows and for columns
    threshold: int
    gain: float
    scale: float
    blocked_at: float


class Stretch(NamedTuple):
    memory: Pointer
    b: int
    h: int
    start: int  # the first query
    stop: int
    key: int  # the first one
    keys: int


class Block(NamedTuple):
    """Its keys are numbered from its own first one."""

    memory: Pointer
    b: int
    h: int
    start: int  # the first query
    size: int  # queries
    key: int  # the first one, in the head
    keys: int
    packed: int  # the first key's place among the stretch's
    packed_keys: int
    diagonal: int  # where a line holds the first query against the first key


@inline
def key_range(a: Args, b: int, query: int) -> tuple[int, int]:
    """A query's first key and one past its last. They may lie outside the keys, or cross."""
    own, first, stop = query + a.q_offset, 0, a.keys
    if a.window >= 0:
        first, stop = max(own - a.window, 0), min(own + a.window + 1, stop)
    if a.causal:
        stop = min(own + 1, stop)
    if a.segments.address:
        ends = ints_at(a.segments.address)
        at = b * a.segments.s0 + query
        first, stop = max(ends[at], first), min(ends[at + a.segments.s1], stop)
    return first, stop


@inline
def _keys_of(a: Args, b: int, start: int, stop: int) -> tuple[int, int]:
    """The first key of a run of queries, and how many they need."""
    first = min(key_range(a, b, start)[0], a.keys)
    return first, max(key_range(a, b, stop - 1)[1] - first, 0)


@inline
def stretch_at(a: Args, memory: Pointer, b: int, h: int, start: int) -> Stretch:
    stop = min(start + a.stretch, a.queries)
    key, keys = _keys_of(a, b, start, stop) if a.banded else (0, a.keys)
    return Stretch(memory, b, h, start, stop, key, keys)


@inline
def block_at(a: Args, stretch: Stretch, start: int) -> Block:
    memory, b, h = stretch.memory, stretch.b, stretch.h
    size = min(BLOCK, stretch.stop - start)
    key, keys = _keys_of(a, b, start, start + size)
    packed = key - stretch.key
    diagonal = start - stretch.start + stretch.keys - 1 - packed
    return Block(memory, b, h, start, size, key, keys, packed, stretch.keys, diagonal)


@inline
def diagonals(a: Args, stretch: Stretch) -> tuple[int, int]:
    """How many a stretch's lines have, and `i + q_offset - j` on the first."""
    count = stretch.stop - stretch.start + stretch.keys - 1
    return count, stretch.start + a.q_offset - (stretch.key + stretch.keys - 1)


@inline
def key_ranges(a: Args, block: Block) -> tuple[Pointer, Pointer]:
    memory = block.memory
    return as_int_pointer(memory + a.at.firsts), as_int_pointer(memory + a.at.stops)


@inline
def is_limited(a: Args) -> bool:
    return (a.causal | a.banded) != 0


@inline
def store_key_ranges(a: Args, block: Block) -> None:
    """Each query's `key_range` among the block's keys. Padding gets the last query's."""
    firsts, stops = key_ranges(a, block)
    for i in range(BLOCK):
        first, stop = key_range(a, block.b, block.start + min(i, block.size - 1))
        firsts[i] = min(first - block.key, block.keys)
        stops[i] = max(stop - block.key, 0)
