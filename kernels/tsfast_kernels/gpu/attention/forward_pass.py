"""The forward kernel of GPU attention."""

import triton
import triton.language as tl

from ..runtime import Value
from .instructions import laid_like, reciprocal, rough_log2
from .scores import (
    LOWEST,
    boost_tile,
    draws_tile,
    dropped,
    erase_masked,
    gained,
    hashes,
    score_tile,
)
from .tokens import Span, among, folded, load_k, load_v, mix, per_query, span_at, store_tokens
from .walk import PARTIAL, WHOLE, all_keys, columns_at, run_of, with_partners

# The stats of a query. P / (1 + r) is exp2(score - LEVEL - REMAINDER), and NORM is 1 / (1 + r).
# The remainder is what rounding takes from the level; it matters under a mask such as -1e9.
LEVEL, REMAINDER, NORM = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def own_rows(a: Value, c: tl.constexpr) -> Span:
    """The rows of this program, where each program takes one tile of them."""
    count = a.keys if c.BY_KEY else a.queries
    head, start = tl.program_id(0).to(tl.uint32), 0
    if not c.ONE_TILE:
        tiles = (count.to(tl.uint32) + c.ROWS - 1) // c.ROWS
        head, tile = head // tiles, head % tiles
        # Under causality the last queries and the first keys take longest, so they start first.
        start = (tile if c.BY_KEY else tiles - 1 - tile) * c.ROWS
    heads = tl.cast(a.heads, tl.uint32)
    b, h = (head // heads).to(tl.int32), (head % heads).to(tl.int32)
    return with_partners(a, span_at(a, c, b, h, start, count, c.ROWS), c.BY_KEY)


@triton.jit
def _add_tile(
    a: Value,
    c: tl.constexpr,
    KIND: tl.constexpr,
    own: Value,
    rows: Span,
    columns: Span,
    sums: Value,
) -> Value:
    """One step of the online softmax. `total` and `out` are on the scale of exp2(-largest)."""
    q, query_hashes = own
    largest, total, out, boost_total, boost_out = sums
    scores, allowed = score_tile(a, c, KIND, (q, load_k(c, a.k, columns)), rows, columns)
    v = erase_masked(a, c, load_v(c, a.v, columns), scores, allowed, rows)
    top = tl.maximum(largest, tl.max(scores, 1))
    shrink = tl.exp2(largest - top)[:, None]
    weights = tl.exp2(scores - top[:, None])
    total = total * shrink + folded(weights)
    draws = draws_tile(a, c, query_hashes, rows, columns)
    out = mix(a, c, dropped(a, c, draws, weights), v, out * shrink)
    if c.BOOSTED:
        boost = laid_like(c, boost_tile(a, c, KIND, rows, columns, allowed), scores)
        boost_total += folded(boost)
        boost_out = mix(a, c, dropped(a, c, draws, boost), v, boost_out)
    return top, total, out, boost_total, boost_out


@triton.jit
def _finish(a: Value, c: tl.constexpr, rows: Span, sums: Value) -> None:
    largest, total, out, boost_total, boost_out = sums
    # The largest score gives 1, so only a query with no key has less, and its output is zero.
    total = tl.maximum(tl.sum(total, 1), 1.0, tl.PropagateNan.ALL)
    out *= gained(a, reciprocal(c, total))[:, None]
    if a.softmax_out is not None:
        store_tokens(c, a.softmax_out, rows, out, c.VALUE_SIZE)
    norm = tl.full((c.ROWS,), 1.0, tl.float32)
    if c.BOOSTED:
        divisor = 1 + tl.sum(boost_total, 1)
        norm = reciprocal(c, divisor)
        out = (out + gained(a, boost_out)) * norm[:, None]
        total *= divisor
    store_tokens(c, a.out, rows, out, c.VALUE_SIZE)
    above = tl.log2(total) if a.q.ptr.dtype.element_ty == tl.float32 else rough_log2(c, total)
    level = largest + above
    padded = among(a, c, rows, 4 * a.stats_row).ok
    tl.store(per_query(a, c, a.stats_ptr, rows, LEVEL), level, padded)
    tl.store(per_query(a, c, a.stats_ptr, rows, REMAINDER), above - (level - largest), padded)
    tl.store(per_query(a, c, a.stats_ptr, rows, NORM), norm, padded)


@triton.jit
def attention_forward(args: Value, c: tl.constexpr) -> None:
    """A program takes one tile of queries through their keys."""
    a = args
    rows = own_rows(a, c)
    own = load_k(c, a.q, rows), hashes(a, c, rows, False)
    total, out = tl.zeros((c.ROWS, 8), tl.float32), tl.zeros((c.ROWS, c.VALUE_BLOCK), tl.float32)
    sums = tl.full((c.ROWS,), LOWEST, tl.float32), total, out, total, out
    if c.ONE_TILE:
        sums = _add_tile(a, c, PARTIAL, own, rows, all_keys(a, c, rows), sums)
    else:
        for KIND in tl.static_range(WHOLE + 1):
            run = run_of(a, c, KIND, rows)
            for turn in range(run.start, run.stop - run.gap, c.COLUMNS):
                sums = _add_tile(
                    a, c, KIND, own, rows, columns_at(a, c, KIND, rows, run, turn), sums
                )
    _finish(a, c, rows, sums)
