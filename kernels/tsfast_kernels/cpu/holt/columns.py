"""Holt's smoothing with a series in each lane: a vector holds one step of neighbouring columns.

Each step waits for the one before it, so a group of several vectors, from one row or from several,
takes each step together.
"""

import functools
from typing import NamedTuple

from ..compiler import inline, subroutine
from ..runtime import Kernel, share, vectors
from ..simd import (
    LANES,
    Pointer,
    Vec,
    floats_at,
    fma,
    load,
    load_first,
    prefetch,
    splat,
    store,
    store_few,
)
from .arguments import Args

# Each vector of a group has a slot of these in a thread's memory.
LEVEL, SLOPE, ALPHA, BETA, DALPHA, DBETA, RECENT_DALPHA, RECENT_DBETA, SLOT = range(
    0, 9 * LANES, LANES
)
_RUN = 64  # steps of an inner sum of a rate's gradient
_WIDE_RUN = 4  # steps that a vector takes at once, if many others wait
_AHEAD = 256  # numbers to prefetch, at least
State = tuple[Vec, Vec]
Streams = tuple[Pointer, Pointer, Pointer, Pointer, Pointer]  # x, the rates and the results


class Group(NamedTuple):
    memory: Pointer
    row: int
    rows: int
    column: int
    columns: int


class Place(NamedTuple):
    """One vector of a group."""

    slot: Pointer
    series: int  # the offset of its first step
    state: int  # its offset among one number a series
    lanes: int


@inline
def _items(a: Args) -> int:
    return (a.rows + a.group_rows - 1) // a.group_rows * ((a.columns + a.span - 1) // a.span)


@inline
def _group_at(a: Args, part: int, item: int) -> Group:
    memory = floats_at(a.memory.address) + part * a.memory.s0
    blocks = (a.columns + a.span - 1) // a.span
    row, column = item // blocks * a.group_rows, item % blocks * a.span
    return Group(
        memory, row, min(a.group_rows, a.rows - row), column, min(a.span, a.columns - column)
    )


@inline
def _place(a: Args, group: Group, vector: int, i: int) -> Place:
    row, column = group.row + i, group.column + vector * LANES
    slot = group.memory + (vector * group.rows + i) * SLOT
    count = min(group.columns - vector * LANES, LANES)
    return Place(slot, row * a.steps * a.columns + column, row * a.columns + column, count)


@inline
def _read(address: int, at: int, place: Place) -> Vec:
    return load_first(floats_at(address) + at, place.lanes)


@inline
def _write(address: int, at: int, place: Place, value: Vec) -> None:
    store_few(floats_at(address) + at, value, place.lanes)


@inline
def _add(total: Pointer, value: Vec) -> None:
    store(total, load(total) + value)


@subroutine
def _open_slot(a: Args, place: Place, varies: bool) -> None:
    for at in range(0, SLOT, LANES):
        store(place.slot + at, 0.0)
    if not varies:
        alpha = _read(a.alpha, place.state, place) if a.alpha else splat(a.fixed_alpha)
        store(place.slot + ALPHA, alpha)
        beta = _read(a.beta, place.state, place) if a.beta else splat(a.fixed_beta)
        store(place.slot + BETA, beta)


@inline
def _rates(a: Args, place: Place, at: int, varies: bool) -> tuple[Vec, Vec]:
    if varies:
        return _read(a.alpha, at, place), _read(a.beta, at, place)
    return load(place.slot + ALPHA), load(place.slot + BETA)


@subroutine
def _start(a: Args, place: Place) -> None:
    if a.first_level:
        level, slope = (
            _read(a.first_level, place.state, place),
            _read(a.first_slope, place.state, place),
        )
    else:
        level = _read(a.x, place.series, place)
        slope = _read(a.x, place.series + min(a.steps - 1, 1) * a.columns, place) - level
        _write(a.level, place.series, place, level)
        _write(a.slope, place.series, place, slope)
    store(place.slot + LEVEL, level)
    store(place.slot + SLOPE, slope)


@inline
def _step(
    streams: Streams, place: Place, t: int, state: State, damping: Vec, ahead: int, varies: bool
) -> State:
    x, alphas, betas, levels, slopes = streams
    at, count = place.series + t, place.lanes
    alpha = load_first(alphas + at, count) if varies else load(place.slot + ALPHA)
    beta = load_first(betas + at, count) if varies else load(place.slot + BETA)
    for stream in (x, levels, slopes):
        prefetch(stream + (at + ahead))
    before, damped = state[0], state[1] * damping
    forecast = fma(state[1], damping, before)
    level = fma(alpha, load_first(x + at, count) - forecast, forecast)
    slope = fma(beta, level - before, fma(-beta, damped, damped))
    store_few(levels + at, level, count)
    store_few(slopes + at, slope, count)
    return level, slope


@inline
def _state(place: Place) -> State:
    return load(place.slot + LEVEL), load(place.slot + SLOPE)


@inline
def _nth(a: Args, group: Group, number: int) -> Place:
    """Past the last vector, that one again: its results are then written twice."""
    number = min(number, vectors(group.columns) * group.rows - 1)
    if group.rows == 1:
        return _place(a, group, number, 0)
    return _place(a, group, number // group.rows, number % group.rows)


@inline
def _advance_four(a: Args, group: Group, number: int, start: int, stop: int, varies: bool) -> None:
    """Four vectors from `number` on take the steps `start` to `stop`, in registers."""
    p0, p1 = _nth(a, group, number), _nth(a, group, number + 1)
    p2, p3 = _nth(a, group, number + 2), _nth(a, group, number + 3)
    s0, s1, s2, s3 = _state(p0), _state(p1), _state(p2), _state(p3)
    x, levels, slopes = floats_at(a.x), floats_at(a.level), floats_at(a.slope)
    streams = x, floats_at(a.alpha), floats_at(a.beta), levels, slopes
    columns, damping = a.columns, splat(a.damping)
    ahead = max(_WIDE_RUN * columns, _AHEAD)
    for t in range(start * columns, stop * columns, columns):
        s0 = _step(streams, p0, t, s0, damping, ahead, varies)
        s1 = _step(streams, p1, t, s1, damping, ahead, varies)
        s2 = _step(streams, p2, t, s2, damping, ahead, varies)
        s3 = _step(streams, p3, t, s3, damping, ahead, varies)
    for place, state in ((p0, s0), (p1, s1), (p2, s2), (p3, s3)):
        store(place.slot + LEVEL, state[0])
        store(place.slot + SLOPE, state[1])


@functools.cache
def forward_kernel(varies: bool) -> Kernel[Args]:
    def holt_forward(a: Args, part: int, parts: int) -> None:
        for item in range(*share(_items(a), part, parts)):
            group = _group_at(a, part, item)
            count = vectors(group.columns) * group.rows
            for number in range(count):
                _open_slot(a, _nth(a, group, number), varies)
                _start(a, _nth(a, group, number))
            run = _RUN if count <= 8 else _WIDE_RUN
            for start in range(0 if a.first_level else 1, a.steps, run):
                for number in range(0, count, 4):
                    _advance_four(a, group, number, start, min(start + run, a.steps), varies)

    return Kernel(holt_forward)


@inline
def _step_back(a: Args, place: Place, t: int, varies: bool, learned: bool) -> None:
    """LEVEL and SLOPE hold the gradients of the state that later steps have sent back."""
    at, slot = place.series + t * a.columns, place.slot
    alpha, beta = _rates(a, place, at, varies)
    dlevel = _read(a.level_grad, at, place) + load(slot + LEVEL)
    dslope = _read(a.slope_grad, at, place) + load(slot + SLOPE)
    dcorrection = fma(beta, dslope, dlevel)
    dforecast = fma(-alpha, dcorrection, dlevel)
    store(slot + LEVEL, dforecast)
    store(slot + SLOPE, (dforecast + dslope) * a.damping)
    _write(a.dx, at, place, alpha * dcorrection)
    if not learned:
        return
    before = at - a.columns if t else place.state
    level = _read(a.level if t else a.first_level, before, place)
    slope = _read(a.slope if t else a.first_slope, before, place)
    error = _read(a.x, at, place) - fma(slope, a.damping, level)
    if varies:
        _write(a.dalpha, at, place, error * dcorrection)
        _write(a.dbeta, at, place, error * alpha * dslope)
        return
    _add(slot + RECENT_DALPHA, error * dcorrection)
    _add(slot + RECENT_DBETA, error * alpha * dslope)
    if t % _RUN == 0:
        for total, recent in ((DALPHA, RECENT_DALPHA), (DBETA, RECENT_DBETA)):
            _add(slot + total, load(slot + recent))
            store(slot + recent, 0.0)


@subroutine
def _finish(a: Args, place: Place, varies: bool) -> None:
    slot, first = place.slot, place.series
    if a.dlevel:
        _write(a.dlevel, place.state, place, load(slot + LEVEL))
        _write(a.dslope, place.state, place, load(slot + SLOPE))
    if not a.first_level:  # the first level is x[0], and the slope x[1] - x[0]
        dslope = splat(0.0)
        if a.steps > 1:
            dslope = _read(a.slope_grad, first, place) + load(slot + SLOPE)
            _write(a.dx, first + a.columns, place, _read(a.dx, first + a.columns, place) + dslope)
        _write(a.dx, first, place, _read(a.level_grad, first, place) + load(slot + LEVEL) - dslope)
    if a.dalpha and not varies:
        _write(a.dalpha, place.state, place, load(slot + DALPHA) + load(slot + RECENT_DALPHA))
        _write(a.dbeta, place.state, place, load(slot + DBETA) + load(slot + RECENT_DBETA))
    elif a.dalpha and not a.first_level:
        _write(a.dalpha, first, place, splat(0.0))
        _write(a.dbeta, first, place, splat(0.0))


@functools.cache
def backward_kernel(varies: bool, learned: bool) -> Kernel[Args]:
    def holt_backward(a: Args, part: int, parts: int) -> None:
        for item in range(*share(_items(a), part, parts)):
            group = _group_at(a, part, item)
            for vector in range(vectors(group.columns)):
                for i in range(group.rows):
                    _open_slot(a, _place(a, group, vector, i), varies)
            for t in range(a.steps - 1, -1 if a.first_level else 0, -1):
                for vector in range(vectors(group.columns)):
                    for i in range(group.rows):
                        _step_back(a, _place(a, group, vector, i), t, varies, learned)
            for vector in range(vectors(group.columns)):
                for i in range(group.rows):
                    _finish(a, _place(a, group, vector, i), varies)

    return Kernel(holt_backward)
