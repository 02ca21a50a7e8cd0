"""Holt's smoothing on CPUs: a vector holds one step of several series.

With many columns those lie side by side in memory. With few, tiles of several rows are transposed
in the cache, which makes their rows into columns.
"""

import functools
import math
from typing import Any, NamedTuple

from torch import Tensor

from ..integers import ceil_div, power_of_two, round_up
from ..smoothing import (
    Holt,
    Tensors,
    extent_of,
    holt_backward_tensors,
    holt_gradients,
    holt_inputs,
    rates_vary,
)
from .compiler import inline, subroutine
from .matrix import clear, transpose
from .runtime import Address, Kernel, Struct, View, parts_for, scratch, share
from .simd import (
    LANES,
    Pointer,
    Vec,
    floats_at,
    fma,
    load,
    load_first,
    splat,
    store,
    store_first,
)

_SPAN = 1024  # the most series that are scanned side by side
_TILE_STEPS = 64  # also those of an inner sum of a rate's gradient
# A thread's memory starts with these for each series, then has one tile for each stream.
LEVEL, SLOPE, ALPHA, BETA, FIRST_LEVEL, FIRST_SLOPE = range(6)
DALPHA, DBETA, TILE_DALPHA, TILE_DBETA, TILES = range(6, 11)
X, LEVELS, SLOPES, ALPHAS, BETAS, GLEVELS, GSLOPES, DX, DALPHAS, DBETAS, STREAMS = range(11)


class Args(Struct):
    results = ("level", "slope", "dx")
    x: Address
    alpha: Address
    beta: Address
    first_level: Address
    first_slope: Address
    level: Address
    slope: Address
    level_grad: Address
    slope_grad: Address
    dx: Address
    dalpha: Address
    dbeta: Address
    dlevel: Address
    dslope: Address
    memory: View
    rows: int
    steps: int
    columns: int
    turned: int  # whether tiles are transposed
    group_rows: int  # of such a tile
    span: int  # series side by side, in whole vectors
    tile_steps: int
    fixed_alpha: float
    fixed_beta: float
    damping: float


class Group(NamedTuple):
    """Series that are scanned side by side."""

    memory: Pointer
    row: int
    rows: int
    column: int
    count: int  # numbers in a step, as the scan sees it
    ld: int  # from step to step


@inline
def _group_count(a: Args) -> int:
    if a.turned:
        return (a.rows + a.group_rows - 1) // a.group_rows
    return a.rows * ((a.columns + a.span - 1) // a.span)


@inline
def _group_at(a: Args, part: int, item: int) -> Group:
    memory = floats_at(a.memory.address) + part * a.memory.s0
    if a.turned:
        row = item * a.group_rows
        return Group(memory, row, min(a.group_rows, a.rows - row), 0, a.span, a.span)
    blocks = (a.columns + a.span - 1) // a.span
    column = item % blocks * a.span
    return Group(memory, item // blocks, 1, column, min(a.span, a.columns - column), a.columns)


@inline
def _held(a: Args, group: Group, slot: int) -> Pointer:
    return group.memory + slot * a.span


@subroutine
def _load_state(a: Args, group: Group, slot: int, address: int, fallback: float) -> None:
    held = _held(a, group, slot)
    source = floats_at(address) + (group.row * a.columns + group.column)
    if address and a.turned:
        transpose(held, a.group_rows, source, a.columns, group.rows, a.columns, True)
        return
    for at in range(0, group.count, LANES):
        store(held + at, load_first(source + at, group.count - at) if address else splat(fallback))


@subroutine
def _store_state(a: Args, group: Group, slot: int, address: int) -> None:
    held = _held(a, group, slot)
    target = floats_at(address) + (group.row * a.columns + group.column)
    if a.turned:
        transpose(target, a.columns, held, a.group_rows, a.columns, group.rows, False)
        return
    for at in range(0, group.count, LANES):
        store_first(target + at, load(held + at), group.count - at)


@inline
def _in_tensor(a: Args, group: Group, address: int, t: int) -> Pointer:
    return floats_at(address) + ((group.row * a.steps + t) * a.columns + group.column)


@inline
def _place(a: Args, group: Group, stream: int, address: int, t: int) -> Pointer:
    """Where the scan finds, or leaves, a tile's steps from `t` on."""
    if a.turned:
        return _held(a, group, TILES + stream * a.tile_steps)
    return _in_tensor(a, group, address, t)


@subroutine
def _fetch(a: Args, group: Group, stream: int, address: int, t: int, steps: int) -> Pointer:
    place = _place(a, group, stream, address, t)
    if a.turned:
        source, ld = _in_tensor(a, group, address, t), a.steps * a.columns
        transpose(place, a.group_rows, source, ld, group.rows, steps * a.columns, True)
    return place


@subroutine
def _deliver(a: Args, group: Group, stream: int, address: int, t: int, steps: int) -> None:
    if a.turned:
        target, ld = _in_tensor(a, group, address, t), a.steps * a.columns
        place = _place(a, group, stream, address, t)
        transpose(target, ld, place, a.group_rows, steps * a.columns, group.rows, False)


@inline
def _read(at: Pointer, count: int) -> Vec:
    return load(at) if count >= LANES else load_first(at, count)


@inline
def _write(at: Pointer, value: Vec, count: int) -> None:
    if count >= LANES:
        store(at, value)
    else:
        store_first(at, value, count)


@inline
def _load_rates(a: Args, group: Group, varies: bool) -> None:
    if not varies:
        _load_state(a, group, ALPHA, a.alpha, a.fixed_alpha)
        _load_state(a, group, BETA, a.beta, a.fixed_beta)


@inline
def _rates(a: Args, group: Group, t: int, steps: int, varies: bool) -> tuple[Pointer, Pointer, int]:
    """Alpha and beta from step `t` on, and the distance from step to step."""
    if not varies:
        return _held(a, group, ALPHA), _held(a, group, BETA), 0
    alpha = _fetch(a, group, ALPHAS, a.alpha, t, steps)
    return alpha, _fetch(a, group, BETAS, a.beta, t, steps), group.ld


@inline
def _forward_tile(a: Args, group: Group, start: int, steps: int, varies: bool) -> None:
    x, ld, count = _fetch(a, group, X, a.x, start, steps), group.ld, group.count
    alphas, betas, rate_ld = _rates(a, group, start, steps, varies)
    levels = _place(a, group, LEVELS, a.level, start)
    slopes = _place(a, group, SLOPES, a.slope, start)
    held_level, held_slope = _held(a, group, LEVEL), _held(a, group, SLOPE)
    opens, damping = start == 0 and not a.first_level, splat(a.damping)
    for at in range(0, count if opens else 0, LANES):
        level = _read(x + at, count - at)
        slope = _read(x + (ld + at), count - at) - level if steps > 1 else splat(0.0)
        store(held_level + at, level)
        store(held_slope + at, slope)
        _write(levels + at, level, count - at)
        _write(slopes + at, slope, count - at)
    for t in range(1 if opens else 0, steps):
        for at in range(0, count, LANES):
            here, left = t * ld + at, count - at
            alpha = _read(alphas + (t * rate_ld + at), left)
            beta = _read(betas + (t * rate_ld + at), left)
            before, damped = load(held_level + at), damping * load(held_slope + at)
            forecast = before + damped
            level = fma(alpha, _read(x + here, left) - forecast, forecast)
            slope = fma(beta, level - before, fma(-beta, damped, damped))
            store(held_level + at, level)
            store(held_slope + at, slope)
            _write(levels + here, level, left)
            _write(slopes + here, slope, left)
    _deliver(a, group, LEVELS, a.level, start, steps)
    _deliver(a, group, SLOPES, a.slope, start, steps)


@functools.cache
def _forward_kernel(varies: bool) -> Kernel:
    def holt_forward(a: Args, part: int, parts: int) -> None:
        for item in range(*share(_group_count(a), part, parts)):
            group = _group_at(a, part, item)
            _load_rates(a, group, varies)
            _load_state(a, group, LEVEL, a.first_level, 0.0)
            _load_state(a, group, SLOPE, a.first_slope, 0.0)
            for start in range(0, a.steps, a.tile_steps):
                _forward_tile(a, group, start, min(a.tile_steps, a.steps - start), varies)

    return Kernel(holt_forward)


@inline
def _add_to(held: Pointer, value: Vec) -> None:
    store(held, load(held) + value)


@inline
def _backward_tile(
    a: Args, group: Group, start: int, steps: int, varies: bool, learned: bool
) -> None:
    """LEVEL and SLOPE hold the gradients of the state that later steps have sent back."""
    ld, count, damping = group.ld, group.count, splat(a.damping)
    alphas, betas, rate_ld = _rates(a, group, start, steps, varies)
    level_grads = _fetch(a, group, GLEVELS, a.level_grad, start, steps)
    slope_grads = _fetch(a, group, GSLOPES, a.slope_grad, start, steps)
    dx = x = levels = slopes = _place(a, group, DX, a.dx, start)
    dalphas = _place(a, group, DALPHAS, a.dalpha, start)
    dbetas = _place(a, group, DBETAS, a.dbeta, start)
    if learned:  # `levels` and `slopes` lag by a step
        lag = min(start, 1)
        x = _fetch(a, group, X, a.x, start, steps)
        levels = _fetch(a, group, LEVELS, a.level, start - lag, steps) + (lag - 1) * ld
        slopes = _fetch(a, group, SLOPES, a.slope, start - lag, steps) + (lag - 1) * ld
    held_level, held_slope = _held(a, group, LEVEL), _held(a, group, SLOPE)
    first_level, first_slope = _held(a, group, FIRST_LEVEL), _held(a, group, FIRST_SLOPE)
    tile_dalpha, tile_dbeta = _held(a, group, TILE_DALPHA), _held(a, group, TILE_DBETA)
    opens = start == 0 and not a.first_level
    for t in range(steps - 1, 0 if opens else -1, -1):
        level_before = levels + t * ld if start + t else first_level
        slope_before = slopes + t * ld if start + t else first_slope
        for at in range(0, count, LANES):
            here, left = t * ld + at, count - at
            alpha = _read(alphas + (t * rate_ld + at), left)
            beta = _read(betas + (t * rate_ld + at), left)
            dlevel = _read(level_grads + here, left) + load(held_level + at)
            dslope = _read(slope_grads + here, left) + load(held_slope + at)
            dcorrection = fma(beta, dslope, dlevel)
            dforecast = fma(-alpha, dcorrection, dlevel)
            store(held_level + at, dforecast)
            store(held_slope + at, damping * (dforecast + dslope))
            _write(dx + here, alpha * dcorrection, left)
            if learned:
                level, slope = _read(level_before + at, left), _read(slope_before + at, left)
                error = _read(x + here, left) - fma(damping, slope, level)
                if varies:
                    _write(dalphas + here, error * dcorrection, left)
                    _write(dbetas + here, error * alpha * dslope, left)
                else:
                    _add_to(tile_dalpha + at, error * dcorrection)
                    _add_to(tile_dbeta + at, error * alpha * dslope)
    for at in range(0, count if opens else 0, LANES):  # the level is x[0], the slope x[1] - x[0]
        left, dslope = count - at, splat(0.0)
        if steps > 1:
            dslope = _read(slope_grads + at, left) + load(held_slope + at)
            _write(dx + (ld + at), _read(dx + (ld + at), left) + dslope, left)
        _write(dx + at, _read(level_grads + at, left) + load(held_level + at) - dslope, left)
        if learned and varies:
            _write(dalphas + at, splat(0.0), left)
            _write(dbetas + at, splat(0.0), left)
    _deliver(a, group, DX, a.dx, start, steps)
    if learned and varies:
        _deliver(a, group, DALPHAS, a.dalpha, start, steps)
        _deliver(a, group, DBETAS, a.dbeta, start, steps)
    elif learned:
        for at in range(0, 2 * a.span, LANES):  # alpha's, then beta's
            _add_to(_held(a, group, DALPHA) + at, load(tile_dalpha + at))
        clear(tile_dalpha, 2 * a.span)


@functools.cache
def _backward_kernel(varies: bool, learned: bool) -> Kernel:
    def holt_backward(a: Args, part: int, parts: int) -> None:
        for item in range(*share(_group_count(a), part, parts)):
            group = _group_at(a, part, item)
            clear(group.memory, TILES * a.span)
            _load_rates(a, group, varies)
            _load_state(a, group, FIRST_LEVEL, a.first_level, 0.0)
            _load_state(a, group, FIRST_SLOPE, a.first_slope, 0.0)
            for start in range((a.steps - 1) // a.tile_steps * a.tile_steps, -1, -a.tile_steps):
                steps = min(a.tile_steps, a.steps - start)
                _backward_tile(a, group, start, steps, varies, learned)
            if learned and not varies:
                _store_state(a, group, DALPHA, a.dalpha)
                _store_state(a, group, DBETA, a.dbeta)
            if a.dlevel:
                _store_state(a, group, LEVEL, a.dlevel)
                _store_state(a, group, SLOPE, a.dslope)

    return Kernel(holt_backward)


def _run(kernel: Kernel, call: Holt, out: Tensor, streams: int, **tensors: Any) -> None:
    rows, steps, columns = extent_of(out, call.dim)
    turned = columns < min(rows, 2 * LANES)
    if turned:
        group_rows = LANES if columns > 1 else 2 * LANES  # one vector would wait for itself
        span, groups = group_rows * columns, ceil_div(rows, group_rows)
        tile_steps = max(_TILE_STEPS // power_of_two(columns), LANES // math.gcd(columns, LANES), 2)
    else:
        blocks = max(ceil_div(columns, _SPAN), ceil_div(parts_for(out.numel(), columns), rows))
        span, group_rows, tile_steps = round_up(ceil_div(columns, blocks), LANES), 1, _TILE_STEPS
        groups = rows * ceil_div(columns, span)
    parts = parts_for(out.numel(), groups)
    kernel(
        parts,
        **tensors,
        memory=scratch(parts, (TILES + turned * streams * tile_steps) * span),
        rows=rows,
        steps=steps,
        columns=columns,
        turned=turned,
        group_rows=group_rows,
        span=span,
        tile_steps=tile_steps,
        fixed_alpha=call.fixed_alpha,
        fixed_beta=call.fixed_beta,
        damping=call.damping,
    )


def forward(call: Holt, level: Tensor, slope: Tensor) -> None:
    varies = rates_vary(call, level)
    inputs = holt_inputs(call, level, varies)
    streams = GLEVELS if varies else ALPHAS
    _run(_forward_kernel(varies), call, level, streams, **inputs, level=level, slope=slope)


def backward(
    call: Holt, outputs: Tensors, grads: Tensors, dx: Tensor, wanted: list[str]
) -> dict[str, Tensor]:
    """The gradients, not yet summed over broadcast dimensions. `outputs` serve the rates'."""
    varies = rates_vary(call, dx)
    found = holt_gradients(call, dx, varies, wanted)
    tensors = holt_backward_tensors(call, outputs, grads, found, varies)
    _run(_backward_kernel(varies, "alpha" in found), call, dx, STREAMS, **tensors)
    return found
