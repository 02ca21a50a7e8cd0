"""What the attention kernels are given.

A tile's rows are the tokens that a program owns, and its columns those that it visits: queries and
keys, or under BY_KEY the reverse.
"""

from typing import NamedTuple

from ..runtime import Value


class Table(NamedTuple):
    """A table's padded copy, which lies behind the stats; see prepare.py."""

    centre: Value  # of the first head's row
    stride: Value


class Band(NamedTuple):
    """Causality and the window leave query i the keys from i + behind to i + ahead."""

    behind: Value
    ahead: Value


class Split(NamedTuple):
    """Into how many groups the programs deal each dimension. The last varies fastest."""

    heads: Value
    samples: Value
    queries: Value
    keys: Value  # for a table, the diagonals of tiles


class Grads(NamedTuple):
    out: Value
    row_sums_ptr: Value  # [B, H, 3, Nq]: rowsum(P * u) and g . out before dropout's gain; a hash
    scale: Value  # of the scores, times that gain
    kept_share: Value  # 1 / gain
    q: Value = None
    k: Value = None
    v: Value = None
    bias_ptr: Value = None  # partial sums of a table's gradient; see tables.py
    boost_table_ptr: Value = None
    near: Value = None  # the keys within the tables' radius, from the start of the queries' square
    near_start: Value = None  # where their sums start
    term: Value = None  # partial sums of a dense term's
    split: Value = None
    first_diagonal: Value = None  # its first query less its first key


class Args(NamedTuple):
    """Strides of q, k, v and their like are in units of ALIGN, all but the last."""

    q: Value
    k: Value
    v: Value
    out: Value
    softmax_out: Value  # with a boost and several tiles a row
    stats_ptr: Value  # [B, H, 3, Nq]: see forward_pass.py
    mask: Value
    boost: Value
    bias: Value
    boost_table: Value
    segments: Value
    dropout: Value
    batch: Value
    heads: Value
    queries: Value
    keys: Value
    q_offset: Value
    scale: Value  # times log2(e), as are all scores in the kernels
    blocked_at: Value
    band: Value
    stats_row: Value  # these two in fours; see GpuNotes
    hashes: Value
    radius: Value  # the larger of the tables'
    slot_bits: Value  # under PACKED, log2 of the rows that each sample takes
    grads: Value = None


class Constants(NamedTuple):
    ROWS: Value
    COLUMNS: Value
    SQUARE: Value  # the larger of the two; tiles are near or far by such squares
    WARPS: Value
    KEY_SIZE: Value
    VALUE_SIZE: Value
    KEY_BLOCK: Value  # those two, padded
    VALUE_BLOCK: Value
    PIECE: Value  # of the head that a product takes at once, or 0 for all
    ALIGN: Value
    INDEX: Value  # the narrowest type that holds every offset
    PRECISION: Value
    NVIDIA: Value
    ONE_TILE: Value  # it holds all queries and keys
    PACKED: Value  # several samples share it, on its diagonal
    BOOSTED: Value
    MASK_BY_QUERY: Value  # else the mask is read once for each key
    BY_KEY: Value = False
    SUMS: Value = False  # the kernel is a term's, which meets one tile in many samples
    OF_BOOST: Value = False  # whose gradient a term's kernel sums: the boost's, or the scores'
    SUM_QUERIES: Value = False  # the dense term lacks that dimension
    SUM_KEYS: Value = False
    HAS_NEAR: Value = False  # Triton 3.6 cannot ask `is None` of a tuple that holds a None
