"""Which tiles a program visits.

Causality, the window and segments all leave each token a range of partners, whose ends never move
back from one token to the next. So a tile's first and last rows say which columns it needs.

Tiles are of three kinds, each with a loop of its own: a branch inside one loop would make the
compiler repeat the softmax.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import Value
from .tokens import Span, among, restricted, span_at

PARTIAL = tl.constexpr(0)  # the range of some row ends inside it
WHOLE = tl.constexpr(1)
FAR = tl.constexpr(2)  # whole and beyond the tables' radius; told apart only for their gradients


class Run(NamedTuple):
    """The columns from `start` to `stop`, less the `gap` that begins at `gap_start`."""

    start: Value
    stop: Value
    gap_start: Value
    gap: Value


@triton.jit
def partners(a: Value, b: Value, position: Value, OF_KEY: tl.constexpr) -> tuple[Value, Value]:
    """The first key that the query at `position` may see, and one past the last; or the reverse."""
    if OF_KEY:
        own, others = a.keys, a.queries
    else:
        own, others = a.queries, a.keys
    first, stop = 0 * position, 0 * position + others
    if a.band is not None:
        if OF_KEY:
            behind, ahead = -a.band.ahead, -a.band.behind
        else:
            behind, ahead = a.band.behind, a.band.ahead
        first = tl.maximum(position + behind, 0)
        stop = tl.minimum(position + ahead + 1, others)
    if a.segments is not None:
        sample = tl.minimum(b, a.batch - 1).to(tl.int64)
        bounds = a.segments.ptr + (sample * a.segments.strides[0] + tl.minimum(position, own - 1))
        first = tl.maximum(first, tl.load(bounds))
        stop = tl.minimum(stop, tl.load(bounds + a.segments.strides[1]))
    return first, stop


@triton.jit
def with_partners(a: Value, span: Span, OF_KEY: tl.constexpr) -> Span:
    """Keys that no query sees may hold NaN, and 0 * NaN is NaN. So they are read as zeros."""
    if OF_KEY and (a.band is not None or a.segments is not None):
        first, stop = partners(a, span.b, span.start + span.n, OF_KEY)
        span = restricted(span, span.ok & (first < stop))
    return span


@triton.jit
def all_keys(a: Value, c: tl.constexpr, rows: Span) -> Span:
    """The columns under ONE_TILE."""
    return with_partners(a, among(a, c, rows, a.keys), True)


@triton.jit
def in_range(a: Value, c: tl.constexpr, rows: Span, columns: Span) -> Value:
    """Where a partial tile's columns are partners of its rows."""
    inside = columns.ok[None, :]
    if a.band is not None or a.segments is not None:
        first, stop = partners(a, rows.b, rows.start + rows.n, c.BY_KEY)
        first, stop = first - columns.start, stop - columns.start
        inside = (columns.n[None, :] >= first[:, None]) & (columns.n[None, :] < stop[:, None])
    if c.PACKED:
        inside &= rows.b[:, None] == columns.b[None, :]
    return inside


@triton.jit
def _clamp(x: Value, low: Value, high: Value) -> Value:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def near_columns(a: Value, c: tl.constexpr, rows: Span) -> tuple[Value, Value]:
    square = rows.start & -c.SQUARE
    return square + a.grads.near[0], square + a.grads.near[1]


@triton.jit
def reach(a: Value, c: tl.constexpr, rows: Span) -> tuple[Value, Value, Value, Value]:
    """In order: where the rows' tiles start, where the whole ones start and stop, and the stop."""
    own = a.keys if c.BY_KEY else a.queries
    top = partners(a, rows.b, rows.start, c.BY_KEY)
    bottom = partners(a, rows.b, tl.minimum(rows.start + c.ROWS, own) - 1, c.BY_KEY)
    start = top[0] & -c.COLUMNS
    stop = tl.maximum((bottom[1] + c.COLUMNS - 1) & -c.COLUMNS, start)
    whole_start = tl.minimum((bottom[0] + c.COLUMNS - 1) & -c.COLUMNS, stop)
    return start, whole_start, _clamp(top[1] & -c.COLUMNS, whole_start, stop), stop


@triton.jit
def run_of(a: Value, c: tl.constexpr, KIND: tl.constexpr, rows: Span) -> Run:
    start, whole_start, whole_stop, stop = reach(a, c, rows)
    near_start, near_stop = whole_start, whole_stop
    if c.HAS_NEAR:
        near_start, near_stop = near_columns(a, c, rows)
        near_start = _clamp(near_start, whole_start, whole_stop)
        near_stop = _clamp(near_stop, near_start, whole_stop)
    if KIND == PARTIAL:
        return Run(start, stop, whole_start, whole_stop - whole_start)
    elif KIND == FAR:
        return Run(whole_start, whole_stop, near_start, near_stop - near_start)
    else:
        return Run(near_start, near_stop, near_stop, 0 * near_stop)


@triton.jit
def columns_at(
    a: Value, c: tl.constexpr, KIND: tl.constexpr, rows: Span, run: Run, turn: Value
) -> Span:
    """For `turn` in `range(run.start, run.stop - run.gap, COLUMNS)`."""
    start = turn
    if KIND != WHOLE:
        start += tl.where(turn < run.gap_start, 0, run.gap)
    count = a.queries if c.BY_KEY else a.keys
    columns = span_at(a, c, rows.b, rows.h, start, count, c.COLUMNS)
    if KIND == PARTIAL:
        return with_partners(a, columns, not c.BY_KEY)
    else:
        return restricted(columns, tl.full((c.COLUMNS,), True, tl.int1))
