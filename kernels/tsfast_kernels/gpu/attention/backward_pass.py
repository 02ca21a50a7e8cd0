"""The kernels for dq, dk and dv, in the notation of docs/attention.md.

`attention_dq` runs first, and leaves the row sums that the others read. When one tile holds all
tokens, `attention_one_tile` does the work of both. Dropout's gain is applied last, so here
`p` is P / (1 + r), and `u` is dout . v where dropout keeps it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import Value
from .forward_pass import LEVEL, NORM, REMAINDER, own_rows
from .instructions import laid_like
from .scores import (
    LOWEST,
    QUERY_HASH,
    SOFTMAX_SUM,
    WHOLE_SUM,
    boost_tile,
    draws_tile,
    dropped,
    erase_masked,
    gained,
    hashes,
    score_tile,
)
from .tables import add_far, store_diagonals, store_far
from .tokens import (
    Span,
    among,
    by_query,
    load_k,
    load_v,
    mix,
    per_query,
    span_at,
    store_tokens,
    value_products,
)
from .walk import FAR, PARTIAL, WHOLE, all_keys, columns_at, partners, run_of


class Stats(NamedTuple):
    level: Value
    remainder: Value
    norm: Value


@triton.jit
def load_stats(a: Value, c: tl.constexpr, queries: Span) -> Stats:
    """Those of the forward pass, shaped to meet a tile. A missing query gets no weight."""
    level = tl.load(per_query(a, c, a.stats_ptr, queries, LEVEL), queries.ok, float("inf"))
    remainder, norm = tl.zeros_like(level), tl.full(level.shape, 1.0, tl.float32)
    if a.blocked_at is not None:
        remainder = tl.load(per_query(a, c, a.stats_ptr, queries, REMAINDER), queries.ok, 0.0)
    if c.BOOSTED:
        norm = tl.load(per_query(a, c, a.stats_ptr, queries, NORM), queries.ok, 0.0)
    return Stats(by_query(c, level), by_query(c, remainder), by_query(c, norm))


@triton.jit
def load_row_sum(a: Value, c: tl.constexpr, queries: Span, field: tl.constexpr) -> Value:
    return by_query(
        c, tl.load(per_query(a, c, a.grads.row_sums_ptr, queries, field), queries.ok, 0.0)
    )


@triton.jit
def _store_row_sums(
    a: Value, c: tl.constexpr, queries: Span, softmax_sum: Value, whole_sum: Value
) -> None:
    if a.grads.row_sums_ptr is not None:
        sums_ptr = a.grads.row_sums_ptr
        tl.store(per_query(a, c, sums_ptr, queries, SOFTMAX_SUM), softmax_sum, queries.ok)
        if c.BOOSTED:
            tl.store(per_query(a, c, sums_ptr, queries, WHOLE_SUM), whole_sum, queries.ok)
        if a.dropout is not None:
            bits = hashes(a, c, queries, False).to(tl.float32, bitcast=True)
            tl.store(per_query(a, c, sums_ptr, queries, QUERY_HASH), bits, queries.ok)


@triton.jit
def weights_of(a: Value, scores: Value, stats: Stats) -> Value:
    below = scores - stats.level
    if a.blocked_at is not None:
        below -= stats.remainder
    if a.q.ptr.dtype.element_ty == tl.float32:
        # Should a huge score round otherwise than in the forward pass, it must not overflow.
        below = tl.minimum(below, 0.0, tl.PropagateNan.ALL)
    return tl.exp2(below)


@triton.jit
def value_tile(
    a: Value, c: tl.constexpr, products: Value, allowed: Value, draws: Value, less: Value
) -> Value:
    """`u - less`, from the products dout . v."""
    # Written as a sum, it becomes the value that the product starts from, at no cost.
    excess = products + -less
    if a.dropout is not None:
        excess = tl.where(draws >= a.dropout.threshold, excess, -less)
    if a.mask is not None or c.PACKED:  # a blocked value may be NaN
        excess = tl.where(allowed, excess, 0.0)
    return excess


@triton.jit
def without_lone(a: Value, c: tl.constexpr, KIND: tl.constexpr, ds: Value, queries: Span) -> Value:
    """A query with one key has no gradient. Rounding would leave it one, which Adam scales up."""
    if KIND == PARTIAL and (a.band is not None or a.segments is not None):
        first, stop = partners(a, queries.b, queries.start + queries.n, False)
        ds = tl.where(by_query(c, stop - first > 1), ds, 0.0)
    return ds


@triton.jit
def _against(a: Value, c: tl.constexpr, grad: Value, out: Value, rows: Span) -> Value:
    products = grad.to(tl.float32) * load_v(c, out, rows).to(tl.float32)
    return tl.sum(products, 1) * a.grads.kept_share


@triton.jit
def attention_dq(args: Value, c: tl.constexpr) -> None:
    """A program takes one tile of queries through their keys, and sums the tables' far tiles."""
    a = args
    g, rows = a.grads, own_rows(a, c)
    q, grad, stats = load_k(c, a.q, rows), load_v(c, g.out, rows), load_stats(a, c, rows)
    whole_sum = _against(a, c, grad, a.out, rows)
    softmax_sum = _against(a, c, grad, a.softmax_out, rows) if c.BOOSTED else whole_sum
    _store_row_sums(a, c, rows, softmax_sum, whole_sum)
    dq, zeros = tl.zeros((c.ROWS, c.KEY_BLOCK), tl.float32), tl.zeros((c.ROWS, 8), tl.float32)
    query_hashes = hashes(a, c, rows, False)
    far_bias, far_boost = (zeros, zeros), (zeros, zeros)
    if g.q is not None or g.bias_ptr is not None or g.boost_table_ptr is not None:
        for KIND in tl.static_range((WHOLE if g.near is None else FAR) + 1):
            run = run_of(a, c, KIND, rows)
            for turn in range(run.start, run.stop - run.gap, c.COLUMNS):
                columns = columns_at(a, c, KIND, rows, run, turn)
                k, v = load_k(c, a.k, columns), load_v(c, a.v, columns)
                scores, allowed = score_tile(a, c, KIND, (q, k), rows, columns)
                draws = draws_tile(a, c, query_hashes, rows, columns)
                products = value_products(a, c, (grad, v), rows, columns)
                excess = value_tile(a, c, products, allowed, draws, softmax_sum[:, None])
                ds = without_lone(a, c, KIND, weights_of(a, scores, stats) * excess, rows)
                if g.q is not None:
                    dq = mix(a, c, ds, erase_masked(a, c, k, scores, allowed, rows), dq)
                if g.bias_ptr is not None and KIND != WHOLE:
                    far_bias = add_far(a, c, far_bias, ds, rows, columns)
                if g.boost_table_ptr is not None and KIND != WHOLE:
                    excess += (softmax_sum - whole_sum)[:, None]
                    dboost = tl.where(allowed, excess * stats.norm, 0.0)
                    far_boost = add_far(a, c, far_boost, dboost, rows, columns)
    if g.q is not None:
        store_tokens(c, g.q, rows, dq * g.scale, c.KEY_SIZE)
    if g.bias_ptr is not None:
        store_far(a, c, g.bias_ptr, far_bias, rows)
    if g.boost_table_ptr is not None:
        store_far(a, c, g.boost_table_ptr, far_boost, rows)


@triton.jit
def _store_key_grads(a: Value, c: tl.constexpr, keys: Span, dk: Value, dv: Value) -> None:
    keys = among(a, c, keys, a.keys)  # those without partners too
    if a.grads.k is not None:
        store_tokens(c, a.grads.k, keys, dk * a.grads.scale, c.KEY_SIZE)
    if a.grads.v is not None:
        store_tokens(c, a.grads.v, keys, gained(a, dv), c.VALUE_SIZE)


@triton.jit
def attention_dkv(args: Value, c: tl.constexpr) -> None:
    """A program takes one tile of keys through their queries.

    Its tiles are transposed, so that the weights go into the products without leaving registers.
    """
    a = args
    rows = own_rows(a, c)
    k, v, key_hashes = load_k(c, a.k, rows), load_v(c, a.v, rows), hashes(a, c, rows, True)
    dk = tl.zeros((c.ROWS, c.KEY_BLOCK), tl.float32)
    dv = tl.zeros((c.ROWS, c.VALUE_BLOCK), tl.float32)
    for KIND in tl.static_range(WHOLE + 1):
        run = run_of(a, c, KIND, rows)
        for turn in range(run.start, run.stop - run.gap, c.COLUMNS):
            columns = columns_at(a, c, KIND, rows, run, turn)
            q, grad = load_k(c, a.q, columns), load_v(c, a.grads.out, columns)
            stats = load_stats(a, c, columns)
            scores, allowed = score_tile(a, c, KIND, (k, q), rows, columns)
            p, draws = weights_of(a, scores, stats), draws_tile(a, c, key_hashes, rows, columns)
            if a.grads.v is not None:
                weights = p
                if c.BOOSTED:
                    weights += boost_tile(a, c, KIND, rows, columns, allowed) * stats.norm
                dv = mix(a, c, dropped(a, c, draws, weights), grad, dv)
            if a.grads.k is not None:
                products = value_products(a, c, (v, grad), rows, columns)
                if a.mask is not None:  # a blocked value may be NaN
                    products = tl.where(allowed, products, 0.0)
                softmax_sum = load_row_sum(a, c, columns, SOFTMAX_SUM)
                if a.dropout is None:
                    ds = p * (products - softmax_sum)
                else:  # one selection serves dv and dk
                    ds = dropped(a, c, draws, p) * products - p * softmax_sum
                dk = mix(a, c, without_lone(a, c, KIND, ds, columns), q, dk)
    _store_key_grads(a, c, rows, dk, dv)


@triton.jit
def _one_tile(a: Value, c: tl.constexpr, b: Value, h: Value) -> tuple[Value, Value]:
    """Stores dq, dk and dv, and returns the gradients of the scores and of the boost."""
    g, rows = a.grads, span_at(a, c, b, h, 0, a.queries, c.ROWS)
    columns = all_keys(a, c, rows)
    q, k = load_k(c, a.q, rows), load_k(c, a.k, columns)
    grad, v = load_v(c, g.out, rows), load_v(c, a.v, columns)
    scores, allowed = score_tile(a, c, PARTIAL, (q, k), rows, columns)
    draws = draws_tile(a, c, hashes(a, c, rows, False), rows, columns)
    products = value_products(a, c, (grad, v), rows, columns)
    u = value_tile(a, c, products, allowed, draws, 0.0)
    # The softmax and its row sums are taken afresh: a lone key then gets a gradient of exactly 0.
    p = tl.exp2(scores - tl.maximum(tl.max(scores, 1), LOWEST)[:, None])
    total = tl.sum(p, 1)
    p *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    softmax_sum = tl.sum(p * u, 1)
    whole_sum, weights, dboost = softmax_sum, p, tl.zeros_like(p)
    if c.BOOSTED:
        boost = laid_like(c, boost_tile(a, c, PARTIAL, rows, columns, allowed), scores)
        norm = 1 / (1 + tl.sum(boost, 1))
        whole_sum = (softmax_sum + tl.sum(boost * u, 1)) * norm
        p *= norm[:, None]
        weights = p + boost * norm[:, None]
        dboost = tl.where(allowed, (u - whole_sum[:, None]) * norm[:, None], 0.0)
    _store_row_sums(a, c, rows, softmax_sum, whole_sum)
    ds = p * (u - softmax_sum[:, None])
    dk = tl.zeros((c.ROWS, c.KEY_BLOCK), tl.float32)
    dv = tl.zeros((c.ROWS, c.VALUE_BLOCK), tl.float32)
    if g.q is not None:
        dq = mix(a, c, ds, erase_masked(a, c, k, scores, allowed, rows), dk)
        store_tokens(c, g.q, rows, dq * g.scale, c.KEY_SIZE)
    if g.k is not None:
        dk = mix(a, c, tl.trans(ds.to(q.dtype)), q, dk)
    if g.v is not None:
        dv = mix(a, c, tl.trans(dropped(a, c, draws, weights).to(q.dtype)), grad, dv)
    _store_key_grads(a, c, columns, dk, dv)
    return ds, dboost


@triton.jit
def attention_one_tile(args: Value, c: tl.constexpr) -> None:
    """A program takes one head through a group of samples, and sums the tables' gradients."""
    a = args
    g, groups = a.grads, a.grads.split.samples
    h, packs = tl.program_id(0) // groups, a.batch
    if c.PACKED:
        packs = tl.cdiv(a.batch, c.ROWS >> a.slot_bits)
    dbias = tl.zeros((c.ROWS, c.ROWS), tl.float32)
    dboost = tl.zeros((c.ROWS, c.ROWS), tl.float32)
    # Hoisted out of the loop, the addresses of seven tensors would take the registers.
    for b in tl.range(tl.program_id(0) % groups, packs, groups, disable_licm=True):
        of_scores, of_boost = _one_tile(a, c, b, h)
        dbias += of_scores
        dboost += of_boost
    if g.bias_ptr is not None:
        store_diagonals(g.bias_ptr, dbias)
    if g.boost_table_ptr is not None:
        store_diagonals(g.boost_table_ptr, dboost)
