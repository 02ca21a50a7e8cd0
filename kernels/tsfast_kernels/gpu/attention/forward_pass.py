"""The forward kernel of GPU attention."""

import triton
import triton.language as tl

from ..runtime import Value
from .scores import (
    boost_tile,
    erase_unseen,
    kept,
    keys_needed,
    load_k,
    load_v,
    mix,
    per_query,
    score_tile,
    span_at,
    store_tokens,
)


@triton.jit
def attention_forward(args: Value, c: tl.constexpr) -> None:
    """A program takes one tile of queries through all keys, with an online softmax."""
    a = args
    tiles = tl.cdiv(a.queries, c.BLOCK_M)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    # Under causality the last tiles are the longest, so they start first.
    first = (tiles - 1 - tl.program_id(0) % tiles) * c.BLOCK_M
    b, h = head // a.heads, head % a.heads
    rows = span_at(a, c, b, h, first, a.queries, c.BLOCK_M)
    q = load_k(c, a.q, rows)
    largest = tl.full((c.BLOCK_M,), -float("inf"), tl.float32)
    total = tl.zeros((c.BLOCK_M,), tl.float32)
    boost_total = tl.zeros((c.BLOCK_M,), tl.float32)
    out = tl.zeros((c.BLOCK_M, c.BLOCK_V), tl.float32)  # on the scale of exp(score - largest)
    boost_out = tl.zeros((c.BLOCK_M, c.BLOCK_V), tl.float32)
    for start in range(0, keys_needed(a, c, first), c.BLOCK_N):
        columns = span_at(a, c, b, h, start, a.reach, c.BLOCK_N)
        corner = first + a.q_offset - start
        scores, allowed = score_tile(a, c, q, load_k(c, a.k, columns), rows, columns, corner)
        v = erase_unseen(a, load_v(c, a.v, columns), allowed, rows)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        top = tl.where(new_largest == -float("inf"), 0.0, new_largest)
        shrink = tl.exp(largest - top)
        weights = tl.exp(scores - top[:, None])  # [BLOCK_M, BLOCK_N]
        largest = new_largest
        total = total * shrink + tl.sum(weights, 1)
        if c.BOOSTED:
            boost = boost_tile(a, c, rows, columns, corner, allowed)
            boost_total += tl.sum(boost, 1)
            if c.ONE_TILE:  # the softmax is complete, so one product serves both terms
                boost += weights * tl.where(total == 0, 0.0, 1 / total)[:, None]
        if a.dropout is not None:
            keep = kept(a, rows, columns)
            weights = tl.where(keep, weights, 0.0)
            if c.BOOSTED:
                boost = tl.where(keep, boost, 0.0)
        if c.BOOSTED:
            boost_out = mix(c, boost, v, boost_out)
        if not (c.BOOSTED and c.ONE_TILE):
            out = mix(c, weights, v, out * shrink[:, None])
    inverse = tl.where(total == 0, 0.0, 1 / total)
    norm = 1 / (1 + boost_total)
    out *= inverse[:, None]
    if a.dropout is not None:
        out *= a.dropout.gain
        boost_out *= a.dropout.gain
    if a.softmax_out is not None:
        store_tokens(c, a.softmax_out, rows, out, c.VALUE_SIZE)
    if c.BOOSTED:
        out = (out + boost_out) * norm[:, None]
    store_tokens(c, a.out, rows, out, c.VALUE_SIZE)
    top = tl.where(largest == -float("inf"), 0.0, largest)
    tl.store(a.stats_ptr + per_query(a, rows, 0, 3), top, rows.ok)
    tl.store(a.stats_ptr + per_query(a, rows, 1, 3), inverse, rows.ok)
    tl.store(a.stats_ptr + per_query(a, rows, 2, 3), norm, rows.ok)
