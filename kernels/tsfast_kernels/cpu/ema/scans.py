"""The EMA's two CPU kernels, each compiled for the variants that a program uses.

`levels` is log2 of a tile's steps, rounded up. `varies`: the rate changes from step to step.
`skip`: ignore_nan. `dense`: every input is laid out like the result. `learned`: alpha gets its
gradient. `chunked`: time is cut into chunks, as `tsfast_kernels.ema` describes.
"""

import functools
import math

from ...ema import FADED
from ..compiler import inline
from ..runtime import Kernel, share
from ..simd import (
    LANES,
    Ints,
    Pointer,
    Vec,
    any_lane,
    first_lanes,
    floats_at,
    fma,
    load,
    load_first,
    permute,
    splat,
    stack_longs,
    stack_vectors,
    store,
    store_first,
    where,
)
from .steady import is_packed, steady_scan, steady_tiles
from .tiles import (
    BLOCK_VECTORS,
    Args,
    Column,
    advance,
    advance_lagged,
    before_first,
    column_at,
    column_lanes,
    constant_rate,
    is_finite,
    item_at,
    offset,
    or_else,
    scan_tile,
    shifted,
    state_offset,
    store_summary,
    stream_in,
    stream_out,
    summary,
)

# A slot is one vector of columns. It holds these vectors, and these offsets.
CARRY, RATE, TOTAL, REMAINING, EXTRA, OLDER, SLOT = (n * LANES for n in range(7))
OUT, X, ALPHA, GRAD, COUNT, PLACES = range(6)
_RUN_TILES = 256  # between checks for a faded carry, and per inner sum of alpha's gradient


def _is_steady(levels: int, dense: bool, *complications: bool) -> bool:
    """Only the tile of a single column has so many steps."""
    return 1 << levels == LANES and dense and not any(complications)


@inline
def _open_slot(
    a: Args, column: Column, columns: Ints, held: Pointer, places: Pointer, carry: Vec, varies: bool
) -> None:
    p = a.plan
    places[OUT], places[X] = offset(p, p.out, column), offset(p, p.x, column)
    places[ALPHA], places[GRAD] = offset(p, p.alpha, column), offset(p, p.grad, column)
    places[COUNT] = column.lanes
    store(held + CARRY, carry)
    store(held + OLDER, carry)
    store(held + RATE, splat(0.0) if varies else constant_rate(a, column, columns))
    store(held + TOTAL, 0.0)
    store(held + REMAINING, carry * 0.0 + 1.0)  # a carry that is not finite never fades


@inline
def _hop(held: Pointer, carry: Vec, rate: Vec, value: Vec, constant: bool) -> Vec:
    """The carry after a tile. The next tile waits for it, so a constant rate takes a short cut."""
    if not constant:
        return advance(carry, rate, value)
    older = load(held + OLDER)
    store(held + OLDER, carry)
    return advance_lagged(carry, older, rate, value)


@inline
def _track(held: Pointer, rate: Vec) -> None:
    """Counts a stretch of steps, whose rates compose to `rate`, toward its chunk's."""
    store(held + TOTAL, advance(load(held + TOTAL), rate, rate))
    store(held + REMAINING, load(held + REMAINING) * (1.0 - rate))


@inline
def _repeated(rate: Vec, steps: int) -> Vec:
    total = splat(0.0)
    while steps:
        if steps & 1:
            total = advance(total, rate, rate)
        rate, steps = advance(rate, rate, rate), steps >> 1
    return total


@inline
def _faded(held: Pointer, places: Pointer, slots: int) -> bool:
    for slot in range(slots):
        felt = ~(load(held + (slot * SLOT + REMAINING)) < FADED)
        if any_lane(felt & first_lanes(places[slot * PLACES + COUNT])):
            return False
    return True


@inline
def _plain_rows(a: Args, part: int, parts: int) -> None:
    """Steady rows with nothing to set up, which for short ones costs as much as the scan."""
    p, rate = a.plan, splat(a.rate)
    x, out, x_row, out_row, steps = floats_at(a.x), floats_at(a.out), p.x.row, p.out.row, p.steps
    for row in range(*share(p.rows, part, parts)):
        source, target = x + row * x_row, out + row * out_row
        steady_scan(source, target, steps, rate, splat(source[0]), False)
        target[0] = source[0]


@functools.cache
def forward_kernel(levels: int, varies: bool, skip: bool, dense: bool, chunked: bool) -> Kernel:
    steady, most = _is_steady(levels, dense, varies, skip), 1 if levels else BLOCK_VECTORS
    constant, plain = levels > 0 and not (varies or skip), not (varies or skip or steady)

    def ema_forward(a: Args, part: int, parts: int) -> None:
        p, state, all_places = a.plan, stack_vectors(6 * most), stack_longs(PLACES * most)
        width, tile_steps = p.tile_wide * p.tile_narrow, p.tile_steps if levels else 1
        whole, columns = width * tile_steps, column_lanes(p)
        last, repair = columns + (whole - width), a.repair if chunked else 0
        x, alpha, out = floats_at(a.x), floats_at(a.alpha), floats_at(a.out)
        ahead = p.ahead
        x_step, alpha_step, out_step = p.x.step, p.alpha.step, p.out.step
        if steady and not (chunked or a.alpha or a.initial or p.outer_axes):
            _plain_rows(a, part, parts)
            return
        for item in range(*share(p.rows * p.blocks * (p.chunks - repair), part, parts)):
            row, block, chunk = item_at(p, item, p.chunks - repair)
            chunk += repair
            vector = block * p.block_vectors
            slots = 1 if levels else min(p.block_vectors, p.vectors - vector)
            for slot in range(slots):
                column, held = column_at(p, row, vector + slot, levels), state + slot * SLOT
                carry = splat(0.0)
                if repair:
                    carry = summary(a, column, 0, 1, columns)
                    for earlier in range(1, chunk):
                        if skip:
                            carry = or_else(carry, summary(a, column, earlier, 2, columns))
                        rate = summary(a, column, earlier, 0, columns)
                        carry = advance(carry, rate, summary(a, column, earlier, 1, columns))
                elif chunk == 0:
                    carry = before_first(a, column, columns, skip, dense)
                _open_slot(a, column, columns, held, all_places + slot * PLACES, carry, varies)
                store(held + EXTRA, math.nan if skip else carry)  # the first valid input
            t = chunk * p.chunk_steps
            stop = min(t + p.chunk_steps, p.steps)
            while t < stop and not (repair and _faded(state, all_places, slots)):
                run_stop = min(t + _RUN_TILES * tile_steps, stop) if repair else stop
                if steady:
                    source, target = x + (all_places[X] + t), out + (all_places[OUT] + t)
                    rate, carry = load(state + RATE), load(state + CARRY)
                    store(
                        state + CARRY, steady_scan(source, target, run_stop - t, rate, carry, False)
                    )
                    if chunked:
                        _track(state, _repeated(rate, run_stop - t))
                    t = run_stop
                    continue
                tiles = (run_stop - t - LANES) // tile_steps
                if plain and tiles > 0 and is_packed(p):
                    source = x + (all_places[X] + t * x_step)
                    target, rate = out + (all_places[OUT] + t * width), load(state + RATE)
                    carry = steady_tiles(p, source, target, tiles, rate, load(state), levels, dense)
                    store(state + CARRY, carry)
                    store(state + OLDER, carry)
                    if chunked:
                        _track(state, _repeated(rate, tiles * tile_steps))
                    t += tiles * tile_steps
                steps = min(tile_steps, run_stop - t) if levels else 1
                while t + steps <= run_stop:
                    for slot in range(slots):
                        held, places = state + slot * SLOT, all_places + slot * PLACES
                        count, rate, carry = steps * places[COUNT], load(held + RATE), load(held)
                        value = stream_in(
                            x + (places[X] + t * x_step), p.x, count, whole, dense, ahead
                        )
                        if varies:
                            rates = alpha + (places[ALPHA] + t * alpha_step)
                            rate = stream_in(rates, p.alpha, count, whole, dense, ahead)
                        entering = carry
                        if skip:
                            valid = is_finite(value)
                            first = where(valid, value, math.nan)
                            for level in range(levels):
                                moved = shifted(first, width << level, whole, False, math.nan)
                                first = or_else(moved, first)
                            rate, value = where(valid, rate, 0.0), where(valid, value, 0.0)
                            entering, first = or_else(carry, first), permute(first, last)
                            carry = or_else(carry, first)
                            store(held + EXTRA, or_else(load(held + EXTRA), first))
                        rate, value = scan_tile(rate, rate * value, levels, width, whole, False)
                        if levels:
                            y = fma(1.0 - rate, entering, value)
                            rate = permute(rate, last)
                            carry = _hop(held, carry, rate, permute(value, last), constant)
                        else:
                            y = carry = advance(carry, rate, value)
                        store(held + CARRY, carry)
                        stream_out(out + (places[OUT] + t * out_step), y, count, ahead)
                        if chunked:
                            _track(held, rate)
                    t += steps
            for slot in range(slots):
                held, places = state + slot * SLOT, all_places + slot * PLACES
                if chunk == 0 and not (a.initial or skip):  # y[0] is x[0] to the bit
                    store_first(out + places[OUT], load(held + EXTRA), places[COUNT])
                if chunked and not repair:
                    column = column_at(p, row, vector + slot, levels)
                    store_summary(a, column, chunk, 0, load(held + TOTAL))
                    store_summary(a, column, chunk, 1, load(held + CARRY))
                    store_summary(a, column, chunk, 2, load(held + EXTRA))

    return Kernel(ema_forward)


@functools.cache
def backward_kernel(
    levels: int, varies: bool, skip: bool, dense: bool, chunked: bool, learned: bool
) -> Kernel:
    """Scans z[t] = (1 - rate[t]) * h[t] from the end, where h[t] = grad[t] + z[t + 1]."""
    steady, most = _is_steady(levels, dense, varies, skip, learned), 1 if levels else BLOCK_VECTORS
    constant = levels > 0 and not (varies or skip)

    def ema_backward(a: Args, part: int, parts: int) -> None:
        p, state, all_places = a.plan, stack_vectors(6 * most), stack_longs(PLACES * most)
        width, tile_steps = p.tile_wide * p.tile_narrow, p.tile_steps if levels else 1
        whole, columns, repair = width * tile_steps, column_lanes(p), a.repair if chunked else 0
        x, alpha, y, grad = floats_at(a.x), floats_at(a.alpha), floats_at(a.y), floats_at(a.grad)
        x_step, alpha_step, out_step, grad_step = p.x.step, p.alpha.step, p.out.step, p.grad.step
        ahead = p.ahead
        dx, dalpha, summed = a.out, floats_at(a.dalpha), learned and not varies
        for item in range(*share(p.rows * p.blocks * (p.chunks - repair), part, parts)):
            row, block, chunk = item_at(p, item, p.chunks - repair)
            vector = block * p.block_vectors
            slots = 1 if levels else min(p.block_vectors, p.vectors - vector)
            for slot in range(slots):
                column, held = column_at(p, row, vector + slot, levels), state + slot * SLOT
                carry = splat(0.0)
                for later in range(p.chunks - 1 if repair else 0, chunk, -1):
                    rate = summary(a, column, later, 0, columns)
                    carry = advance(carry, rate, summary(a, column, later, 1, columns))
                _open_slot(a, column, columns, held, all_places + slot * PLACES, carry, varies)
                store(held + EXTRA, 0.0)  # alpha's gradient over one run
            start = chunk * p.chunk_steps
            stop = end = min(start + p.chunk_steps, p.steps)
            while end > start and not (repair and not summed and _faded(state, all_places, slots)):
                run, run_steps = start, _RUN_TILES * tile_steps
                if (repair or summed) and end - start > run_steps:
                    run += (end - start - 1) // run_steps * run_steps
                steps = (end - run - 1) % tile_steps + 1 if levels else 1
                t, rate = end - steps, load(state + RATE)
                # dx = rate * h obeys the forward recurrence. Tiny rates would lose h in it.
                if steady and dx and not any_lane(rate < 1e-12):
                    source, target = (
                        grad + (all_places[GRAD] + run),
                        floats_at(dx) + all_places[OUT],
                    )
                    decay, carry = 1.0 - rate, load(state + CARRY)
                    carry = where(decay == 0.0, 0.0, carry * rate / decay)
                    carry = steady_scan(source, target + run, end - run, rate, carry, True)
                    store(state + CARRY, carry * decay / rate)
                    if chunked:
                        _track(state, _repeated(rate, end - run))
                    t = run - 1
                while t >= run:
                    for slot in range(slots):
                        held, places = state + slot * SLOT, all_places + slot * PLACES
                        count, rate, carry = steps * places[COUNT], load(held + RATE), load(held)
                        g = stream_in(
                            grad + (places[GRAD] + t * grad_step),
                            p.grad,
                            count,
                            whole,
                            dense,
                            -ahead,
                        )
                        if varies:
                            rates = alpha + (places[ALPHA] + t * alpha_step)
                            rate = stream_in(rates, p.alpha, count, whole, dense, -ahead)
                        at, change = places[OUT] + t * out_step, splat(0.0)  # x[t] - y[t - 1]
                        if skip or learned:
                            value = stream_in(
                                x + (places[X] + t * x_step), p.x, count, whole, dense, -ahead
                            )
                            if t:
                                previous = stream_in(
                                    y + (at - out_step), p.out, count, whole, True, -ahead
                                )
                            else:
                                column = column_at(p, row, vector + slot, levels)
                                opening = before_first(a, column, columns, skip, dense)
                                previous = load_first(y + at, count)
                                previous = shifted(previous, width, whole, False, opening)
                            change = where(first_lanes(count), value - previous, 0.0)
                            if skip:
                                valid, started = is_finite(value), previous == previous
                                rate = where(valid, where(started, rate, 1.0), 0.0)
                                change = where(valid & started, change, 0.0)
                                g = where(~valid & ~started, 0.0, g)
                        span, z = scan_tile(rate, fma(-rate, g, g), levels, width, whole, True)
                        h = g + carry
                        if levels:
                            h = g + shifted(fma(1.0 - span, carry, z), width, whole, True, carry)
                            span, z = permute(span, columns), permute(z, columns)
                        store(held + CARRY, _hop(held, carry, span, z, constant))
                        if chunked:
                            _track(held, span)
                        if dx:
                            stream_out(floats_at(dx) + at, rate * h, count, -ahead)
                        if summed:
                            store(held + EXTRA, fma(h, change, load(held + EXTRA)))
                        elif learned:
                            stream_out(dalpha + at, h * change, count, -ahead)
                    t, steps = t - tile_steps, tile_steps
                for slot in range(slots if summed else 0):
                    column, held = column_at(p, row, vector + slot, levels), state + slot * SLOT
                    sums = dalpha + state_offset(p, column, chunk, p.chunks)
                    total = scan_tile(splat(0.0), load(held + EXTRA), levels, width, whole, True)[1]
                    so_far = load_first(sums, column.lanes if end < stop else 0)
                    store_first(sums, so_far + total, column.lanes)
                    store(held + EXTRA, 0.0)
                end = run
            for slot in range(slots):
                column, held = column_at(p, row, vector + slot, levels), state + slot * SLOT
                carry = load(held + CARRY)
                if chunked and not repair:
                    store_summary(a, column, chunk, 0, load(held + TOTAL))
                    store_summary(a, column, chunk, 1, carry)
                if end == 0 and a.dinitial:
                    target = floats_at(a.dinitial) + state_offset(p, column, 0, 1)
                    store_first(target, carry, column.lanes)
                elif end == 0 and dx and not (a.initial or skip):  # x[0] also stood in for y[-1]
                    target = floats_at(dx) + all_places[slot * PLACES + OUT]
                    store_first(target, load_first(target, column.lanes) + carry, column.lanes)

    return Kernel(ema_backward)
