"""The EMA's kernels. Each thread sums its segment up, the sums are scanned across threads, and
each thread goes through its segment again from its true start.

The next tile's load stands after the last `tl.gather` of a turn. Triton spreads the layouts of
later operations first, and a gather's would send every step through shared memory.
"""

# Triton builds tuples by adding to them, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from ... import ema
from ..runtime import Value
from .segments import (
    Place,
    Segments,
    Stream,
    load,
    load_before,
    place_of,
    segments_of,
    series_offsets,
    store,
    turns,
)

_FADED = tl.constexpr(ema.FADED)


class Args(NamedTuple):
    out: Value  # y, or dx; all results share its strides
    x: Value
    alpha: Value
    rate: Value  # None where there is an alpha
    initial_ptr: Value  # [series]
    summaries_ptr: Value  # [3, chunks, series]: rate, last state, first valid input
    sizes: Value  # of the axes other than time, innermost first
    series: Value
    columns: Value  # series in a row of the layout
    steps: Value
    blocks: Value  # of series
    chunks: Value
    chunk_tiles: Value = None
    grad: Value = None
    y_ptr: Value = None
    dalpha_ptr: Value = None
    dinitial_ptr: Value = None


class Constants(NamedTuple):
    ROWS: Value
    SEGMENTS: Value
    COLUMNS: Value
    STEPS: Value
    AXES: Value
    NARROW: Value  # few columns
    HUGE: Value  # the number of series, or of steps, needs 64 bits
    VARIES: Value  # the rate, from step to step
    SKIP: Value  # inputs that are not finite
    REPAIR: Value  # the second pass over chunks


@triton.jit
def _advance(y: Value, rate: Value, value: Value) -> Value:
    return (y - rate * y) + value


@triton.jit
def _blend(y: Value, rate: Value, x: Value) -> Value:
    return tl.fma(rate, x, y - rate * y)


@triton.jit
def _compose(rate: Value, value: Value, next_rate: Value, next_value: Value) -> Value:
    return _advance(rate, next_rate, next_rate), _advance(value, next_rate, next_value)


@triton.jit
def _or_else(x: Value, fallback: Value) -> Value:
    return tl.where(x == x, x, fallback)


@triton.jit
def _is_finite(x: Value) -> Value:
    return tl.abs(x) < float("inf")


@triton.jit
def _filled(c: tl.constexpr, value: Value) -> Value:
    return tl.full((c.ROWS, c.SEGMENTS, c.COLUMNS, 1), 0.0, tl.float32) + value


@triton.jit
def _last(c: tl.constexpr, x: Value) -> Value:
    """The last segment's value, in all segments."""
    if c.SEGMENTS > 1:
        x = tl.gather(x, tl.full(x.shape, c.SEGMENTS - 1, tl.int32), 1)
    return x


@triton.jit
def _starts(c: tl.constexpr, carry: Value, ends: Value) -> Value:
    """Each segment starts where the one before it ends."""
    if c.SEGMENTS > 1:
        before = tl.broadcast_to(tl.maximum(turns(c) - 1, 0), ends.shape)
        carry = tl.where(turns(c) == 0, carry, tl.gather(ends, before, 1))
    return carry


@triton.jit
def _so_far(c: tl.constexpr, rate: Value, value: Value) -> Value:
    """From the pair of each segment, the pair of all up to it."""
    if c.SEGMENTS > 1:
        rate, value = tl.associative_scan((rate, value), 1, _compose)
    return rate, value


@triton.jit
def _joint_rate(c: tl.constexpr, rates: Value) -> Value:
    """The first step comes last, so that for a steady rate the rest leaves the loop."""
    rate = rates[c.STEPS - 1]
    for k in tl.static_range(c.STEPS - 2, -1, -1):
        rate = _advance(rate, rates[k], rates[k])
    return rate


@triton.jit
def _summary_ptr(a: Value, at: Place, field: tl.constexpr, chunk: Value) -> Value:
    return a.summaries_ptr + tl.cast(field * a.chunks + chunk, tl.int64) * a.series + at.series


@triton.jit
def _store_summary(a: Value, c: tl.constexpr, at: Place, field: tl.constexpr, value: Value) -> None:
    """Of the last segment."""
    pointers = tl.broadcast_to(_summary_ptr(a, at, field, at.chunk), value.shape)
    tl.store(pointers, value, at.exists & (turns(c) == c.SEGMENTS - 1))


@triton.jit
def _true_carry(a: Value, c: tl.constexpr, at: Place, count: Value, REVERSE: tl.constexpr) -> Value:
    """The state after the first, or last, `count` chunks. That after one is right as it stands."""
    first = a.chunks - 1 if REVERSE else 0
    carry = _filled(c, tl.load(_summary_ptr(a, at, 1, first), at.exists, 0.0))
    for start in range(1, count, c.SEGMENTS):
        turn = start + turns(c)
        chunk, ok = first - turn if REVERSE else turn, at.exists & (turn < count)
        if c.SKIP and not REVERSE:
            earliest = tl.load(_summary_ptr(a, at, 2, chunk), ok, float("nan"))
            carry = _or_else(carry, _last(c, tl.associative_scan(earliest, 1, _or_else)))
        rate = tl.load(_summary_ptr(a, at, 0, chunk), ok, 0.0)
        rate, value = _so_far(c, rate, tl.load(_summary_ptr(a, at, 1, chunk), ok, 0.0))
        carry = _last(c, _advance(carry, rate, value))
    return carry


@triton.jit
def _is_felt(remaining: Value, at: Place) -> Value:
    return tl.max((at.exists & ~(remaining < _FADED)).to(tl.int32)) > 0


@triton.jit
def _check(in_range: Value) -> None:
    tl.device_assert(in_range, "alpha must hold values from 0 to 1")


@triton.jit
def _steady_rate(a: Value, c: tl.constexpr, at: Place) -> Value:
    rate = 0.0 if a.rate is None else a.rate
    if a.rate is None and not c.VARIES:
        rate = tl.load(a.alpha.ptr + series_offsets(a, c, a.alpha, at), at.exists, 0.0)
    return _filled(c, rate)


@triton.jit
def _rates(a: Value, c: tl.constexpr, at: Place, segments: Segments, steady: Value) -> Value:
    if c.VARIES:
        rates = _widened(c, load(a, c, a.alpha, at, segments))
    else:
        rates = ()
        for _ in tl.static_range(c.STEPS):
            rates += (steady,)
    return rates


@triton.jit
def _widened(c: tl.constexpr, steps: Value) -> Value:
    wide = ()
    for k in tl.static_range(c.STEPS):
        wide += (steps[k].to(tl.float32),)
    return wide


@triton.jit
def _forward_steps(a: Value, c: tl.constexpr, segments: Segments, xs: Value, given: Value) -> Value:
    """Each step's rate and input, and the segment's first valid input. A skipped step has zeros."""
    rates, inputs, earliest, in_range = (), (), _filled(c, float("nan")), True
    for k in tl.static_range(c.STEPS):
        rate, x = given[k], xs[k]
        in_range &= (rate >= 0) & (rate <= 1)
        if c.SKIP:
            earliest = _or_else(earliest, tl.where(_is_finite(x), x, float("nan")))
            rate, x = tl.where(_is_finite(x), rate, 0.0), tl.where(_is_finite(x), x, 0.0)
        elif k == 0 and a.initial_ptr is None:
            rate = tl.where(segments.number == 0, 1.0, rate)
        rates, inputs = rates + (rate,), inputs + (x,)  # noqa: RUF005 - Triton has no star
    if c.VARIES:
        _check(in_range)
    return rates, inputs, earliest


@triton.jit
def ema_forward(args: Value, c: tl.constexpr) -> None:
    """When skipping, a state of NaN has not started, and the first valid input stands in for it."""
    a = args
    at = place_of(a, c)
    steady, chunk = _steady_rate(a, c, at), at.chunk + c.REPAIR
    if a.rate is None and not c.VARIES:
        _check((steady >= 0) & (steady <= 1))
    if c.REPAIR:
        carry = _true_carry(a, c, at, chunk, False)
    else:
        carry = float("nan") if c.SKIP else 0.0
        if a.initial_ptr is not None:
            carry = tl.load(a.initial_ptr + at.series, at.exists, 0.0)
        carry = tl.where(chunk == 0, _filled(c, carry), 0.0)
    remaining = carry * 0.0 + 1.0  # a carry that is not finite never fades
    chunk_rate, chunk_earliest = _filled(c, 0.0), _filled(c, float("nan"))
    tile = chunk * a.chunk_tiles
    end = tl.minimum((tile + a.chunk_tiles) * (c.SEGMENTS * c.STEPS), a.steps)
    coming = load(a, c, a.x, at, segments_of(a, c, at, tile, False))
    while tile * (c.SEGMENTS * c.STEPS) < end:
        segments, xs = segments_of(a, c, at, tile, False), _widened(c, coming)
        tile += 1
        given = _rates(a, c, at, segments, steady)
        rates, inputs, earliest = _forward_steps(a, c, segments, xs, given)
        value = rates[0] * inputs[0]
        for k in tl.static_range(1, c.STEPS):
            value = _blend(value, rates[k], inputs[k])
        rate, value = _so_far(c, _joint_rate(c, rates), value)
        if c.SKIP:
            earliest = tl.associative_scan(earliest, 1, _or_else)
            chunk_earliest = _or_else(chunk_earliest, earliest)
        ends = _advance(_or_else(carry, earliest) if c.SKIP else carry, rate, value)
        y, ys, carry = _starts(c, carry, ends), (), _last(c, ends)
        if c.REPAIR:
            remaining *= 1 - _last(c, rate)
            end = tl.where(_is_felt(remaining, at), end, 0)
        if tile * (c.SEGMENTS * c.STEPS) < end:
            coming = load(a, c, a.x, at, segments_of(a, c, at, tile, False))
        for k in tl.static_range(c.STEPS):
            if c.SKIP:
                y = _or_else(y, tl.where(_is_finite(xs[k]), xs[k], y))
            y = _blend(y, rates[k], inputs[k])
            ys += (y.to(a.out.ptr.dtype.element_ty),)
        store(a, c, a.out, at, segments, ys)
        chunk_rate = _advance(chunk_rate, rate, rate)
    if a.summaries_ptr is not None and not c.REPAIR:
        _store_summary(a, c, at, 0, chunk_rate)
        _store_summary(a, c, at, 1, carry)
        if c.SKIP:
            _store_summary(a, c, at, 2, chunk_earliest)


@triton.jit
def _backward_steps(
    a: Value, c: tl.constexpr, at: Place, segments: Segments, given: Value, arriving: Value
) -> Value:
    """Each step's rate, its gradient, and x[t] - y[t - 1] where alpha set that."""
    if a.y_ptr is not None:
        y = Stream(a.y_ptr, a.out.step, a.out.strides)
        xs, ys = _widened(c, load(a, c, a.x, at, segments)), load(a, c, y, at, segments)
        previous = load_before(a, c, y, at, segments)
        if a.initial_ptr is not None:
            initial = tl.load(a.initial_ptr + at.series, at.exists, 0.0)
            previous = tl.where(segments.number == 0, initial, previous)
    rates, grads, changes = (), (), ()
    for k in tl.static_range(c.STEPS):
        rate, grad, counts = given[k], arriving[k], k < segments.length
        if c.SKIP:
            valid, started = _is_finite(xs[k]), previous == previous
            rate = tl.where(valid, tl.where(started, rate, 1.0), 0.0)
            grad, counts = tl.where(valid | started, grad, 0.0), counts & valid & started
        elif k == 0 and a.initial_ptr is None:
            rate, counts = tl.where(segments.number == 0, 1.0, rate), counts & (segments.number > 0)
        rates, grads = rates + (rate,), grads + (grad,)  # noqa: RUF005 - Triton has no star
        if a.y_ptr is not None:
            changes += (tl.where(counts, xs[k] - previous, 0.0),)
            previous = ys[k]
    return rates, grads, changes


@triton.jit
def ema_backward(args: Value, c: tl.constexpr) -> None:
    """From the end, h[t] = grad[t] + state, and then state = (1 - rate[t]) * h[t].

    A steady alpha's gradient is linear in the carry, so the repair adds just the carry's part.
    """
    a = args
    at = place_of(a, c)
    SUMMED: tl.constexpr = a.dalpha_ptr is not None and not c.VARIES
    steady, carry = _steady_rate(a, c, at), _filled(c, 0.0)
    chunk_rate, rate_sum = carry, carry
    if c.REPAIR:
        carry = _true_carry(a, c, at, a.chunks - 1 - at.chunk, True)
    remaining, inherited = carry * 0.0 + 1.0, carry
    first = at.chunk * a.chunk_tiles
    tile = tl.minimum(first + a.chunk_tiles, tl.cdiv(a.steps, c.SEGMENTS * c.STEPS)) - 1
    coming = load(a, c, a.grad, at, segments_of(a, c, at, tile, True))
    while tile >= first:
        segments, arriving = segments_of(a, c, at, tile, True), _widened(c, coming)
        tile -= 1
        given = _rates(a, c, at, segments, steady)
        rates, grads, changes = _backward_steps(a, c, at, segments, given, arriving)
        value = _filled(c, 0.0)
        for k in tl.static_range(c.STEPS - 1, -1, -1):
            value = (value + grads[k]) - rates[k] * (value + grads[k])
        rate, value = _so_far(c, _joint_rate(c, rates), value)
        ends = _advance(carry, rate, value)
        state, dxs, dalphas = _starts(c, carry, ends), (), ()
        share = _starts(c, inherited, inherited - rate * inherited) if c.REPAIR else inherited
        carry = _last(c, ends)
        if c.REPAIR:
            tile_rate = _last(c, rate)
            remaining, inherited = remaining * (1 - tile_rate), inherited - tile_rate * inherited
            tile = tl.where(_is_felt(remaining, at), tile, -1)
        if tile >= first:
            coming = load(a, c, a.grad, at, segments_of(a, c, at, tile, True))
        for k in tl.static_range(c.STEPS - 1, -1, -1):
            h = state + grads[k]
            state = h - rates[k] * h
            if a.out.ptr is not None:
                dxs = ((rates[k] * h).to(a.out.ptr.dtype.element_ty),) + dxs  # noqa: RUF005
            if SUMMED:
                rate_sum += (share if c.REPAIR else h) * changes[k]
                share -= rates[k] * share
            elif a.dalpha_ptr is not None:
                dalphas = (h * changes[k],) + dalphas  # noqa: RUF005
        if a.out.ptr is not None:
            store(a, c, a.out, at, segments, dxs)
        if a.dalpha_ptr is not None and c.VARIES:
            store(a, c, Stream(a.dalpha_ptr, a.out.step, a.out.strides), at, segments, dalphas)
        if a.dinitial_ptr is not None:
            pointers = tl.broadcast_to(a.dinitial_ptr + at.series, state.shape)
            tl.store(pointers, state, at.exists & (segments.number == 0))
        chunk_rate = _advance(chunk_rate, rate, rate)
    if SUMMED:
        row, column = at.series // a.columns, at.series % a.columns
        sums_ptr = a.dalpha_ptr + (row.to(tl.int64) * a.chunks + at.chunk) * a.columns + column
        total = tl.sum(rate_sum, 1, True)
        if c.REPAIR:
            total += tl.load(sums_ptr, at.exists, 0.0)
        tl.store(sums_ptr, total, at.exists)
    if a.summaries_ptr is not None and not c.REPAIR:
        _store_summary(a, c, at, 0, chunk_rate)
        _store_summary(a, c, at, 1, carry)
