"""The commonest scans, at a constant rate, with their state in registers."""

from ..compiler import inline
from ..simd import (
    LANES,
    SLIDES,
    Pointer,
    Vec,
    fma,
    lane_numbers,
    load,
    load_first,
    load_longs,
    longs_at,
    permute,
    prefetch,
    store,
    store_first,
)
from .tiles import GATHER, Plan, advance, advance_lagged, column_lanes, scan_tile

_BACK_1, _BACK_2, _BACK_4, _BACK_8 = (SLIDES[LANES - lanes] for lanes in (1, 2, 4, 8))
_AHEAD_1, _AHEAD_2, _AHEAD_4, _AHEAD_8 = (SLIDES[lanes] for lanes in (1, 2, 4, 8))


@inline
def steady_scan(x: Pointer, out: Pointer, steps: int, rate: Vec, carry: Vec, backward: bool) -> Vec:
    """`out[t] = rate * x[t] + (1 - rate) * (the out before it)`; returns the last, in all lanes.

    out[t] = decay**LANES * out[t - LANES] + a sum over the last LANES inputs. That sum is built by
    doubling, across neighbouring vectors, so no lane waits for another lane's result.

    The series is taken to have stood at `carry` for ever before it starts.
    """
    rate_2 = advance(rate, rate, rate)
    rate_4 = advance(rate_2, rate_2, rate_2)
    rate_8 = advance(rate_4, rate_4, rate_4)
    hop = advance(rate_8, rate_8, rate_8) if LANES == 16 else rate_8
    lagged, sum_2, sum_4, sum_8 = (
        rate * (1.0 - rate),
        rate_2 * carry,
        rate_4 * carry,
        rate_8 * carry,
    )
    y = older = carry
    at, step = (steps - LANES, -LANES) if backward else (0, LANES)
    left, now = steps, _load_part(x, at, steps, backward)
    before = _AHEAD_1(now, carry) if backward else _BACK_1(carry, now)
    while True:
        new_2 = fma(lagged, before, rate * now)
        new_4 = fma(
            1.0 - rate_2, _AHEAD_2(new_2, sum_2) if backward else _BACK_2(sum_2, new_2), new_2
        )
        new_8 = fma(
            1.0 - rate_4, _AHEAD_4(new_4, sum_4) if backward else _BACK_4(sum_4, new_4), new_4
        )
        window = new_8
        if LANES == 16:
            earlier = _AHEAD_8(new_8, sum_8) if backward else _BACK_8(sum_8, new_8)
            window = fma(1.0 - rate_8, earlier, new_8)
        sum_2, sum_4, sum_8 = new_2, new_4, new_8
        older, y = y, advance_lagged(y, older, hop, window)
        if left <= LANES:
            break
        store(out + at, y)
        at, left = at + step, left - LANES
        if left >= LANES:
            now, before = load(x + at), load(x + (at + 1 if backward else at - 1))
        else:
            previous, now = now, _load_part(x, at, left, backward)
            before = _AHEAD_1(now, previous) if backward else _BACK_1(previous, now)
    if backward:
        y = permute(y, lane_numbers() - at)
        store_first(out, y, left)
        return permute(y, 0)
    store_first(out + at, y, left)
    return permute(y, left - 1)


@inline
def _load_part(x: Pointer, at: int, left: int, backward: bool) -> Vec:
    """The vector at `at`, of which only `left` steps may exist."""
    if backward and at < 0:
        return permute(load_first(x, left), lane_numbers() + at)
    return load_first(x + at, min(left, LANES))


@inline
def is_packed(p: Plan) -> bool:
    """Whether all columns fit one vector, and steps follow each other in both tensors."""
    follow = p.out.step == p.wide * p.narrow and p.x.step > 0
    return p.vectors == 1 and follow and p.x.mode != GATHER


@inline
def steady_tiles(
    p: Plan, x: Pointer, out: Pointer, tiles: int, rate: Vec, carry: Vec, levels: int, dense: bool
) -> Vec:
    """Forward over packed columns; returns the carry.

    Loads and stores are whole vectors, so LANES more steps must follow, and be written later.
    """
    width, ahead = p.wide * p.narrow, p.ahead
    whole, x_step = width * p.tile_steps, p.x.step * p.tile_steps
    last, lanes = column_lanes(p) + (whole - width), load_longs(longs_at(p.x.lanes))
    older = carry
    for _ in range(tiles):
        prefetch(x + ahead)
        prefetch(out + ahead)
        value = load(x) if dense else permute(load(x), lanes)
        span, value = scan_tile(rate, rate * value, levels, width, whole, False)
        if levels:
            store(out, fma(1.0 - span, carry, value))
            span, value = permute(span, last), permute(value, last)
        older, carry = carry, advance_lagged(carry, older, span, value)
        if not levels:
            store(out, carry)
        x, out = x + x_step, out + whole
    return carry
