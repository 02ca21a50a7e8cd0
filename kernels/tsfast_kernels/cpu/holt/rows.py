"""Holt's smoothing along contiguous rows at constant rates: a vector holds LANES steps.

With the state s = (level, slope), a step is `s[t] = M @ s[t - 1] + gain[t]`. So `s[t]` is
`M**LANES @ s[t - LANES]` plus a sum over the last LANES gains. That sum is built by doubling,
across neighbouring vectors, and no lane waits for another. The backward pass is the same scan from
the end, with M transposed.
"""

from ..compiler import inline
from ..runtime import Kernel, share
from ..simd import (
    LANES,
    SLIDES,
    Pointer,
    Vec,
    floats_at,
    fma,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    permute,
    prefetch,
    splat,
    store,
    store_first,
    where,
)
from .arguments import Args

State = tuple[Vec, Vec]
Matrix = tuple[Vec, Vec, Vec, Vec]  # by rows
Held = tuple[State, State, State, State, State, State, State]

_BACK_1, _BACK_2, _BACK_4, _BACK_8 = (SLIDES[LANES - lanes] for lanes in (1, 2, 4, 8))
_AHEAD_1, _AHEAD_2, _AHEAD_4, _AHEAD_8 = (SLIDES[lanes] for lanes in (1, 2, 4, 8))
_LEVELS = LANES.bit_length() - 1
POWERS = 5 * 4 * LANES  # numbers of a thread's memory: five matrices would crowd the registers
_LAG = 2 * LANES
_AHEAD = 512  # numbers to prefetch
_RUN = 64 * LANES  # steps of an inner sum of a rate's gradient


@inline
def _times(m: Matrix, s: State, plus: State) -> State:
    return fma(m[0], s[0], fma(m[1], s[1], plus[0])), fma(m[2], s[0], fma(m[3], s[1], plus[1]))


@inline
def _squared(d: Matrix) -> Matrix:
    """Matrices are built as their difference from the identity, which keeps small rates exact."""
    left = _times(d, (d[0], d[2]), (d[0] + d[0], d[2] + d[2]))
    right = _times(d, (d[1], d[3]), (d[1] + d[1], d[3] + d[3]))
    return left[0], right[0], left[1], right[1]


@inline
def _power(powers: Pointer, number: int) -> Matrix:
    at = powers + 4 * LANES * number
    return load(at), load(at + LANES), load(at + 2 * LANES), load(at + 3 * LANES)


@inline
def _store_powers(powers: Pointer, alpha: Vec, beta: Vec, damping: Vec, backward: bool) -> None:
    """M to the 1st, 2nd, 4th... and last `M**LANES` minus the identity."""
    upper, lower = (1.0 - alpha) * damping, -alpha * beta
    corner = fma(lower, damping, damping - 1.0)
    d = (-alpha, lower, upper, corner) if backward else (-alpha, upper, lower, corner)
    for number in range(_LEVELS + 1):
        at, one = powers + 4 * LANES * number, 1.0 if number < _LEVELS else 0.0
        store(at, d[0] + one)
        store(at + LANES, d[1])
        store(at + 2 * LANES, d[2])
        store(at + 3 * LANES, d[3] + one)
        d = _squared(d)


@inline
def _earlier(old: Vec, new: Vec, lanes: int, backward: bool) -> Vec:
    """What came `lanes` steps before `new`, in the order of the scan."""
    if lanes == 1:
        return _AHEAD_1(new, old) if backward else _BACK_1(old, new)
    if lanes == 2:
        return _AHEAD_2(new, old) if backward else _BACK_2(old, new)
    if lanes == 4:
        return _AHEAD_4(new, old) if backward else _BACK_4(old, new)
    return _AHEAD_8(new, old) if backward else _BACK_8(old, new)


@inline
def _doubled(m: Matrix, old: State, new: State, lanes: int, backward: bool) -> State:
    earlier = _earlier(old[0], new[0], lanes, backward), _earlier(old[1], new[1], lanes, backward)
    return _times(m, earlier, new)


@inline
def _advance(powers: Pointer, held: Held, gain: State, backward: bool) -> Held:
    """Takes in a vector of gains. The last of the results is the state from `_LAG` steps before.

    Each of the three stages reads what the one before it left on the previous call. In one piece,
    their chain is longer than a processor looks ahead.
    """
    old_1, old_2, two, old_4, old_8, eight, state = held
    window = _doubled(_power(powers, 3), old_8, eight, 8, backward) if LANES == 16 else eight
    four = _doubled(_power(powers, 1), old_2, two, 2, backward)
    new_2 = _doubled(_power(powers, 0), old_1, gain, 1, backward)
    change = _times(_power(powers, _LEVELS), state, window)
    new_8 = _doubled(_power(powers, 2), old_4, four, 4, backward)
    return gain, two, new_2, four, eight, new_8, (state[0] + change[0], state[1] + change[1])


@inline
def _nothing() -> Held:
    zero = splat(0.0), splat(0.0)
    return zero, zero, zero, zero, zero, zero, zero


@inline
def _rates(a: Args, row: int) -> tuple[Vec, Vec]:
    alpha = floats_at(a.alpha)[row] if a.alpha else a.fixed_alpha
    return splat(alpha), splat(floats_at(a.beta)[row] if a.beta else a.fixed_beta)


@Kernel
def holt_rows_forward(a: Args, part: int, parts: int) -> None:
    steps, damping, zero = a.steps, splat(a.damping), splat(0.0)
    powers = floats_at(a.memory.address) + part * a.memory.s0
    alpha, beta = _rates(a, 0)
    _store_powers(powers, alpha, beta, damping, False)
    for row in range(*share(a.rows, part, parts)):
        if a.alpha or a.beta:
            alpha, beta = _rates(a, row)
            _store_powers(powers, alpha, beta, damping, False)
        x = floats_at(a.x) + row * steps
        levels, slopes = floats_at(a.level) + row * steps, floats_at(a.slope) + row * steps
        # Levels count from the first, so that a large one does not drown the slope.
        origin = splat(floats_at(a.first_level)[row] if a.first_level else x[0])
        both, held = alpha * beta, _nothing()
        for t in range(0, steps + _LAG, LANES):
            for stream in (x, levels, slopes):
                prefetch(stream + (t + _AHEAD))
            value = (load_first(x + t, min(steps - t, LANES)) if t < steps else origin) - origin
            gain = alpha * value, both * value
            if t == 0:
                opening = zero, splat(x[min(steps - 1, 1)]) - origin
                if a.first_level:
                    opening = _times(
                        _power(powers, 0), (zero, splat(floats_at(a.first_slope)[row])), gain
                    )
                is_first = lane_numbers() == 0
                gain = where(is_first, opening[0], gain[0]), where(is_first, opening[1], gain[1])
            held = _advance(powers, held, gain, False)
            done = t - _LAG
            if done >= 0:
                count = min(steps - done, LANES)
                store_first(levels + done, held[6][0] + origin, count)
                store_first(slopes + done, held[6][1], count)


@inline
def _before(a: Args, results: int, initial: int, row: int, t: int, count: int) -> Vec:
    """The levels or slopes of the steps before those from `t` on."""
    at = floats_at(results) + (row * a.steps + t)
    if t:
        return load_first(at + -1, count)
    return _BACK_1(splat(floats_at(initial)[row] if initial else 0.0), load_first(at, count - 1))


@inline
def _errors(a: Args, row: int, t: int, count: int) -> Vec:
    """`x` minus its forecast; zero where no step is taken."""
    level = _before(a, a.level, a.first_level, row, t, count)
    forecast = fma(_before(a, a.slope, a.first_slope, row, t, count), a.damping, level)
    error = load_first(floats_at(a.x) + (row * a.steps + t), count) - forecast
    return error if t or a.first_level else where(lane_numbers() == 0, 0.0, error)


@Kernel
def holt_rows_backward(a: Args, part: int, parts: int) -> None:
    steps, damping, zero = a.steps, splat(a.damping), splat(0.0)
    powers = floats_at(a.memory.address) + part * a.memory.s0
    alpha, beta = _rates(a, 0)
    _store_powers(powers, alpha, beta, damping, True)
    for row in range(*share(a.rows, part, parts)):
        if a.alpha or a.beta:
            alpha, beta = _rates(a, row)
            _store_powers(powers, alpha, beta, damping, True)
        level_grad, slope_grad = floats_at(a.level_grad), floats_at(a.slope_grad)
        held, dalpha, dbeta, recent_dalpha, recent_dbeta = _nothing(), 0.0, 0.0, zero, zero
        last = (steps - 1) // LANES * LANES
        for ahead in range(last, -1 - _LAG, -LANES):
            at, grads = row * steps + ahead, (zero, zero)
            if ahead >= 0:
                count = min(steps - ahead, LANES)
                grads = load_first(level_grad + at, count), load_first(slope_grad + at, count)
            held = _advance(powers, held, grads, True)
            t = ahead + _LAG
            if t > last:
                continue
            at, count = at + _LAG, min(steps - t, LANES)
            dlevel, dslope = held[6]
            dcorrection = fma(beta, dslope, dlevel)
            dx = alpha * dcorrection
            if t == 0 and not a.first_level:  # the first level is x[0], the slope x[1] - x[0]
                opening = permute(dslope, 0) if steps > 1 else zero
                dx = where(lane_numbers() == 1, dx + opening, dx)
                dx = where(lane_numbers() == 0, dlevel - opening, dx)
            store_first(floats_at(a.dx) + at, dx, count)
            if a.dalpha:
                error = _errors(a, row, t, count)
                recent_dalpha = fma(error, dcorrection, recent_dalpha)
                recent_dbeta = fma(error * alpha, dslope, recent_dbeta)
                if t % _RUN == 0:
                    dalpha, dbeta = dalpha + lane_sum(recent_dalpha), dbeta + lane_sum(recent_dbeta)
                    recent_dalpha = recent_dbeta = zero
        if a.dalpha:
            floats_at(a.dalpha)[row], floats_at(a.dbeta)[row] = dalpha, dbeta
        if a.dlevel:
            dlevel, dslope = _times(_power(powers, 0), held[6], (zero, zero))
            store_first(floats_at(a.dlevel) + row, dlevel, 1)
            store_first(floats_at(a.dslope) + row, dslope, 1)
